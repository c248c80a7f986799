"""`score_mod`, `flex_attention` and `varlen_attn` under `torch.compile`."""

import types

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

if not versions.HAS_FLEX:
    pytest.skip("needs torch 2.6 or later", allow_module_level=True)

from torch.nn.attention import flex_attention as flex

from support.score_mods import StraightThrough, assert_same, random

SHAPE = BATCH, HEADS, LENGTH, DIM = 2, 2, 37, 8


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def compiled(function, fullgraph=versions.HAS_TRACED_MODES, backend="aot_eager", **settings):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **settings)


def window(length=LENGTH, size=9):
    def mask_mod(b, h, i, j):
        return abs(i - j) < size + b

    return flex.create_block_mask(mask_mod, BATCH, None, length, length, "cpu", 16)


def in_place(t, s, b, h, i, j):
    s += t[h][j]
    return s * 2


@pytest.mark.parametrize(
    "mod",
    [
        lambda t, s, b, h, i, j: 3 * torch.tanh(s / 3) - t[h, 0] * (i - j).abs(),
        lambda t, s, b, h, i, j: torch.where(j == 2, -torch.inf, s * t[h, abs(i - j)]),
        lambda t, s, b, h, i, j: s + torch.dot(t[:, i], t[..., j]) * t[:, j].sum(),
        lambda t, s, b, h, i, j: s * t[h, j % (i - j + 20)] + 9 // (h + (h == 0) * (j + 1)),
        in_place,
    ],
)
def test_values_and_gradients(backend, mod):
    def attend(q, k, v, table, mask):
        out, lse = ps.interop.flex_attention(q, k, v, lambda *x: mod(table, *x), mask, None, 0, 1)
        return out + lse[..., None]

    inputs = [*[random(*SHAPE) for _ in range(3)], random(HEADS, LENGTH)]
    assert_same(compiled(attend)(*inputs, window()), attend(*inputs, window()), inputs)


def test_inference_under_inductor():
    def attend(q, mask):
        mods = (
            lambda s, b, h, i, j: s + (j - i) / 8,
            lambda s, b, h, i, j: torch.where(i + j == 9, -torch.inf, s),
            lambda s, b, h, i, j: s.sin(),
        )
        return [ps.interop.flex_attention(q, q, q, mod, mask) for mod in mods]

    q, mask = torch.randn(SHAPE), window()
    torch.testing.assert_close(compiled(attend, backend="inductor")(q, mask), attend(q, mask))


def test_other_options_of_attention():
    def attend(q, table, bias):
        def mod(s, b, h, i, j):
            return s * table[i]

        return ps.attention(q, q, q, P.causal(), score_mod=mod, bias=bias, k_offset=-2, softcap=4)

    inputs = [random(*SHAPE), random(LENGTH), random(LENGTH)]
    assert_same(compiled(attend)(*inputs), attend(*inputs), inputs)


def test_nothing_is_stale():
    state = types.SimpleNamespace(ids=torch.zeros(LENGTH), factor=2.0, reach=5)

    def mask_mod(b, h, i, j):
        return (state.ids[i] == state.ids[j]) & (i - j < state.reach)

    def mod(s, b, h, i, j):
        return s.sin() * state.factor + state.ids[j]

    q, mask = random(*SHAPE), flex.create_block_mask(mask_mod, 1, 1, LENGTH, LENGTH, "cpu")
    attend = compiled(ps.interop.flex_attention)
    for change in (
        lambda: None,
        lambda: state.ids.numpy()[9:].fill(1),
        lambda: vars(state).update(ids=torch.arange(LENGTH) // 4 * 1.0),
        lambda: vars(state).update(factor=0.5, reach=2),
        lambda: vars(state).update(factor=1.5, reach=3),
    ):
        change()
        assert_same(attend(q, q, q, mod, mask), ps.interop.flex_attention(q, q, q, mod, mask), [q])


def test_other_tensors_and_masks_share_a_graph():
    def attend(q, table, mask):
        return ps.interop.flex_attention(q, q, q, lambda s, b, h, i, j: s * table[j], mask)

    def documents(ids):
        return flex.create_block_mask(
            lambda b, h, i, j: ids[i] == ids[j], 1, 1, LENGTH, LENGTH, "cpu", 16
        )

    graphs, q = [], random(*SHAPE)
    function = compiled(attend, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for size in 5, 20, 7:
        table, mask = random(LENGTH), documents(torch.arange(LENGTH) // size)
        assert_same(function(q, table, mask), attend(q, table, mask), [q, table])
        counts.append(len(graphs))
    assert counts[0] == counts[-1] or not versions.HAS_TRACED_MODES


def test_a_mask_made_in_the_graph_at_any_length():
    def attend(q, ids):
        length = q.shape[2]
        mask_mod = flex.and_masks(lambda b, h, i, j: ids[i] == ids[j], lambda b, h, i, j: i >= j)
        mask = flex.create_block_mask(mask_mod, None, None, length, length, "cpu", 16)
        return ps.interop.flex_attention(q, q, q, lambda s, b, h, i, j: s + j / length, mask)

    function = compiled(attend, dynamic=True)
    for length in 37, 45:
        q, ids = random(2, 3, length, 8), torch.arange(length) // 11
        assert_same(function(q, ids), attend(q, ids), [q])


def test_a_function_of_positions_at_any_length():
    def attend(q):
        return ps.attention(q, q, q, P.causal(), score_mod=lambda s, b, h, i, j: s * (i - j).cos())

    function = compiled(attend, dynamic=True)
    for length in 37, 45:
        q = random(2, 3, length, 8)
        assert_same(function(q), attend(q), [q])


def test_a_function_keeps_its_backward():
    def attend(q):
        return ps.interop.flex_attention(q, q, q, lambda s, b, h, i, j: StraightThrough.apply(s))

    q = random(*SHAPE)
    assert_same(compiled(attend, fullgraph=False)(q), attend(q), [q])


def test_a_graph_break_inside_a_function(capsys):
    def mod(s, b, h, i, j):
        print("traced")
        return s.sin() + abs(s) + j

    q, attend = random(*SHAPE), ps.interop.flex_attention
    assert_same(compiled(attend, fullgraph=False)(q, q, q, mod), attend(q, q, q, mod), [q])


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="needs torch 2.9 or later")
def test_auxiliary_outputs():
    q, request = random(*SHAPE), flex.AuxRequest(lse=True, max_scores=True)
    found, expected = (
        f(q, q, q, block_mask=window(), return_aux=request)
        for f in (compiled(ps.interop.flex_attention), ps.interop.flex_attention)
    )
    torch.testing.assert_close(found, expected)


def test_varlen():
    def attend(q, k, offsets, longest):
        return ps.interop.varlen_attn(
            q, k, k, offsets, offsets, longest, longest, window_size=(3, 0)
        )

    function = compiled(attend, fullgraph=True)
    for ends in [0, 3, 10], [0, 6, 10], [0, 4, 5, 30], [0, 2, 4, 6]:
        q, k = random(ends[-1], 2, 8), random(ends[-1], 2, 8)
        arguments = q, k, torch.tensor(ends), int(torch.tensor(ends).diff().max())
        assert_same(function(*arguments), attend(*arguments), [q, k])


def test_pages():
    def attend(q, pool, table, used):
        offsets, settings = torch.arange(3), {"block_table": table, "seqused_k": used}
        return ps.interop.varlen_attn(q, pool[:, 0], pool[:, 1], offsets, None, 1, 8, **settings)

    function = compiled(attend, fullgraph=True)
    q, pool, used = torch.randn(2, 2, 8), torch.randn(5, 2, 4, 2, 8), torch.tensor([7, 5])
    for table in torch.tensor([[[4, 1], [0, 3]], [[2, 2], [1, 0]]]):
        torch.testing.assert_close(function(q, pool, table, used), attend(q, pool, table, used))
    with pytest.raises(ValueError, match="outside the pool"):
        function(q, pool, table + 3, used)


@pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_an_onnx_export_keeps_the_score_mod(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(HEADS, LENGTH))

        def forward(self, q):
            def mod(s, b, h, i, j):
                return s * self.table[h, i - j]

            return ps.attention(q, q, q, P.causal(), score_mod=mod)

    model, q, path = Model().eval(), torch.randn(SHAPE), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (torch.randn(SHAPE),), path, dynamo=True, verbose=False)
    (found,) = runtime.InferenceSession(path).run(None, {"q": q.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(q))
