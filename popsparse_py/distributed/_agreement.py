"""Makes every rank raise if one does, since a rank that left alone would hang the others."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence, TypeVar

import torch
from torch import distributed

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


def on_every_rank(
    step: Callable[[], tuple[_Own, _Shared]], group: Any, device: torch.device
) -> tuple[_Own, list[_Shared]]:
    """Runs `step`. Returns its first result, and its second from every rank."""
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
