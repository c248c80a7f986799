"""Which of torch's transforms can follow an `autograd.Function` that has only a backward pass."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

from .versions import TORCH_VERSION


def follow_functions() -> bool:
    """Whether all that are active can: `grad`, `vjp` and `vmap`, but not forward mode."""
    if forward_ad._current_level >= 0:
        return False
    if not torch._C._are_functorch_transforms_active():
        return True
    functorch = torch._C._functorch
    return TORCH_VERSION >= (2, 4) and all(
        level.key() != functorch.TransformType.Functionalize
        for level in functorch.get_interpreter_stack()
    )
