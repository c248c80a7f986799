"""`distill`: gradual pruning, with the dense model as the teacher."""

from __future__ import annotations

import itertools
import math
import warnings
from operator import ge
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
from .._utils.interrupts import with_cleanup
from ..nn import QuantizedBlockSparseLinear
from ._batches import Batch, repeated
from ._distill_loss import DistillationLoss, frozen_copy
from ._layer_roles import LayerRoles
from .schedules import GradualPruner

# As shares of all steps: the learning rate warms up, blocks are pruned, and the rate decays to 0.
_WARMUP_END, _PRUNING_END = 0.03, 0.65
_MAX_PRUNINGS = 100  # each rebuilds the layouts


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
    """Prunes a model in place, while it learns to imitate its dense self. No labels are needed.

    The blocks of all layers compete, by `GradualPruner`'s gradient score. Padding is ignored. The
    pruned weights train even if they are frozen; embeddings and other frozen parameters do not.
    A layer that the first 3% of the batches do not use is left alone. After an exception or Ctrl-C
    the model is partly pruned, with its modes, `requires_grad` flags and hooks as they were.

    Args:
        model: In float32 or float64, with no int8 layer and any adapters merged.
        batches: A list, loader or generator of inputs like those that the model will see. Each is
            a tensor, a tuple of the model's arguments or a dictionary of its keywords. They are
            repeated if they run out (of a generator, the first GiB).
        density: The share of their blocks that the pruned layers keep, together.
        block: `(outputs, inputs)` of a block, or one size for both.
        steps: The number of AdamW steps, with one batch in each.
        lr: The peak learning rate.
        include: The layers to prune, as for `sparsify`. The default is every linear layer that is
            at least a block in size, except those that give the model's output. Of a transformers
            model it takes only the stack of layers, and no head or pooler.
        convolutions: Whether to prune 1 x 1 convolutions too.
        progress: Whether to show a progress bar.

    Returns:
        A report like that of `sparsify`.

    Raises:
        ValueError: If there is no layer to prune.
        RuntimeError: If a batch gives a gradient that is not finite.

    Examples:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
        >>> batches = torch.randn(10, 8, 32).unbind()
        >>> ps.pruning.distill(model, batches, density=0.25, steps=10, progress=False).converted
        ['0']
        >>> model[0].layout.density
        0.25
    """
    find_modules.check_model(model)
    density, block = checks.share("density", density), checks.block(block)
    steps = checks.integer("steps", steps, 1)
    if checks.real("lr", lr) <= 0:
        raise ValueError(f"lr must be positive, got {lr}")
    _check_trainable(model)
    layers = _layers_to_prune(model, block, include, convolutions)
    stream = repeated(batches, next(iter(layers.values())).weight.device)
    teacher = frozen_copy(model, layers)
    roles = LayerRoles(teacher, layers)
    read: list[Batch] = []
    while roles.unused and len(read) <= _WARMUP_END * steps:
        read.append(next(stream))
        roles.observe(read[-1])
    skipped = _layers_to_skip(model, layers, roles, spares_output=include is None)

    names = layers.keys() - skipped
    loss = DistillationLoss(teacher, roles.hidden_state_modules(names))
    report = sparsify(model, block, 1.0, lambda name, _: name in names, convolutions=convolutions)
    pruned = {name: x for name, x in model.named_modules() if name in names and is_sparse(x)}
    for name, reason in skipped.items():
        layer, size = layers[name], bytes_of(layers[name])
        kept = layer.layout.density if is_sparse(layer) else 1.0
        report[name] = LayerReport(kept, size, size, reason)
    if not pruned:
        raise ValueError(f"model has no layer that can be made block-sparse:\n{report}")

    modes = {module: module.training for module in model.modules()}
    requires_grad = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def restore() -> None:
        model.zero_grad()
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in requires_grad.items():
            parameter.requires_grad_(flag)

    stream = itertools.chain(read, stream)
    with_cleanup(lambda: _train(model, pruned, loss, stream, density, steps, lr, progress), restore)
    for name, layer in pruned.items():
        report[name] = LayerReport(layer.layout.density, report[name].bytes_before, bytes_of(layer))
    return report


def _layers_to_skip(
    model: nn.Module, layers: Mapping[str, Any], roles: LayerRoles, spares_output: bool
) -> dict[str, str]:
    """The reason for each layer that is left alone."""
    if len(roles.unused) == len(layers):
        raise ValueError("no output of the model depends on the layers that are to be pruned")
    if roles.unused:
        warnings.warn(
            f"distill leaves {len(roles.unused)} of {len(layers)} layers as they are, since no "
            f"output depends on them in the first batches, starting with {roles.unused[:3]}. "
            "Give it batches that use them, or leave them out with include.",
            stacklevel=3,
        )
    reasons = dict.fromkeys(roles.unused, "no output depends on it in these batches")
    stacked = _transformers_stacks(model)  # there the last layer only adds to the residual stream
    for name, layer in layers.items():
        if spares_output and name in roles.final and layer not in stacked:
            reasons.setdefault(name, "it gives the model's output: name it in include to prune it")
    return reasons


@torch.enable_grad()
def _train(
    model: nn.Module,
    pruned: Mapping[str, Any],
    loss_of: DistillationLoss,
    batches: Iterator[Batch],
    density: float,
    steps: int,
    lr: float,
    progress: bool,
) -> None:
    model.eval()  # the teacher has no dropout either
    for module in model.modules():
        # Embeddings would cost most of each update, and move only for the tokens that occur.
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            module.requires_grad_(False)
    for layer in pruned.values():
        layer.weight.requires_grad_(True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0, fused=versions.HAS_FUSED_ADAM)
    start, end = int(_WARMUP_END * steps), math.ceil(_PRUNING_END * steps)
    pruner = GradualPruner(
        model,
        optimizer,
        density,
        start=start,
        end=end,
        every=math.ceil((end - start) / _MAX_PRUNINGS),
        include=lambda name, _: name in pruned,
        score="gradient",
        budget="model",
    )
    with tqdm(range(steps), "Pruning", unit="step", disable=not progress) as bar:
        for step, batch in zip(bar, batches):
            rate = min((step + 1) / (start + 1), 1, (steps - step) / (steps - end + 1))
            optimizer.param_groups[0]["lr"] = lr * rate
            optimizer.zero_grad()
            loss = loss_of(model, batch, noisy_targets=step <= start)
            loss.backward()
            if not nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise RuntimeError(
                    f"batch {step} gave a gradient that is not finite, at a loss of {loss.item()}. "
                    "That step was not applied, and the model is only partly pruned"
                )
            optimizer.step()
            pruner.step()
            torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
            bar.set_postfix_str(f"loss {loss.item():.3f}, {_kept(pruned):.1%} kept", refresh=False)


def _kept(layers: Mapping[str, Any]) -> float:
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
        # Heads and poolers are small, or tied to the embeddings, and their errors go uncorrected.
        spared = find_modules.heads(model)
        for part in filter(find_modules.is_pretrained, model.modules()):
            if stacked := _transformers_stacks(part):
                spared |= set(part.modules()) - stacked
        layers = {
            name: x
            for name, x in layers.items()
            if x not in spared and (is_sparse(x) or all(map(ge, matrix_of(x).shape, block)))
        }
        which = f"of at least {block[0]} x {block[1]}{' in its stack' if spared else ''}"
    if not layers:
        has_more = len(candidates(model, True)) > len(candidates(model, convolutions))
        remedy = ": convolutions=True prunes its 1 x 1 convolutions" if has_more else ""
        raise ValueError(f"model must have a linear layer {which}, but has none{remedy}")
    return layers


def _transformers_stacks(model: nn.Module) -> set[nn.Module]:
    """Every module in a `ModuleList` of a transformers model."""
    owners = filter(find_modules.is_pretrained, model.modules())
    stacks = {x for owner in owners for x in owner.modules() if isinstance(x, nn.ModuleList)}
    return {x for stack in stacks for x in stack.modules()}
