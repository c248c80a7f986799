"""The fused RMSNorm and gated MLP."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from ... import _backends
from ..._ops import dispatch
from .base import Fused, int8_children, int8_operands, is_close, takes_kernel, trial_input

# Each is x * sigmoid(a * x + b * x**3), for these (a, b).
_ACTIVATIONS: dict[tuple[float, float], Callable[[Tensor], Tensor]] = {
    (1.0, 0.0): functional.silu,
    (1.5957691216, 0.0713548163): functools.partial(functional.gelu, approximate="tanh"),
}


class _FusedByRows(Fused):
    def _run_kernel(self, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if len(args) != 1 or kwargs or not takes_kernel(args[0]):
            return None
        x = args[0]
        rows = x if dispatch.is_one_matrix(x.shape) else x.flatten(0, -2)
        out = self._run_on_rows(rows)
        return out if out is None or rows is x else out.view(*x.shape[:-1], out.shape[-1])

    def _run_on_rows(self, rows: Tensor) -> Tensor | None:
        raise NotImplementedError


def _takes_one_argument(module: Any) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


class FusedRMSNorm(_FusedByRows):
    def _run_on_rows(self, rows: Tensor) -> Tensor | None:
        weight = self._parameters.get("weight")
        if weight is None or weight.dtype is not rows.dtype or dispatch.needs_grad(weight):
            return None
        return _backends.load("cpu").rms_norm(rows, weight, *self._fusion)

    @staticmethod
    def _recognize(module: Any) -> tuple[float, float] | None:
        """The epsilon, and what is added to the weight."""
        if not _takes_one_argument(module) or list(module.state_dict()) != ["weight"]:
            return None
        if module.weight.dim() != 1:
            return None
        width = len(module.weight)
        # The smallest rows show the epsilon.
        x = (trial_input(2, 21, width) + 1) * torch.logspace(-7, 3, 21).unsqueeze(1)
        weight = trial_input(width)
        found = torch.func.functional_call(module, {"weight": weight}, (x,))
        epsilons = [value for value in vars(module).values() if isinstance(value, float)]
        for epsilon, offset in itertools.product(epsilons, (0.0, 1.0)):
            expected = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight + offset)
            if is_close(found, expected, 1e-5):
                return epsilon, offset
        return None


class FusedGatedMLP(_FusedByRows):
    def _run_on_rows(self, rows: Tensor) -> Tensor | None:
        names, activation = self._fusion
        operands = int8_operands(self, names)
        if operands is None:
            return None
        return _backends.load("cpu").gated_mlp(operands, rows, *activation)

    @staticmethod
    def _recognize(module: Any) -> tuple[Any, tuple[float, float]] | None:
        """The names of the gate, up and down projections, and the activation's terms."""
        layers = int8_children(module)
        if len(layers) != 3 or not _takes_one_argument(module):
            return None
        for names in itertools.permutations(layers):
            gate, up, down = (layers[name] for name in names)
            if gate.layout.shape != up.layout.shape or down.in_features != gate.out_features:
                continue
            # These rows' gates tell activations apart, and pass any limit that the module sets.
            x = trial_input(1, 4, gate.in_features)
            x = x / gate(x).std() * torch.tensor([[0.5], [2], [30], [1000]])
            found = module(x)
            for terms, activation in _ACTIVATIONS.items():
                if is_close(found, down(activation(gate(x)) * up(x)), 0.01):
                    return names, terms
        return None
