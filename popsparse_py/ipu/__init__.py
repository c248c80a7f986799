"""Builds and loads the IPU ops. A model needs none of this: its first compilation does it."""

from ._build import include_dir, load
from ._memory import limit_temporary_memory

__all__ = ["include_dir", "limit_temporary_memory", "load"]
