"""Context parallelism: attention over a sequence that is sharded over `torch.distributed` ranks."""

from .._compat.moved import publish
from ._attention import attention

__all__ = ["attention"]

publish(__name__, attention)
