"""Makes an optimizer's state for a weight, `[blocks, height, width]`, follow its blocks."""

from __future__ import annotations

from typing import Any, Callable, Iterator, MutableMapping, MutableSequence

import torch
from torch import Tensor
from torch.optim import Optimizer


def rearranged(
    optimizer: Optimizer | None, weight: Tensor, layer_name: str, rearrange: Callable[..., Tensor]
) -> list[tuple[Any, Any, Any]]:
    """The `(container, key, value)` to assign to rearrange the state. It changes nothing itself.

    `rearrange` takes `[old blocks, ...]` and the value for new blocks. Raises for state that is not
    kept by block.
    """
    optimizers = list(with_inner_optimizers(optimizer))
    if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
        raise TypeError("optimizer must keep its state for each parameter, as LBFGS does not")

    def follow(key: Any, tensor: Tensor) -> Tensor:
        if _serves_all_blocks(tensor, len(weight)):
            return tensor
        if len(tensor) != len(weight):
            raise ValueError(
                f"the optimizer's {key!r} for layer {layer_name!r} must have an entry for each of "
                f"{len(weight)} blocks, got shape {tuple(tensor.shape)}"
            )
        return rearrange(tensor, _initial_value(optimizers, weight, key))

    assignments: list[Any] = []
    states = [each.state.get(weight) for each in optimizers]
    for state in {id(x): x for x in states}.values():  # a wrapper may share its inner optimizer's
        _map_tensors(state, follow, assignments)
    return assignments


def with_inner_optimizers(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """A wrapper, such as Lookahead or `ZeroRedundancyOptimizer`, holds another as an attribute."""
    pending, seen = [] if optimizer is None else [optimizer], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [inner for inner in vars(each).values() if isinstance(inner, Optimizer)]


def _map_tensors(state: Any, function: Callable[..., Any], out: list[Any], key: Any = None) -> Any:
    """Maps nested tensors, each with its nearest key. Mutable containers are left to `out`."""
    if isinstance(state, Tensor):
        return function(key, state)
    if isinstance(state, MutableMapping):
        out += [(state, name, _map_tensors(x, function, out, name)) for name, x in state.items()]
    elif isinstance(state, MutableSequence):
        out += [(state, n, _map_tensors(x, function, out, key)) for n, x in enumerate(state)]
    elif isinstance(state, tuple):
        values = [_map_tensors(value, function, out, key) for value in state]
        return getattr(type(state), "_make", type(state))(values)  # a named tuple has `_make`
    return state


def _serves_all_blocks(tensor: Tensor, blocks: int) -> bool:
    """A counter, or a statistic such as `[1, height, 1]` that is taken over the blocks."""
    if tensor.shape in ((), (1,)):
        return True
    return tensor.dim() == 3 and len(tensor) == 1 and blocks != 1


def _initial_value(optimizers: list[Optimizer], weight: Tensor, key: Any) -> float:
    """What the optimizer itself would start with: zero, but for Rprop and Adagrad."""
    for each in optimizers:
        if isinstance(each, torch.optim.Rprop) and key == "step_size":
            return _option(each, weight, "lr")
        if isinstance(each, torch.optim.Adagrad) and key == "sum":
            return _option(each, weight, "initial_accumulator_value")
    return 0


def _option(optimizer: Optimizer, weight: Tensor, name: str) -> float:
    groups = optimizer.param_groups
    return next(float(group[name]) for group in groups if any(p is weight for p in group["params"]))
