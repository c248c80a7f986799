"""Pickles of the first release name this module."""

from ._ops.attention import attention

__all__ = ["attention"]
