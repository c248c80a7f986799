"""Pickles of the first release name this module."""

from .._internal import ipu_memory

limit_temporary_memory = ipu_memory.limit_temporary_memory
