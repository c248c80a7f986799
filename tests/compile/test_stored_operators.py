"""What saved programs call. Every later release must pass these tests: add to them, change none."""

import gc
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._ops.export import mask_args

if not versions.HAS_OPERATORS:
    pytest.skip("needs torch 2.4 or later", allow_module_level=True)

ops = torch.ops.popsparse_py
SEEN = (
    "Tensor? layout, str patterns, SymInt q_offset, SymInt k_offset, Tensor? q_offsets, "
    "Tensor? k_offsets, Tensor? key_mask, Tensor? q_segments, Tensor? k_segments, str rule"
)
SCHEMAS = {
    "matmul_v1": "(Tensor values, Tensor dense, Tensor layout, int outer, bool transpose, "
    "bool dense_first) -> Tensor",
    "sampled_v1": "(Tensor a, Tensor b, Tensor layout, int blocks, int height, int width) "
    "-> Tensor",
    "softmax_v1": "(Tensor values, Tensor layout) -> Tensor",
    "quantized_linear_v1": "(Tensor input, Tensor weight, Tensor scale, Tensor? bias, "
    "Tensor layout) -> Tensor",
    "attention_v1": f"(Tensor q, Tensor k, Tensor v, {SEEN}, Tensor? indices, int height, "
    "int width, float scale, Tensor? scale_tensor, float softcap, Tensor? relative_bias, "
    "Tensor? bias, Tensor? sinks, bool return_lse) -> Tensor[]",
    "choose_v1": f"(Tensor q, Tensor k, {SEEN}) -> Tensor",
}
LAYOUT = ps.Layout.from_pattern(P.causal(), (4, 6), 2)
WORDS = [1, 4, 6, 2, 2, 1, 0, 3, 1, 0, 1, 3, 0, 0, 1, 0, -1, 0, 13]
PATTERNS = '[["&", ["causal"], ["~", ["global_tokens", [1]]]]]'
RULE = '{"keys": 3, "block": [1, 1], "local": 1, "first": 1, "score": "bound", "shared": true}'


def arguments(name, **changes):
    """Of a valid call, but for the changes."""
    torch.manual_seed(0)
    q, k, values = torch.randn(2, 1, 4, 3), torch.randn(2, 1, 6, 3), torch.randn(2, 3, 2, 2)
    given = {
        **{"layout": torch.tensor(WORDS, dtype=torch.int32), "patterns": "", "rule": RULE},
        **{"values": values, "dense": k, "outer": 4, "transpose": False, "dense_first": False},
        **{"a": q, "b": k.mT, "blocks": 3, "height": 2, "width": 2, "input": k.mT},
        **{"weight": torch.ones(3, 2, 2, dtype=torch.int8), "q": q, "k": k, "v": k.cos()},
        **{"q_offset": 0, "k_offset": 0, "softcap": 0.0, "return_lse": True},
        "scale": 0.5 if name == "attention_v1" else torch.rand(4),
        **changes,
    }
    return {x.name: given.get(x.name) for x in getattr(ops, name).default._schema.arguments}


def call(name, **changes):
    return getattr(ops, name)(**arguments(name, **changes))


def test_the_names_and_schemas():
    found = {name: str(getattr(ops, name).default._schema) for name in ops if "_v" in name}
    assert found == {name: f"popsparse_py::{name}{rest}" for name, rest in SCHEMAS.items()}


def test_the_meaning_of_stored_layouts_patterns_and_rules():
    given = arguments("attention_v1")
    q, k, v = given["q"], given["k"], given["v"]
    rule, pattern = ps.TopK(3, 1, 1, 1, "bound", True), P.causal() & ~P.global_tokens([1])
    for mask, stored in (LAYOUT, {}), (pattern, {"layout": None, "patterns": PATTERNS}):
        expected = ps.attention(q, k, v, mask, scale=0.5, q_offset=2, select=rule, return_lse=True)
        torch.testing.assert_close(tuple(call("attention_v1", q_offset=2, **stored)), expected)
        chosen = rule.choose(q, k, mask, q_offset=2).indices
        assert torch.equal(call("choose_v1", q_offset=2, **stored), chosen)
    marked = torch.tensor([-1, *WORDS], dtype=torch.int32)  # as an int8 layer holds them
    assert mask_args.read_layout(marked) == LAYOUT


def test_every_pattern_is_read_as_it_was_written():
    patterns = (
        *(P.full(), P.causal(), P.band(-1, 2), P.sliding_window(sys.maxsize), P.strided(3)),
        *(P.nearly_diagonal(sys.maxsize), P.global_tokens([4, 1]), P.block_diagonal(2)),
        *(P.documents([2, 0, 3]), P.prefix_lm(2), P.random_blocks(9, 2, 1, 2**64 - 1)),
        *(P.fixed(4, 2), P.longformer(4, 1, 2), P.bigbird(99, 4, 5, 1, 2, 7)),
        *(P.neighborhood_2d(4, 5, (1, 3)), P.neighborhood_3d(3, 4, 5, (1, 3, 5))),
    )
    assert {x._spec.name for x in patterns} == set(P.__all__) - {"Pattern", "from_function"}
    patterns += (~(P.causal() | P.strided(2) | ~P.full()) & P.band(1, 1),)
    text = mask_args.write_patterns([x._spec for x in patterns])
    assert mask_args.read_patterns(text) == patterns


@pytest.mark.parametrize("name", SCHEMAS)
def test_results_have_the_promised_sizes(name):
    given, checks = tuple(arguments(name).values()), ["test_schema", "test_faketensor"]
    torch.library.opcheck(getattr(ops, name).default, given, test_utils=checks)


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_damaged_word_is_noticed_even_after_a_good_call(name):
    words = torch.tensor(WORDS, dtype=torch.int32)
    for place, word in enumerate(WORDS):
        call(name, layout=words)
        for wrong in -(2**31), 2**31 - 1:
            words.numpy()[place] = wrong  # which no counter of writes sees
            with pytest.raises(ValueError):
                call(name, layout=words)
        words[place] = word
    for wrong in words[:-1], words[:0], words.long(), words[None], words.repeat(2):
        with pytest.raises(ValueError, match="layout is corrupt"):
            call(name, layout=wrong)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_operands_and_sizes_that_do_not_fit_are_refused(name, backend):
    larger = ps.Layout.from_pattern(P.full(), (40, 60), 2).to_tensor()
    wrong = [{"layout": larger}]
    for key, value in arguments(name).items():
        if isinstance(value, torch.Tensor) and key != "layout":
            wrong += [{key: value[None, ..., :1]}, {key: value.long()}]
        elif key in ("outer", "blocks") or (name, key) == ("sampled_v1", "width"):
            wrong.append({key: value + 1})
    for changes in wrong:
        with ps.use_backend(backend), pytest.raises((TypeError, ValueError)):
            call(name, **changes)


@pytest.mark.parametrize(
    "text", ["", '{"a": 1}', "3", "[[]]", '[["&"]]', '[["strided", 0]]', "[" * 9999]
)
def test_damaged_text_is_refused(text):
    with pytest.raises(ValueError, match="patterns are corrupt"):
        call("choose_v1", layout=None, patterns=text)
    with pytest.raises(ValueError, match="rule is corrupt"):
        call("choose_v1", rule=text)


def test_a_layout_is_forgotten_with_its_words():
    words = torch.tensor(WORDS, dtype=torch.int32)
    layout, address = mask_args.read_layout(words), words.data_ptr()
    assert mask_args.read_layout(words.detach()) is layout
    del words
    gc.collect(0)
    assert address not in mask_args._layouts


def test_a_derivative_that_would_be_lost_raises():
    values, words = arguments("softmax_v1").values()

    def gradient(values, words):
        return torch.autograd.grad(ops.softmax_v1(values, words).square().sum(), values)

    assert gradient(values.requires_grad_(), words)[0].any()
    traced = make_fx(gradient, tracing_mode="fake")(values, words)  # as the compiler does
    with pytest.raises(RuntimeError, match="no gradient once it is compiled"):
        traced(values, words)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward mode"):
        ops.softmax_v1(forward_ad.make_dual(values, values), words)
