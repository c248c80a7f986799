"""Turns patterns into block indices, in time and memory that follow the stored blocks."""

from .intersection import intersect
from .search import Offset, lower
from .spec import COMBINATIONS, Spec

__all__ = ["COMBINATIONS", "Offset", "Spec", "intersect", "lower"]
