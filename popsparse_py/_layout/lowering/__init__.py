"""Turns patterns into block indices, in time and memory proportional to the stored blocks."""

from .build import intersect, lower
from .quadtree import Offset
from .registry import columns_in_use
from .spec import COMBINATIONS, Spec, looks_back

__all__ = ["COMBINATIONS", "Offset", "Spec", "columns_in_use", "intersect", "looks_back", "lower"]
