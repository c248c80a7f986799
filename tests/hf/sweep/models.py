"""Builds tiny models whose attention visibly matters."""

import copy
import functools

import torch
from torch import nn

from .catalogue import entries
from .configs import tiny_config

MOST_PARAMETERS = 30_000_000


def build(model_type, attn_implementation):
    return build_class(entries()[model_type].model_class, attn_implementation)


def build_class(model_class, attn_implementation):
    """In evaluation mode, with the same weights at every call."""
    with torch.random.fork_rng([]):
        config = _checked_config(model_class)  # may draw random numbers, and only the first time
        torch.manual_seed(0)
        model = _construct(model_class, config, attn_implementation)
        _randomise(model)
    return model.eval()


@functools.lru_cache(None)
def _checked_config(model_class):
    config = tiny_config(model_class.config_class())
    with torch.device("meta"):
        model = _construct(model_class, config, "eager")
    sizes = {name: x.numel() for name, x in (*model.named_parameters(), *model.named_buffers())}
    if sum(sizes.values()) > MOST_PARAMETERS:
        raise MemoryError(f"{sum(sizes.values())} parameters, most in {max(sizes, key=sizes.get)}")
    return config


def _construct(model_class, config, attn_implementation):
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=attn_implementation, dtype=torch.float32
    )


@torch.no_grad()
def _randomise(model):
    """The usual weights give almost uniform attention, and often a gate of zero after it."""
    torch.manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # a codebook, whose codes would all be zero
            buffer.normal_()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if isinstance(module, nn.Embedding):
                weight.normal_()
            elif isinstance(module, nn.modules.conv._ConvNd) and weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.squeeze().dim() > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            elif "bias" in name:
                weight.normal_(std=0.1)
            elif weight.abs().max() < 0.015:  # a gate or a layer scale
                weight.normal_(mean=0.5, std=0.1)
