"""Conversions to and from scipy, torch's sparse tensors and FlexAttention, of which none densifies.

Also FlexAttention and variable-length attention, with the interfaces that torch gives them.
"""

from .._compat.moved import publish
from ._flex import from_flex, to_flex
from ._flex_attention import flex_attention
from ._scipy import from_scipy, to_scipy
from ._torch import from_torch, to_torch
from ._varlen import varlen_attn

__all__ = [
    "flex_attention",
    "from_flex",
    "from_scipy",
    "from_torch",
    "to_flex",
    "to_scipy",
    "to_torch",
    "varlen_attn",
]

publish(__name__, from_flex, from_scipy, from_torch, to_flex, to_scipy, to_torch)
publish(__name__, flex_attention, varlen_attn)
