"""Makes an optimizer's state for a weight, `[blocks, height, width]`, follow its blocks."""

from __future__ import annotations

from typing import Any, Callable, Iterator, MutableMapping, MutableSequence

import torch
from torch import Tensor
from torch.optim import Optimizer

# Takes `[old blocks, ...]` and the value for new blocks, and gives `[new blocks, ...]`.
Rearrange = Callable[[Tensor, float], Tensor]


def check(optimizer: Optimizer | None, weight: Tensor, layer_name: str) -> None:
    """Refuses state that could not follow the blocks."""

    def check_tensor(key: Any, tensor: Tensor) -> Tensor:
        if not _serves_all_blocks(tensor, len(weight)) and len(tensor) != len(weight):
            raise ValueError(
                f"the optimizer's {key!r} for layer {layer_name!r} must have an entry for each of "
                f"{len(weight)} blocks, got shape {tuple(tensor.shape)}"
            )
        return tensor

    for each in with_inner_optimizers(optimizer):
        if isinstance(each, torch.optim.LBFGS):
            raise TypeError("optimizer must keep its state for each parameter, as LBFGS does not")
    for state in _states(optimizer, weight):
        _replace_tensors(state, check_tensor)


def follow(optimizer: Optimizer | None, weight: Tensor, blocks: int, rearrange: Rearrange) -> None:
    """Rearranges the state that was kept while `weight` had this many blocks."""

    def follow_tensor(key: Any, tensor: Tensor) -> Tensor:
        if _serves_all_blocks(tensor, blocks):
            return tensor
        return rearrange(tensor, _initial_value(optimizer, weight, key))

    for state in _states(optimizer, weight):
        _replace_tensors(state, follow_tensor)


def with_inner_optimizers(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """A wrapper, such as Lookahead or `ZeroRedundancyOptimizer`, holds another as an attribute."""
    pending, seen = [] if optimizer is None else [optimizer], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [inner for inner in vars(each).values() if isinstance(inner, Optimizer)]


def _states(optimizer: Optimizer | None, weight: Tensor) -> list[Any]:
    """Each once, though a wrapper may share its inner optimizer's."""
    states = [each.state.get(weight) for each in with_inner_optimizers(optimizer)]
    return list({id(state): state for state in states}.values())


def _replace_tensors(state: Any, replace: Callable[[Any, Tensor], Tensor], key: Any = None) -> Any:
    """At any depth, and in place where it can. `replace` also gets the tensor's nearest key."""
    if isinstance(state, Tensor):
        return replace(key, state)
    if isinstance(state, MutableMapping):
        for name, value in list(state.items()):
            state[name] = _replace_tensors(value, replace, name)
    elif isinstance(state, MutableSequence):
        for position, value in enumerate(list(state)):
            state[position] = _replace_tensors(value, replace, key)
    elif isinstance(state, tuple):
        values = [_replace_tensors(value, replace, key) for value in state]
        return getattr(type(state), "_make", type(state))(values)  # a named tuple has `_make`
    return state


def _serves_all_blocks(tensor: Tensor, blocks: int) -> bool:
    """A counter, or a statistic such as `[1, height, 1]` that is taken over the blocks."""
    if tensor.shape in ((), (1,)):
        return True
    return tensor.dim() == 3 and len(tensor) == 1 and blocks != 1


def _initial_value(optimizer: Optimizer | None, weight: Tensor, key: Any) -> float:
    """What the optimizer itself would start with: zero, but for Rprop and Adagrad."""
    for each in with_inner_optimizers(optimizer):
        if isinstance(each, torch.optim.Rprop) and key == "step_size":
            return _option(each, weight, "lr")
        if isinstance(each, torch.optim.Adagrad) and key == "sum":
            return _option(each, weight, "initial_accumulator_value")
    return 0


def _option(optimizer: Optimizer, weight: Tensor, name: str) -> float:
    groups = optimizer.param_groups
    return next(float(group[name]) for group in groups if any(p is weight for p in group["params"]))
