"""Chooses the layers that `distill` prunes."""

from __future__ import annotations

import warnings
from operator import ge
from typing import Any, Mapping

from torch import nn

from .._convert import find_modules
from .._convert.replace import candidates, is_sparse, matrix_of
from .._layout.arithmetic import Pair
from ._layer_roles import LayerRoles


def layers_to_prune(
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


def layers_to_skip(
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


def _transformers_stacks(model: nn.Module) -> set[nn.Module]:
    """Every module in a `ModuleList` of a transformers model."""
    owners = filter(find_modules.is_pretrained, model.modules())
    stacks = {x for owner in owners for x in owner.modules() if isinstance(x, nn.ModuleList)}
    return {x for stack in stacks for x in stack.modules()}
