"""The op library as C++ and PopART programs meet it, without the checks of our Python."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch
from ipu.standin import poptorch, sdk, session
from ipu.standin.session import Error

import popsparse_py as ps

HERE = Path(__file__).parent


def run_program(lines):
    program = sdk.build_with_ops(HERE / "poplar_program.cpp")
    with sdk.enabled():
        printed = subprocess.check_output([program], input="\n".join(lines), text=True)
    assert len(printed.splitlines()) == len(lines)
    return map(json.loads, printed.splitlines())


def triangle_of(case):
    return ps.SubBlockMask[case["mask"].upper()]


def line_of(case):
    rows = case["sparsity"]
    numbers = *case["block"], len(rows), len(rows[0]), case["groups"], triangle_of(case).value
    return " ".join([*map(str, numbers), "".join(rows)])


def test_a_plain_poplar_program_matches_the_poplibs_vectors(standin):
    text = (HERE.parent / "data" / "mask-vectors.jsonl").read_text()
    cases = [json.loads(line) for line in text.splitlines()]
    for case, result in zip(cases, run_program([line_of(case) for case in cases])):
        if "error" in case:
            assert (
                "block {index} at {block}, which is wholly {side}".format(**case["error"]) in result
            )
            continue
        constants, diag_blocks, mask_blocks, empty_rows, (kept, sums, attended, grad_v) = result
        tiles = [[5 if bit == "1" else -3 for bit in tile] for tile in case["tiles"]]
        assert (constants, diag_blocks) == (len(tiles), case["diag_blocks"])
        assert mask_blocks == [tiles[n] for n in case["tile_index"]]
        assert [row for row, empty in enumerate(empty_rows) if empty] == case["empty_rows"]

        stored = torch.tensor([list(map(int, row)) for row in case["sparsity"]])
        stored = stored.view(case["groups"], -1, stored.shape[1])
        layout = ps.Layout.from_block_mask(stored, case["block"], triangle_of(case))
        assert kept == layout.to_dense_mask().sum(-1).flatten().tolist()
        assert sums == pytest.approx([min(count, 1) for count in kept], abs=1e-4)
        assert attended == pytest.approx(sums, abs=1e-4)
        mask = layout.to_dense_mask()
        weights = mask / mask.sum(-1, keepdim=True).clamp_min(1)
        assert grad_v == pytest.approx(weights.sum(-2).flatten().tolist(), abs=1e-4)


def test_a_bad_block_mask_throws(standin):
    faults = {
        "2 2 2 2 1 0 1001": "must name a triangle",
        "2 2 2 2 1 1 100": "sparsity must have shape [4]",
        "2 2 3 1 2 1 111": "groups must divide",
        "0 2 1 1 1 1 1": "a side must have",
        "4294967296 2 1 1 1 1 1": "a side must have",
    }
    for words, message in zip(faults.values(), run_program(list(faults))):
        assert words in message


WORDS = ps.Layout.from_pattern(ps.patterns.causal(), (4, 4), 2).to_tensor().tolist()


def multiply(standin, values, dense, words=WORDS):
    def call(values, dense):
        ps.ipu.load()
        attributes = {"layout": words, "digest": "any"}
        arguments = [values, dense], "PopsparsePyMatMul", "ai.graphcore", 1, [dense], attributes
        return poptorch.custom_op(*arguments)[0]

    return standin.run(call, [values, dense])[0]


def test_only_the_layout_and_digest_are_required(standin):
    out = multiply(standin, torch.ones(1, 3, 2, 2), torch.ones(1, 1, 4, 1))
    assert out.flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "position, value, words",
    [
        (0, 2, "no header of version 1"),
        (3, 0, "empty or negative size"),
        (7, 2**31 - 1, "its length"),
        (10, 4, "row offsets"),
        (12, 2, "a column is out of range"),
        (15, 1, "a tile id is out of range"),
    ],
)
def test_a_corrupt_layout_attribute_throws(standin, position, value, words):
    corrupt = [*WORDS[:position], value, *WORDS[position + 1 :]]
    with pytest.raises(Error, match=words):
        multiply(standin, torch.ones(1, 3, 2, 2), torch.ones(1, 1, 4, 1), corrupt)


@pytest.mark.parametrize(
    "values, dense, words",
    [
        (torch.ones(1, 4, 2, 2), torch.ones(1, 1, 4, 1), r"values must have shape \[1, 3, 2, 2\]"),
        (torch.ones(1, 3, 2, 2), torch.ones(2, 1, 4, 1), r"dense must have shape \[1, 1, 4, 1\]"),
        (torch.ones(1, 3, 2, 2), torch.ones(4, 1), "dense must have four dimensions"),
        (torch.ones(1, 3, 2, 2), torch.ones(1, 1, 4, 1).half(), "all FLOAT16 or all FLOAT"),
    ],
)
def test_setup_refuses_operands_that_do_not_fit(standin, values, dense, words):
    with pytest.raises(Error, match=words):
        multiply(standin, values, dense)


def attend(standin, *inputs, **attributes):
    def call(*inputs):
        ps.ipu.load()
        examples = [inputs[0], inputs[0].new_zeros(*inputs[0].shape[:3], 2)]
        identity = "PopsparsePyAttention", "ai.graphcore", 1
        given = {"layout": WORDS, "digest": "any", **attributes}
        return torch.cat(poptorch.custom_op(inputs, *identity, examples, given), 3)

    return standin.run(call, inputs)[0]


X = torch.ones(1, 2, 4, 1)
KEPT, IDS = torch.ones(1, 4).bool(), torch.ones(1, 4).int()


def test_attention_gives_each_rows_peak_and_the_logarithm_of_its_sum(standin):
    out = attend(standin, X, 3 * X, 5 * X, __available_memory=0.5, __partials_type="Half")
    expected = [[5, 3, math.log(keys)] for keys in (1, 2, 3, 4)]
    torch.testing.assert_close(out[0, 1], torch.tensor(expected))
    assert {"availableMemoryProportion=0.500000", "partialsType=half"} <= set(session.counters())


@pytest.mark.parametrize(
    "inputs, attributes, words",
    [
        ((X[:, :1], X, X), {}, "the heads of k must divide"),
        ((X, X, X[:, :, :3]), {}, r"v must have shape \[1, 2, 4, 1\]"),
        ((X, X, X.half()), {}, "all FLOAT16 or all FLOAT"),
        ((X, X, X, IDS), {}, "keyMask must be bool"),
        ((X, X, X, KEPT[:, :3]), {}, r"keyMask must have shape \[1, 4\]"),
        ((X, X, X, KEPT, IDS), {}, "querySegments must be int"),
        ((X, X, X, KEPT, IDS, IDS, IDS), {}, "at most three masks"),
        ((X, X, X), {"softcap": -1.0}, "softcap must be 0, or positive"),
        ((X, X, X), {"dropout": 0.5}, "lacks its selection or its seed"),
        ((X, X, X, IDS), {"dropout": 0.5}, r"seed must have shape \[2\]"),
        ((X, X, X, IDS[0, :2]), {"dropout": 1.0}, "dropout must be from 0 to 0.999"),
        ((X, X, X, X[:, :1].int()), {"selection_width": 2}, "selection must have shape"),
        ((X, X, X, X.int()), {"selection_width": 5}, "selectionWidth must be from 1"),
    ],
)
def test_attention_refuses_what_does_not_fit(standin, inputs, attributes, words):
    with pytest.raises(Error, match=words):
        attend(standin, *inputs, **attributes)
