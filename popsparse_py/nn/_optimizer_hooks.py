"""Refuses an optimizer step after its layer was converted, or its blocks have moved."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterator

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._compat import tracing
from .._ops import weight_memory
from .._ops.weight_memory import WeightMemory

# For each optimizer, by a weight's id: its layout and `_fingerprint` after its last update.
_last_steps: weakref.WeakKeyDictionary[Optimizer, dict[int, Any]] = weakref.WeakKeyDictionary()
# By the id of each replaced parameter that is still alive: its layer's name, and its successors.
_replaced: dict[int, tuple[str, set[Any]]] = {}


def install() -> None:
    """The hooks are global, since a layer does not know its optimizers."""
    register_optimizer_step_pre_hook(functools.partial(_run_if_needed, _before_step))
    register_optimizer_step_post_hook(functools.partial(_run_if_needed, _after_step))


def _run_if_needed(hook: Any, optimizer: Optimizer, *_: Any) -> None:
    """A hook breaks a compiled step's graph, as torch's own optimizers do."""
    if _replaced or weight_memory.any_exists():
        hook(optimizer)


def note_replaced(parameter: Tensor, layer_name: str, successors: set[Any]) -> None:
    parameter.grad = None  # a later gradient shows that another model still trains it
    _replaced[id(parameter)] = layer_name, successors
    weakref.finalize(parameter, _replaced.pop, id(parameter), None)


@tracing.dynamo_disable
def _before_step(optimizer: Optimizer) -> None:
    _require_successors(optimizer)
    for weight, memory in _sparse_weights(optimizer):
        memory.catch_up()  # which drops the gradient if a loader has written another layout
        for state in memory.users:
            for copy in state.copies():
                copy.catch_up()  # a full copy is recognized only while it equals its original
        layout, before = _last_steps.get(optimizer, {}).get(id(weight), (memory.layout, None))
        is_stale = before and weight.requires_grad and layout is not memory.layout
        if is_stale and layout != memory.layout and before == _fingerprint(optimizer, weight):
            raise RuntimeError(
                "a layer's layout has changed, but this optimizer's state belongs to its old "
                "blocks: pass the optimizer when pruning, load its saved state along with the "
                "model's, or make a new optimizer"
            )


@tracing.dynamo_disable
def _after_step(optimizer: Optimizer) -> None:
    _require_successors(optimizer)  # again, since a closure computes gradients during the step
    for weight, memory in _sparse_weights(optimizer):
        if weight.grad is not None:
            step = memory.layout, _fingerprint(optimizer, weight)
            _last_steps.setdefault(optimizer, {})[id(weight)] = step


def _require_successors(optimizer: Optimizer) -> None:
    """Refuses a step that skips a new weight, whose predecessor the optimizer holds."""
    if not _replaced:  # the usual case: nothing has kept a replaced parameter alive
        return
    held = {id(x): x for group in optimizer.param_groups for x in group["params"]}
    stale = [old for key, old in held.items() if key in _replaced and old.grad is None]
    for old in stale:  # grows, since a layer can be converted more than once
        name, successors = _replaced[id(old)]
        stale += [new for new in successors if id(new) in _replaced]
        if any(new.grad is not None and id(new) not in held for new in successors):
            raise RuntimeError(
                f"the optimizer was made before layer {name!r} was converted, so it would never "
                "update the layer's new weight: make the optimizer after sparsify, densify or "
                "load_sparse"
            )


def _sparse_weights(optimizer: Optimizer) -> Iterator[tuple[Tensor, WeightMemory]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (memory := weight_memory.find(parameter)) is not None:
                yield parameter, memory


def _fingerprint(optimizer: Optimizer, weight: Tensor) -> list[tuple[int, int]]:
    """Changes when the state that is kept for each block is loaded or rearranged."""
    state = optimizer.state.get(weight)
    return [
        (id(x), 0 if x.is_inference() else tracing.write_count(x))
        for x in (state.values() if isinstance(state, dict) else ())
        if isinstance(x, Tensor) and x.dim() > 1 and len(x) > 1
    ]
