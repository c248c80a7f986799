"""`distill`: gradual pruning, with the dense model as the teacher."""

from __future__ import annotations

import itertools
import os
import warnings
from typing import Any, Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from .._convert import find_modules
from .._convert.replace import is_sparse
from .._convert.report import LayerReport, bytes_of
from .._convert.sparsify import sparsify
from .._utils import checks
from .._utils.interrupts import with_cleanup
from ..nn import QuantizedBlockSparseLinear
from . import _compare, _ranks, _reader
from ._batches import Batch
from ._checkpoint import Checkpoint, NoCheckpoint
from ._distill_loss import DistillationLoss, frozen_copy, restore_dense_layers
from ._layer_choice import layers_to_prune, layers_to_skip
from ._layer_roles import LayerRoles
from ._randomness import Randomness
from ._report import DistillReport, damage
from ._stream import Stream
from ._training import WARMUP_END, Settings, Training


def distill(
    model: nn.Module,
    batches: Iterable[Any],
    density: float,
    *,
    tokenizer: Any = None,
    batch_size: int = 16,
    held_out: Iterable[Any] | None = None,
    block: checks.Block = (16, 4),
    steps: int = 2000,
    lr: float = 2e-4,
    include: find_modules.Include = None,
    convolutions: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    distributed: bool = True,
    progress: bool = True,
) -> DistillReport:
    """Prunes a model in place, while it learns to imitate its dense self. No labels are needed.

    The blocks of all layers compete, by `GradualPruner`'s gradient score. Padding is ignored. The
    pruned weights train even if they are frozen; embeddings and other frozen parameters do not.
    A layer that the first 3% of the batches do not use is left alone. After an exception or Ctrl-C
    the model is partly pruned, with its modes, `requires_grad` flags and hooks as they were.

    It ends by comparing the result with the dense model, and warns if much was lost.

    Args:
        model: In float32 or float64, with no int8 layer and any adapters merged.
        batches: A list, loader or generator of inputs like those that the model will see. Each is
            a tensor, a tuple of the model's arguments, which may end in labels, or a dictionary of
            its keywords. For a `SentenceTransformer`, a `CrossEncoder` or with `tokenizer`, they
            may be texts or pairs of texts. They are repeated if they run out (of a generator, the
            first GiB).
        density: The share of their blocks that the pruned layers keep, together.
        tokenizer: That of a transformers model, if `batches` holds texts.
        batch_size: The number of texts in a batch, if they come singly.
        held_out: Finitely many inputs for the final comparison, in any form that `batches` may
            have. By default every tenth of `batches` is held out, up to 8 batches.
        block: `(outputs, inputs)` of a block, or one size for both.
        steps: The number of AdamW steps, with one batch in each, on each rank.
        lr: The peak learning rate.
        include: The layers to prune, as for `sparsify`. The default is every linear layer that is
            at least a block in size, except those that give the model's output. Of a transformers
            model it takes only the stack of layers, and no head or pooler.
        convolutions: Whether to prune 1 x 1 convolutions too.
        checkpoint: A folder, in which the run is saved every two minutes, when it is stopped and
            at its end. A call with a fresh dense model and the same arguments resumes from it, and
            ends as an unbroken run does.
        seed: Seeds the order of texts, and what `batches` or the model draw from the global
            generators of torch, NumPy and `random`. Those are left as they were.
        distributed: Whether to train on all ranks together, under torchrun or in a process group.
            Every rank must then call this function.
        progress: Whether to show a progress bar.

    Returns:
        A report like that of `sparsify`. It also has `compare`, the result of `ps.compare` with the
            dense model; `is_held_out`, which is False if that had to use training data; and
            `share_of_bytes`, the whole model's size over what it was.

    Raises:
        ValueError: If there is no layer to prune, if the model cannot run on the first batch, or
            if `checkpoint` holds a run of another model or with other arguments.
        RuntimeError: If a batch gives a gradient that is not finite.

    Examples:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
        >>> batches = (torch.randn(20, 32, 4) @ torch.randn(4, 32)).unbind()
        >>> report = ps.pruning.distill(model, batches, 0.5, steps=50, lr=0.01, progress=False)
        >>> report.converted, model[0].layout.density, report.compare.error < 0.2
        (['0'], 0.5, True)
    """
    find_modules.check_model(model)
    wrapper, model = model, model.module if isinstance(model, DistributedDataParallel) else model
    settings = Settings(
        checks.share("density", density),
        checks.block(block),
        checks.integer("steps", steps, 1),
        checks.real("lr", lr),
        checks.integer("seed", seed, 0),
    )
    if settings.lr <= 0:
        raise ValueError(f"lr must be positive, got {lr}")
    batch_size = checks.integer("batch_size", batch_size, 1)
    _reader.check("batches", batches)
    _reader.check("held_out", () if held_out is None else held_out)
    _check_trainable(model)
    layers = layers_to_prune(model, settings.block, include, convolutions)
    device = next(iter(layers.values())).weight.device
    ranks = _ranks.Ranks(_ranks.group_of(wrapper, device) if distributed else None, device)
    ranks.share_state(model)
    saver: Checkpoint | NoCheckpoint = NoCheckpoint()
    if checkpoint is not None:
        saver = Checkpoint(checkpoint, model, layers, settings, ranks)

    teacher, converted = frozen_copy(model, layers)
    reader = _reader.Reader(teacher, tokenizer, batch_size)
    stream = Stream(batches, held_out, reader, settings.seed, ranks)
    saver.check_data(stream.digests)
    roles, randomness = LayerRoles(teacher, layers), Randomness(settings.seed, device)
    read: list[Batch] = []
    while roles.unused and len(read) <= WARMUP_END * settings.steps:
        read.append(next(stream))
        randomness.run(roles.observe, read[-1])
    roles.agree(ranks)
    skipped = layers_to_skip(model, layers, roles, spares_output=include is None)

    names = layers.keys() - skipped
    loss = DistillationLoss(teacher, roles.hidden_state_modules(names))
    report = _convert(model, settings, layers, skipped, convolutions)
    pruned = {name: x for name, x in model.named_modules() if name in names and is_sparse(x)}
    if not pruned:
        raise ValueError(f"model has no layer that can be made block-sparse:\n{report}")
    if wrapper is not model:
        wrapper.register_forward_pre_hook(_ranks.refuse_stale_wrapper)

    modes = {module: module.training for module in model.modules()}
    requires_grad = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def train() -> None:
        training = Training(model, pruned, loss, settings, ranks)
        _train(training, read, stream, saver, settings.steps, progress and ranks.rank == 0)

    def restore() -> None:
        model.zero_grad()
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in requires_grad.items():
            parameter.requires_grad_(flag)

    with_cleanup(train, restore)
    for name, layer in pruned.items():
        report[name] = LayerReport(layer.layout.density, report[name].bytes_before, bytes_of(layer))
    randomness.run(_judge, report, model, teacher, converted, stream, reader)
    return report


def _convert(
    model: nn.Module,
    settings: Settings,
    layers: dict[str, Any],
    skipped: dict[str, str],
    convolutions: bool,
) -> DistillReport:
    """Makes the layers block-sparse, with all their blocks."""
    names = layers.keys() - skipped
    found = sparsify(model, settings.block, 1.0, lambda x, _: x in names, convolutions=convolutions)
    report = DistillReport(found)
    vars(report).update(vars(found))
    for name, reason in skipped.items():
        layer, size = layers[name], bytes_of(layers[name])
        kept = layer.layout.density if is_sparse(layer) else 1.0
        report[name] = LayerReport(kept, size, size, reason)
    return report


@torch.enable_grad()
def _train(
    training: Training,
    read: list[Batch],
    stream: Stream,
    saver: Checkpoint | NoCheckpoint,
    steps: int,
    progress: bool,
) -> None:
    """`read` are the batches that were already taken from `stream`."""
    with saver.saving(training):
        done = training.step
        stream.skip(max(done - len(read), 0))
        batches = itertools.islice(itertools.chain(read[done:], stream), steps - done)
        with tqdm(
            batches, "Pruning", steps, initial=done, unit="step", disable=not progress
        ) as bar:
            for batch in bar:
                try:
                    loss = training.find_gradients(batch)
                except Exception:
                    stream.explain_failure(batch)
                    raise
                saver.update(training)
                bar.set_postfix_str(f"loss {loss:.3f}, {training.density():.1%} kept", False)


def _judge(
    report: DistillReport,
    model: nn.Module,
    teacher: nn.Module,
    converted: list[str],
    stream: Stream,
    reader: _reader.Reader,
) -> None:
    """Fills in the report's comparison. The run is over, so nothing that fails here may raise."""
    try:
        restore_dense_layers(teacher, converted)
        held_out = stream.held_out()
        report.is_held_out = bool(held_out) and not stream.has_leaked
        report.compare = _compare.measure(model, teacher, reader, held_out or stream.take(4))
        problem = damage(report.compare)
    except Exception as error:
        problem = f"distill has finished, but could not measure the model's quality: {error!r}"
    if problem is not None:
        warnings.warn(problem, stacklevel=4)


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
