"""Turns patterns into block indices, in time and memory that follow the stored blocks."""

from .intersection import intersect
from .prospects import columns_in_use, looks_back
from .quadtree import Offset, lower
from .spec import COMBINATIONS, Spec

__all__ = ["COMBINATIONS", "Offset", "Spec", "columns_in_use", "intersect", "looks_back", "lower"]
