"""A differentiable all-to-all, and checks that fail on every rank together."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor, distributed


class AllToAllPlan(NamedTuple):
    """How many rows this rank sends to each rank, and receives from it."""

    sent: list[int]
    received: list[int]
    group: Any

    def reversed(self) -> AllToAllPlan:
        return AllToAllPlan(self.received, self.sent, self.group)


def all_to_all(rows: Tensor, plan: AllToAllPlan) -> Tensor:
    """`rows` is `[sum(plan.sent), n]`, in the order of the ranks; so is the result."""
    return _AllToAll.apply(rows, plan)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, plan: AllToAllPlan) -> Tensor:
        ctx.plan = plan
        result = rows.new_empty(sum(plan.received), rows.shape[1])
        if rows.shape[1]:  # as bytes, since not every backend knows every dtype
            sent = rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            distributed.all_to_all_single(
                result.view(torch.uint8), sent, plan.received, plan.sent, plan.group
            )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_to_all(grad, ctx.plan.reversed()), None


_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


def on_every_rank(
    step: Callable[[], tuple[_Own, _Shared]], group: Any, device: torch.device
) -> tuple[_Own, list[_Shared]]:
    """Returns this rank's first result of `step`, and every rank's second. All raise together."""
    try:
        own, shared = step()
    except Exception as error:
        _gather((None, f"{type(error).__name__}: {error}"), group, device)
        raise
    reports = _gather((shared, None), group, device)
    for rank, (_, fault) in enumerate(reports):
        if fault is not None:
            raise ValueError(f"distributed attention failed on rank {rank}, with {fault}")
    return own, [shared for shared, _ in reports]


def require_alike(ranks: Sequence[Mapping[str, Any]]) -> None:
    for rank, theirs in enumerate(ranks):
        for name, first in ranks[0].items():
            if theirs[name] != first:
                raise ValueError(
                    f"all ranks must agree on {name}, got {first} on rank 0 "
                    f"and {theirs[name]} on rank {rank}"
                )


def _gather(item: Any, group: Any, device: torch.device) -> list[Any]:
    items: list[Any] = [None] * distributed.get_world_size(group)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # where NCCL puts objects
        distributed.all_gather_object(items, item, group)
    return items
