"""Keeps pickles readable when code moves. A pickle names each class and function by its module."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

_PACKAGE = "popsparse_py"

# Every private name that a release's pickles can hold and that is no longer there:
# {old module: {old name: its place now}}, both relative to the package.
_MOVED = {
    "_attention": {"attention": "attention"},
    "_backends.ipu.memory": {"limit_temporary_memory": "ipu.limit_temporary_memory"},
    "_band_part": {"band_part": "band_part"},
    "_convert.layers": {"densify": "densify", "sparsify": "sparsify"},
    "_convert.loading": {"load_sparse": "load_sparse"},
    "_convert.quantizing": {"quantize": "quantize"},
    "_ops.attention": {"attention": "attention"},
    "_ops.keeping": {"keep_kernels": "keep_kernels"},
    "_ops.merging": {"merge_attention": "merge_attention"},
    "_ops.summaries": {"Summarised": "_ops.topk.block_summaries.PooledKeys"},
    "hf._loading": {"_Request": "hf._quantizer.Config"},
    "ipu._build": {"include_dir": "ipu.include_dir", "load": "ipu.load"},
    "ipu._memory": {"limit_temporary_memory": "ipu.limit_temporary_memory"},
    "nn._distributed": {"_RequireSameLayouts": "nn._ddp._RequireSameLayouts"},
    "pruning._distillation": {"distill": "pruning.distill"},
    "pruning._live": {"prune": "pruning.prune"},
    "pruning._scores": {
        "GradientScores": "pruning._importance.GradientScores",
        "_Mean": "pruning._importance._Mean",
    },
}


def install() -> None:
    """Makes each old name importable. What it refers to is imported when a pickle asks for it.

    An old module that still exists must be imported first, or its stand-in would hide it.
    """
    for old in _MOVED:
        name = f"{_PACKAGE}.{old}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_find, old)


def _find(old: str, name: str) -> Any:
    if name not in _MOVED[old]:
        raise AttributeError(f"module '{_PACKAGE}.{old}' has no attribute {name!r}")
    module, _, name = f"{_PACKAGE}.{_MOVED[old][name]}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def publish(module: str, *objects: Any) -> None:
    """Makes new pickles name these functions and classes by their public `module`."""
    for each in objects:
        each.__module__ = module
