"""Tiny models of transformers 4.29. Under any other version, importing this skips the caller."""

import copy
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

import popsparse_py as ps

if not (find_spec("transformers") and metadata.version("transformers").startswith("4.29.")):
    pytest.skip("needs transformers 4.29: make test-optimum", allow_module_level=True)

import transformers

KINDS = ["Bert", "Roberta", "GPT2"]
LENGTH, PAD = 12, 1
_NO_DROPOUT = """
    attention_probs_dropout_prob attn_pdrop classifier_dropout embd_pdrop hidden_dropout_prob
    resid_pdrop
"""


def tiny(kind, head="Model", **options):
    """Its weights are large, so that attention is far from uniform."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes.update(vocab_size=50, max_position_embeddings=32, intermediate_size=64, n_inner=64)
    sizes.update(dict.fromkeys(_NO_DROPOUT.split(), 0.0), initializer_range=0.2, pad_token_id=PAD)
    config = getattr(transformers, f"{kind}Config")(**{**sizes, **options})
    return getattr(transformers, kind + head)(config).eval()


def batch(side="right"):
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [7]])).long()
    mask = mask if side == "right" else mask.flip(1)
    ids = torch.randint(2, 50, mask.shape).masked_fill(mask == 0, PAD)
    return {"input_ids": ids, "attention_mask": mask}


def self_attention(model):
    names = "attention.self", ".attn"
    return [layer for name, layer in model.named_modules() if name.endswith(names)]


def mask_of(pattern, length):
    return ps.Layout.from_pattern(pattern, (length, length), 1).to_dense_mask()


def masked(model, pattern):
    """A copy whose own dense attention gets `pattern(layer index)` as a mask."""

    def mask_with(patterns):
        def hook(layer, args, kwargs):
            length = args[0].shape[1]
            hidden = ~torch.stack([mask_of(x, length) for x in patterns])[None]
            is_keyword = "attention_mask" in kwargs
            mask = torch.where(hidden, -1e30, kwargs["attention_mask"] if is_keyword else args[1])
            if is_keyword:
                return args, {**kwargs, "attention_mask": mask}
            return (args[0], mask, *args[2:]), kwargs

        return hook

    model = copy.deepcopy(model)
    for index, layer in enumerate(self_attention(model)):
        given = pattern(index) if callable(pattern) else pattern
        hook = mask_with(given if isinstance(given, list) else [given])
        layer.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def assert_agree(model, reference, inputs, tolerance=1e-4):
    """At the real tokens."""
    found, expected = model(**inputs)[0].float(), reference(**inputs)[0]
    real = inputs["attention_mask"].bool() if found.dim() == 3 else ...
    torch.testing.assert_close(found[real], expected[real], atol=tolerance, rtol=tolerance)
