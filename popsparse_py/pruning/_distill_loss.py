"""The distillation loss: how far a model's outputs and hidden states are from its teacher's."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._convert import replace
from .._convert.sparsify import sparsify
from ._batches import Batch, Path, tensors
from ._padding import Padding

_TEMPERATURE = 2.0
_HIDDEN_WEIGHT = 100.0  # at equal weights, the noisy gradient of a few logits would dominate
_HIDDEN_WEIGHT_OF_ENCODER = 10.0  # a sentence embedding has as many features as a hidden state
_TARGET_NOISE = 0.1


def frozen_copy(model: nn.Module, pruned: Collection[str]) -> tuple[nn.Module, list[str]]:
    """The teacher, and its layers that now use our kernel, which on a CPU is as fast or faster."""
    # deepcopy refuses a weight that a hook computes, as under a pruning mask.
    attributes = (x for module in model.modules() for x in vars(module).values())
    computed = (x for x in attributes if isinstance(x, Tensor) and not x.is_leaf)
    teacher = copy.deepcopy(model, {id(x): x.detach().clone() for x in computed})
    converted = []
    if all(parameter.is_cpu for parameter in model.parameters()):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Leave such a layer out")
            converted = sparsify(teacher, 16, 1.0, lambda name, _: name in pruned).converted
    return teacher.eval().requires_grad_(False), converted


def restore_dense_layers(teacher: nn.Module, converted: Collection[str]) -> None:
    """Makes the teacher as fast as the model that it was copied from."""
    layers = {name: teacher.get_submodule(name) for name in converted}
    replace.replace(teacher, {x: replace.dense_like(name, x) for name, x in layers.items()})


class DistillationLoss:
    """Compares a student with `teacher`, at the outputs and after the named modules."""

    def __init__(self, teacher: nn.Module, hidden_state_modules: Collection[str]) -> None:
        self._teacher, self._hidden_state_modules = teacher, hidden_state_modules
        self._gpus = list({x.device for x in teacher.parameters() if x.is_cuda})
        problem = getattr(getattr(teacher, "config", None), "problem_type", None)
        self._is_single_label = problem in (None, "single_label_classification")

    def __call__(self, student: nn.Module, batch: Batch, noisy_targets: bool) -> Tensor:
        """The student starts equal to the teacher, so only `noisy_targets` give it a gradient."""
        # A model that draws random numbers even in eval mode must draw the same ones twice.
        with torch.random.fork_rng(self._gpus), torch.no_grad():
            target_outputs, target_states = self._run(self._teacher, batch)
        outputs, states = self._run(student, batch)
        padding = Padding(self._teacher, batch)

        def terms(ours: Mapping[Path, Tensor], targets: Mapping[Path, Tensor]) -> Iterator[Tensor]:
            for path, x in ours.items():
                # Shapes differ where they depend on the data, as an expert's share of tokens does.
                if x.requires_grad and path in targets and x.shape == targets[path].shape:
                    distance = _kl_divergence if self._are_logits(path, x) else _relative_error
                    x, target = (padding.rows(y, path).float() for y in (x, targets[path]))
                    if x.numel():
                        yield distance(x, _with_noise(target) if noisy_targets else target)

        of_outputs, of_states = [*terms(outputs, target_outputs)], [*terms(states, target_states)]
        if not of_outputs:
            raise ValueError("no output of the model depends on the pruned layers in this batch")
        loss = torch.stack(of_outputs).mean()
        weight = _HIDDEN_WEIGHT_OF_ENCODER if ("sentence_embedding",) in outputs else _HIDDEN_WEIGHT
        return loss + weight * torch.stack(of_states).mean() if of_states else loss

    def _are_logits(self, path: Path, x: Tensor) -> bool:
        """Whether the last dimension holds classes: not so in regression or segmentation."""
        return path == ("logits",) and self._is_single_label and x.dim() <= 3 and x.shape[-1] > 1

    def _run(self, model: nn.Module, batch: Batch) -> list[dict[Path, Tensor]]:
        """The model's outputs and its hidden states."""
        states: dict[str, list[Any]] = {name: [] for name in self._hidden_state_modules}
        hooks = {
            model.get_submodule(name): lambda *call, own=own: own.append(call[-1])
            for name, own in states.items()
        }
        results = batch.run(model, hooks), states
        return [{path: x for path, x in tensors(y) if x.is_floating_point()} for y in results]


def _with_noise(x: Tensor) -> Tensor:
    return x * torch.empty_like(x).uniform_(1 - _TARGET_NOISE, 1 + _TARGET_NOISE)


def _kl_divergence(logits: Tensor, target: Tensor) -> Tensor:
    lowest = torch.finfo(logits.dtype).min  # a model may rule a class out with -inf
    ours, theirs = ((x.clamp(min=lowest) / _TEMPERATURE).log_softmax(-1) for x in (logits, target))
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * _TEMPERATURE**2


def _relative_error(x: Tensor, target: Tensor) -> Tensor:
    """Each row's squared error over its squared norm, so that a few huge rows do not dominate."""
    sizes = target.square().sum(-1)
    floor = torch.maximum(sizes.median(), sizes.mean() / 1000)
    floor = torch.where(floor > 0, floor, 1)
    return ((x - target).square().sum(-1) / torch.maximum(sizes, floor)).mean()
