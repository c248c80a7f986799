"""`distill`: the whole recipe, from a dense model to a pruned one that still works."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import warnings
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import nn
from tqdm.auto import tqdm

from .._compat import versions
from .._convert import find_modules
from .._convert.replace import candidates, is_sparse, matrix_of
from .._convert.report import LayerReport, Report, bytes_of
from .._convert.sparsify import sparsify
from .._layout.arithmetic import Pair
from .._utils import checks
from ..nn import QuantizedBlockSparseLinear
from ._batches import Batch, repeated
from ._distill_loss import Teacher
from .schedules import GradualPruner

# As shares of all steps: the learning rate rises, then blocks go, and then the rate falls to zero.
_WARMING, _PRUNING = 0.03, 0.65
_CUTS = 100  # at most; each rebuilds the layouts


def distill(
    model: nn.Module,
    batches: Iterable[Any],
    density: float,
    *,
    block: checks.Block = (16, 4),
    steps: int = 2000,
    lr: float = 2e-4,
    include: find_modules.Include = None,
    convolutions: bool = False,
    progress: bool = True,
) -> Report:
    """Prune a model in place, while it learns to imitate its dense self. No labels are needed.

    Blocks are ranked by `GradualPruner`'s gradient score, across all layers together. The report
    is like that of `sparsify`. A layer that the first batches do not use is left alone. The pruned
    weights train even if they are frozen; other frozen parameters, and embeddings, stay.

    Args:
        batches: inputs like those that the model will see, repeated if they run out (of a
            generator, the first GiB). Each is a tensor, a tuple of the model's arguments or a
            dictionary of its keywords.
        density: the share of blocks that the pruned layers keep, together.
        steps: of AdamW, one for each batch.
        include: the layers to prune, as for `sparsify`. By default they are the linear layers
            that are at least a block in size, and of a transformers model only those in its stack.
        convolutions: prune 1 x 1 convolutions too.
    """
    find_modules.check_model(model)
    density, block = checks.share("density", density), checks.block(block)
    steps = checks.integer("steps", steps, 1)
    if checks.real("lr", lr) <= 0:
        raise ValueError(f"lr must be positive, got {lr}")
    _check_trainable(model)
    layers = _layers_to_prune(model, block, include, convolutions)
    stream = repeated(batches, next(iter(layers.values())).weight.device)
    teacher = Teacher(model, layers)
    first, unused = _find_unused(teacher, list(layers), stream, int(_WARMING * steps) + 1)

    used = layers.keys() - unused
    report = sparsify(model, block, 1.0, lambda name, _: name in used, convolutions=convolutions)
    pruned = {name: x for name, x in model.named_modules() if name in report and is_sparse(x)}
    for name in unused:
        layer, size = layers[name], bytes_of(layers[name])
        kept = layer.layout.density if is_sparse(layer) else 1.0
        report[name] = LayerReport(kept, size, size, "no output depends on it in these batches")
    if not pruned:
        raise ValueError(f"model has no layer that can be made block-sparse:\n{report}")
    with _learning(model, pruned.values()):
        stream = itertools.chain(first, stream)
        _train(model, pruned, teacher, stream, density, steps, lr, progress)
    for name, layer in pruned.items():
        report[name] = dataclasses.replace(
            report[name], density=layer.layout.density, bytes_after=bytes_of(layer), reason=None
        )
    return report


def _find_unused(
    teacher: Teacher, names: list[str], batches: Iterator[Batch], most: int
) -> tuple[list[Batch], list[str]]:
    """The batches that it read, and the layers that none uses, whose blocks would all score 0."""
    read: list[Batch] = []
    unused = names
    while unused and len(read) < most:
        read.append(next(batches))
        unused = teacher.unused(unused, read[-1])
    if unused == names:
        raise ValueError("no output of the model depends on the layers that are to be pruned")
    if unused:
        warnings.warn(
            f"distill leaves {len(unused)} of {len(names)} layers as they are, since no output "
            f"depends on them up to batch {most}, starting with {unused[:3]}. Give it "
            "batches that use them, or leave them out with include.",
            stacklevel=3,
        )
    return read, unused


def _train(
    model: nn.Module,
    pruned: Mapping[str, Any],
    teacher: Teacher,
    batches: Iterator[Batch],
    density: float,
    steps: int,
    lr: float,
    progress: bool,
) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0, fused=versions.HAS_FUSED_ADAM)
    start, end = int(_WARMING * steps), math.ceil(_PRUNING * steps)
    pruner = GradualPruner(
        model,
        optimizer,
        density,
        start=start,
        end=end,
        every=math.ceil((end - start) / _CUTS),
        include=lambda name, _: name in pruned,
        score="gradient",
        budget="model",
    )
    with tqdm(range(steps), "Pruning", unit="step", disable=not progress) as bar:
        for step, batch in zip(bar, batches):
            rate = min((step + 1) / (start + 1), 1, (steps - step) / (steps - end + 1))
            optimizer.param_groups[0]["lr"] = lr * rate
            optimizer.zero_grad()
            loss = teacher.loss(model, batch, is_blurred=step <= start)
            loss.backward()
            if not nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise RuntimeError(
                    f"batch {step} gave a gradient that is not finite, at a loss of {loss.item()}. "
                    "The model is as the batch before left it, and only partly pruned"
                )
            optimizer.step()
            pruner.step()
            torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
            bar.set_postfix_str(f"loss {loss.item():.3f}, {_share(pruned):.1%} kept", refresh=False)


def _share(layers: Mapping[str, Any]) -> float:
    sizes = {layer: layer.in_features * layer.out_features for layer in layers.values()}
    return sum(layer.layout.density * size for layer, size in sizes.items()) / sum(sizes.values())


def _check_trainable(model: nn.Module) -> None:
    if torch.is_inference_mode_enabled():
        raise RuntimeError("distill trains the model, so call it outside torch.inference_mode")
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedBlockSparseLinear):
            raise ValueError(
                f"layer {name!r} is int8, and has no gradient: prune before quantize, or densify"
            )
    for name, parameter in model.named_parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            raise TypeError(
                f"{name} is {parameter.dtype}, in which small updates are lost: "
                "call model.float() first, and cast it back afterwards"
            )


def _layers_to_prune(
    model: nn.Module, block: Pair, include: find_modules.Include, convolutions: bool
) -> dict[str, Any]:
    layers = find_modules.select(candidates(model, convolutions), include, "linear layer")
    which = "that is included"
    if include is None:
        # Heads and poolers are small, or tied to the embeddings, and any error of theirs shows.
        base = getattr(model, "base_model", None)
        parts = base.modules() if isinstance(base, nn.Module) else ()
        stacked = {x for part in parts if isinstance(part, nn.ModuleList) for x in part.modules()}
        layers = {
            name: layer
            for name, layer in layers.items()
            if (layer in stacked or not stacked) and (is_sparse(layer) or _holds(layer, block))
        }
        which = f"of at least {block[0]} x {block[1]}{' in its stack' if stacked else ''}"
    if not layers:
        has_more = len(candidates(model, True)) > len(candidates(model, convolutions))
        remedy = ": convolutions=True prunes its 1 x 1 convolutions" if has_more else ""
        raise ValueError(f"model must have a linear layer {which}, but has none{remedy}")
    return layers


def _holds(layer: nn.Module, block: Pair) -> bool:
    return all(size >= side for size, side in zip(matrix_of(layer).shape, block))


@contextlib.contextmanager
def _learning(model: nn.Module, pruned: Iterable[Any]) -> Iterator[None]:
    """With no dropout, whose noise the teacher lacks.

    Embeddings rest: they would cost most of each update, and move only for the tokens that occur.
    """
    modes = {module: module.training for module in model.modules()}
    trains = {parameter: parameter.requires_grad for parameter in model.parameters()}
    model.eval()
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            module.requires_grad_(False)
    for layer in pruned:
        layer.weight.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        model.zero_grad()
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in trains.items():
            parameter.requires_grad_(flag)
