"""Data parallelism for `distill`.

A `DistributedDataParallel` would have to be rebuilt after each of a hundred changes of layout, so
the gradients are averaged here. Equal gradients give equal scores, and so equal layouts.
"""

from __future__ import annotations

import atexit
import time
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ._batches import digest


class Ranks:
    """The processes that train together: those of `group`, or with None this one alone."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device
        self.rank = 0 if group is None else distributed.get_rank(group)
        self.size = 1 if group is None else distributed.get_world_size(group)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            with self._current_device():
                distributed.all_gather_object(values, value, self._group)
        return values

    def from_first(self, action: Callable[[], Any]) -> Any:
        """Calls `action` on the first rank. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = action() if self.rank == 0 else None
        except Exception as error:
            outcome[1] = error
        source = distributed.get_global_rank(self._group, 0)
        with self._current_device():
            distributed.broadcast_object_list(outcome, source, self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def share_state(self, model: nn.Module) -> None:
        """Gives every rank the first one's parameters and buffers, as DDP does."""
        if self.size > 1 and len(set(self.gather(digest(model.state_dict())))) > 1:
            own = model.state_dict().items()
            state = self.from_first(
                lambda: {k: x.cpu() if torch.is_tensor(x) else x for k, x in own}
            )
            model.load_state_dict(state)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """A parameter that no rank has used keeps no gradient, so that Adam skips it."""
        if self.size == 1:
            return
        users = torch.tensor([int(x.grad is not None) for x in parameters], device=self.device)
        distributed.all_reduce(users, group=self._group)
        pending: list[Any] = []
        for x, count in zip(parameters, users.tolist()):
            if count:
                x.grad = torch.zeros_like(x) if x.grad is None else x.grad.div_(self.size)
                pending.append(distributed.all_reduce(x.grad, group=self._group, async_op=True))
        for work in pending:
            work.wait()

    def _current_device(self) -> Any:
        """Where NCCL puts objects."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)


def group_of(model: nn.Module, device: torch.device) -> Any:
    """The wrapper's process group, or the default one, which under torchrun is started here."""
    if isinstance(model, DistributedDataParallel):
        return model.process_group
    if not distributed.is_available():
        return None
    if distributed.is_torchelastic_launched() and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(end_group)
    return distributed.group.WORLD if distributed.is_initialized() else None


def end_group() -> None:
    if distributed.is_initialized():
        # A gloo thread needs the GIL to free its last tensors, and torch 2.0 holds the GIL while
        # it waits for that thread to end. Sleeping lets the thread finish first.
        time.sleep(0.5)
        distributed.destroy_process_group()


def refuse_stale_wrapper(*_: Any) -> None:
    """A forward pre-hook for a wrapper whose model has new weights, which it would not reduce."""
    raise RuntimeError(
        "distill changed the layers after DistributedDataParallel wrapped them: "
        "use the wrapper's .module, or wrap that again on every rank"
    )
