"""The checkpoint of `distill`: one file, which the first rank writes and reads."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from .._convert import find_modules
from .._utils import files
from ._batches import digest
from ._ranks import Ranks
from ._signals import StopSignals
from ._training import Settings, Training

_FILE, _VERSION = "distill.pt", 1
_SECONDS_BETWEEN_SAVES = 120


class NoCheckpoint:
    """Stands in for a `Checkpoint` in a run that has none."""

    def check_data(self, data: list[str]) -> None:
        pass

    def saving(self, training: Training) -> Any:
        return contextlib.nullcontext()

    def update(self, training: Training) -> None:
        training.update()


class Checkpoint:
    """Reads `folder`, and checks that what it holds is a run of this `model` and these settings.

    `layers` are those that may be pruned. A hash of the weights identifies the model. It leaves out
    untrained heads and poolers, which are saved, since each fresh model has new random ones.
    """

    def __init__(
        self,
        folder: Any,
        model: nn.Module,
        layers: Mapping[str, Any],
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"checkpoint must be the path of a folder, got {type(folder).__name__}")
        self._path, self._ranks, self._signals = Path(folder, _FILE), ranks, StopSignals()
        self._steps = settings.steps
        self._untrained = _untrained_parameters(model, layers)
        state = {k: x for k, x in model.state_dict().items() if k not in self._untrained}
        self._run: dict[str, Any] = {
            "version": _VERSION,
            "settings": {name: repr(value) for name, value in settings._asdict().items()},
            "layers": list(layers),
            "weights": digest(state),
            "untrained": {name: x.detach().clone() for name, x in self._untrained.items()},
        }
        self._saved = ranks.from_first(self._read)
        self._is_updating, self._saved_step, self._saved_at = False, 0, time.monotonic()
        if self._saved is not None:
            self._check(self._saved)
            self._run["untrained"] = self._saved["untrained"]
            for name, x in self._untrained.items():
                x.detach().copy_(self._saved["untrained"][name])

    def check_data(self, data: list[str]) -> None:
        """`data` identifies each rank's batches. Other data can still finish a run."""
        self._run["data"] = data
        if self._saved is None or self._saved["data"] == data:
            return
        if self._saved["training"]["step"] < self._steps:
            warnings.warn(
                f"resuming from {self._path}, though its run began with another batch or number "
                "of ranks, so this one will not end as an unbroken run does",
                stacklevel=3,
            )
        elif self._saved["data"][0] != data[0]:
            raise self._mismatch("other batches, and is complete")

    @contextlib.contextmanager
    def saving(self, training: Training) -> Iterator[None]:
        """Resumes `training`, and saves it when the block ends, for whatever reason."""
        if self._saved is not None:
            training.load_state_dict(self._saved["training"])
            self._saved, self._saved_step = None, training.step
        with self._signals.caught():
            try:
                yield
            finally:
                self._save(training)

    def update(self, training: Training) -> None:
        """A signal waits for the update, since half of one could not be resumed."""
        with self._signals.held():
            self._is_updating = True
            training.update()
            self._is_updating = False
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save(training)

    def _save(self, training: Training) -> None:
        if self._ranks.rank > 0 or self._is_updating or training.step == self._saved_step:
            return
        with self._signals.held():
            try:
                with files.replacing(str(self._path)) as file:
                    torch.save({**self._run, "training": training.state_dict()}, file)
                self._saved_step = training.step
            except (OSError, RuntimeError) as error:  # a full disk must not end the run
                warnings.warn(f"distill could not save {self._path}: {error}", stacklevel=1)
            self._saved_at = time.monotonic()

    def _read(self) -> dict[str, Any] | None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path.parent).close()  # fail now, and not hours later
        if not self._path.exists():
            return None
        try:
            saved = torch.load(self._path, "cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds
            raise ValueError(f"{self._path} is damaged, or is no checkpoint of distill") from error
        if not isinstance(saved, dict) or saved.get("version") != _VERSION:
            raise ValueError(f"{self._path} is no checkpoint of this release of distill")
        return saved

    def _check(self, saved: Mapping[str, Any]) -> None:
        differences = [
            f"{name}={saved['settings'][name]}, not {value}"
            for name, value in self._run["settings"].items()
            if saved["settings"][name] != value
        ]
        shapes = [{k: x.shape for k, x in run["untrained"].items()} for run in (saved, self._run)]
        if saved["layers"] != self._run["layers"]:
            differences.append("other layers to prune")
        elif saved["weights"] != self._run["weights"] or shapes[0] != shapes[1]:
            differences.append("other weights at its start")
        if differences:
            raise self._mismatch("; ".join(differences))

    def _mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"{self._path} is of a run with {difference}. To resume, pass a fresh dense model and "
            "the same arguments. To start again, choose another folder"
        )


def _untrained_parameters(model: nn.Module, layers: Mapping[str, Any]) -> dict[str, Tensor]:
    """transformers fills in a missing layer with a random weight and a bias of zeros."""
    if not any(map(find_modules.is_pretrained, model.modules())):
        return {}
    shared = find_modules.ties(model)
    return {
        f"{name}.weight": x.weight
        for name, x in model.named_modules()
        if type(x) is nn.Linear and name not in layers and x not in shared
        if x.bias is not None and not x.bias.any()
    }
