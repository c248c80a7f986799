"""Warns of conversions that probably do more harm than good."""

from __future__ import annotations

import warnings
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ..nn import BlockSparseLinear, _weights
from . import hf_checkpoint
from .report import Report

# A layer that keeps every weight is about to be pruned. It may grow so many times with no warning.
_EXPECTED_GROWTH = 1.5
_NAMED = 5  # layers in one warning: the last, since harm is greatest near a model's output


def lost_outputs(matrix: Tensor, sparse: BlockSparseLinear) -> int:
    """How many rows of `matrix`, `[out, in]`, hold a non-zero that `sparse` keeps none of."""
    layout = sparse.layout
    kept = torch.zeros(_weights.grid(layout.shape, layout.block)[0], layout.block[0], device="cpu")
    kept.index_add_(0, layout.block_indices()[1], sparse.weight.any(-1).cpu().to(kept.dtype))
    return int((matrix.any(-1).cpu() & (kept.flatten()[: len(matrix)] == 0)).sum())


def warn(
    model: nn.Module,
    report: Report,
    replacements: Mapping[Any, BlockSparseLinear],
    lost: Mapping[str, int],
) -> None:
    """One warning for each kind of harm. `lost` has the `lost_outputs` of each converted layer."""
    heads = hf_checkpoint.output_heads(model)
    grown, emptied, converted_heads = [], [], []
    for name in report.converted:
        dense, sizes = model.get_submodule(name), report[name]
        if sizes.bytes_after > sizes.bytes_before * (_EXPECTED_GROWTH if sizes.density == 1 else 1):
            grown.append(
                f"{name!r} grows from {sizes.bytes_before:,} to {sizes.bytes_after:,} bytes"
            )
        if lost[name]:
            emptied.append(
                f"{lost[name]} of {replacements[dense].out_features} outputs of {name!r}"
            )
        if dense in heads:
            converted_heads.append(repr(name))
    _warn("some layers become larger", grown, "use a smaller density or another block")
    _warn("some outputs lose every weight", emptied, "use a greater density or a narrower block")
    _warn(
        "an output head becomes block-sparse, and resize_token_embeddings cannot then read it",
        converted_heads,
        "resize it first",
    )


def _warn(harm: str, layers: list[str], other_remedy: str) -> None:
    if layers:
        more = f", and more of {len(layers)} layers in all" if len(layers) > _NAMED else ""
        warnings.warn(
            f"{harm}: {', '.join(layers[-_NAMED:])}{more}. "
            f"Leave such a layer out with include, or {other_remedy}.",
            stacklevel=4,  # the caller of `sparsify`
        )
