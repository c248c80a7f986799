"""Pickles of the first release name this module."""

from .._backends.ipu import build

include_dir, load = build.include_dir, build.load
