"""`ps.ipu.set_attention`, on the CPU and under PopTorch."""

import copy
import doctest

import pytest
import torch
from transformers4.models import (
    KINDS,
    LENGTH,
    assert_agree,
    batch,
    mask_of,
    masked,
    self_attention,
    tiny,
)

import popsparse_py as ps
from popsparse_py import patterns as P

LOCAL = P.band(2, 1) | P.global_tokens(1)
PATTERNS = {
    "one": LOCAL,
    "by head": [P.band(1, 1), LOCAL],
    "by layer": lambda index: P.band(3, 3) if index else P.block_diagonal(4),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def converted(model, pattern):
    return ps.ipu.set_attention(copy.deepcopy(model), pattern)


def on_ipu(poptorch, model):
    return poptorch.inferenceModel(model, poptorch.Options().useIpuModel(True))


@each_kind
@pytest.mark.parametrize("side", ["left", "right"])
def test_full_equals_the_original_with_its_gradients(kind, side):
    original, inputs = tiny(kind), batch(side)
    model = converted(original, P.full())
    assert_agree(model, original, inputs)
    upstream = torch.randn(2, LENGTH, 32) * inputs["attention_mask"][..., None]
    for each in (model, original):
        each(**inputs)[0].backward(upstream)
    found, expected = ({k: x.grad for k, x in m.named_parameters()} for m in (model, original))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@each_kind
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_equals_its_dense_mask(kind, name):
    original, inputs = tiny(kind), batch()
    model = converted(original, PATTERNS[name])
    assert_agree(model, masked(original, PATTERNS[name]), inputs)
    assert (model(**inputs)[0] - original(**inputs)[0])[0].abs().max() > 0.1


@pytest.mark.parametrize(
    "kind, options",
    [
        ("GPT2", {"scale_attn_weights": False}),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("GPT2", {"add_cross_attention": True}),
        ("Bert", {"is_decoder": True, "add_cross_attention": True}),
        ("Roberta", {"is_decoder": True}),
        ("Bert", {"pruned_heads": {0: [1]}}),
    ],
)
def test_options_of_the_config(kind, options):
    original, inputs = tiny(kind, **options), batch()
    if "add_cross_attention" in options:
        inputs["encoder_hidden_states"] = torch.randn(2, 5, 32)
    assert_agree(converted(original, LOCAL), masked(original, LOCAL), inputs)


@each_kind
def test_a_head_mask(kind):
    original, inputs = tiny(kind), {**batch(), "head_mask": torch.tensor([[1, 0.0], [0.5, 1]])}
    assert_agree(converted(original, P.full()), original, inputs)


def test_a_mask_for_each_query():
    original, ids = tiny("Bert"), batch()["input_ids"]
    mask = mask_of(P.block_diagonal(5), LENGTH).expand(2, -1, -1)
    found, expected = converted(original, LOCAL)(ids, mask), masked(original, LOCAL)(ids, mask)
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind, head", [("GPT2", "LMHeadModel"), ("Bert", "LMHeadModel")])
def test_generation_with_a_cache(kind, head):
    original, ids = tiny(kind, head, is_decoder=True), batch()["input_ids"][:1]
    options = {"max_new_tokens": 8, "attention_mask": torch.ones_like(ids)}
    expected = masked(original, LOCAL).generate(ids, use_cache=False, **options)
    assert torch.equal(converted(original, LOCAL).generate(ids, **options), expected)


@each_kind
def test_dropout_applies_only_in_training(kind):
    model = converted(tiny(kind, attention_probs_dropout_prob=0.5, attn_pdrop=0.5), LOCAL)
    inputs = batch()
    assert torch.equal(model(**inputs)[0], model(**inputs)[0])
    assert not torch.equal(model.train()(**inputs)[0], model(**inputs)[0])


def test_padding_never_moves_a_pattern():
    original, left = tiny("Roberta"), batch("left")
    alone = {name: x[1:, -7:] for name, x in left.items()}
    window = converted(original, P.band(2, 1))
    torch.testing.assert_close(window(**left)[0][1:, -7:], window(**alone)[0], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="pad on the right"):
        converted(original, LOCAL)(**left)
    left["attention_mask"][0, 4] = 0
    with pytest.raises(ValueError, match="pad on the right"):
        window(**left)


@each_kind
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.float16, 3e-2)])
def test_under_poptorch_the_mask_is_an_input(poptorch, kind, dtype, tolerance):
    original, inputs = tiny(kind, use_cache=False), batch()
    run = on_ipu(poptorch, converted(original, LOCAL).to(dtype))
    assert_agree(run, masked(original, LOCAL), inputs, tolerance)
    inputs["attention_mask"][0, 3:] = 0
    assert_agree(run, masked(original, LOCAL), inputs, tolerance)


def test_under_poptorch_padding_that_would_move_the_pattern_gives_nan(poptorch):
    out = on_ipu(poptorch, converted(tiny("Bert"), LOCAL))(**batch("left"))[0]
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize(
    "options, pattern, error, words",
    [
        ({}, "band", TypeError, "Pattern"),
        ({}, lambda index: None if index else LOCAL, TypeError, "Pattern"),
        ({}, lambda index: [LOCAL] * (1 + 2 * index), ValueError, "2 heads"),
        ({}, P.sliding_window(4), ValueError, "causal"),
        ({"position_embedding_type": "relative_key"}, LOCAL, ValueError, "relative_key"),
    ],
)
def test_an_error_changes_nothing(options, pattern, error, words):
    model = tiny("Bert", **options)
    with pytest.raises(error, match=words):
        ps.ipu.set_attention(model, pattern)
    assert {type(layer).__name__ for layer in self_attention(model)} == {"BertSelfAttention"}


def test_what_is_refused():
    with pytest.raises(ValueError, match="BERT, RoBERTa or GPT-2"):
        ps.ipu.set_attention(torch.nn.Linear(2, 2), LOCAL)
    model = tiny("Bert")
    layer = self_attention(model)[1]
    layer.__class__ = type("Custom", (type(layer),), {})
    with pytest.raises(TypeError, match="forward of its own"):
        ps.ipu.set_attention(model, LOCAL)
    for kind in KINDS:
        with pytest.raises(ValueError, match="output_attentions"):
            converted(tiny(kind), LOCAL)(**batch(), output_attentions=True)


@pytest.mark.parametrize("function", [ps.ipu.set_attention, ps.ipu.from_pretrained])
def test_the_docstrings(poptorch, function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "ps": ps, "P": P}
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed
