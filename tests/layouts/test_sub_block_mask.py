"""data/mask-vectors.jsonl holds 200 outputs of bsCreateMaskTensor from PopLibs 3.4."""

import json
from pathlib import Path

import pytest
import torch

import popsparse_py as ps
from popsparse_py import SubBlockMask

VECTORS = Path(__file__).parents[1] / "data" / "mask-vectors.jsonl"
CASES = [json.loads(line) for line in VECTORS.read_text().splitlines()]


def digits(strings):
    return [[int(digit) for digit in string] for string in strings]


@pytest.mark.parametrize("case", CASES)
def test_matches_poplibs(case):
    sparsity, mask = torch.tensor(digits(case["sparsity"])), SubBlockMask[case["mask"].upper()]
    stacked = sparsity.unflatten(0, (case["groups"], -1))
    if "error" in case:
        error = case["error"]
        words = r"block {} at \[{}, {}\].* {} ".format(
            error["index"], *error["block"], error["side"]
        )
        with pytest.raises(ValueError, match=words):
            ps.create_mask_tensor(sparsity, case["block"], mask, case["groups"])
        with pytest.raises(ValueError, match=words):
            ps.Layout.from_block_mask(stacked, case["block"], mask)
        return
    result = ps.create_mask_tensor(sparsity, case["block"], mask, case["groups"])
    assert result.tiles.shape[1:] == tuple(case["block"])
    assert result.tiles.flatten(1).tolist() == digits(case["tiles"])
    assert result.tile_index.tolist() == case["tile_index"]
    assert result.diag_blocks.tolist() == case["diag_blocks"]
    assert result.empty_rows.nonzero().flatten().tolist() == case["empty_rows"]

    stored = (
        stacked.bool().repeat_interleave(case["block"][0], 1).repeat_interleave(case["block"][1], 2)
    )
    kept = stored.tril() if mask is SubBlockMask.ZERO_UPPER_TRIANGLE else stored.triu()
    assert torch.equal(result.empty_rows, (stored.any(2) & ~kept.any(2)).flatten())
    assert ps.Layout.from_block_mask(stacked, case["block"], mask) == ps.Layout.from_dense_mask(
        kept, case["block"]
    )


def test_empty_rows_differ_from_poplibs_in_77_cases():
    assert len(CASES) == 200
    assert sum(case.get("empty_rows") != case.get("poplibs_empty_rows") for case in CASES) == 77


def test_values_and_dtype():
    result = ps.create_mask_tensor(
        [[1]], 2, SubBlockMask.ZERO_UPPER_TRIANGLE, 1, -float("inf"), 0, torch.float16
    )
    assert result.tiles.dtype == torch.float16
    assert result.tiles.tolist() == [[[0, -float("inf")], [0, 0]]]


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (([[1]], 2, SubBlockMask.NONE), ValueError, "NONE"),
        (([[1]], 2, "upper"), TypeError, "SubBlockMask"),
        (([[1]], 0, SubBlockMask.ZERO_UPPER_TRIANGLE), ValueError, "block"),
        (([[1]] * 3, 2, SubBlockMask.ZERO_UPPER_TRIANGLE, 2), ValueError, "divide the 3 rows"),
        (([[1]], 2, SubBlockMask.ZERO_UPPER_TRIANGLE, 0), ValueError, "groups"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        ps.create_mask_tensor(*arguments)


@pytest.mark.parametrize("value, dtype", [(1e300, torch.float32), (-1e9, torch.float16)])
def test_a_finite_value_never_becomes_infinite(value, dtype):
    def masked(value):
        upper = ps.SubBlockMask.ZERO_UPPER_TRIANGLE
        return ps.create_mask_tensor([[1]], 2, upper, masked_value=value, dtype=dtype).tiles[
            0, 0, 1
        ]

    with pytest.raises(ValueError, match="masked_value must be one number that"):
        masked(value)
    assert masked(-float("inf")) == -float("inf") and masked(0.1) == torch.tensor(0.1, dtype=dtype)
