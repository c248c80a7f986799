"""A plain decoding step on the KV cache of `optimize`, straight to the CPU kernels.

The general path takes longer in Python than such a step takes in the kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, BlockSummaries, TopKConfig
from ..._compat import autocast
from ..._ops import dispatch
from ..._ops.attention.layout_cache import whole_row
from . import budget
from .mask import Mask
from .registry import Sparsity

POOLED = "popsparse_pooled_keys"  # the attribute that leads from a cache's keys to `PooledKeyCache`

# Any other keyword may change the result.
IGNORED_KEYWORDS = {
    "position_ids",
    "use_cache",
    "cache_position",
    "return_dict",
    "output_hidden_states",
}


class PooledKeyCache:
    """The pooled keys of one layer's KV cache, for each batch element."""

    def __init__(self) -> None:
        # The slot of the first real key, the block width, whether they are bounds, and the keys.
        self._rows: dict[int, tuple[int, int, bool, BlockSummaries]] = {}

    def of_row(self, row: int, start: int, keys: Tensor, config: TopKConfig) -> BlockSummaries:
        """Pools what is new in `keys`, which are this row's from the slot `start` on."""
        kind, entry = (start, config.width, config.bounds), self._rows.get(row)
        known = entry[3] if entry is not None and entry[:3] == kind else None
        done = 0 if known is None else known.values.shape[2] * config.width
        if known is None or keys.shape[2] >= done + config.width:
            new = _backends.load("cpu").summarise(keys[:, :, done:], None, *kind[1:])
            if known is not None:
                new = BlockSummaries(*map(torch.cat, zip(known, new), (2, 1)))
            known, self._rows[row] = new, (*kind, new)
        return known

    def crop(self, length: int) -> None:
        for row, (start, width, bounds, (values, counts)) in self._rows.items():
            blocks = max(length - start, 0) // width
            kept = BlockSummaries(values[:, :, :blocks], counts[:, :blocks])
            self._rows[row] = start, width, bounds, kept

    def reorder(self, sources: list[int]) -> None:
        self._rows = {row: self._rows[n] for row, n in enumerate(sources) if n in self._rows}


def step(
    sparsity: Sparsity | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: Any,
    extras: dict[str, Any],
) -> Tensor | None:
    """Returns `[B, 1, H, Dv]`, or None if the call needs the general path."""
    starts, keys = mask.memo.get("step"), key.shape[2]
    if starts is None:
        starts = mask.memo["step"] = _starts(mask)
    others = extras.keys() - IGNORED_KEYWORDS
    if (
        len(starts) != query.shape[0]
        or keys != mask.shape[3]
        or mask.is_edited
        or sparsity is None
        or sparsity.has_pattern
        or type(scale) is not float
        or any(x is not None and x is not False for x in map(extras.get, others))
        or not query.dtype is key.dtype is value.dtype
        or _backends.name_for(query) != "cpu"
        or dispatch.needs_grad(query, value)
        or autocast.is_on_anywhere()
    ):
        return None
    kernels, group = _backends.load("cpu"), query.shape[1] // key.shape[1]
    configs = [_config(sparsity, keys - start, group) for start in starts]
    if not any(configs):
        options = AttentionOptions(key_mask=mask.key_mask, scale=scale)
        out = kernels.attention(query, key, value, whole_row(keys)._index, options).out
        return out.transpose(1, 2)
    # Row by row, since the blocks of each start at its first real key.
    outs, pooled = [], getattr(key, POOLED)
    for row, (start, config) in enumerate(zip(starts, configs)):
        q, k, v = query, key, value
        if starts != [0]:
            q, k, v = q[row : row + 1], k[row : row + 1, :, start:], v[row : row + 1, :, start:]
        index = whole_row(keys - start)._index
        options = AttentionOptions(scale=scale, distance=start + 1 - keys)
        if config is not None:
            known = pooled.of_row(row, start, k, config)
            indices = kernels.choose(q, k, index, options, config, known)
            options = AttentionOptions(
                scale=scale, block_indices=indices, kv_block_size=config.width
            )
        outs.append(kernels.attention(q, k, v, index, options).out)
    return (outs[0] if len(outs) == 1 else torch.cat(outs)).transpose(1, 2)


def _starts(mask: Mask) -> list[int]:
    """Each row's first real slot, if its query attends to all keys from there. Or else nothing."""
    own, positions, (batch, _, _, keys) = mask.own, mask.positions, mask.shape
    is_causal = own.is_understood and own.is_causal and not own.window.is_local()
    is_last = positions.k_slot == 0 and positions.q_slot == keys - 1
    is_left_padded = mask.key_mask is None or (
        not positions.has_gaps and mask.key_mask[:, -1].all()
    )
    if not (is_causal and is_last and is_left_padded and own.documents is None):
        return []
    return [0] * batch if positions.starts is None else positions.starts.tolist()


def _config(sparsity: Sparsity, keys: int, group: int) -> Any:
    """The `TopKConfig` for a query with so many keys, or None if it attends to them all."""
    select = sparsity.select
    if sparsity.is_auto:
        select = budget.for_decoding(keys - 1, group)
    if (
        select is None
        or sparsity.dense_tail
        or keys <= select.keys // select.block[1] * select.block[1]
    ):
        return None
    return select._config()
