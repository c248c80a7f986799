"""Runs a model, and measures how far apart two runs are."""

import copy
from collections.abc import Mapping

import torch

from .sizes import TARGETS


def run(model, inputs):
    """Every floating-point output but the cache. With padding, only those at real tokens."""
    torch.manual_seed(0)  # some models draw masks or samples even in evaluation
    with torch.no_grad():
        outputs = list(_tensors(model(**copy.deepcopy(inputs))))  # some write to an input
    mask = inputs.get("attention_mask")
    if "input_ids" not in inputs or mask is None or mask.all():
        return outputs
    sequences = [x for x in outputs if x.dim() > 2 and len(x) == len(mask)]
    return [x[mask == 1] for x in sequences if x.shape[1] == mask.shape[1]] + [
        x for x in sequences if x.shape[1] == TARGETS
    ]


def distance(actual, expected):
    """The largest difference, relative to the largest value of the output that it is in."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return float("inf")
    return max(map(_relative_difference, actual, expected))


def _relative_difference(actual, expected):
    ordinary = expected.abs() < 1e30  # some outputs mark invalid places with huge values
    scale = expected.where(ordinary, 0).abs().max().clamp(min=1e-30)
    difference = (actual - expected).where(actual != expected, 0).abs().max() / scale
    return difference.nan_to_num(float("inf"), float("inf")).item()


def _tensors(output):
    if torch.is_tensor(output):
        if output.is_floating_point() and output.numel():
            yield output
    elif isinstance(output, Mapping):
        # Some models return attention weights unasked, which only eager attention has.
        yield from _tensors([x for name, x in output.items() if not name.endswith("attentions")])
    elif isinstance(output, (list, tuple)):
        for item in output:
            yield from _tensors(item)
