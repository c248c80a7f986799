"""int8 embedding tables in transformers models: ties, scaled tables, folders and adapters."""

import copy

import pytest
import torch

import popsparse_py as ps

from support import tiny_transformers as tiny
from support.tiny_transformers import transformers

TOKENS = torch.arange(1, 17).view(2, 8)


def build(kind, auto, **settings):
    settings = {"tie_word_embeddings": True, "max_position_embeddings": 32, **settings}
    config = tiny.configure(kind, **settings)
    return getattr(transformers, f"AutoModel{auto}").from_config(config).eval()


def logits(model):
    return model(TOKENS, labels=TOKENS).logits.float()


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    "kind, auto, settings",
    [
        ("gpt2", "ForCausalLM", {}),
        ("gemma3_text", "ForCausalLM", {"dtype": torch.bfloat16}),  # it scales its rows
        ("bart", "ForSeq2SeqLM", {"scale_embedding": True}),  # three tied tables, which scale too
        ("t5", "ForSeq2SeqLM", {"decoder_start_token_id": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:quantize left")
def test_a_tied_table_is_converted_saved_loaded_and_made_dense(kind, auto, settings, tmp_path):
    model = build(kind, auto, **settings)
    original, rows = copy.deepcopy(model), model.get_input_embeddings()(TOKENS)
    ps.quantize(model, dense=True, embeddings=True)
    model.tie_weights()
    table, expected = model.get_input_embeddings(), logits(model)
    assert type(table) is ps.nn.QuantizedEmbedding and model.dtype is original.dtype
    assert error(table(TOKENS), rows) < 0.01 and error(expected, logits(original)) < 0.1

    model.save_pretrained(tmp_path / "int8")
    ps.hf.enable()
    loaded = type(model).from_pretrained(tmp_path / "int8")
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    for each in loaded, ps.load_sparse(copy.deepcopy(original), model.state_dict()):
        assert torch.equal(logits(each), expected)

    assert repr(ps.densify(loaded)) == repr(original)
    assert torch.equal(loaded.get_input_embeddings()(TOKENS), table(TOKENS))
    loaded.save_pretrained(tmp_path / "dense")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "dense")), logits(loaded))


def test_a_model_with_an_int8_table_is_optimized():
    model = build("llama", "ForCausalLM")
    expected = logits(model)
    ps.quantize(model, dense=True, embeddings=True)
    assert error(logits(ps.hf.optimize(model)), expected) < 0.1
    assert model.get_input_embeddings().weight.dtype is torch.int8


def test_a_head_that_the_class_would_tie_to_an_int8_table_is_refused(tmp_path):
    model = build("gpt2", "")
    ps.quantize(model, embeddings=True)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"ties lm_head\.weight.*ps\.densify"):
        ps.hf.from_pretrained(transformers.GPT2LMHeadModel, tmp_path, strict=False)


@pytest.mark.parametrize("field", ["target_modules", "modules_to_save"])
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_a_table_takes_an_adapter_or_trains_as_a_float_copy(field, tmp_path):
    peft = pytest.importorskip("peft")
    base = build("llama", "ForCausalLM", tie_word_embeddings=False)
    ps.quantize(base, embeddings=True)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], field: ["embed_tokens"]})
    model = ps.hf.get_peft_model(copy.deepcopy(base), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert any(
        x.grad is not None and x.grad.any() for x in model.get_input_embeddings().parameters()
    )
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)
    tiny.assert_close(logits(model.merge_and_unload()), expected)
