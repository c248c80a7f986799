import pytest
import torch

import popsparse_py as ps
from popsparse_py import interop
from popsparse_py import patterns as P

from support import dense

flex = pytest.importorskip("torch.nn.attention.flex_attention", reason="needs FlexAttention")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

DOCUMENT = torch.tensor([0] * 20 + [1] * 7 + [2] * 26)
MODS = {
    "causal": lambda b, h, i, j: j <= i,
    "window by head": lambda b, h, i, j: (i - j).abs() < 3 + 15 * h,
    "documents": lambda b, h, i, j: DOCUMENT[i] == DOCUMENT[j],  # fails past the ragged edge
    "nothing": lambda b, h, i, j: i < 0,
    "everything": flex.noop_mask,
}


@pytest.mark.parametrize("name", MODS)
@pytest.mark.parametrize("heads, block", [(None, 16), (3, (8, 32))])
def test_from_flex_is_exact(name, heads, block):
    sizes = (None, heads, 41, 53, "cpu")
    layout = interop.from_flex(flex.create_block_mask(MODS[name], *sizes, BLOCK_SIZE=block))
    expected = flex.create_mask(MODS[name], *sizes)[0]
    assert layout == ps.Layout.from_dense_mask(expected if heads else expected[0], block)


def test_only_listed_blocks_count_and_full_ones_ignore_the_function():
    counts = torch.tensor([1, 1], dtype=torch.int32)
    partial, full = torch.tensor([[[0, 1], [1, 0]], [[1, 0], [0, 1]]], dtype=torch.int32)
    mask = flex.BlockMask.from_kv_blocks(
        counts, partial, counts - torch.tensor([0, 1]), full, 2, MODS["causal"]
    )
    kept = interop.from_flex(mask).to_dense_mask().int().tolist()
    assert kept == [[1, 0, 1, 1], [1, 1, 1, 1], [0, 0, 1, 0], [0, 0, 1, 1]]


def test_batches():
    same = flex.create_block_mask(MODS["causal"], 2, None, 20, 20, "cpu", BLOCK_SIZE=8)
    assert interop.from_flex(same) == ps.Layout.from_pattern(P.causal(), (20, 20), 8)
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i + b, 2, None, 20, 20, "cpu", 8)
    with pytest.raises(ValueError, match=r"element 1 .* batch="):
        interop.from_flex(mask)
    assert interop.from_flex(mask, batch=1) == ps.Layout.from_pattern(P.band(-1, 1), (20, 20), 8)


@pytest.mark.parametrize("groups", [(), (2,)])
@pytest.mark.parametrize("block", [None, 8])
def test_to_flex_attends_alike_and_lists_the_right_blocks(groups, block):
    kept = (torch.rand(*groups, 48, 56) < 0.5).tril(20)
    kept[..., 32:, :16] = True
    mask = interop.to_flex(ps.Layout.from_dense_mask(kept, 16), block=block)
    assert interop.from_flex(mask) == ps.Layout.from_dense_mask(kept, block or 16)
    heads = kept.reshape(-1, 48, 56)
    theirs = flex.create_block_mask(
        lambda b, h, i, j: heads[h, i, j], None, len(heads), 48, 56, "cpu", block or 16
    )
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(mask, name), getattr(theirs, name))
    assert torch.equal(
        flex.create_mask(mask.mask_mod, 1, 2, 48, 56, "cpu")[0], kept.expand(2, -1, -1)
    )


def test_flex_attention_runs_on_the_result():
    layout = ps.Layout.from_pattern(P.sliding_window(9) | P.global_tokens(2), (37, 37), 16)
    q, k, v = torch.randn(3, 2, 2, 37, 16)
    out = flex.flex_attention(q, k, v, block_mask=interop.to_flex(layout))
    dense.assert_close(out, dense.attention(q, k, v, layout.to_dense_mask()))


def test_a_long_sequence_is_never_dense():
    layout = ps.Layout.from_pattern(P.block_diagonal(128) | P.documents([200]), (2**17, 2**17), 128)
    assert interop.from_flex(interop.to_flex(layout)) == layout


def test_misuse():
    with pytest.raises(TypeError, match="must be a BlockMask"):
        interop.from_flex(torch.ones(3, 3))
    with pytest.raises(TypeError, match="must be a Layout"):
        interop.to_flex(P.causal())
    with pytest.raises(ValueError, match="pass a larger block"):
        interop.to_flex(ps.Layout.from_indices([0], [0], (10**6, 10**6)))
    for columns, words in [([0, 0], "each block once"), ([0, 2], r"lie in \[0, 2\)")]:
        mask = flex.BlockMask.from_kv_blocks(
            torch.tensor([2]), torch.tensor([columns]), BLOCK_SIZE=4, compute_q_blocks=False
        )
        with pytest.raises(ValueError, match=words):
            interop.from_flex(mask)
