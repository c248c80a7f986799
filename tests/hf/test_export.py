"""`torch.export` of whole models, run on other sizes and paddings than the example's."""

import contextlib

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import SINKS, assert_close, build, packed, padded

ROWS_AND_TAIL = {
    "pattern": SINKS | P.strided(2),
    "select": ps.TopK(16, (2, 4), 1, 1),
    "dense_tail": 3,
}


def inputs(starts, length):
    batch = padded(starts, length)
    batch["attention_mask"][0, 1:3] = batch["attention_mask"][1, -1:] = 0
    return batch["input_ids"], batch["attention_mask"]


@pytest.mark.parametrize(
    "setting, keeps_kernels", [(ROWS_AND_TAIL, False), ({"pattern": SINKS, "dense_tail": 3}, True)]
)
def test_a_decoder_exports_with_dynamic_sizes(setting, keeps_kernels):
    model, _ = build("llama", use_cache=False, num_hidden_layers=1, **setting)
    sizes = {0: torch.export.Dim("batch")}
    if keeps_kernels:
        sizes[1] = torch.export.Dim("length", max=4096)
    with ps.keep_kernels() if keeps_kernels else contextlib.nullcontext():
        program = torch.export.export(model, inputs((0, 0), 24), dynamic_shapes=(sizes, sizes))
    for length in (37, 2) if keeps_kernels else (24,):
        ids, kept = inputs((0, 1, length // 2), length)
        assert_close(
            program.module()(ids, kept).logits[kept == 1], model(ids, kept).logits[kept == 1]
        )


def test_a_program_that_cannot_part_documents_says_so():
    model, _ = build("llama", SINKS, use_cache=False, num_hidden_layers=1)
    single, several = packed([[12]])[0], packed([[5, 7]])[0]
    with ps.keep_kernels():
        program = torch.export.export(model, (), single).module()
    assert_close(program(**single).logits, model(**single).logits)
    with pytest.raises(RuntimeError, match="cannot take packed documents"):
        program(**several)
