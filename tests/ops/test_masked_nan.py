"""A masked NaN or infinity has no effect, and one that is attended to still shows."""

import contextlib
import math

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.portable import non_finite
from popsparse_py._compat import versions

from support import dense

LENGTH, FIRST_BAD = 100, 37
IS_BAD = torch.arange(LENGTH) >= FIRST_BAD
SAME_SIDE = IS_BAD[:, None] == IS_BAD
SEGMENTS = IS_BAD.long().expand(2, -1)
DOCUMENTS = P.documents([FIRST_BAD, LENGTH - FIRST_BAD])
BIAS = torch.zeros(LENGTH, LENGTH).masked_fill(~SAME_SIDE, -math.inf)


def every_block(height, width):
    indices = torch.arange(-(-LENGTH // width)).expand(1, 1, -(-LENGTH // height), -1)
    return ps.Selection(indices, (height, width))


# Each keeps the clean positions and the others apart. Together they reach every CPU schedule.
APART = {
    "pattern": (DOCUMENTS, {}),
    "elements": (ps.Layout.from_dense_mask(SAME_SIDE, 1), {}),
    "segments": (P.causal(), {"segment_ids": SEGMENTS}),
    "all options": (
        P.full(),
        {"segment_ids": SEGMENTS, "softcap": 3, "sinks": torch.ones(4), "dropout_p": 0.25},
    ),
    "bias": (P.full(), {"bias": BIAS}),
    "bias with a gradient": (P.full(), {"bias": BIAS.clone().requires_grad_()}),
    "low selected blocks": (DOCUMENTS, {"select": every_block(1, 16)}),
    "tall selected blocks": (P.full(), {"select": every_block(64, 16), "segment_ids": SEGMENTS}),
}


@pytest.fixture(params=["cpu", "portable", "chunked", "branch-free"])
def backend(request, monkeypatch, set_chunk_elements):
    """The last takes the path of a GPU or a trace, where no result can be read."""
    if request.param == "chunked":
        set_chunk_elements(attention=2**18)
    if request.param == "branch-free":
        monkeypatch.setattr(non_finite, "can_branch", lambda x: False)
    with ps.use_backend("cpu" if request.param == "cpu" else "portable"):
        yield request.param


def operands(dtype=torch.float32):
    """`q`, `k`, `v` and the gradient of the output."""
    return [torch.randn(2, heads, LENGTH, 16).to(dtype) for heads in (4, 2, 2, 4)]


def run(q, k, v, grad, mask, attention=ps.attention, **options):
    """`out`, `lse` and the gradients of `q`, `k` and `v`."""
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*inputs, mask, return_lse=True, **options)
    grads = torch.autograd.grad([out, lse], inputs, [grad, grad[..., 0].to(lse.dtype)])
    return out.detach(), lse.detach(), *grads


def spoilt(x, value=math.nan):
    return x.masked_fill(IS_BAD[:, None], value)


def assert_clean_rows_match(found, expected):
    for ours, wanted in zip(found, expected):
        dense.assert_close(ours[:, :, :FIRST_BAD], wanted[:, :, :FIRST_BAD], slack=2)


@pytest.mark.parametrize("mask, options", APART.values(), ids=APART)
def test_nothing_passes_from_one_document_to_another(backend, mask, options):
    clean = operands()
    expected = run(*clean, mask, **options)
    for n, value in enumerate([math.nan, math.inf, math.nan, -math.inf]):
        found = run(*clean[:n], spoilt(clean[n], value), *clean[n + 1 :], mask, **options)
        assert_clean_rows_match(found, expected)
        # Dropout may spare a row or a key, and the values' gradient does not depend on them.
        shown = found[:1] * (n < 3) + found[2 : 4 if n == 2 else 5]
        assert all(x[:, :, FIRST_BAD:].isfinite().all(-1).float().mean() < 0.05 for x in shown)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_dtype(backend, dtype):
    clean = operands(dtype)
    found = run(*map(spoilt, clean), P.full(), segment_ids=SEGMENTS)
    assert_clean_rows_match(found, run(*clean, P.full(), segment_ids=SEGMENTS))
    assert all(x[:, :, FIRST_BAD:].isnan().all() for x in found)


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_the_unused_slots_of_a_kv_cache_may_hold_anything(backend, queries):
    q, k, v, grad = operands()
    q, grad, start = q[:, :, :queries], grad[:, :, :queries], FIRST_BAD - queries
    future = torch.tensor([[0.0, 0, -math.inf]])
    for mask, options in [
        (P.causal(), {}),
        (P.full(), {"key_mask": ~IS_BAD.expand(2, -1)}),
        (P.full(), {"relative_bias": future}),
        (P.causal(), {"select": ps.Selection(torch.tensor([[[[0, 2]]]]), (queries, 16))}),
    ]:
        expected = run(q, k, v, grad, mask, q_offset=start, **options)
        cache = spoilt(k), spoilt(v, math.inf)
        found = run(q, *cache, grad, mask, q_offset=start, **options)
        step = ps.attention(q, *cache, mask, q_offset=start, **options)
        for ours, wanted in zip((step, *found), (expected[0], *expected)):
            dense.assert_close(ours, wanted, slack=2)


def test_padding_that_the_loss_ignores_gives_no_gradient(backend):
    q, k, v, grad = operands()
    grad = spoilt(grad, 0)
    found = run(*map(spoilt, (q, k, v)), grad, P.causal())
    for ours, wanted in zip(found[2:], run(q, k, v, grad, P.causal())[2:]):
        dense.assert_close(ours, wanted, slack=2)


def test_a_query_with_no_key_passes_nothing_on(backend):
    q, k, v, grad = operands()
    mask = P.documents([FIRST_BAD])
    expected = run(q, k, v, grad, mask)
    for found in run(spoilt(q), k, v, grad, mask), run(q, k, v, spoilt(grad), mask):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("queries", [5, LENGTH])
def test_one_nan_reaches_just_the_rows_that_attend_to_it(backend, queries):
    q, k, v, _ = operands()
    v[1, 0, 97, 3] = k[0, 1, 98, 0] = math.nan
    q, start = q[:, :, -queries:], LENGTH - queries
    out = ps.attention(q, k, v, P.sliding_window(2), q_offset=start)
    expected = torch.zeros(2, 4, LENGTH, 16, dtype=torch.bool)
    expected[0, 2:, 98:] = True
    expected[1, :2, 97:99, slice(None) if backend == "branch-free" else 3] = True
    assert torch.equal(out.isnan(), expected[:, :, start:])


def test_huge_keys_and_values_under_a_key_mask_leave_the_gradients_finite(backend):
    q, k, v, grad = operands()
    options = {"key_mask": ~IS_BAD.expand(2, -1), "softcap": 3}
    huge = [torch.where(IS_BAD[:, None], torch.tensor([3e38, -3e38] * 8), x) for x in (k, v)]
    assert_clean_rows_match(
        run(q, *huge, grad, P.full(), **options), run(q, k, v, grad, P.full(), **options)
    )


def test_merged_parts(backend):
    def merged(q, k, v, mask, **options):
        halves = (torch.arange(LENGTH) % 2 == n for n in (0, 1))
        parts = [ps.attention(q, k, v, mask, key_mask=x.expand(2, -1), **options) for x in halves]
        return ps.merge_attention(*zip(*parts))

    clean = operands()
    assert_clean_rows_match(run(*map(spoilt, clean), DOCUMENTS, merged), run(*clean, DOCUMENTS))


def test_merging_ignores_nan_in_a_part_s_empty_row():
    outs = torch.tensor([[[math.nan]], [[2.0]]], requires_grad=True)
    lses = torch.tensor([[-math.inf], [0.5]], requires_grad=True)
    out, lse = ps.merge_attention(outs, lses)
    assert (out.item(), lse.item()) == (2, 0.5)
    for grad in torch.autograd.grad(out.sum() + lse.sum(), (outs, lses)):
        assert grad.flatten().tolist() == [0, 1]


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
@pytest.mark.parametrize("how", ["cpu", "portable", "vmap", "export"])
def test_compiled_transformed_and_exported(how):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return ps.attention(q, k, v, DOCUMENTS, return_lse=True)

    clean, model, context = operands(), Model(), contextlib.nullcontext()
    given = list(map(spoilt, clean))
    if how == "export":  # which has no backward pass of ours, to look at `grad_output`
        model, given[3] = torch.export.export(model, tuple(clean[:3])).module(), clean[3]
    elif how == "vmap":
        model = lambda *x: [y[0] for y in torch.vmap(Model())(*[y[None] for y in x])]  # noqa: E731
    else:
        model, context = torch.compile(model, backend="eager", fullgraph=True), ps.use_backend(how)
    with context:
        found = run(*given, None, lambda q, k, v, *_, **__: model(q, k, v))
    assert_clean_rows_match(found, run(*clean, DOCUMENTS))
    assert found[0][:, :, FIRST_BAD:].isnan().all()


@pytest.mark.parametrize("name", ["cpu", "portable"])
@pytest.mark.parametrize("block, columns", [(16, 3), (16, 40), ((1, 8), 40), ((80, 6), 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sddmm_softmax_and_spmm(name, block, columns, dtype):
    def three_steps(q, k, v, grad):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = ps.masked_matmul(inputs[0], inputs[1].mT, layout).softmax() @ inputs[2]
        return out, *torch.autograd.grad(out, inputs, grad)

    layout = ps.Layout.from_pattern(DOCUMENTS & P.band(70, 9), (LENGTH, LENGTH), block)
    clean = (torch.randn(4, 1, 1, LENGTH, columns) / 2).to(dtype)
    with ps.use_backend(name):
        found = three_steps(*map(spoilt, clean))
        assert_clean_rows_match(found, three_steps(*clean))
    assert all(x[:, :, FIRST_BAD:].isnan().all() for x in found)
