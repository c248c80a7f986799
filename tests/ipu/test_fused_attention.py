"""Which calls the fused op takes, and what it gives where half precision is at its limits."""

from unittest import mock

import pytest
import torch
from ipu.standin import session

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.interface import AttentionOptions
from popsparse_py._backends.ipu import Ipu

from support import dense

FUSED = ["PopsparsePyAttention", "PopsparsePyAttentionGrad"]
LAYOUT = ps.Layout.from_pattern(P.sliding_window(5), (13, 13), 4)


def ops():
    return sorted(found.op for found in session.footprints())


def operands(dtype=torch.float32):
    return [torch.randn(2, heads, 13, depth).to(dtype) for heads, depth in [(4, 6), (2, 6), (2, 3)]]


def check(target, inputs, layout=LAYOUT, **options):
    def with_mask(attend, mask):
        return lambda *qkv, **rest: dense.joined(attend(*qkv, mask, **rest))

    attends = with_mask(ps.attention, layout), with_mask(dense.attention, layout.to_dense_mask())
    return dense.assert_matches(target, *attends, inputs, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "names",
    [
        "",
        "key_mask",
        "segment_ids",
        "softcap return_lse",
        "sinks scale",
        "key_mask segment_ids softcap return_lse",
    ],
)
def test_one_op_and_its_gradient_cover_these_options(standin, dtype, names):
    options = {
        "key_mask": torch.rand(2, 13) < 0.5,
        "segment_ids": (torch.randint(2, (2, 13)), torch.randint(2, (2, 13))),
        "softcap": 1.5,
        "return_lse": True,
        "sinks": torch.randn(4),
        "scale": torch.tensor(0.25),
    }
    check(standin, operands(dtype), **{name: options[name] for name in names.split()})
    assert ops() == FUSED
    assert not session.counters()["infinities in half"]


@pytest.mark.parametrize(
    "options",
    [{"bias": torch.ones(13)}, {"relative_bias": torch.ones(1, 3)}, {"dropout_p": 1.0}],
    ids=lambda options: next(iter(options)),
)
def test_the_other_options_are_composed(standin, options):
    standin.run(lambda *qkv, **rest: ps.attention(*qkv, LAYOUT, **rest), operands(), **options)
    assert ops() == ["PopsparsePyMatMul", "PopsparsePySampled", "PopsparsePySoftmax"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("bound", [None, 3000])
def test_dropout_is_fused_and_its_gradient_repeats_the_mask(standin, dtype, bound):
    q, k, _ = operands(dtype)
    v, upstream = torch.eye(13).repeat(2, 2, 1, 1).to(dtype), torch.randn(2, 4, 13, 13).to(dtype)
    with ps.ipu.limit_temporary_memory(bound):
        out, grads = standin.run(
            lambda *qkv: ps.attention(*qkv, LAYOUT, dropout_p=0.25), [q, k, v], upstream
        )
    assert ops() == FUSED
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    weights = dense.attention(*exact[:2], v.double(), LAYOUT.to_dense_mask())
    assert 0.68 < (out != 0).sum() / (weights != 0).sum() < 0.82
    expected = (weights * (out != 0) / 0.75) @ exact[2].repeat_interleave(2, 1)
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    for ours, theirs in zip([out, *grads], [expected.detach(), *wanted]):
        dense.assert_close(ours, theirs, slack=2)


def test_dropout_treats_every_query_and_key_independently(standin):
    q, v = torch.zeros(2, 2, 64, 1), torch.eye(64).repeat(2, 2, 1, 1)
    out, _ = standin.run(lambda q, v: ps.attention(q, q, v, P.full(), dropout_p=0.5), [q, v])
    signs = (out != 0).flatten(0, 2) * 2.0 - 1
    for lines in (signs, signs.T):  # each sum has a deviation of 1
        agreement = (lines @ lines.T).fill_diagonal_(0) / lines.shape[1] ** 0.5
        assert agreement.abs().max() < 5.5 and 0.9 < agreement.std() < 1.1


def test_dropout_is_off_where_popart_turns_its_own_off(standin):
    def attend(*qkv):
        with mock.patch("torch.nn.functional.dropout", lambda x, p: x):
            return ps.attention(*qkv, LAYOUT, dropout_p=0.5)

    mask = LAYOUT.to_dense_mask()
    dense.assert_matches(standin, attend, lambda *qkv: dense.attention(*qkv, mask), operands())


@pytest.mark.parametrize("block", [(1, 1), (1, 2), (3, 3), (2, 8), (20, 20)])
def test_a_selection_is_fused(standin, block):
    rows, count = (-(-13 // side) for side in block)
    indices = torch.randint(-1, count + 1, (2, 2, rows, 3))
    listed = (indices[..., None] == torch.arange(13) // block[1]).any(3)
    mask = listed.repeat_interleave(2, 1)[:, :, torch.arange(13) // block[0]]

    def attend(*qkv, indices):
        return ps.attention(*qkv, LAYOUT, select=ps.Selection(indices, block))

    def reference(*qkv, indices):
        return dense.attention(*qkv, mask & LAYOUT.to_dense_mask())

    dense.assert_matches(standin, attend, reference, operands(), indices=indices)
    assert ops() == FUSED


IS_LATE = torch.arange(13) >= 6
APART = {
    "layout": (ps.Layout.from_dense_mask(IS_LATE[:, None] == IS_LATE, 4), {}),
    "segments": (P.full(), {"segment_ids": IS_LATE.long().repeat(2, 1), "softcap": 2}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("operand, value", [(1, "nan"), (2, "nan"), (1, "inf"), (2, "-inf")])
@pytest.mark.parametrize("mask, options", APART.values(), ids=APART)
def test_a_nan_reaches_only_the_rows_that_attend_to_it(
    standin, mask, options, operand, value, dtype
):
    def run():
        out, (grad_q, *_) = standin.run(
            lambda *qkv, **rest: ps.attention(*qkv, mask, **rest), inputs, upstream, **options
        )
        return out, grad_q

    inputs, upstream = operands(dtype), torch.randn(2, 4, 13, 3).to(dtype)
    clean = run()
    inputs[operand][:, :, 7, 1] = float(value)
    for found, expected in zip(run(), clean):
        assert torch.equal(found[:, :, :6], expected[:, :, :6])
        assert found[:, :, 6:].isnan().all()


def test_a_nan_that_no_row_attends_to_changes_no_gradient(target):
    mask = LAYOUT.to_dense_mask() & ~IS_LATE
    layout = ps.Layout.from_dense_mask(mask, 4)

    def attend(q, k, v, late):
        return ps.attention(q, *(x.masked_fill(late, float("nan")) for x in (k, v)), layout)

    dense.assert_matches(
        target,
        attend,
        lambda *x, late: dense.attention(*x, mask),
        operands(),
        late=IS_LATE[:, None],
    )


def test_rows_that_see_nothing_give_zeros_in_half(target):
    mask = LAYOUT.to_dense_mask().clone()
    mask[4:9] = False  # a block row with no block, and a row within a block
    key_mask = torch.tensor([[False], [True]]).repeat(1, 13)
    key_mask[1, :2] = False
    q, k, v = operands(torch.float16)
    k, v = (x.masked_fill(~key_mask[:, None, :, None], float("nan")) for x in (k, v))
    layout = ps.Layout.from_dense_mask(mask, 4)
    both, (grad_q, *_) = check(target, [q, k, v], layout, key_mask=key_mask, return_lse=True)
    empty = ~(mask & key_mask[:, None]).any(-1)[:, None].expand(2, 4, 13)
    assert empty[0].all() and empty[1, 0].sum() == 7
    assert both[empty].float().unique(dim=0).tolist() == [[0, 0, 0, -1]]  # `joined` has -1 for -inf
    assert not grad_q[empty].any()


def test_scores_may_be_beyond_the_range_of_half(standin):
    q, k, v = operands(torch.float16)
    q, k = q * 400, k * 400
    assert (q[:, ::2].float() @ k.float().mT).abs().max() * 6**-0.5 > 65504
    check(standin, [q, k, v])
    assert not session.counters()["infinities in half"]


def test_a_loss_may_use_lse_alone(target):
    def with_mask(attend, mask):
        return lambda q, k: attend(q, k, k, mask, return_lse=True)[1]

    attends = with_mask(ps.attention, LAYOUT), with_mask(dense.attention, LAYOUT.to_dense_mask())
    dense.assert_matches(target, *attends, operands()[:2])


USES = {
    "lse in a comparison": lambda out, lse: out.masked_fill(lse[..., None] < 1, 0),
    "lse detached": lambda out, lse: out * lse.detach()[..., None],
    "out detached": lambda out, lse: out.detach() * lse[..., None],
}


@pytest.mark.parametrize("use", USES)
def test_one_result_may_reach_the_loss_without_a_gradient(target, use):
    def with_mask(attend, mask):
        return lambda q, k: USES[use](*attend(q, k, k, mask, return_lse=True))

    attends = with_mask(ps.attention, LAYOUT), with_mask(dense.attention, LAYOUT.to_dense_mask())
    dense.assert_matches(target, *attends, operands()[:2])


def bare_op(q, k, v):
    """Its results are not tied to each other."""
    options = AttentionOptions(scale=6**-0.5, returns_lse=True)
    with mock.patch("popsparse_py._backends.ipu.ops._tied", lambda x, other: x):
        out, _, lse = Ipu().attention(q, k, v, LAYOUT._index, options)
    return out, lse


@pytest.mark.parametrize("use", USES)
def test_the_bare_op_would_then_lose_its_gradients(standin, use):
    with pytest.raises(session.Error, match="PopART drops an op's gradients"):
        standin.run(lambda *qkv: USES[use](*bare_op(*qkv)), operands(), torch.ones(2, 4, 13, 3))


def test_the_gradient_op_can_do_without_the_gradient_of_out(target):
    dense.assert_matches(
        target,
        lambda q, k: bare_op(q, k, k)[1],
        lambda q, k: dense.attention(q, k, k, LAYOUT.to_dense_mask(), return_lse=True)[1],
        operands()[:2],
    )


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_numbers_that_print_alike_share_no_body(standin, name):
    def with_mask(attend, mask):
        def call(q, k, v):
            first, second = (attend(q, k, v, mask, **{name: x}) for x in (1e-7, 2e-7))
            return first + second

        return call

    attends = with_mask(ps.attention, LAYOUT), with_mask(dense.attention, LAYOUT.to_dense_mask())
    dense.assert_matches(standin, *attends, operands())
    assert ops() == sorted(2 * FUSED)
