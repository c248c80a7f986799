"""Compiles a kernel with the first config that suits the GPU, and launches it.

Triton's own launch would examine every argument at every call, and compile anew for each number
that is 1 or a multiple of 16. `arguments.py` says what kernels are specialized on here.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type

from .arguments import VECTOR_BYTES, Matrices, Tiling
from .tuning import KernelConfig

_chosen: dict[Any, tuple[Any, Tiling]] = {}


def _is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, triton.JITFunction)


@functools.lru_cache(maxsize=None)
def _places(types: tuple[type, ...]) -> tuple[list[int], list[int]]:
    """The positions of the `Matrices`, and of the other tuples."""
    tuples = [n for n, kind in enumerate(types) if issubclass(kind, tuple)]
    matrices = [n for n in tuples if types[n] is Matrices]
    return matrices, [n for n in tuples if n not in matrices]


def _cache_key(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Everything that `_source` reads. For speed, no Python code runs for a plain number."""
    key: tuple[Any, ...] = tuple(map(type, arguments))
    of_matrices, of_others = _places(key)
    for n in of_matrices:
        key += (arguments[n].spec,)
    for n in of_others:
        key += (_cache_key(arguments[n]),)
    return key


def _source(kernel: Any, tiling: Tiling, arguments: Sequence[Any]) -> Any:
    constants: dict[tuple[int, ...], Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def constant(path: tuple[int, ...], value: Any) -> str:
        constants[path] = value
        return "constexpr"

    def field_type(x: Matrices, name: str, path: tuple[int, ...]) -> Any:
        if name in x.spec.whole_vectors:
            multiple = VECTOR_BYTES // (1 if name == "data" else x.spec.dtype.itemsize)
            attributes[path] = [["tt.divisibility", multiple]]
        if name in ("spec", x.spec.unit_stride):
            return constant(path, 1)
        return mangle_type(x.data) if name == "data" else "i64" if x.spec.is_long else "i32"

    def type_of(x: Any, path: tuple[int, ...]) -> Any:
        if isinstance(x, Matrices):
            return Matrices(*[field_type(x, y, (*path, n)) for n, y in enumerate(x._fields)])
        if isinstance(x, tuple):
            return type(x)(*[type_of(field, (*path, n)) for n, field in enumerate(x)])
        if x is None:
            return constant(path, None)
        return "i32" if isinstance(x, int) else mangle_type(x)

    types = [type_of(x, (n,)) for n, x in enumerate(arguments)]
    # Triton 3.6 does not make constants of the fields of a constant tuple.
    types.append(constant((len(arguments),), Tiling(*map(tl.constexpr, tiling))))
    return ASTSource(kernel, dict(zip(kernel.arg_names, types)), constants, attributes)


def _choose(kernel: Any, config: KernelConfig, arguments: Sequence[Any]) -> tuple[Any, Tiling]:
    """Among the configs that fit in shared memory, the first with the fewest register spills.

    Unlike timing them, this gives the same answer in every run and never waits for the device.
    """
    fitting = []
    for tiling, warps, stages, _ in config.with_fallbacks():
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        compiled = triton.compile(_source(kernel, tiling, arguments), options=options)
        with contextlib.suppress(OutOfResources):
            compiled[1, 1, 1]  # loads it, and launches nothing
            fitting.append((compiled, tiling))
            if not compiled.n_spills:
                break
    if not fitting:
        raise RuntimeError(
            f"this GPU has too little shared memory for the {kernel.__name__} kernel; "
            'use_backend("portable") needs none'
        )
    return min(fitting, key=lambda choice: choice[0].n_spills)


def launch(
    kernel: Any,
    config: KernelConfig,
    device: torch.device,
    programs: Callable[[Tiling], int],
    *arguments: Any,
) -> None:
    """Launches `programs(tiling)` programs, passing the tiling as the last argument."""
    if not programs(config.tiling):
        return
    if _is_interpreted(kernel):
        kernel[(programs(config.tiling),)](*arguments, config.tiling)
        return
    key = kernel.fn, config, device, _cache_key(arguments)
    with torch.cuda.device(-1 if device.index is None else device.index):
        chosen = _chosen.get(key)
        if chosen is None:
            chosen = _chosen[key] = _choose(kernel, config, arguments)
        compiled, tiling = chosen
        compiled[programs(tiling), 1, 1](*arguments, tiling)
