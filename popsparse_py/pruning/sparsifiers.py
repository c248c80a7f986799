"""Sparsifiers of the `torch.ao.pruning` protocol. They mask dense weights, for `sparsify`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.pruning import BaseSparsifier

from .. import patterns
from .._convert import find_modules
from .._utils import checks
from ..nn import _weights

__all__ = ["BlockMagnitudeSparsifier", "NearlyDiagonalSparsifier"]


class NearlyDiagonalSparsifier(BaseSparsifier):
    """Keeps the central diagonals: PyTorch's class of this name, without its loop over rows.

    Args:
        nearliness: The number of diagonals, which must be odd and fit the matrix, or `step()`
            raises `ValueError`. Nothing is kept if it is not positive. A config entry may
            override it.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        >>> sparsifier = ps.pruning.NearlyDiagonalSparsifier(nearliness=3)
        >>> sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
        >>> sparsifier.step()
        >>> model[0].weight.count_nonzero(dim=1)
        tensor([2, 3, 3, 2])
    """

    def __init__(self, nearliness: int = 1) -> None:
        super().__init__(defaults={"nearliness": nearliness})

    def update_mask(  # type: ignore[override]
        self, module: Any, tensor_name: str, nearliness: int, **kwargs: Any
    ) -> None:
        """Sets the mask of one tensor. `step()` calls this with each config entry."""
        patterns.nearly_diagonal(nearliness)  # raises if it is even, or not an integer
        if nearliness <= 0:
            module.parametrizations[tensor_name][0].mask.zero_()
            return
        mask, reach = _matrix_mask(module, tensor_name), nearliness // 2
        if reach >= min(mask.shape):
            raise ValueError(
                f"nearliness must be below {2 * min(mask.shape)} for a tensor of shape "
                f"{tuple(mask.shape)}, got {nearliness}"
            )
        mask.data = mask.new_ones(mask.shape).tril_(reach).triu_(-reach)


class BlockMagnitudeSparsifier(BaseSparsifier):
    """Keeps the blocks that `sparsify` would: each block row's largest, then the largest others.

    A config entry may override either argument. An entry with a `sparsity_level`, which torch's
    schedulers drive, keeps `1 - sparsity_level` instead.

    Args:
        block: `(outputs, inputs)` of a block, or one size for both.
        density: Each weight keeps `ceil(density * blocks)` blocks, by Frobenius norm.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4))
        >>> sparsifier = ps.pruning.BlockMagnitudeSparsifier(block=2, density=0.25)
        >>> sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
        >>> sparsifier.step()
        >>> model[0].weight.count_nonzero(dim=1)
        tensor([2, 2, 2, 2])
    """

    def __init__(self, block: checks.Block, density: float) -> None:
        checks.block(block)
        checks.share("density", density)
        super().__init__(defaults={"block": block, "density": density})

    def update_mask(  # type: ignore[override]
        self,
        module: nn.Module,
        tensor_name: str,
        block: checks.Block,
        density: float,
        sparsity_level: float | None = None,
        **kwargs: Any,
    ) -> None:
        """Sets the mask of one tensor. `step()` calls this with each config entry."""
        if sparsity_level is not None:
            density = 1 - checks.share("sparsity_level", sparsity_level)
        block, density = checks.block(block), checks.share("density", density)
        mask, weight = _matrix_mask(module, tensor_name), getattr(module, tensor_name)
        if find_modules.is_conv1d(module):  # a block is (outputs, inputs), as in `sparsify`
            kept = _weights.kept_elements(weight.mT, block, density).mT
        else:
            kept = _weights.kept_elements(weight, block, density)
        mask.data = torch.empty_like(mask).copy_(kept)


def _matrix_mask(module: Any, tensor_name: str) -> Tensor:
    mask = module.parametrizations[tensor_name][0].mask
    if mask.dim() != 2:
        raise ValueError(
            f"{tensor_name} of {type(module).__name__} must be a matrix, "
            f"got shape {tuple(mask.shape)}"
        )
    return mask
