"""One step of `distill`, and the state that carries over to the next."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple

import torch
from torch import nn

from .._compat import versions
from ._batches import Batch
from ._distill_loss import DistillationLoss
from ._randomness import Randomness
from ._ranks import Ranks
from .schedules import GradualPruner

# As shares of all steps: the learning rate warms up, blocks are pruned, and the rate decays to 0.
WARMUP_END, _PRUNING_END = 0.03, 0.65
_MAX_PRUNINGS = 100  # each rebuilds the layouts


class Settings(NamedTuple):
    """The arguments of `distill` that a resumed run must repeat."""

    density: float
    block: tuple[int, int]
    steps: int
    lr: float
    seed: int


class Training:
    """It sets the model's modes and `requires_grad` flags, and leaves restoring them to its caller.

    Attributes:
        step: The number of steps that are done.
    """

    def __init__(
        self,
        model: nn.Module,
        pruned: Mapping[str, Any],
        loss: DistillationLoss,
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        self._model, self._pruned, self._loss = model, pruned, loss
        self._settings, self._ranks, self.step = settings, ranks, 0
        model.eval()  # the teacher has no dropout either
        for module in model.modules():
            # Embeddings would cost most of each update, and move only for the tokens that occur.
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
                module.requires_grad_(False)
        for layer in pruned.values():
            layer.weight.requires_grad_(True)
        self._trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), settings.lr, weight_decay=0, fused=versions.HAS_FUSED_ADAM
        )
        self._start = int(WARMUP_END * settings.steps)
        self._end = math.ceil(_PRUNING_END * settings.steps)
        self._pruner = GradualPruner(
            model,
            self._optimizer,
            settings.density,
            start=self._start,
            end=self._end,
            every=math.ceil((self._end - self._start) / _MAX_PRUNINGS),
            include=lambda name, _: name in pruned,
            score="gradient",
            budget="model",
        )

    def find_gradients(self, batch: Batch) -> float:
        """Returns the loss. It changes nothing that `state_dict` holds."""
        ranks, parameters = self._ranks, list(self._trained.values())
        seed = self._settings.seed + 1 + self.step * ranks.size + ranks.rank
        self._optimizer.zero_grad()
        loss = Randomness(seed, ranks.device).run(
            self._loss, self._model, batch, self.step <= self._start
        )
        loss.backward()
        ranks.average_gradients(parameters)
        if not nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            raise RuntimeError(
                f"batch {self.step} gave a gradient that is not finite, at a loss of "
                f"{loss.item()}. That step was not applied, and the model is only partly pruned"
            )
        return loss.item()

    def update(self) -> None:
        step, steps = self.step, self._settings.steps
        rate = min((step + 1) / (self._start + 1), 1, (steps - step) / (steps - self._end + 1))
        self._optimizer.param_groups[0]["lr"] = self._settings.lr * rate
        self._optimizer.step()
        self._pruner.step()
        torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
        self.step += 1

    def density(self) -> float:
        sizes = {layer: layer.in_features * layer.out_features for layer in self._pruned.values()}
        return sum(x.layout.density * size for x, size in sizes.items()) / sum(sizes.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "layers": {name: dict(layer.state_dict()) for name, layer in self._pruned.items()},
            "parameters": {name: x.detach() for name, x in self._trained.items()},
            "optimizer": self._optimizer.state_dict()["state"],
            "pruner": self._pruner.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        others = state["layers"].keys() ^ self._pruned.keys()
        others |= state["parameters"].keys() ^ self._trained.keys()
        if others:
            raise ValueError(
                "checkpoint is of a run that pruned or trained other parts of the model, starting "
                f"with {sorted(others)[:3]}: resume with the same batches and frozen parameters"
            )
        for name, layer in self._pruned.items():
            layer.load_state_dict(state["layers"][name])
        for name, parameter in self._trained.items():
            torch.no_grad()(parameter.copy_)(state["parameters"][name])
        self._optimizer.load_state_dict(
            {**self._optimizer.state_dict(), "state": state["optimizer"]}
        )
        self._pruner.load_state_dict(state["pruner"])
        self.step = state["step"]
