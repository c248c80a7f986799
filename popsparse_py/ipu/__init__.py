"""Builds, loads and configures the IPU ops. A model's first compilation loads them by itself."""

from .._backends.ipu.build import include_dir, load
from .._backends.ipu.ops import limit_temporary_memory
from .._compat.moved import publish

__all__ = ["include_dir", "limit_temporary_memory", "load"]

publish(__name__, include_dir, limit_temporary_memory, load)
