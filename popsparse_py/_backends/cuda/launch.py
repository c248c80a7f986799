"""Launches a kernel with the first plan that suits the chip."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import torch
import triton.language as tl
from triton.runtime.errors import OutOfResources

from .arguments import Tiling
from .tuning import Plan

# Keyed by the first plan's binary, which stands for the device and all that Triton specialises on.
_chosen: dict[Any, tuple[Any, Tiling]] = {}


@functools.lru_cache(maxsize=None)
def _as_constants(tiling: Tiling) -> Tiling:
    """Triton 3.6 does not make constants of the fields of a constant tuple."""
    return Tiling(*map(tl.constexpr, tiling))


def _compile(kernel: Any, plan: Plan, arguments: Sequence[Any]) -> Any:
    return kernel.warmup(
        *arguments,
        _as_constants(plan.tiling),
        grid=(1,),
        num_warps=plan.warps,
        num_stages=plan.stages,
        enable_fp_fusion=True,
    )


def _choose(kernel: Any, plan: Plan, arguments: Sequence[Any]) -> tuple[Any, Tiling]:
    """Of the plans that fit in shared memory, the first that spills no registers, or the fewest.

    Unlike timing them, this gives the same answer in every run and never waits for the device.
    """
    fitting = []
    for candidate in plan.or_leaner():
        compiled = _compile(kernel, candidate, arguments)
        with contextlib.suppress(OutOfResources):
            compiled[1, 1, 1]  # loads it, and launches nothing
            fitting.append((compiled, candidate.tiling))
            if not compiled.n_spills:
                break
    if not fitting:
        raise RuntimeError(
            f"this GPU has too little shared memory for the {kernel.__name__} kernel; "
            'use_backend("portable") needs none'
        )
    return min(fitting, key=lambda choice: choice[0].n_spills)


def launch(kernel: Any, plan: Plan, programs: Callable[[Tiling], int], *arguments: Any) -> None:
    """The first argument is a `Matrices`, on whose device the kernel runs."""
    if not programs(plan.tiling):
        return
    with torch.cuda.device_of(arguments[0].data):
        preferred = _compile(kernel, plan, arguments)
        if preferred is None:  # under Triton's interpreter
            kernel[(programs(plan.tiling),)](*arguments, plan.tiling)
            return
        if preferred not in _chosen:
            _chosen[preferred] = _choose(kernel, plan, arguments)
        compiled, tiling = _chosen[preferred]
        compiled[programs(tiling), 1, 1](*arguments, _as_constants(tiling))
