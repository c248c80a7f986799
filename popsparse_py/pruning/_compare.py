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
from .._utils.interrupts import with_cleanup
from . import _batches
from ._padding import Padding

_LEAST_TIMINGS = 5
_CHUNK_ELEMENTS = 2**22  # a language model's logits may outweigh it


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table."""

    error: float
    divergence: float | None
    agreement: float | None
    speedup: float

    def __repr__(self) -> str:
        rows = [
            ("error", "{:.2%}", "of the reference's outputs, by norm"),
            ("divergence", "{:.3g}", "mean KL from the reference, in nats"),
            ("agreement", "{:.1%}", "have the same top class"),
            ("speedup", "{:.2f}x", "by median time"),
        ]
        shown = [
            (x, form.format(vars(self)[x]), text)
            for x, form, text in rows
            if vars(self)[x] is not None
        ]
        return tabulate(shown, tablefmt="plain", disable_numparse=True)


def compare(model: nn.Module, reference: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Runs two models on the same inputs, and compares their outputs and their times.

    Both run in evaluation mode with no gradients, and get their modes back. Padding does not count.

    Args:
        model: The pruned, quantized or optimized model.
        reference: The model that it should equal, such as a copy from before the change.
        batches: A finite iterable of the batches that `ps.pruning.distill` takes.

    Returns:
        A record that prints as a table. `error` is the norm of the difference of all floating-point
            outputs, over the norm of the reference's. `divergence` (mean KL) and `agreement` (of
            the top class) are for an output `logits` of two or more classes, and otherwise None.
            `speedup` is the ratio of the median times of a batch, after a warm-up.

    Raises:
        ValueError: If there is no batch or no such output, or if the outputs differ in shape.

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
    _batches.check(batches)
    modes = {module: module.training for each in (model, reference) for module in each.modules()}

    def restore_modes() -> None:
        for module, mode in modes.items():
            module.training = mode

    return with_cleanup(lambda: _measure((model.eval(), reference.eval()), batches), restore_modes)


@torch.no_grad()
def _measure(models: tuple[nn.Module, nn.Module], batches: Iterable[Any]) -> Comparison:
    devices = [next(x.parameters(), torch.empty(0)).device for x in models]
    totals, timings = torch.zeros(5, dtype=torch.float64), []
    first: list[Any] = []  # to time again, if there are few batches
    for given in batches:
        own = [_batches.Batch.of(given, device) for device in devices]
        found, expected = (dict(_batches.tensors(x.run(each, {}))) for x, each in zip(own, models))
        padding = Padding(models[1], own[1])
        for path, target in expected.items():
            if target.is_floating_point():
                if path not in found or found[path].shape != target.shape:
                    raise ValueError(f"model has no output {path} of shape {tuple(target.shape)}")
                ours, theirs = (
                    padding.rows(x.to(target.device), path) for x in (found[path], target)
                )
                totals += _sums(ours, theirs, is_logits=path[-1:] == ("logits",))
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
    return Comparison(
        float((totals[0] / totals[1]).sqrt()), divergence, agreement, reference_seconds / seconds
    )


def _sums(found: Tensor, expected: Tensor, is_logits: bool) -> Tensor:
    """Squared error and norm. For logits also the KL, the rows that agree, and all rows."""
    sums, step = torch.zeros(5, dtype=torch.float64), max(1, _CHUNK_ELEMENTS // expected.shape[1])
    for x, y in zip(found.split(step), expected.split(step)):
        x, y = x.cpu().double(), y.cpu().double()
        are_masked = (x == y) & y.isinf()  # as some models do with forbidden classes
        sums[0] += (x - y).masked_fill(are_masked, 0).square().sum()
        sums[1] += y.masked_fill(are_masked, 0).square().sum()
        if is_logits and y.shape[1] > 1:
            x, y = x.log_softmax(1), y.log_softmax(1)
            sums[2] += (y.exp() * (y - x)).masked_fill(y.isinf(), 0).sum()
            sums[3] += (x.argmax(1) == y.argmax(1)).sum()
            sums[4] += len(y)
    return sums


def _seconds(batch: _batches.Batch, model: nn.Module, device: torch.device) -> float:
    args, kwargs = copy.deepcopy(batch)  # a model may write into its input
    start = time.perf_counter()
    model(*args, **kwargs)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
