"""Private members of `nn.Module` and of a `state_dict`. torch has no public way to move hooks."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# What `Module.compile` leaves on a module. A copy must not run the original's.
COMPILED_CALL = "_compiled_call_impl"

# Forward pre-hooks that compute a parameter. A converted layer holds their result instead.
_COMPUTING_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
# The dictionaries of hooks and of their options. Later versions of torch have more.
_HOOK_TABLES = [name for name in vars(nn.Module()) if "hook" in name]
_CALL_HOOK_TABLES = [name for name in _HOOK_TABLES if name.startswith(("_forward", "_backward"))]


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks, other than those that compute a weight."""
    return any(_without_computing_hooks(vars(module)[name]) for name in _CALL_HOOK_TABLES)


def has_norm_hook(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return any(isinstance(hook, (SpectralNorm, WeightNorm)) for hook in hooks)


def recompute_parameters(module: nn.Module) -> None:
    """Updates what hooks compute, which is otherwise as old as the last forward pass."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):  # calling it would advance its power iteration
            setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
        elif isinstance(hook, _COMPUTING_HOOKS):
            hook(module, None)


def copy_hooks(old: nn.Module, new: nn.Module) -> None:
    """Gives `new` the hooks that `has_hooks` counts. `old` stays in use."""
    for name in _CALL_HOOK_TABLES:
        vars(new)[name].update(_without_computing_hooks(vars(old)[name]))
    new._is_full_backward_hook = old._is_full_backward_hook


def move_hooks(old: nn.Module, new: nn.Module, owner: nn.Module) -> None:
    """Moves the dictionaries themselves, so that each `RemovableHandle` still removes its hook.

    `owner` is the module that the hooks of `load_state_dict` will be called with.
    """
    vars(new).update({name: value for name, value in vars(old).items() if name in _HOOK_TABLES})
    old._forward_pre_hooks = old._forward_pre_hooks.copy()
    for key, hook in old._forward_pre_hooks.items():
        if isinstance(hook, _COMPUTING_HOOKS):
            del new._forward_pre_hooks[key]
    for wrapped in new._load_state_dict_pre_hooks.values():
        if getattr(wrapped, "with_module", False):
            vars(wrapped)["module"] = weakref.ref(owner)


def _without_computing_hooks(table: Mapping[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in table.items() if not isinstance(hook, _COMPUTING_HOOKS)}


def gradient_hooks(tensor: Tensor) -> dict[str, Any]:
    """The tensor's hooks, by the attribute to set on another tensor to share them."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return {name: getattr(tensor, name) for name in names if getattr(tensor, name, None)}


def copy_of_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a shallow copy that keeps `_metadata`, the modules' versions."""
    copy: Any = collections.OrderedDict(state_dict)
    copy._metadata = getattr(state_dict, "_metadata", None)
    return copy


def loading_swaps_tensors() -> bool:
    """Whether a parameter stays the same object even under `assign=True`."""
    return getattr(torch.__future__, "get_swap_module_params_on_conversion", bool)()


def before_loading(module: nn.Module, hook: Any) -> None:
    """Has `load_state_dict` call `hook(state, prefix, ...)` first. It is public from torch 2.5."""
    module._register_load_state_dict_pre_hook(hook)
