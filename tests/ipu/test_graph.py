"""The size of the graphs that the ops build, and what outlining may share."""

import pytest
import torch
from ipu.standin import session

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.ipu import Ipu
from popsparse_py._backends.ipu import build as _build

from support import dense

BLOCK = 2
PATTERNS = {
    "window": lambda length: P.sliding_window(8 * BLOCK),
    "causal": lambda length: P.causal(),
    "bigbird": lambda length: P.bigbird(length, BLOCK),
}


def layout_of(name, block_rows):
    length = block_rows * BLOCK
    return ps.Layout.from_pattern(PATTERNS[name](length), (length, length), BLOCK)


def train_attention(standin, layout, batch=1, depth=1, fused=False):
    torch.manual_seed(0)
    *qkv, upstream = torch.randn(4, batch, 1, layout.shape[0], depth)
    bias = None if fused else torch.zeros(1)
    out, grads = standin.run(
        lambda *qkv, bias: ps.attention(*qkv, layout, bias=bias), qkv, upstream, bias=bias
    )
    return [out, *grads], session.counters()


def calls_when_short_and_long(standin, monkeypatch, name, fused):
    """On few tiles, for which even the shorter is too much work to pad to one length."""
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    # BigBird's random columns need their third bucket only from about 256 block rows on.
    layouts = [layout_of(name, rows) for rows in ((256, 1024) if name == "bigbird" else (32, 256))]
    with session.building_only():
        return [train_attention(standin, layout, fused=fused)[1] for layout in layouts]


@pytest.mark.parametrize("name", PATTERNS)
def test_calls_do_not_grow_with_the_length(standin, monkeypatch, name):
    short, long = calls_when_short_and_long(standin, monkeypatch, name, False)
    # Six products, and three reductions, of at most four buckets each.
    assert 6 <= long["matMulGrouped"] <= short["matMulGrouped"] <= 24
    assert 3 <= long["reduce"] <= short["reduce"] <= 12


@pytest.mark.parametrize("name", PATTERNS)
def test_calls_of_the_fused_op_do_not_grow_with_the_length(standin, monkeypatch, name):
    short, long = calls_when_short_and_long(standin, monkeypatch, name, True)
    # Two products forward, three for the rows' gradients and four for the columns'.
    assert 9 <= long["matMulGrouped"] <= short["matMulGrouped"] <= 36


def count_for_product(standin, layout, operation):
    def multiply(values, x, left):
        if operation == "sampled":
            return ps.masked_matmul(left, x.mT, layout).values
        sparse = ps.BlockSparseTensor(values, layout)
        return (sparse if operation == "rows" else sparse.mT) @ x

    values = torch.randn(layout.num_blocks, *layout.block)
    with ps.ipu.limit_temporary_memory(2**30):
        standin.run(multiply, [values, *(torch.randn(n, 1) for n in layout.shape[::-1])])
    return session.counters()


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("block_rows", [33, 200])
@pytest.mark.parametrize("operation", ["sampled", "rows", "columns"])
def test_padding_adds_at_most_half_to_the_multiply_adds(
    standin, monkeypatch, name, block_rows, operation
):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")  # for which this is much work
    layout = layout_of(name, block_rows)
    needed = layout.num_blocks * BLOCK**2
    assert needed <= count_for_product(standin, layout, operation)["multiply-adds"] <= 1.5 * needed


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("operation", ["sampled", "rows", "columns"])
def test_on_a_whole_ipu_padding_adds_at_most_half_or_eight_blocks_a_tile(standin, name, operation):
    layout = layout_of(name, 400)
    blocks = count_for_product(standin, layout, operation)["multiply-adds"] / BLOCK**2
    assert 0 <= blocks - layout.num_blocks <= max(layout.num_blocks / 2, 8 * 1472)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("block_rows", [3, 10, 33])
@pytest.mark.parametrize("operation", ["sampled", "rows", "columns"])
def test_little_work_takes_one_product(standin, name, block_rows, operation):
    assert count_for_product(standin, layout_of(name, block_rows), operation)["matMulGrouped"] == 1


def test_rows_of_every_length_still_take_four_products(standin, monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    lengths = torch.tensor([1, 2, 4, 8, 16, 32, 64, 128]).repeat_interleave(
        2 ** torch.arange(8).flip(0)
    )
    layout = ps.Layout.from_dense_mask(torch.arange(128) < lengths[:, None], 1)
    assert count_for_product(standin, layout, "rows")["matMulGrouped"] == 4
    sampled = count_for_product(standin, layout, "sampled")  # which can split its rows
    assert sampled["matMulGrouped"] <= 4 and sampled["multiply-adds"] <= 1.5 * layout.num_blocks


@pytest.mark.parametrize("max_bytes, fused", [(3000, False), (30_000, False), (10_000, True)])
def test_the_memory_bound_holds_in_both_directions(standin, monkeypatch, max_bytes, fused):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")

    def train():
        results = train_attention(standin, layout_of("causal", 24), 3, 8, fused)
        return *results, session.footprints()

    whole, unbounded, large = train()
    with ps.ipu.limit_temporary_memory(max_bytes):
        split, bounded, small = train()
        with ps.ipu.limit_temporary_memory(None):
            assert train()[1:] == (unbounded, large)
    for before, after in zip(large, small):
        assert after.temporaries <= min(before.temporaries, 2 * max_bytes / 4)
    # Passes share their code, and so their shape: the last one may be padded.
    assert bounded["matMulGrouped"] <= unbounded["matMulGrouped"]
    assert bounded["multiply-adds"] <= 9 / 8 * unbounded["multiply-adds"]
    assert all(map(torch.equal, split, whole))


@pytest.mark.parametrize("max_bytes, error", [(0, ValueError), (1.5, TypeError), ("1M", TypeError)])
def test_a_bad_memory_bound_is_refused(max_bytes, error):
    with pytest.raises(error, match="max_bytes"), ps.ipu.limit_temporary_memory(max_bytes):
        pass


def options_of_products(standin, session_options, bound=None):
    layout = layout_of("causal", 4)

    class Model(torch.nn.Module):
        def forward(self, x):
            return ps.attention(x, x, x, layout) + ps.masked_matmul(x, x.mT, layout) @ x

    with standin.poptorch() as poptorch, ps.ipu.limit_temporary_memory(bound):
        options = poptorch.Options()
        for key, value in session_options.items():
            options._Popart.set(key, value)
        poptorch.inferenceModel(Model(), options)(torch.ones(1, 1, 8, 3))
    counts = session.counters()
    flags = {key: count for key, count in counts.items() if "=" in key}
    assert set(flags.values()) == {counts["matMulGrouped"]}
    return dict(key.split("=") for key in flags)


def test_products_get_poparts_options_and_planning_cache(standin):
    own = {"availableMemoryProportion": "0.4", "enableFastReduce": "true"}
    found = options_of_products(standin, {"matmulOptions": own, "partialsTypeMatMuls": "HALF"})
    assert found == {**own, "partialsType": "half", "cache": "PopART"}


@pytest.mark.parametrize("tenths, proportion", [(None, 0.25), (1, 0.1), (9, 0.6)])
def test_the_planner_is_held_to_the_bound(standin, tenths, proportion):
    found = options_of_products(standin, {}, tenths and tenths * 1472 * 624 * 1024 // 10)
    assert float(found["availableMemoryProportion"]) == proportion
    assert found["partialsType"] == "float"


def test_results_written_in_pieces_are_not_always_live(standin):
    layout = layout_of("causal", 8)
    x = torch.randn(16, 3)
    standin.run(lambda x: (ps.masked_matmul(x, x.mT, layout) * 2).softmax() @ x, [x])
    values = layout.num_blocks * BLOCK * BLOCK
    assert session.counters()["undefined elements"] == 3 * values + x.numel()


def test_the_builder_learns_the_shape_of_each_op(standin):
    layout = layout_of("causal", 4)
    x = torch.randn(8, 3)
    standin.run(lambda x: (ps.masked_matmul(x, x.mT, layout) * 2).softmax() @ x, [x])
    assert session.counters()["inferred shapes"] == len(session.bodies()) == 4


def test_a_pool_of_many_tiles_is_one_constant(standin):
    layout = ps.Layout.from_dense_mask(torch.rand(64, 64) < 0.5, 8)
    standin.run(lambda x: ps.BlockSparseTensor(x, layout).softmax().values, [torch.randn(64, 8, 8)])
    assert len(layout._index.tiles) == 64
    assert session.counters()["bool constants"] == 1


def test_the_gradient_of_a_frozen_operand_is_not_built(standin):
    layout = layout_of("causal", 4)
    values, (x, upstream) = torch.randn(10, 2, 2), torch.randn(2, 8, 3)
    standin.run(lambda x, w: ps.BlockSparseTensor(w, layout) @ x, [x], upstream, w=values)
    assert [key.split(":")[0] for key in session.bodies()] == [
        "ai.graphcore.PopsparsePyMatMul",
        "ai.graphcore.PopsparsePyMatMulGradDense",
    ]


def test_every_op_is_keyed_by_its_layout_and_the_sources(standin):
    layout = layout_of("causal", 4)

    def every_op(x):
        return (ps.masked_matmul(x, x.mT, layout) * 2).softmax() @ x

    standin.run(lambda x: every_op(every_op(x)), [torch.randn(8, 3)], torch.randn(8, 3))
    assert len(session.bodies()) == 10  # four ops and six gradients, each used twice
    for key in session.bodies():
        assert f"digest={layout._index.digest}" in key
        assert f"source_hash={_build._source_hash()}" in key


def test_layouts_that_differ_in_one_masked_element_share_no_body(standin):
    masks = torch.ones(2, 8, 8, dtype=torch.bool)
    masks[0, 1, 2] = masks[1, 2, 1] = False
    first, second = (ps.Layout.from_dense_mask(mask, 8) for mask in masks)
    dense.assert_matches(
        standin,
        lambda w, x: ps.BlockSparseTensor(w, first) @ (ps.BlockSparseTensor(w, second) @ x),
        lambda w, x: (w[0] * masks[0]) @ ((w[0] * masks[1]) @ x),
        [torch.randn(1, 8, 8), torch.randn(8, 8)],
    )


def test_the_four_products_share_no_body(standin):
    layout = layout_of("causal", 4)

    def products(matrix, x):
        return torch.stack([matrix @ x, matrix.mT @ x, x @ matrix, x @ matrix.mT])

    dense.assert_matches(
        standin,
        lambda w, x: products(ps.BlockSparseTensor(w, layout), x),
        lambda w, x: products(dense.to_matrices(w, layout), x),
        [torch.randn(10, 2, 2), torch.randn(8, 8)],
    )


def test_fills_are_exact_and_have_no_gradient(standin):
    layout, fills = layout_of("causal", 2), [0.0, -0.0, 1e-7, 2e-7, -float("inf")]
    values, kept = torch.randn(3, 2, 2), dense.kept_slots(layout)

    def filled(x):
        return torch.stack([Ipu().fill_masked(x, layout._index, fill) for fill in fills])

    out, (grad,) = standin.run(filled, [values], torch.ones(5, 3, 2, 2))
    expected = torch.stack([values.masked_fill(~kept, fill) for fill in fills])
    assert torch.equal(out.view(torch.int32), expected.view(torch.int32))
    assert torch.equal(grad, 5.0 * kept)
