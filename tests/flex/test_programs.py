"""What a `score_mod` may do, how it is fused or cut into chunks, and what is refused."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._ops.attention.score_mod import chunked, chunks

from support import dense, score_mods
from support.score_mods import StraightThrough, assert_same, pick, random

SHAPE = BATCH, HEADS, LENGTH, DIM = 2, 4, 19, 8
WINDOW = P.sliding_window(5)
MASK = ps.Layout.from_pattern(WINDOW, (LENGTH, LENGTH), 4).to_dense_mask()


def check(mod, captured=(), reference=None):
    qkv = [random(*SHAPE) for _ in range(3)]
    expected = score_mods.attention(*qkv, MASK, reference or mod)
    assert_same(ps.attention(*qkv, WINDOW, score_mod=mod), expected, [*qkv, *captured])


FUSED = [
    lambda t, s, b, h, i, j: s,
    lambda t, s, b, h, i, j: s / -3,
    lambda t, s, b, h, i, j: 1.5 * torch.tanh(s / 1.5),
    lambda t, s, b, h, i, j: (s * 0.3).tanh() * -2,
    lambda t, s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1.0)),
    lambda t, s, b, h, i, j: t[h, 0] * (i.double() - j).abs() - s,
    lambda t, s, b, h, i, j: (torch.tanh(s) + t[h, 3 + i - j] + (i > j + 2)) * 2,
    lambda t, s, b, h, i, j: s + t[0, h] * (i - j + 1).double().log(),
    lambda t, s, b, h, i, j: s + t[h, :5][i - j] if s.dim() == 0 else s + t[h, i - j],
]
NOT_FUSED = [
    lambda t, s, b, h, i, j: s + (i + j) * t[h, 0],
    lambda t, s, b, h, i, j: s + (i - 2 * j) * 0.125,
    lambda t, s, b, h, i, j: s + (i // 2 - j // 2),
    lambda t, s, b, h, i, j: s + torch.sub(i, j, alpha=2) * 0.125,
    lambda t, s, b, h, i, j: s + t[b, i - j],
    lambda t, s, b, h, i, j: torch.tanh(s + (i - j)),
    lambda t, s, b, h, i, j: s.tanh().tanh(),
    lambda t, s, b, h, i, j: s * t[0, 0],
    lambda t, s, b, h, i, j: s + s,
    lambda t, s, b, h, i, j: s * 0,
    lambda t, s, b, h, i, j: 1 / (s * s + 2),
    lambda t, s, b, h, i, j: s.detach() * s,
    lambda t, s, b, h, i, j: torch.div(s, 0.5, rounding_mode="floor"),
    lambda t, s, b, h, i, j: t[h, j],
    lambda t, s, b, h, i, j: t[0, 0],
    lambda t, s, b, h, i, j: torch.max(functional.gelu(s), t[-1, -1 - j]),
    lambda t, s, b, h, i, j: torch.where((i + j) % 3 == 0, -math.inf, s),
]


@pytest.mark.parametrize("mod", FUSED + NOT_FUSED)
def test_only_what_the_kernels_can_run_is_fused(backend, mod, monkeypatch):
    table, calls, forward = random(HEADS, LENGTH), [], chunked.forward
    monkeypatch.setattr(chunked, "forward", lambda *x: calls.append(1) or forward(*x))
    check(lambda *arguments: mod(table, *arguments), [table])
    assert bool(calls) == (backend == "cpu" and mod in NOT_FUSED)


def test_vectors(backend):
    a, c = random(BATCH, HEADS, LENGTH, 3), random(3, LENGTH)

    def reference(s, b, h, i, j):
        return s + (a[b, h, i] * c.T[j]).sum(-1)

    def unpacking(s, b, h, i, j):
        x, y, z = a[b][h][i]
        return s + x * c[0][j] + y * c[..., j][1] + torch.stack([s, z])[i * 0 + 1] * c[2, j]

    check(lambda s, b, h, i, j: s + torch.dot(a[b, h, i], c[:, j]), [a, c], reference)
    check(lambda s, b, h, i, j: s + (a[b, h, i, :] * c[None, :, j]).sum(), [a, c], reference)
    check(unpacking, [a, c], reference)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_tensor_may_stand_for_a_number(backend):
    table, limit = random(LENGTH), torch.tensor(0.25, dtype=torch.float64)
    check(lambda s, b, h, i, j: s.masked_fill(i + j == 9, table[0]), [table])
    check(lambda s, b, h, i, j: s.clamp(-0.5, limit) + functional.leaky_relu(s, limit))
    check(
        lambda s, b, h, i, j: s.masked_fill_(i + j > 9, table[j]) + table[h].masked_fill(i > j, s),
        [table],
        lambda s, b, h, i, j: (t := table[j].where(i + j > 9, s)) + t.where(i > j, table[h]),
    )


def test_updates_of_its_own_values(backend):
    table = random(LENGTH)

    def mod(s, b, h, i, j):
        before, bias = s * 1, table[j]
        bias += table[i]
        s *= bias
        with torch.no_grad():
            constant = before * 2
        return functional.relu(s + 0, inplace=True) + before * constant

    def reference(s, b, h, i, j):
        return (s * (table[j] + table[i])).relu() + s * s.detach() * 2

    check(mod, [table], reference)


def test_a_function_keeps_its_backward(backend):
    check(lambda s, b, h, i, j: StraightThrough.apply(s * 2) + s)


def test_backward_uses_the_bindings_of_forward(backend):
    qkv, tables = [random(*SHAPE) for _ in range(3)], [random(LENGTH), random(LENGTH)]
    out = expected = 0
    for factor, table in enumerate(tables, 2):

        def mod(s, b, h, i, j):
            return s * table[j] * factor  # noqa: B023

        out = out + ps.attention(*qkv, WINDOW, score_mod=mod)
        expected = expected + score_mods.attention(*qkv, MASK, mod)
    assert_same(out, expected, qkv + tables)


def test_backward_refuses_a_captured_tensor_that_has_changed():
    q, table = random(*SHAPE), torch.ones(LENGTH)
    out = ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: s * table[j])
    table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_index_may_be_out_of_range_only_where_masked(backend):
    table, q = random(5), random(*SHAPE)
    check(lambda s, b, h, i, j: s * table[i - j], [table])
    for mod in (
        lambda s, b, h, i, j: s * table[i - j + 1],
        lambda s, b, h, i, j: s + table[j - i - 2],
    ):
        with pytest.raises(IndexError, match="out of bounds"):
            ps.attention(q, q, q, WINDOW, score_mod=mod)


def test_an_integer_divisor_may_be_zero_only_where_masked(backend):
    ends, ids = torch.tensor([0, 7, LENGTH]), (torch.arange(LENGTH) >= 7).long()
    check(lambda s, b, h, i, j: s + j % (ends[ids[i] + 1] - ends[ids[i]]))  # a document's length
    check(lambda s, b, h, i, j: s + 9 // (i - j + 1))
    check(lambda s, b, h, i, j: s * torch.div(j, i - j + 1, rounding_mode="trunc"))
    q = random(*SHAPE)
    with pytest.raises(ZeroDivisionError, match="divides an integer by zero"):
        ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: s + 9 % (i - j - 1))


def test_a_masked_nan_has_no_effect(backend):
    q, k, v = (random(*SHAPE) for _ in range(3))
    pattern, spoilt = WINDOW & ~P.from_function(lambda i, j: j == 3), torch.arange(LENGTH) == 3
    bad = [x.masked_fill(spoilt[:, None], math.nan) for x in (k, v)]
    out = ps.attention(q, *bad, pattern, score_mod=lambda s, b, h, i, j: s.sin())
    expected = score_mods.attention(q, k, v, MASK & ~spoilt, lambda s, b, h, i, j: s.sin())
    assert_same(out, expected, [q, k, v])


def test_second_derivatives(backend):
    def attend(q, table):
        return ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: s.sin() * table[j])

    assert torch.autograd.gradgradcheck(attend, [random(1, 1, 4, 2), random(4)], fast_mode=True)


def test_transforms():
    q, tables = random(*SHAPE), random(2, LENGTH)

    def loss(table, attend=ps.attention, mask=WINDOW):
        return attend(q, q, q, mask, score_mod=lambda s, b, h, i, j: s * table[j]).square().sum()

    expected = sum(loss(x, score_mods.attention, MASK) for x in tables)
    found = torch.vmap(torch.func.grad(loss))(tables)
    torch.testing.assert_close(found, torch.autograd.grad(expected, tables)[0])


@pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")
def test_export():
    class Model(torch.nn.Module):
        def forward(self, q, table):
            return ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: s * table[h, j])

    first, second = ([torch.randn(SHAPE), torch.randn(HEADS, LENGTH)] for _ in range(2))
    program = torch.export.export(Model(), tuple(first), strict=False)
    torch.testing.assert_close(program.module()(*second), Model()(*second))


@hypothesis.settings(max_examples=40)
@hypothesis.given(strategies.integers(0, 2**16))
def test_chunks_of_any_size(seed):
    torch.manual_seed(seed)
    batch, (heads, kv_heads) = pick(1, 3), pick((1, 1), (4, 4), (4, 2), (6, 1))
    queries, keys, block = pick(1, 9, 30), pick(2, 17, 40), pick(1, 4, (3, 8), 16)
    mask = torch.rand(pick(1, heads), queries, keys) < pick(0, 0.03, 0.5, 1)
    q, table = random(batch, heads, queries, 4), random(batch, heads, keys)
    k, v = random(2, pick(1, batch), kv_heads, keys, 4)
    mod = pick(
        lambda s, b, h, i, j: s * table[b, h, j] + (i * j) % 3,
        lambda s, b, h, i, j: s + table[0, h, (j - i) % keys],
    )
    layout = ps.Layout.from_dense_mask(mask, block)
    with pytest.MonkeyPatch.context() as patch, ps.use_backend(pick("cpu", "cpu", "portable")):
        patch.setattr(chunks, "_CHUNK_SCORES", pick(1, 500, 4000, 10**6))
        patch.setattr("popsparse_py._backends.portable.chunking._CHUNK_ELEMENTS", 20000)
        found = ps.attention(q, k, v, layout, score_mod=mod, q_offset=0, return_lse=True)
        expected = score_mods.attention(q, k, v, mask, mod, True)
        inputs = [q, table, k._base]
        assert_same(dense.joined(found), dense.joined(expected), inputs)


def changes_a_table(s, b, h, i, j):
    table = torch.zeros(LENGTH)
    table[j] = s
    return s


@pytest.mark.filterwarnings("ignore:.*jit.*")
def test_a_step_that_cannot_be_traced_is_refused():
    q, hidden = torch.randn(SHAPE), torch.jit.trace(torch.sin, torch.ones(()))
    message = "cannot be traced" if versions.HAS_INDEXING_IN_MODES else "found type 'Box'"
    with pytest.raises((ValueError, RuntimeError), match=message):
        ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: hidden(s))


@pytest.mark.parametrize(
    "mod, error, message",
    [
        (3, TypeError, "score_mod must be a function"),
        (lambda s, b, h, i, j: s if i > j else -s, ValueError, "Use torch.where for if"),
        (lambda s, b, h, i, j: s * [1, 2, 3, 4][h], ValueError, "Python values"),
        (lambda s, b, h, i, j: math.tanh(s), ValueError, "Python values"),
        (lambda s, b, h, i, j: s * torch.ones(2), ValueError, r"0-d tensor, got \(2,\)"),
        (lambda s, b, h, i, j: None, ValueError, "0-d tensor, got NoneType"),
        (lambda s, b, h, i, j: torch.ones(9)[i, j], IndexError, "gives 2 indices"),
        (lambda s, b, h, i, j: s + torch.rand(()), RuntimeError, "random"),
        (changes_a_table, ValueError, "in place"),
    ],
)
def test_what_is_refused(mod, error, message):
    q = torch.randn(SHAPE)
    with pytest.raises(error, match=message):
        ps.attention(q, q, q, WINDOW, score_mod=mod)


def test_a_slice_by_a_position_is_refused():
    q, table = torch.randn(SHAPE), torch.ones(99)
    message = "must not slice" if versions.HAS_INDEXING_IN_MODES else "calls __index__"
    with pytest.raises(ValueError, match=message):
        ps.attention(q, q, q, WINDOW, score_mod=lambda s, b, h, i, j: s * table[i : i + 2].sum())


def test_positions_need_an_offset_if_the_lengths_differ():
    q, k = torch.randn(1, 1, 2, 4), torch.randn(1, 1, 5, 4)
    ps.attention(q, k, k, P.full(), score_mod=lambda s, b, h, i, j: s.sin())
    with pytest.raises(ValueError, match="q_offset is needed"):
        ps.attention(q, k, k, P.full(), score_mod=lambda s, b, h, i, j: s + i)
