"""Attention over one sequence whose pieces lie on the ranks of `torch.distributed`."""

from ._attention import attention

__all__ = ["attention"]
