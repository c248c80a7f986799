"""Turns patterns into block indices, in time and memory that follow the stored blocks."""

from .cache import lower_cached
from .search import lower

__all__ = ["lower", "lower_cached"]
