"""Changes the layouts of `BlockSparseLinear` layers while they train."""

from __future__ import annotations

import abc
import math
import warnings
from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._convert import find_modules
from .._utils import checks
from ..nn import _checkpoint
from . import _budgets, _importance, _prune
from ._importance import GradientScores, Score

__all__ = ["GradualPruner", "RigL"]

# A loss scale can overflow for so many steps at the start, while it finds its level.
_OVERFLOWS = 32


class _Schedule(abc.ABC):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        start: int,
        end: int,
        every: int,
        include: find_modules.Include,
    ) -> None:
        self._start = checks.integer("start", start, 0)
        self._end = checks.integer("end", end, self._start + 1)
        self._every = checks.integer("every", every, 1)
        self._layers = _prune.find_layers(model, optimizer, include)
        _prune.check_state(self._layers, optimizer)
        self._optimizer = optimizer
        self._steps = 0

    @abc.abstractmethod
    def step(self) -> bool:
        """Call after each step of the optimizer. Returns whether any layout changed."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, as plain numbers and tensors."""
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if set(state) != set(self.state_dict()):
            raise ValueError(
                f"state must come from a {type(self).__name__}, with the keys "
                f"{list(self.state_dict())}, got {list(state)}"
            )
        self._steps = checks.integer("steps", state["steps"], 0)

    def _is_periodic(self, step: int) -> bool:
        return self._start < step < self._end and (step - self._start) % self._every == 0

    def _progress(self, step: int) -> float:
        return (step - self._start) / (self._end - self._start)


class GradualPruner(_Schedule):
    """Pruning on the cubic schedule of Zhu and Gupta (2017).

    From step `start` to step `end`, the share of stored blocks falls from what it is now to
    `density`, fast at first. Blocks are dropped every `every` steps, and at `end`.

    Args:
        score: what ranks a block. "magnitude" is its norm, and "gradient" a running mean of its
            sum of `(weight * grad) ** 2`. A function of the layer gives a tensor `[num_blocks]`.
        budget: with "layer", each layer reaches `density`. With "model" they reach it together,
            and all their blocks compete, though each layer keeps at least one.
    """

    # What the pickles of the first release, which lack these, did.
    _score: Score | None = None
    _budget = "layer"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        density: float,
        *,
        end: int,
        start: int = 0,
        every: int = 1,
        include: find_modules.Include = None,
        score: str | Score = "magnitude",
        budget: str = "layer",
    ) -> None:
        self._density = checks.share("density", density)
        if not callable(score) and score not in ("magnitude", "gradient"):
            raise ValueError(
                f"score must be 'magnitude', 'gradient' or a function of the layer, got {score!r}"
            )
        if budget not in ("layer", "model"):
            raise ValueError(f"budget must be 'layer' or 'model', got {budget!r}")
        super().__init__(model, optimizer, start, end, every, include)
        self._initial = {
            name: layer.layout.num_blocks / max(_budgets.block_count(layer), 1)
            for name, layer in self._layers.items()
        }
        self._budget = budget
        if callable(score):
            self._score = score
        elif score == "gradient":
            self._score = GradientScores(self._layers, optimizer)

    def step(self) -> bool:
        self._steps += 1
        if isinstance(self._score, GradientScores):
            self._score.end_step(needs_more=self._steps < self._end)
        is_due = self._is_periodic(self._steps) or self._steps == self._end
        if not is_due or self._awaits_gradients():
            return False
        _prune.check_state(self._layers, self._optimizer)
        return _prune.keep_blocks(self._layers, self._optimizer, self._kept())

    def state_dict(self) -> dict[str, Any]:
        state = {**super().state_dict(), "initial_densities": list(self._initial.values())}
        if isinstance(self._score, GradientScores):
            state["scores"] = self._score.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        initial = [checks.share("density", d) for d in state.get("initial_densities", ())]
        if len(initial) != len(self._layers):
            raise ValueError(
                f"state must come from a GradualPruner of {len(self._layers)} layers, "
                f"got the initial densities of {len(initial)}"
            )
        if ("scores" in state) != isinstance(self._score, GradientScores):
            which = "with" if "scores" in state else "without"
            raise ValueError(f"state comes from a GradualPruner {which} score='gradient'")
        super().load_state_dict(state)
        self._initial = dict(zip(self._layers, initial))
        if isinstance(self._score, GradientScores):
            self._score.load_state_dict(state["scores"], needs_more=self._steps < self._end)

    def _awaits_gradients(self) -> bool:
        if not isinstance(self._score, GradientScores) or not self._score.is_empty():
            return False
        if self._steps >= min(self._end, _OVERFLOWS):
            raise RuntimeError(
                f"score='gradient' has seen no finite gradient in {self._steps} steps: "
                "call step() once after each backward pass and step of the optimizer, and before "
                "the gradients are cleared"
            )
        return True

    def _kept(self) -> dict[str, Tensor]:
        remaining = (1 - self._progress(self._steps)) ** 3
        densities = {
            name: self._density + (initial - self._density) * remaining
            for name, initial in self._initial.items()
        }
        scores = None if self._score is None else _importance.agreed(self._layers, self._score)
        if self._budget == "layer":
            return _budgets.by_layer(self._layers, densities, scores)
        layers = self._layers
        if scores is not None and isinstance(self._score, GradientScores):
            # Without a gradient all of a layer's blocks score 0, which says nothing about them.
            layers = {name: x for name, x in layers.items() if scores[name].any()} or layers
        unranked = [name for name in self._layers if name not in layers]
        if unranked and self._steps == self._end:
            warnings.warn(
                f"{len(unranked)} layers have had no gradient and were not pruned, starting with "
                f"{unranked[:3]}. Train on data that uses them, or leave them out with include.",
                stacklevel=3,
            )
        return _budgets.by_model(layers, densities, scores)


class RigL(_Schedule):
    """Prune and regrow at a constant density (Evci et al., 2020).

    Every `every` steps between `start` and `end`, each layer swaps its weakest blocks for the
    absent ones whose dense gradient is largest, which start at zero. The share that is swapped
    falls from `fraction` to nothing on a cosine. The dense gradient is that of every backward pass
    since the step before, so only those passes cost dense time and memory.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        fraction: float = 0.3,
        *,
        end: int,
        start: int = 0,
        every: int = 100,
        include: find_modules.Include = None,
    ) -> None:
        self._fraction = checks.share("fraction", fraction)
        super().__init__(model, optimizer, start, end, every, include)
        self._set_probes()

    def step(self) -> bool:
        changed = self._is_periodic(self._steps + 1) and self._update()
        self._steps += 1
        self._set_probes()
        return changed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._set_probes()

    def _set_probes(self) -> None:
        recording = self._is_periodic(self._steps + 1)
        for layer in self._layers.values():
            layer._probe = None
            if recording and layer.weight.requires_grad:
                dtype = torch.promote_types(layer.weight.dtype, torch.float32)
                zero = torch.zeros((), dtype=dtype, device=layer.weight.device)
                layer._probe = zero.expand(layer.layout.shape).requires_grad_()

    def _update(self) -> bool:
        _prune.check_state(self._layers, self._optimizer)
        every = {layer: layer._probe for layer in self._layers.values()}
        probes = {layer: probe for layer, probe in every.items() if probe is not None}
        if all(probe.grad is None for probe in probes.values()):
            raise RuntimeError(
                "no layer has had a gradient since the last step: "
                "call step() once after each backward pass and step of the optimizer"
            )
        fraction = self._fraction * (1 + math.cos(math.pi * self._progress(self._steps + 1))) / 2
        changed = False
        for layer, probe in probes.items():
            gradient = (
                probe.new_zeros(probe.shape) if probe.grad is None else probe.grad.contiguous()
            )
            _checkpoint.sum_over_ranks(layer, gradient)
            changed |= _prune.regrow(layer, self._optimizer, gradient, fraction)
        return changed
