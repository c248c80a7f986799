"""The attention function that transformers calls in each layer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._internal import attention
from ..patterns import Pattern, causal, full
from ._mask import Mask, Run, Span

_REFUSED = {
    "softcap": "soft-capping",
    "s_aux": "learnt attention sinks",
    "sinks": "learnt attention sinks",
    "indices": "keys that the model selects",
    "block_indices": "keys that the model selects",
    "head_mask": "a head mask",
    "output_attentions": "returning the attention weights",
}
# A mask says the same as these, so they matter only to a model that made none.
_REFUSED_WITHOUT_MASK = {
    **_REFUSED,
    "sliding_window": "a window without a mask",
    "cu_seq_lens_q": "packed sequences without a mask",
}


def forward(
    patterns: Sequence[Pattern],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`[B, Lq, H, Dv]`, and no weights."""
    _refuse(kwargs, _REFUSED_WITHOUT_MASK if attention_mask is None else _REFUSED)
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = _implied_mask(patterns, query, key, bool(is_causal))
    if not isinstance(attention_mask, Mask):
        raise ValueError(
            "block-sparse attention needs attention_mask as [batch, length], from which it reads "
            f"the positions, but you or the model prepared a {type(attention_mask).__name__} for it"
        )
    mask = attention_mask
    key_mask = None if mask.key_mask is None else mask.key_mask.to(query.device)
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout}
    if not mask.causal and _is_cross_attention(module):
        out = attention(query, key, value, full(), key_mask=key_mask, bias=position_bias, **options)
        return out.transpose(1, 2).contiguous(), None
    _check_positions(patterns, module, query, key, mask)
    options["mask"] = mask.patterns[0] if len(mask.patterns) == 1 else mask.patterns
    if position_bias is not None and mask.runs != [Run(len(query), [mask.whole])]:
        position_bias = position_bias.expand(*query.shape[:3], key.shape[2])  # so that it splits
    samples = [run.samples for run in mask.runs]
    operands = [_split(x, samples, 0) for x in (query, key, value, key_mask, position_bias)]
    outs = [_attend_run(run.spans, *own, **options) for run, own in zip(mask.runs, zip(*operands))]
    return _join(outs, 0).contiguous(), None


def _refuse(kwargs: Mapping[str, Any], refused: Mapping[str, str]) -> None:
    for name, what in refused.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(
                f"block-sparse attention does not support {what}, but the model passed {name}: "
                'use attn_implementation="eager"'
            )


def _implied_mask(patterns: Sequence[Pattern], query: Tensor, key: Tensor, is_causal: bool) -> Mask:
    """For a layer that gets none, as in a vision or speech encoder."""
    queries, keys = query.shape[2], key.shape[2]
    whole = Span(queries, keys, keys - queries if is_causal else 0)
    patterns = [causal() & pattern for pattern in patterns] if is_causal else patterns
    return Mask(patterns, is_causal, whole, [Run(len(query), [whole])])


def _is_cross_attention(module: nn.Module) -> bool:
    """transformers does not say, but its models mark such a layer in one of these ways."""
    return (
        "CrossAttention" in type(module).__name__
        or getattr(module, "is_cross_attention", False)
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
    )


def _check_positions(
    patterns: Sequence[Pattern], module: nn.Module, query: Tensor, key: Tensor, mask: Mask
) -> None:
    whole, queries, keys = mask.whole, query.shape[2], key.shape[2]
    if (queries, keys) != (whole.queries, whole.keys):
        raise ValueError(
            f"{type(module).__name__} has {queries} queries and {keys} keys, "
            f"but its mask was made for {whole.queries} and {whole.keys}"
        )
    ends_align = whole.q_offset + queries == whole.k_offset + keys
    if not mask.causal and not ends_align and any(pattern != full() for pattern in patterns):
        raise ValueError(
            f"{type(module).__name__} attends from {queries} queries to {keys} other keys, "
            "which have no positions in common, so the pattern must be full()"
        )


def _attend_run(
    spans: Sequence[Span],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    queries, keys = [span.queries for span in spans], [span.keys for span in spans]
    pieces = zip(
        spans,
        _split(query, queries, 2),
        _split(key, keys, 2),
        _split(value, keys, 2),
        _split(key_mask, keys, 1),
        [_split(rows, keys, 3)[n] for n, rows in enumerate(_split(bias, queries, 2))],
    )
    outs = []
    for span, q, k, v, kept, added in pieces:
        if not span.is_padding:
            offsets: dict[str, Any] = {"q_offset": span.q_offset, "k_offset": span.k_offset}
            out = attention(q, k, v, key_mask=kept, bias=added, **options, **offsets)
            outs.append(out.transpose(1, 2))
    if spans[0].is_padding:
        outs.insert(0, outs[0].new_zeros(len(query), queries[0], *outs[0].shape[2:]))
    return _join(outs, 1)


def _split(x: Tensor | None, sizes: list[int], dim: int) -> Sequence[Any]:
    """Not slices: the gradient of each of those would be as large as the whole."""
    return [x] * len(sizes) if x is None or len(sizes) == 1 else x.split(sizes, dim)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
