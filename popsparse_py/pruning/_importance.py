"""What each stored block is worth, by other measures than its magnitude."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._utils import checks
from ..layout import Layout
from ..nn import BlockSparseLinear, _checkpoint, _weights
from ._budgets import Layers
from ._optimizer_state import with_inner_optimizers

Score = Callable[[BlockSparseLinear], Tensor]

_DECAY = 0.98  # the running mean reaches back about 50 steps


def agreed(pruned: Layers, score: Score) -> dict[str, Tensor]:
    """Float64 `[blocks]` on the CPU for each layer: the sum over the ranks that share it."""
    scores = {}
    for name, layer in pruned.items():
        own, what = score(layer), f"the score of layer {name!r}"
        checks.tensor(what, own)
        if own.shape != (layer.layout.num_blocks,):
            raise ValueError(
                f"{what} must have one number for each stored block, as "
                f"{(layer.layout.num_blocks,)}, got shape {tuple(own.shape)}"
            )
        dtype = torch.promote_types(own.dtype, torch.float32)
        own = own.detach().to(layer.weight.device, dtype, copy=True)
        _checkpoint.sum_over_ranks(layer, own)
        scores[name] = own.cpu().double()
        if scores[name].isnan().any():
            raise ValueError(f"{what} must not be NaN")
    return scores


class GradientScores:
    """A running mean of each block's sum of `(weight * grad) ** 2`.

    The optimizer's own step records the gradients, since many loops clear them straight after it.
    """

    def __init__(self, pruned: Layers, optimizer: Optimizer | None) -> None:
        for name, layer in pruned.items():
            if not layer.weight.requires_grad:
                raise ValueError(
                    f"score='gradient' needs gradients, but layer {name!r} is frozen: "
                    "unfreeze it, or leave it out with include"
                )
        self._layers, self._optimizer = pruned, optimizer
        self._means = {layer: _Mean.zero(layer) for layer in pruned.values()}
        self._recorded = torch.tensor(0, device="cpu")  # counted where the gradients are
        self._is_due = True
        self._listen()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._listen()  # a copy of an optimizer has no hooks

    def __call__(self, layer: BlockSparseLinear) -> Tensor:
        return self._means[layer].on(layer)

    def is_empty(self) -> bool:
        return not self._recorded

    def end_step(self, needs_more: bool) -> None:
        self._record()  # unless the optimizer has
        self._is_due = needs_more

    def state_dict(self) -> dict[str, Any]:
        means = self._means.values()
        return {
            "recorded": int(self._recorded),
            "places": [mean.places.clone() for mean in means],
            "means": [mean.values.to("cpu", copy=True) for mean in means],
        }

    def load_state_dict(self, state: Mapping[str, Any], needs_more: bool) -> None:
        """The model may be loaded before or after: a mean finds its block by place."""
        means = {}
        for (name, layer), places, values in zip(
            self._layers.items(), state["places"], state["means"]
        ):
            if places.dim() != 1 or places.shape != values.shape:
                raise ValueError(f"state must have a place for each score of layer {name!r}")
            means[layer] = _Mean(places.to("cpu", copy=True), values.clone())
        self._recorded = torch.tensor(
            checks.integer("recorded", state["recorded"], 0), device="cpu"
        )
        self._means, self._is_due = means, needs_more

    def _listen(self) -> None:
        record = weakref.WeakMethod(self._record)  # or the optimizer would keep us at work

        def hook(*_: Any) -> None:
            alive = record()
            if alive is not None:
                alive()

        for each in with_inner_optimizers(self._optimizer):
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                weakref.finalize(self, each.register_step_post_hook(hook).remove)

    @torch.no_grad()
    def _record(self) -> None:
        """With no wait for the device."""
        if not self._is_due or all(layer.weight.grad is None for layer in self._means):
            return
        self._is_due = False
        scores = {layer: _score_now(layer) for layer in self._means}
        device = next(iter(scores.values())).device
        sums = [x.sum(dtype=_wide(x)) for x in (*scores.values(), *self._other_gradients())]
        is_finite = torch.stack([x.isfinite().to(device) for x in sums]).all()
        for layer, score in scores.items():
            mean = self._means[layer].on(layer)
            mean.copy_(torch.where(is_finite.to(mean.device), mean.lerp(score, 1 - _DECAY), mean))
        self._recorded = self._recorded + is_finite

    def _other_gradients(self) -> Iterator[Tensor]:
        """After an overflow in any of them, ours may be finite but still scaled."""
        own = {layer.weight for layer in self._means}
        for group in [] if self._optimizer is None else self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in own and parameter.grad is not None:
                    gradient = parameter.grad
                    yield gradient.coalesce().values() if gradient.is_sparse else gradient


class _Mean:
    """Values for the blocks at `places` in a layer's grid, which is counted row by row."""

    def __init__(self, places: Tensor, values: Tensor) -> None:
        self.places, self.values = places, values
        self._layout: Layout | None = None

    @classmethod
    def zero(cls, layer: BlockSparseLinear) -> _Mean:
        places = _places(layer.layout)
        return cls(places, torch.zeros_like(places, dtype=torch.float32))

    def on(self, layer: BlockSparseLinear) -> Tensor:
        """The values, moved to the blocks that the layer has now. A new block starts at zero."""
        if layer.layout is not self._layout:
            places, old = _places(layer.layout), self.values.cpu()
            self.values = old.new_zeros(len(places))
            self.values[torch.isin(places, self.places)] = old[torch.isin(self.places, places)]
            self.places, self._layout = places, layer.layout
        self.values = self.values.to(layer.weight.device, _wide(layer.weight))
        return self.values


def _places(layout: Layout) -> Tensor:
    _, rows, cols = layout.block_indices()
    return rows * _weights.grid(layout.shape, layout.block)[1] + cols


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _score_now(layer: BlockSparseLinear) -> Tensor:
    weight = layer.weight
    if weight.grad is None:
        return weight.new_zeros(len(weight), dtype=_wide(weight))
    return _weights.norms(weight.to(_wide(weight)) * weight.grad).square()
