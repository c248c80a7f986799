"""Pickles of the first release name this module."""

from ._ops.attention.api import attention

__all__ = ["attention"]
