"""Pickles of the first release name this module."""

from ._ops.band_part import band_part

__all__ = ["band_part"]
