"""Tiny random transformers models, and their inputs. Importing this skips without transformers."""

import copy
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import popsparse_py as ps
from popsparse_py import patterns as P

transformers = pytest.importorskip("transformers")
IS_OLDEST = transformers.__version__.startswith("5.4.")

# The global tokens make it matter where a sample starts.
SINKS = P.sliding_window(3) | P.global_tokens(2)
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
HYBRID = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "stablelm": {"num_key_value_heads": 2},  # it does not pass its keywords on to attention
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma3_text": HYBRID,
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 4,
        "intermediate_size_mlp": 32,
        "moe_layers": [],
    },
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "init_std": 0.2,
    },
    "gemma2": {**HYBRID, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**HYBRID, "num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1},
}
DECODERS = ["gpt2", "llama", "mistral", "gemma3_text", "llama4_text", "gemma2", "gpt_oss"]


def configure(kind, **settings):
    return transformers.AutoConfig.for_model(
        kind, **{**SIZES, **SETTINGS.get(kind, {}), **settings}
    )


def build(kind, pattern, auto="AutoModelForCausalLM", select=None, dense_tail=0, **settings):
    """The model with our attention, and a twin with eager attention. `kind` may be a config."""
    ps.hf.register("tested", pattern, select=select, dense_tail=dense_tail)
    config = configure(kind, **settings) if isinstance(kind, str) else kind
    ours, eager = (
        getattr(transformers, auto).from_config(copy.deepcopy(config), attn_implementation=name)
        for name in ("tested", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours.eval(), eager.eval()


def padded(starts=(0, 4, 4, 11), length=12):
    kept = torch.arange(length) >= torch.tensor(starts)[:, None]
    return {
        "input_ids": torch.randint(1, 50, kept.shape) * kept,
        "attention_mask": kept.long(),
        "position_ids": (kept.cumsum(1) - 1).clamp(min=0),
    }


def samples(batch):
    return [
        ids[kept.bool()][None] for ids, kept in zip(batch["input_ids"], batch["attention_mask"])
    ]


def additive(pattern, length):
    kept = ps.Layout.from_pattern(pattern, (length, length), 4).to_dense_mask()
    return torch.where(kept, 0, -1e30).view(1, -1, length, length)


def use_reference(model, added):
    """The model's eager attention, with `added(layer, queries, keys)` on top of its own mask."""

    def attend(layer, query, key, value, attention_mask=None, **options):
        mask = added(layer, query.shape[2], key.shape[2])
        mask = mask if attention_mask is None else attention_mask + mask
        eager = sys.modules[type(layer).__module__].eager_attention_forward
        return eager(layer, query, key, value, mask, **options)

    transformers.AttentionInterface.register("masked", attend)
    masks = transformers.AttentionMaskInterface
    masks.register("masked", masks()["eager"])
    model.set_attn_implementation("masked")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def generate(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    settings = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(ids, attention_mask=mask, do_sample=False, **settings, **options)
    return out.sequences, torch.stack(out.logits, 1)


def packed(lengths):
    """Rows of documents of these lengths, and each document alone."""
    ids = torch.randint(1, 50, (len(lengths), sum(lengths[0])))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    documents = [part[None] for part in ids.flatten().split([n for row in lengths for n in row])]
    return {"input_ids": ids, "position_ids": positions}, documents


def flattened(documents):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": ids[0].tolist()} for ids in documents])


def each_alone(model, sequences):
    return torch.cat([model(ids).logits[0] for ids in sequences])


def gradients(model, logits):
    return torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))


class LargestTensor(TorchDispatchMode):
    """Notes the most elements that the result of any op holds in memory."""

    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for x in tree_flatten(out)[0]:
            if isinstance(x, torch.Tensor):
                self.numel = max(self.numel, x.untyped_storage().nbytes() // x.element_size())
        return out
