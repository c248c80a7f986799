"""Pickles of the first release name this module."""

from .._internal import ipu_build

include_dir, load = ipu_build.include_dir, ipu_build.load
