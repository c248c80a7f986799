"""Private members of `nn.Module` and of a `state_dict`."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Callable, ContextManager, Mapping, NamedTuple

import torch
from torch import nn

from .versions import TORCH_VERSION

# What `Module.compile` leaves on a module. A copy must not run the original's.
COMPILED_CALL = "_compiled_call_impl"


def children_of(module: nn.Module) -> list[tuple[str, Any]]:
    """Like `named_children`, but a shared child is listed under each of its names."""
    return list(module._modules.items())


def hooks_of(module: nn.Module) -> list[Any]:
    """Returns the module's forward and backward hooks, pre-hooks included."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return [hook for kind in kinds for hook in getattr(module, kind).values()]


def copy_of_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a shallow copy that keeps `_metadata`, the modules' versions."""
    copy: Any = collections.OrderedDict(state_dict)
    copy._metadata = getattr(state_dict, "_metadata", None)
    return copy


def loading_swaps_tensors() -> bool:
    """Whether a parameter stays the same object even under `assign=True`."""
    return getattr(torch.__future__, "get_swap_module_params_on_conversion", bool)()


class Load(NamedTuple):
    """One module's part of `load_state_dict`."""

    state_dict: dict[str, Any]  # torch's own copy, which may be changed
    prefix: str
    assigns: bool  # whether the saved tensors take the place of the module's
    missing_keys: list[str]
    errors: list[str]
    run: Callable[[], None]  # torch's own loading


class StatefulModule(nn.Module):
    """Offers stable hooks in place of the private methods by which torch moves, saves and loads."""

    if TORCH_VERSION == (2, 4):
        # Otherwise Dynamo prefers a buffer to a property of its name, and compiles each instance.
        torchdynamo_force_dynamic = True

    def _moving(self) -> ContextManager[None]:
        """Returns a context that is entered around `to`, `to_empty`, `share_memory` and so on."""
        return contextlib.nullcontext()

    def _saved(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Called after torch has written the module's own `state_dict` entries."""

    def _load(self, load: Load) -> None:
        load.run()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        with self._moving():
            return super()._apply(*arguments, **options)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._saved(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        torch_load = super()._load_from_state_dict
        reports = missing_keys, unexpected_keys, error_msgs
        self._load(
            Load(
                state_dict,
                prefix,
                local_metadata.get("assign_to_params_buffers", False),
                missing_keys if strict else [],
                error_msgs,
                lambda: torch_load(state_dict, prefix, local_metadata, strict, *reports),
            )
        )
