"""Builds the int8 or the dense counterpart of an embedding table."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ..nn import QuantizedEmbedding, _copying, embedding

_SETTINGS = "padding_idx", "norm_type", "scale_grad_by_freq", "sparse"
_TRIAL_ROWS = 8


def is_int8(module: nn.Module) -> bool:
    return isinstance(module, QuantizedEmbedding)


def is_table(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, QuantizedEmbedding))


def was_saved_in_int8(table: nn.Module, prefixes: list[str], saved: Mapping[str, Any]) -> bool:
    """Raises if it was, but the saved tensors do not fit."""
    prefixes = [x for x in prefixes if x + "absmax" in saved] if is_table(table) else []
    for prefix in prefixes:
        embedding.check_saved(saved, prefix, table)
    return bool(prefixes)


def is_scaled(table: Any) -> bool:
    """Whether its own `forward` only multiplies rows by `embed_scale`, as in Gemma and BART."""
    if is_int8(table) or "forward" in vars(table) or not hasattr(table, "embed_scale"):
        return False
    ids = torch.arange(min(_TRIAL_ROWS, table.num_embeddings), device=table.weight.device).flip(0)
    try:
        with torch.no_grad():
            found, expected = table.forward(ids[None])[0], table.weight[ids] * table.embed_scale
            # The factor may be rounded to half precision first.
            return torch.allclose(found, expected.to(found), rtol=0.02, atol=0)
    except Exception:  # a subclass that does something else may fail in any way
        return False


def quantized_like(table: Any, weight: nn.Parameter, absmax: Tensor, trains: bool) -> nn.Module:
    """The int8 replacement of a dense table."""
    int8 = QuantizedEmbedding(table.num_embeddings, table.embedding_dim, device="meta")
    int8.absmax, int8.weight = nn.Parameter(absmax, trains), weight
    if hasattr(table, "embed_scale") and type(table).forward is not nn.Embedding.forward:
        int8._scaled_class = type(table)
    return _with_settings(int8, table)


def empty_like(table: Any) -> nn.Module:
    """An uninitialized int8 replacement of a dense table."""
    like = _copying.current_weight(table)
    weight = nn.Parameter(like.new_empty(len(like), 1, like.shape[1], dtype=torch.int8), False)
    return quantized_like(table, weight, like.new_empty(len(like)), _copying.trains(table))


def dense_like(table: Any) -> nn.Module:
    """The dense replacement of an int8 table."""
    return _dense(table, embedding.dequantized(table.weight[:, 0], table.absmax.detach()[:, None]))


def placeholder_like(table: Any) -> nn.Module:
    """A dense table of the same shape and dtype, whose weight is a view of one zero."""
    zero = table.absmax.new_zeros(())
    return _dense(table, zero.expand(table.num_embeddings, table.embedding_dim))


def _dense(table: Any, values: Tensor) -> nn.Module:
    dense = nn.Embedding.from_pretrained(values, freeze=not table.absmax.requires_grad)
    dense.__class__ = table._scaled_class or nn.Embedding
    return _with_settings(dense, table)


def _with_settings(new: nn.Module, old: nn.Module) -> nn.Module:
    for name in _SETTINGS:
        setattr(new, name, getattr(old, name))
    return new.train(old.training)
