"""What the fused modules share."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Iterable

import torch
from torch import Tensor, nn

from ... import _backends
from ..._compat import autocast, tracing
from ..._ops import dispatch
from ...nn import QuantizedBlockSparseLinear

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MOST_PARTS = 6


class Fused(nn.Module):
    """Mixed into a module's class, whose own `forward` runs whatever the kernel cannot.

    So the module stays an instance of that class, by which transformers finds it. Pickled models
    name the subclasses of this one, and `new_fused`.
    """

    _fusion: Any  # what `_recognize` found

    @classmethod
    def try_on(cls, module: Any) -> bool:
        found = cls._recognize(module)
        if found is not None:
            kinds: Any = cls, module.__class__
            module._fusion, module.__class__ = found, _mixed(*kinds)
        return found is not None

    @staticmethod
    def _recognize(module: Any) -> Any:
        """The kernel's constants, or None if the module computes something else."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = None if self.training or tracing.is_compiling() else self._run_kernel(args, kwargs)
        return super().forward(*args, **kwargs) if out is None else out

    def _run_kernel(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if the kernel does not take this call."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_fused, type(self).__bases__, self.__getstate__()


@functools.lru_cache(None)
def _mixed(fused: type, own: type) -> Any:
    return type(f"Fused{own.__name__}", (fused, own), {"__module__": own.__module__})


def new_fused(fused: type, own: type) -> Any:
    return object.__new__(_mixed(fused, own))


def takes_kernel(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.dtype in _DTYPES
        and not x.requires_grad
        and _backends.name_for(x) == "cpu"
        and not autocast.is_on_anywhere()
    )


def int8_operands(module: nn.Module, names: Iterable[str]) -> list[Any] | None:
    """Those of the named children, or None if any child must be called as a module."""
    children: Any = module._modules
    if not all(x is None or _is_unhooked(x) for x in children.values()):
        return None
    operands = []
    for name in names:
        layer = children[name]
        if type(layer) is not QuantizedBlockSparseLinear:
            return None
        weight, scale, bias, layout = layer._operands()
        if dispatch.needs_grad(scale, bias):
            return None
        operands.append((weight, scale, bias, layout._index))
    return operands


def int8_children(module: nn.Module) -> dict[str, Any]:
    """Nothing if the module has any other state."""
    layers = {
        name: x for name, x in module.named_children() if type(x) is QuantizedBlockSparseLinear
    }
    owners = {key.partition(".")[0] for key in module.state_dict()}
    return layers if owners == layers.keys() else {}


def _is_unhooked(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_plain(module: nn.Module) -> bool:
    """Whether it is small, and runs nothing that a user has added."""
    parts = list(itertools.islice(module.modules(), _MOST_PARTS + 1))
    return len(parts) <= _MOST_PARTS and all(map(_is_unhooked, parts))


def trial_input(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """In each row, so that large ones do not hide small ones."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all())
