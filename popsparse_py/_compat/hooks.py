"""Moves hooks between modules or tensors. torch has public ways only to add and remove them."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, nn

# The dictionaries of hooks and of their options. Later versions of torch have more.
_OF_MODULES = [name for name in vars(nn.Module()) if "hook" in name]
_OF_TENSORS = "_backward_hooks", "_post_accumulate_grad_hooks"


def move(old: nn.Module, new: nn.Module, without: type) -> None:
    """Gives `new` the hooks of `old`, except forward pre-hooks of the class `without`.

    The dictionaries themselves move, so that each `RemovableHandle` still removes its hook.
    """
    vars(new).update({name: value for name, value in vars(old).items() if name in _OF_MODULES})
    old._forward_pre_hooks = old._forward_pre_hooks.copy()
    for key, hook in old._forward_pre_hooks.items():
        if isinstance(hook, without):
            del new._forward_pre_hooks[key]


def rebind(module: nn.Module) -> None:
    """Points moved `load_state_dict` pre-hooks, which hold a weak reference, at their module."""
    hook: Any
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(module)


def of_tensor(tensor: Tensor) -> dict[str, Any]:
    """The tensor's gradient hooks, by the attribute to set on another tensor to share them."""
    return {name: getattr(tensor, name) for name in _OF_TENSORS if getattr(tensor, name, None)}
