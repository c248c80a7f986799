"""`compare`: measures what a converted model loses in quality and gains in speed."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import statistics
import time
from typing import Any, Iterable

import torch
from tabulate import tabulate
from torch import Tensor, nn

from .._convert import find_modules
from .._utils import checks
from .._utils.interrupts import with_cleanup
from . import _batches, _reader
from ._batches import Batch
from ._padding import Padding

_LEAST_TIMINGS = 5
_CHUNK_ELEMENTS = 2**22  # a language model's logits may outweigh it
_ROUNDING = 1e-12  # a smaller variance, relative to the outputs' size, is none


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table."""

    error: float
    divergence: float | None
    agreement: float | None
    speedup: float
    r2: float | None = None

    def __repr__(self) -> str:
        rows = [
            ("error", "{:.2%}", "of the reference's outputs, by norm"),
            ("r2", "{:.3f}", "of their variance is explained"),
            ("divergence", "{:.3g}", "mean KL from the reference, in nats"),
            ("agreement", "{:.1%}", "have the same top class"),
            ("speedup", "{:.2f}x", "by median time"),
        ]
        values = dataclasses.asdict(self)
        shown = [
            (x, form.format(values[x]), text) for x, form, text in rows if values[x] is not None
        ]
        return tabulate(shown, tablefmt="plain", disable_numparse=True)


def compare(
    model: nn.Module,
    reference: nn.Module,
    batches: Iterable[Any],
    *,
    tokenizer: Any = None,
    batch_size: int = 16,
) -> Comparison:
    """Runs two models on the same inputs, and compares their outputs and their times.

    Both run in evaluation mode with no gradients, and get their modes back. Padding does not count.

    Args:
        model: The pruned, quantized or optimized model.
        reference: The model that it should equal, such as a copy from before the change.
        batches: A finite iterable of the batches or texts that `ps.pruning.distill` takes.
        tokenizer: That of a transformers model, if `batches` holds texts.
        batch_size: The number of texts in a batch, if they come singly.

    Returns:
        A record that prints as a table. `error` is the norm of the difference of all floating-point
            outputs, over the norm of the reference's. `r2` is the share of their variance that
            `model` explains: 0 if it does no better than their mean, and None if they do not vary.
            `divergence` (mean KL) and `agreement` (of the top class) are for an output `logits` of
            two or more classes, and otherwise None. `speedup` is the ratio of the median times of
            a batch, after a warm-up.

    Raises:
        ValueError: If there is no batch or no such output, if `reference` cannot run on the first
            batch, or if the outputs differ in shape.

    Examples:
        >>> import copy
        >>> reference = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> model = copy.deepcopy(reference)
        >>> report = ps.quantize(model, dense=True)
        >>> ps.compare(model, reference, torch.randn(3, 8, 64).unbind()).error < 0.02
        True
    """
    find_modules.check_model(model)
    if not isinstance(reference, nn.Module):
        raise TypeError(f"reference must be an nn.Module, got {type(reference).__name__}")
    _reader.check("batches", batches)
    reader = _reader.Reader(reference, tokenizer, checks.integer("batch_size", batch_size, 1))
    return measure(model, reference, reader, reader.batches(batches))


def measure(
    model: nn.Module, reference: nn.Module, reader: _reader.Reader, batches: Iterable[Any]
) -> Comparison:
    """`compare`, on batches that `reader` has formed."""
    modes = {module: module.training for each in (model, reference) for module in each.modules()}

    def restore_modes() -> None:
        for module, mode in modes.items():
            module.training = mode

    return with_cleanup(
        lambda: _measure((model.eval(), reference.eval()), reader, batches), restore_modes
    )


@torch.no_grad()
def _measure(
    models: tuple[nn.Module, nn.Module], reader: _reader.Reader, batches: Iterable[Any]
) -> Comparison:
    devices = list(map(_batches.device_of, models))
    totals, variation = torch.zeros(5, dtype=torch.float64), _Variation()
    timings: list[list[float]] = []
    first: list[Any] = []  # to time again, if there are few batches
    for batch in map(reader, batches):
        own = [batch.to(device) for device in devices]
        expected = dict(
            _batches.tensors(own[1].run(models[1], {}) if timings else reader.try_out(batch))
        )
        found = dict(_batches.tensors(own[0].run(models[0], {})))
        padding = Padding(models[1], own[1])
        for path, target in expected.items():
            if target.is_floating_point():
                if path not in found or found[path].shape != target.shape:
                    raise ValueError(f"model has no output {path} of shape {tuple(target.shape)}")
                ours, theirs = (
                    padding.rows(x.to(target.device), path) for x in (found[path], target)
                )
                if target.dim() == 1 and len(theirs) == 1:  # a score for each example
                    ours, theirs = ours.T, theirs.T
                step = max(1, _CHUNK_ELEMENTS // theirs.shape[1])
                for x, y in zip(ours.split(step), theirs.split(step)):
                    x, y = x.cpu().double(), y.cpu().double()
                    totals += _sums(x, y, is_logits=path[-1:] == ("logits",))
                    variation.add(path, y)
        del found, expected
        timings.append(list(map(_seconds, own, models, devices)))
        first += [own] * (len(first) < _LEAST_TIMINGS)
    if not timings or not (totals != 0).any():
        raise ValueError("compare needs a batch for which reference has a floating-point output")
    repeats = max(math.ceil(_LEAST_TIMINGS / len(timings)) - 1, 0)
    for own in itertools.chain(*[first] * repeats):
        timings.append(list(map(_seconds, own, models, devices)))
    seconds, reference_seconds = map(statistics.median, zip(*timings))
    divergence, agreement = (totals[2:4] / totals[4]).tolist() if totals[4] else (None, None)
    error, spread = float((totals[0] / totals[1]).sqrt()), variation.total()
    r2 = 1 - float(totals[0]) / spread if spread > _ROUNDING * totals[1] else None
    return Comparison(error, divergence, agreement, reference_seconds / seconds, r2)


class _Variation:
    """The squared distance of the outputs from each feature's mean.

    Outputs may share a large offset, next to which even a constant model has a small error.
    """

    def __init__(self) -> None:
        self._moments: dict[Any, Tensor] = {}

    def add(self, path: _batches.Path, rows: Tensor) -> None:
        counted, key = rows.isfinite(), (path, rows.shape[1])
        rows = rows.where(counted, 0)
        moments = torch.stack([counted.sum(0).double(), rows.sum(0), rows.square().sum(0)])
        self._moments[key] = moments + self._moments.get(key, 0)

    def total(self) -> float:
        return sum(
            float((squares - sums.square() / count.clamp(min=1)).sum())
            for count, sums, squares in self._moments.values()
        )


def _sums(x: Tensor, y: Tensor, is_logits: bool) -> Tensor:
    """Squared error and norm of `y`. For logits also the KL, the rows that agree, and all rows."""
    sums = torch.zeros(5, dtype=torch.float64)
    are_masked = (x == y) & y.isinf()  # as some models do with forbidden classes
    sums[0] = (x - y).masked_fill(are_masked, 0).square().sum()
    sums[1] = y.masked_fill(are_masked, 0).square().sum()
    if is_logits and y.shape[1] > 1:
        x, y = x.log_softmax(1), y.log_softmax(1)
        sums[2] = (y.exp() * (y - x)).masked_fill(y.isinf(), 0).sum()
        sums[3] = (x.argmax(1) == y.argmax(1)).sum()
        sums[4] = len(y)
    return sums


def _seconds(batch: Batch, model: nn.Module, device: torch.device) -> float:
    args, kwargs = copy.deepcopy(batch)  # a model may write into its input
    start = time.perf_counter()
    model(*args, **kwargs)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
