"""Schedules that change the layouts of `BlockSparseLinear` layers while they train."""

from __future__ import annotations

import math
import warnings
from typing import Any, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from .._backends.interface import acc_dtype
from .._convert import find_modules
from .._utils import checks
from .._utils.interrupts import with_cleanup
from ..nn import _ddp
from . import _importance, _prune
from ._importance import GradientScores, Score

__all__ = ["GradualPruner", "RigL"]

# Loss scaling may overflow for this many steps at the start, until it finds its scale.
_MAX_OVERFLOWS = 32


class _Schedule:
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
        self._optimizer = optimizer
        self._steps = 0

    def state_dict(self) -> dict[str, Any]:
        """Returns the schedule's state, as plain numbers and tensors."""
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes a schedule that was built with the same arguments.

        Args:
            state: The result of `state_dict()`. The model may be loaded before or after it.
        """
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
    """Gradual pruning, on the cubic schedule of Zhu and Gupta (2017).

    At step `t`, a layer that began with the share `initial` of its blocks keeps
    `density + (initial - density) * (1 - (t - start) / (end - start)) ** 3` of them. The best block
    of each block row is the last to go, and a density of 0 keeps no block.

    Args:
        model: A model with `BlockSparseLinear` layers, as from `sparsify(model, block, 1.0)`.
        optimizer: Its state follows the blocks. None if nothing trains.
        density: The share of all blocks that remain at `end`.
        end: The step of the last pruning. The first call of `step()` is step 1.
        start: The step after which pruning begins.
        every: The number of steps between prunings.
        include: Globs over whole layer names, or a function of `(name, module)`.
        score: What ranks a block. "magnitude" is its norm. "gradient" is an EMA, over about 50
            steps, of its sum of `(weight * grad) ** 2`; steps that overflow or do not use the layer
            are skipped. A function of the layer returns a tensor `[num_blocks]`. Magnitude breaks
            ties, and scores are summed over the ranks of a `DistributedDataParallel`.
        budget: With "layer", each layer reaches `density`. With "model" the layers reach it
            together, and all their blocks compete by score per weight. Then, under
            `score="gradient"`, a layer is left as it is until it has had a gradient.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> _ = ps.sparsify(model, block=8, density=1.0)
        >>> pruner = ps.pruning.GradualPruner(model, None, density=0.25, end=4, every=2)
        >>> [(pruner.step(), model[0].layout.num_blocks) for _ in range(4)]
        [(False, 64), (True, 22), (False, 22), (True, 16)]
    """

    # Defaults for old pickles, which lack these attributes.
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
            name: layer.layout.num_blocks / max(_prune.block_count(layer), 1)
            for name, layer in self._layers.items()
        }
        self._budget = budget
        if callable(score):
            self._score = score
        elif score == "gradient":
            self._score = GradientScores(self._layers, optimizer)

    def step(self) -> bool:
        """Advances the schedule. Call it once after each `optimizer.step()`.

        Returns:
            Whether any layout changed.
        """
        step, changed = self._steps + 1, False
        if isinstance(self._score, GradientScores):
            self._score.end_step(needs_more=step < self._end)
        if (self._is_periodic(step) or step == self._end) and not self._awaits_gradients(step):
            _prune.check_state(self._layers, self._optimizer)
            changed = _prune.keep_blocks(self._layers, self._optimizer, self._kept(step))
        self._steps = step  # last, so that the next call completes an interrupted step
        return changed

    def state_dict(self) -> dict[str, Any]:
        """Returns the schedule's state, with any gradient scores, as numbers and tensors."""
        state = {**super().state_dict(), "initial_densities": list(self._initial.values())}
        if isinstance(self._score, GradientScores):
            state["scores"] = self._score.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state`, the `state_dict()` of a pruner with the same arguments."""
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

    def _awaits_gradients(self, step: int) -> bool:
        if not isinstance(self._score, GradientScores) or not self._score.is_empty():
            return False
        if step >= min(self._end, _MAX_OVERFLOWS):
            raise RuntimeError(
                f"score='gradient' has seen no finite gradient in {step} steps: "
                "call step() once after each backward pass and step of the optimizer, and before "
                "the gradients are cleared"
            )
        return True

    def _kept(self, step: int) -> dict[str, Tensor]:
        remaining = (1 - self._progress(step)) ** 3
        densities = {
            name: self._density + (initial - self._density) * remaining
            for name, initial in self._initial.items()
        }
        scores = None if self._score is None else _importance.evaluate(self._layers, self._score)
        if self._budget == "layer":
            return _prune.by_layer(self._layers, densities, scores)
        layers = self._layers
        if scores is not None and isinstance(self._score, GradientScores):
            # Without a gradient all of a layer's blocks score 0, which says nothing about them.
            layers = {name: x for name, x in layers.items() if scores[name].any()} or layers
        unranked = [name for name in self._layers if name not in layers]
        if unranked and step == self._end:
            warnings.warn(
                f"{len(unranked)} layers have had no gradient and were not pruned, starting with "
                f"{unranked[:3]}. Train on data that uses them, or leave them out with include.",
                stacklevel=3,
            )
        return _prune.by_model(layers, densities, scores)


class RigL(_Schedule):
    """Prunes and regrows blocks at a constant density (Evci et al., 2020).

    Each layer swaps its weakest blocks for the absent ones whose dense gradient has the largest
    norm, and leaves no block row empty that it could fill. New blocks start at zero, and are whole
    even in an `exact` layer. Only the step before a swap computes the dense gradient, over all its
    backward passes. A layer is skipped if it is frozen, or if its gradient overflowed.

    Args:
        model: A model with `BlockSparseLinear` layers, at their final density.
        optimizer: Its state follows the blocks. None if nothing trains.
        fraction: The share of the stored blocks that is swapped. It decays to 0 on a cosine.
        end: The step before which the swaps stop. The first call of `step()` is step 1.
        start: The step after which they begin.
        every: The number of steps between swaps.
        include: Globs over whole layer names, or a function of `(name, module)`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> _ = ps.sparsify(model, block=8, density=0.25)
        >>> rigl = ps.pruning.RigL(model, None, end=100, every=1)
        >>> model(torch.randn(4, 64)).square().sum().backward()
        >>> rigl.step(), model[0].layout.density
        (True, 0.25)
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
        """Advances the schedule. Call it once after each `optimizer.step()`.

        Returns:
            Whether any layout changed.
        """
        return with_cleanup(self._advance, self._set_probes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state`, the `state_dict()` of a `RigL` with the same arguments."""
        super().load_state_dict(state)
        self._set_probes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_probes()  # a copy of a layer has no probe

    def __del__(self) -> None:
        """An abandoned run must not leave its layers computing dense gradients."""
        for layer in getattr(self, "_layers", {}).values():
            if getattr(layer._probe, "owner", None) == id(self):
                layer._probe = None

    def _set_probes(self) -> None:
        """A probe is a matrix of zeros that a layer adds to its weight, for the dense gradient."""
        recording = self._is_periodic(self._steps + 1)
        for layer in self._layers.values():
            probe: Any = None
            if recording and layer.weight.requires_grad:
                zero = layer.weight.new_zeros((), dtype=acc_dtype(layer.weight.dtype))
                probe = zero.expand(layer.layout.shape).requires_grad_()
                probe.owner = id(self)
            layer._probe = probe

    def _advance(self) -> bool:
        self._steps += 1
        if not self._is_periodic(self._steps):
            return False
        _prune.check_state(self._layers, self._optimizer)
        probes = {name: x._probe for name, x in self._layers.items() if x._probe is not None}
        if all(probe.grad is None for probe in probes.values()):
            raise RuntimeError(
                "no layer has had a gradient since the last step: "
                "call step() once after each backward pass and step of the optimizer"
            )
        fraction = self._fraction * (1 + math.cos(math.pi * self._progress(self._steps))) / 2
        changed = False
        for name, probe in probes.items():
            layer, grad = self._layers[name], probe.grad
            gradient = probe.new_zeros(probe.shape) if grad is None else grad.contiguous()
            _ddp.sum_over_ranks(layer, gradient)
            changed |= _prune.regrow(name, layer, self._optimizer, gradient, fraction)
        return changed
