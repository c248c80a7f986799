"""Importance scores of blocks, other than their magnitude."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._backends.interface import acc_dtype
from .._utils import checks
from ..layout import Layout
from ..nn import BlockSparseLinear, _ddp, _weights
from ._optimizer_state import with_inner_optimizers
from ._prune import Layers, positions

Score = Callable[[BlockSparseLinear], Tensor]

_DECAY = 0.98  # the EMA spans about 50 steps


def evaluate(pruned: Layers, score: Score) -> dict[str, Tensor]:
    """Each layer's scores, as float64 `[blocks]` on the CPU, summed over DDP ranks."""
    scores = {}
    for name, layer in pruned.items():
        own, what = score(layer), f"the score of layer {name!r}"
        checks.tensor(what, own)
        if own.shape != (layer.layout.num_blocks,):
            raise ValueError(
                f"{what} must have one number for each stored block, as "
                f"{(layer.layout.num_blocks,)}, got shape {tuple(own.shape)}"
            )
        own = own.detach().to(layer.weight.device, acc_dtype(own.dtype), copy=True)
        _ddp.sum_over_ranks(layer, own)
        scores[name] = own.cpu().double()
        if scores[name].isnan().any():
            raise ValueError(f"{what} must not be NaN")
    return scores


class GradientScores:
    """An EMA of each block's sum of `(weight * grad) ** 2`, over the steps that use its layer.

    A hook on the optimizer's step reads the gradients, since many loops clear them right after it.
    """

    def __init__(self, pruned: Layers, optimizer: Optimizer | None) -> None:
        for name, layer in pruned.items():
            if not layer.weight.requires_grad:
                raise ValueError(
                    f"score='gradient' needs gradients, but layer {name!r} is frozen: "
                    "unfreeze it, or leave it out with include"
                )
        self._layers, self._optimizer = pruned, optimizer
        nothing = torch.empty(0, device="cpu")
        self._means = {layer: _Mean(nothing.long(), nothing) for layer in pruned.values()}
        self._recorded = torch.tensor(0, device="cpu")  # a tensor, to avoid host syncs
        self._is_due = True
        self._register_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register_hooks()  # a copy of an optimizer has no hooks

    def __call__(self, layer: BlockSparseLinear) -> Tensor:
        return self._means[layer].on(layer)

    def is_empty(self) -> bool:
        return not self._recorded

    def end_step(self, needs_more: bool) -> None:
        self._record()  # unless the optimizer's hook already did
        self._is_due = needs_more

    def state_dict(self) -> dict[str, Any]:
        means = self._means.values()
        return {
            "recorded": int(self._recorded),
            "places": [mean.places.clone() for mean in means],
            "means": [mean.values.to("cpu", copy=True) for mean in means],
        }

    def load_state_dict(self, state: Mapping[str, Any], needs_more: bool) -> None:
        """The model may be loaded before or after: means find their blocks by position."""
        means = {}
        saved = zip(self._layers.items(), state["places"], state["means"])
        for (name, layer), places, values in saved:
            if places.dim() != 1 or places.shape != values.shape:
                raise ValueError(f"state must have a position for each score of layer {name!r}")
            means[layer] = _Mean(places.to("cpu", copy=True), values.clone())
        recorded = checks.integer("recorded", state["recorded"], 0)
        self._recorded = torch.tensor(recorded, device="cpu")
        self._means, self._is_due = means, needs_more

    def _register_hooks(self) -> None:
        record = weakref.WeakMethod(self._record)  # the optimizer must not keep this alive

        def hook(*_: Any) -> None:
            if alive := record():
                alive()

        for each in with_inner_optimizers(self._optimizer):
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                weakref.finalize(self, each.register_step_post_hook(hook).remove)

    @torch.no_grad()
    def _record(self) -> None:
        """Updates the means unless a gradient overflowed, with no host sync."""
        if not self._is_due or all(layer.weight.grad is None for layer in self._means):
            return
        scores = {layer: _squared_saliency(layer.weight) for layer in self._means}
        sums = [
            x.sum(dtype=acc_dtype(x.dtype)) for x in (*scores.values(), *self._other_gradients())
        ]
        is_finite = torch.stack([x.isfinite().to(sums[0].device) for x in sums]).all()
        # A step that does not use a layer counts as its average step, or it would rank too low.
        weight_so_far = 1 - _DECAY**self._recorded
        for layer, score in scores.items():
            mean, weight = self._means[layer].on(layer), weight_so_far.to(score)
            past = mean.where(mean.any(), score * weight)
            now = score.where(score.any(), mean / weight.clamp(min=1 - _DECAY))
            mean.copy_(past.lerp(now, 1 - _DECAY).where(is_finite.to(mean.device), mean))
        self._recorded, self._is_due = self._recorded + is_finite, False

    def _other_gradients(self) -> Iterator[Tensor]:
        """If one of these overflowed, the pruned weights' may be finite but not yet unscaled."""
        own = {layer.weight for layer in self._means}
        for group in [] if self._optimizer is None else self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in own and parameter.grad is not None:
                    gradient = parameter.grad
                    yield gradient.coalesce().values() if gradient.is_sparse else gradient


class _Mean:
    """One value for each block at `places`, which are `positions` in the layer's grid."""

    def __init__(self, places: Tensor, values: Tensor) -> None:
        self.places, self.values = places, values
        self._layout: Layout | None = None

    def on(self, layer: BlockSparseLinear) -> Tensor:
        """The values, moved to the blocks that the layer has now. A new block starts at zero."""
        if layer.layout is not self._layout:
            places, old = positions(layer.layout), self.values.cpu()
            values = old.new_zeros(len(places))
            values[torch.isin(places, self.places)] = old[torch.isin(self.places, places)]
            self.places, self.values, self._layout = places, values, layer.layout
        self.values = self.values.to(layer.weight.device, acc_dtype(layer.weight.dtype))
        return self.values


def _squared_saliency(weight: Tensor) -> Tensor:
    if weight.grad is None:
        return weight.new_zeros(len(weight), dtype=acc_dtype(weight.dtype))
    return _weights.norms(weight.to(acc_dtype(weight.dtype)) * weight.grad).square()
