"""Measures how far a model has strayed from a frozen copy of its former self."""

from __future__ import annotations

import contextlib
import copy
import warnings
from typing import Any, Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._convert.sparsify import sparsify
from ._batches import Batch

_TEMPERATURE = 2.0
_HIDDEN_WEIGHT = 100.0  # a batch has many hidden states but few logits, whose gradient is noisy
_BLUR = 0.1
_NO_LABEL = -100  # as transformers pads labels


class Teacher:
    def __init__(self, model: nn.Module, pruned: Collection[str]) -> None:
        self._model = _copy_of(model).eval().requires_grad_(False)
        if all(parameter.is_cpu for parameter in model.parameters()):
            # With every block kept, our kernel is level with torch's, and on a Zen 5 twice as fast.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Leave such a layer out")
                sparsify(self._model, 16, 1.0, lambda name, _: name in pruned)
        self._gpus = list({x.device for x in model.parameters() if x.is_cuda})
        self._chance = torch.Generator().manual_seed(0)
        self._stages = _stages(model, pruned)
        config = getattr(model, "config", None)
        self._has_two_sequences = getattr(config, "is_encoder_decoder", False)
        problem = getattr(config, "problem_type", None)
        self._picks_one_class = problem in (None, "single_label_classification")

    @torch.enable_grad()
    def unused(self, names: Iterable[str], batch: Batch) -> list[str]:
        """Those of these layers on which no output depends. It also finds a bad batch early."""
        layers = {name: self._model.get_submodule(name).requires_grad_() for name in names}
        outputs, _ = self._run(self._model, batch)
        if not outputs:
            raise TypeError(
                "model must return tensors of floats to imitate, alone or in tuples, lists or "
                "dictionaries, but it returned none of one dimension or more"
            )
        torch.autograd.backward([x.sum() for x in outputs.values() if x.requires_grad])
        unused = [name for name, x in layers.items() if all(p.grad is None for p in x.parameters())]
        self._model.requires_grad_(False).zero_grad()
        return unused

    def loss(self, student: nn.Module, batch: Batch, is_blurred: bool) -> Tensor:
        """An exact copy has no gradient, but against blurred targets it shows what matters."""
        # A model that draws random numbers even in eval mode must draw the same ones twice.
        with torch.no_grad(), torch.random.fork_rng(self._gpus):
            wanted_outputs, wanted_states = self._run(self._model, batch)
        outputs, states = self._run(student, batch)

        def rows(x: Tensor, wanted: Tensor, of_decoder: bool) -> tuple[Tensor, Tensor]:
            x, wanted = _rows(x, wanted, _mask(batch, of_decoder and self._has_two_sequences))
            return x, self._blurred(wanted) if is_blurred else wanted

        of_outputs = [
            (_divergence if self._are_logits(key, x) else _error)(
                *rows(x, wanted, "encoder" not in str(key))
            )
            for key, x, wanted in _pairs(outputs, wanted_outputs)
        ]
        if not of_outputs:
            raise ValueError("no output of the model depends on the layers that are pruned")
        of_states = [
            _error(*rows(x, wanted, "decoder" in key[0]))
            for key, x, wanted in _pairs(states, wanted_states)
        ]
        loss = torch.stack(of_outputs).mean()
        return loss + _HIDDEN_WEIGHT * torch.stack(of_states).mean() if of_states else loss

    def _blurred(self, x: Tensor) -> Tensor:
        factors = torch.empty_like(x, device="cpu")
        return x * factors.uniform_(1 - _BLUR, 1 + _BLUR, generator=self._chance).to(x.device)

    def _are_logits(self, key: tuple[Any, ...], x: Tensor) -> bool:
        """Over the last dimension. A single one is a regression, and an image's lie elsewhere."""
        return key == ("logits",) and self._picks_one_class and x.dim() <= 3 and x.shape[-1] > 1

    def _run(self, model: nn.Module, batch: Batch) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        """The model's outputs and its stages'."""
        seen: dict[str, list[Any]] = {name: [] for name in self._stages}
        with contextlib.ExitStack() as hooks:
            for name, own in seen.items():
                stage = model.get_submodule(name)
                hooks.enter_context(
                    stage.register_forward_hook(lambda _, __, out, own=own: own.append(out))
                )
            args, kwargs = copy.deepcopy(batch)  # a model may write into its input
            result = model(*args, **kwargs)
        return dict(_floats(result)), dict(_floats(seen))


def _copy_of(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a weight that a hook computes, as under a pruning mask."""
    attributes = (x for module in model.modules() for x in vars(module).values())
    computed = (x for x in attributes if isinstance(x, Tensor) and not x.is_leaf)
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in computed})


def _stages(model: nn.Module, pruned: Iterable[str]) -> list[str]:
    """For each pruned layer, the member of the outermost list of modules that holds it."""
    stages: dict[str, None] = {}
    for name in pruned:
        path = name.split(".")
        for depth in range(len(path)):
            parent = model.get_submodule(".".join(path[:depth]))
            if isinstance(parent, (nn.ModuleList, nn.Sequential)):
                stages[".".join(path[: depth + 1])] = None
                break
    return list(stages)


def _floats(value: Any, key: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    """Each with its place in `value`. A scalar is left out: it is a loss, not a prediction."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.dim() > 0 and value.numel() > 0:
            yield key, value
    elif isinstance(value, (Mapping, list, tuple)):
        for own, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _floats(item, (*key, own))


def _pairs(
    found: Mapping[Any, Tensor], wanted: Mapping[Any, Tensor]
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Shapes differ where they depend on the data, as the share of an expert does."""
    for key, x in found.items():
        if x.requires_grad and key in wanted and x.shape == wanted[key].shape:
            yield key, x, wanted[key]


def _mask(batch: Batch, of_decoder: bool) -> Any:
    """Zero at padding. A decoder's is not its encoder's, even where their lengths are equal."""
    if not of_decoder:
        return batch.kwargs.get("attention_mask")
    mask, labels = batch.kwargs.get("decoder_attention_mask"), batch.kwargs.get("labels")
    return labels != _NO_LABEL if mask is None and isinstance(labels, Tensor) else mask


def _rows(x: Tensor, wanted: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Both as `[rows, features]`, without padding."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and x.dim() > 2 and x.shape[:2] == mask.shape:
        x, wanted = x[mask != 0], wanted[mask != 0]
    return x.reshape(-1, x.shape[-1]).float(), wanted.reshape(-1, x.shape[-1]).float()


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    lowest = torch.finfo(logits.dtype).min  # a model may rule a class out with -inf
    ours, theirs = ((x.clamp(min=lowest) / _TEMPERATURE).log_softmax(-1) for x in (logits, wanted))
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * _TEMPERATURE**2


def _error(x: Tensor, wanted: Tensor) -> Tensor:
    """The squared error of each row over its size, so that a few huge rows do not decide alone."""
    sizes = wanted.square().sum(-1)
    floor = torch.maximum(sizes.median(), sizes.mean() / 1000)
    floor = torch.where(floor > 0, floor, 1)
    return ((x - wanted).square().sum(-1) / torch.maximum(sizes, floor)).mean()
