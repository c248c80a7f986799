"""Conversions to and from scipy, torch's sparse tensors and FlexAttention. None densifies."""

from .._compat.moved import publish
from ._flex import from_flex, to_flex
from ._scipy import from_scipy, to_scipy
from ._torch import from_torch, to_torch

__all__ = ["from_flex", "from_scipy", "from_torch", "to_flex", "to_scipy", "to_torch"]

publish(__name__, from_flex, from_scipy, from_torch, to_flex, to_scipy, to_torch)
