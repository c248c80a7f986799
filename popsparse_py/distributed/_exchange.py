"""Moves the rows that each rank asks for, and their gradients back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed


class Route(NamedTuple):
    """How many rows this rank sends to each rank, and receives from it."""

    sent: list[int]
    received: list[int]
    group: Any

    def reversed(self) -> Route:
        return Route(self.received, self.sent, self.group)


def exchange(rows: Tensor, route: Route) -> Tensor:
    """`rows` is `[sum(route.sent), n]`, in the order of the ranks; so is the result."""
    return _Exchange.apply(rows, route)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route) -> Tensor:
        ctx.route = route
        result = rows.new_empty(sum(route.received), rows.shape[1])
        if rows.shape[1]:  # as bytes, since not every back end knows every dtype
            sent = rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            distributed.all_to_all_single(
                result.view(torch.uint8), sent, route.received, route.sent, route.group
            )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return exchange(grad, ctx.route.reversed()), None
