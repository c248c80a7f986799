"""Replaces RMSNorms and gated MLPs with modules that take one kernel call each.

Every model has classes of its own for them, so they are recognized by what they compute.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _backends
from .._compat import autocast, tracing
from .._convert import replace
from .._ops import dispatch
from ..nn import QuantizedBlockSparseLinear

# Each is x * sigmoid(a * x + b * x**3), for these (a, b).
_ACTIVATIONS: dict[tuple[float, float], Callable[[Tensor], Tensor]] = {
    (1.0, 0.0): functional.silu,
    (1.5957691216, 0.0713548163): functools.partial(functional.gelu, approximate="tanh"),
}
_DTYPES = torch.float32, torch.bfloat16, torch.float16


def fuse(model: nn.Module) -> None:
    fused = {}
    for module in model.modules():
        if not isinstance(module, Fused) and _is_plain(module):
            # A module that is something else may fail on the trial input in any way.
            with contextlib.suppress(Exception), torch.no_grad():
                fused[module] = _as_rms_norm(module) or _as_gated_mlp(module)
    replace.swap(model, {old: new for old, new in fused.items() if new is not None})


class Fused(nn.Module):
    """Shares its state with the original module, which runs whatever the kernel cannot."""

    def __init__(self, original: nn.Module) -> None:
        vars(self).update(vars(original), original=original)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self.original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        out = None
        if _takes_kernel(x) and not self.training:
            rows = x if dispatch.is_one_matrix(x.shape) else x.flatten(0, -2)
            out = self._run_kernel(rows)
        if out is None:
            self.original.training = self.training
            return self.original.forward(*args, **kwargs)
        return out if rows is x else out.view(*x.shape[:-1], out.shape[-1])

    def _run_kernel(self, rows: Tensor) -> Tensor | None:
        raise NotImplementedError


def _takes_kernel(x: Any) -> bool:
    return (
        not tracing.is_compiling()
        and type(x) is Tensor
        and x.dtype in _DTYPES
        and not x.requires_grad
        and _backends.name_for(x) == "cpu"
        and not autocast.is_on_anywhere()
    )


class FusedRMSNorm(Fused):
    """Pickled models name this class and the next."""

    def __init__(self, original: nn.Module, epsilon: float, weight_offset: float) -> None:
        super().__init__(original)
        self._constants = epsilon, weight_offset

    def _run_kernel(self, rows: Tensor) -> Tensor | None:
        weight = self._parameters.get("weight")
        if weight is None or weight.dtype is not rows.dtype or dispatch.needs_grad(weight):
            return None
        return _backends.load("cpu").rms_norm(rows, weight, *self._constants)


class FusedGatedMLP(Fused):
    def __init__(self, original: nn.Module, names: Any, activation: tuple[float, float]) -> None:
        super().__init__(original)
        self._names, self._activation = names, activation

    def _run_kernel(self, rows: Tensor) -> Tensor | None:
        operands = []
        for name in self._names:
            layer: Any = self._modules[name]
            if type(layer) is not QuantizedBlockSparseLinear or not _is_unhooked(layer):
                return None
            weight, scale, bias, layout = layer._operands()
            if dispatch.needs_grad(scale, bias):
                return None
            operands.append((weight, scale, bias, layout._index))
        return _backends.load("cpu").gated_mlp(operands, rows, *self._activation)


def _is_unhooked(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _is_plain(module: nn.Module) -> bool:
    """Whether it takes one argument, and runs nothing that a user has added."""
    parts = list(itertools.islice(module.modules(), 7))
    if len(parts) == 7 or not all(map(_is_unhooked, parts)):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


def _trial(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """In each row, so that large ones do not hide small ones."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all())


def _as_rms_norm(module: Any) -> FusedRMSNorm | None:
    if list(module.state_dict()) != ["weight"] or module.weight.dim() != 1:
        return None
    width = len(module.weight)
    # The smallest rows show the epsilon.
    x = (_trial(2, 21, width) + 1) * torch.logspace(-7, 3, 21).unsqueeze(1)
    weight = _trial(width)
    found = torch.func.functional_call(module, {"weight": weight}, (x,))
    epsilons = [value for value in vars(module).values() if isinstance(value, float)]
    for epsilon, offset in itertools.product(epsilons, (0.0, 1.0)):
        expected = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight + offset)
        if _is_close(found, expected, 1e-5):
            return FusedRMSNorm(module, epsilon, offset)
    return None


def _as_gated_mlp(module: Any) -> FusedGatedMLP | None:
    layers = {
        name: x for name, x in module.named_children() if type(x) is QuantizedBlockSparseLinear
    }
    owners = {key.partition(".")[0] for key in module.state_dict()}
    if len(layers) != 3 or owners != layers.keys():
        return None
    for names in itertools.permutations(layers):
        gate, up, down = (layers[name] for name in names)
        if gate.layout.shape != up.layout.shape or down.in_features != gate.out_features:
            continue
        # The gates of these rows tell activations apart, and pass any limit that the module sets.
        x = _trial(1, 4, gate.in_features)
        x = x / gate(x).std() * torch.tensor([[0.5], [2], [30], [1000]])
        found = module(x)
        for terms, activation in _ACTIVATIONS.items():
            if _is_close(found, down(activation(gate(x)) * up(x)), 0.01):
                return FusedGatedMLP(module, names, terms)
    return None
