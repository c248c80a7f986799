"""`merge_attention`: combines partial results by their log-sum-exp."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor

from ..._backends.interface import acc_dtype
from ..._backends.ipu.ops import require_elements
from ..._compat.tracing import running_on_ipu
from ..._utils import checks


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into attention over their union.

    Where a part's row is empty, its output is ignored, even if NaN. A row that is empty in every
    part gives zeros, `-inf` and zero gradients.

    Args:
        outs: Each part's output, `[..., Dv]`, from `attention(..., return_lse=True)` without
            `sinks`. The parts may also come stacked in one tensor.
        lses: Each part's log-sum-exp, `[...]`, which is `-inf` for an empty row.

    Returns:
        The pair `(out, lse)`, which can be merged again.

    Examples:
        >>> q, v = torch.zeros(1, 1, 1, 8), torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1)
        >>> k = torch.zeros(1, 1, 3, 8)
        >>> parts = [
        ...     ps.attention(q, k[:, :, keys], v[:, :, keys], P.full(), return_lse=True)
        ...     for keys in (slice(0, 2), slice(2, 3))
        ... ]
        >>> out, lse = ps.merge_attention(*zip(*parts))
        >>> round(out.item(), 4), round(lse.exp().item(), 4)
        (3.0, 3.0)
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"outs and lses must have one length, got {len(outs)} and {len(lses)}")
    if outs[0].dim() == 0 or lses[0].shape != outs[0].shape[:-1]:
        raise ValueError(
            "lses must have the shape of outs without its last dimension, "
            f"got {tuple(lses[0].shape)} and {tuple(outs[0].shape)}"
        )
    checks.same_device("lses", lses[0], "outs", outs[0])
    if running_on_ipu():
        require_elements(outs[0].shape)

    dtype, empty = acc_dtype(torch.promote_types(outs[0].dtype, lses[0].dtype)), -float("inf")
    lses = [lse.to(dtype).unsqueeze(-1) for lse in lses]
    peak = functools.reduce(torch.maximum, [lse.detach() for lse in lses])
    is_empty = peak == empty
    peak = peak.masked_fill(is_empty, 0)
    masses = [(lse - peak).exp() for lse in lses]
    total = functools.reduce(torch.add, masses).masked_fill(is_empty, 1)
    # Other libraries' kernels leave NaN in an empty row.
    shares = [
        out.masked_fill(lse == empty, 0).to(dtype) * (mass / total)
        for out, lse, mass in zip(outs, lses, masses)
    ]
    merged = functools.reduce(torch.add, shares).to(outs[0].dtype)
    return merged, (peak + total.log()).masked_fill(is_empty, empty).squeeze(-1)


def _parts(name: str, given: Any) -> list[Tensor]:
    if isinstance(given, Tensor) and given.dim() > 0:  # stacked, as a collective gives them
        given = given.unbind()
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(given).__name__}")
    if not given:
        raise ValueError(f"{name} must hold at least one tensor")
    for n, part in enumerate(given):
        checks.tensor(f"{name}[{n}]", part)
        checks.floating(f"{name}[{n}]", part)
        checks.alike(f"{name}[{n}]", part, f"{name}[0]", given[0])
        if part.shape != given[0].shape:
            raise ValueError(
                f"{name}[{n}] must have the shape of {name}[0], {tuple(given[0].shape)}, "
                f"got {tuple(part.shape)}"
            )
    return list(given)
