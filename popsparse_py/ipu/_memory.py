"""Pickles of the first release name this module."""

from .._backends.ipu import memory

limit_temporary_memory = memory.limit_temporary_memory
