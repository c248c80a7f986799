"""`band_part`: a band of dense matrices.

A mask takes one pass over the data where `triu` and `tril` take two, and PopTorch lowers neither.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._backends.ipu.ops import require_elements, via_int32
from .._compat import tracing
from .._utils import checks


def band_part(x: Tensor, lower: int, upper: int, *, out: Tensor | None = None) -> Tensor:
    """Zeroes everything outside a band in each matrix of a dense tensor.

    Args:
        x: Matrices, `[..., M, N]`, of any dtype.
        lower: The number of subdiagonals to keep. A negative number keeps them all.
        upper: The number of superdiagonals to keep. A negative number keeps them all.
        out: Receives the result. It has the shape, dtype and device of `x`, and may be `x`.

    Returns:
        A tensor like `x`, or `out` if that is given.

    Examples:
        >>> ps.band_part(torch.arange(1, 10).view(3, 3), 1, 0)
        tensor([[1, 0, 0],
                [4, 5, 0],
                [0, 8, 9]])
    """
    checks.tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have at least 2 dimensions, got shape {tuple(x.shape)}")
    lower, upper = checks.integer("lower", lower), checks.integer("upper", upper)
    if out is not None:
        checks.tensor("out", out)
        checks.alike("out", out, "x", x)
        if out.shape != x.shape:
            raise ValueError(f"out must have x's shape {tuple(x.shape)}, got {tuple(out.shape)}")
        if out.numel() and any(n > 1 and not step for n, step in zip(out.shape, out.stride())):
            raise ValueError(f"out must not be an expanded tensor, got strides {out.stride()}")
    if tracing.running_on_ipu():
        require_elements(x.shape)

    inside = _band(x, lower, upper)
    if out is x and x.dtype in checks.FLOAT_DTYPES:  # saves a copy, but lacks some other dtypes
        return x.masked_fill_(~inside, 0)
    result = via_int32(lambda x: torch.where(inside, x, x.new_zeros(())), x)
    return result if out is None else out.copy_(result)


def _band(x: Tensor, lower: int, upper: int) -> Tensor:
    # An empty tensor may have sides whose product would not fit in memory.
    rows, cols = x.shape[-2:] if x.numel() else (1, 1)
    lower = rows if lower < 0 else min(lower, rows)
    upper = cols if upper < 0 else min(upper, cols)
    if tracing.running_on_ipu():  # a constant of the graph
        above = np.tri(rows, cols, upper, bool)
        return torch.from_numpy(above & ~np.tri(rows, cols, -lower - 1, bool)).to(x.device)
    return x.new_ones((rows, cols), dtype=torch.bool).triu_(-lower).tril_(upper)
