"""The IPU ops, which a model's first compilation loads by itself, and pretrained models for them.

transformers is imported only when `set_attention` or `from_pretrained` is called.
"""

from .._backends.ipu.build import include_dir, load
from .._backends.ipu.ops import limit_temporary_memory
from .._compat.moved import publish
from ._pretrained import from_pretrained, set_attention

__all__ = ["from_pretrained", "include_dir", "limit_temporary_memory", "load", "set_attention"]

publish(__name__, from_pretrained, include_dir, limit_temporary_memory, load, set_attention)
