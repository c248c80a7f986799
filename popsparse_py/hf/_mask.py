"""The mask hook: decides once for all layers how a batch is cut into calls of `attention`.

Pattern positions count from the first token of each sample or packed document. Those that start at
different places need different layouts, unless the pattern is the same wherever it starts.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, NamedTuple, NoReturn, Sequence

from torch import Tensor
from torch.nn import functional

from .._internal import is_diagonal, untraced
from ..patterns import Pattern
from ._recognition import ModelMask


class Span(NamedTuple):
    """Consecutive queries, and the consecutive keys among which they attend."""

    queries: int
    keys: int
    q_offset: int = 0
    k_offset: int = 0
    is_padding: bool = False


class Run(NamedTuple):
    """Consecutive samples that are cut alike."""

    samples: int
    spans: Sequence[Span]


class _UsedAsTensor(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` still works on a mask."""


class Mask:
    """Travels through the model in place of a `[B, 1, Lq, Lk]` tensor."""

    ndim = 4  # so that a model takes it for a mask that is already prepared

    def __init__(
        self,
        patterns: Sequence[Pattern],
        causal: bool,
        whole: Span,
        runs: Sequence[Run],
        key_mask: Tensor | None = None,
    ) -> None:
        self.patterns, self.causal, self.whole = patterns, causal, whole
        self.runs, self.key_mask = runs, key_mask

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _UsedAsTensor(
            "this model computes with its attention mask itself, where block-sparse attention "
            "needs it to use transformers' AttentionInterface"
        )

    def _refuse(self, *_: Any) -> NoReturn:
        self.__torch_function__()

    __getattr__ = __getitem__ = __invert__ = __mul__ = __rmul__ = __rsub__ = __lt__ = _refuse


@untraced
def create(
    patterns: Sequence[Pattern],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    **_: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead for a static cache
        return attention_mask
    own = ModelMask(mask_function)
    patterns = [own.pattern & pattern for pattern in patterns]
    whole = Span(q_length, kv_length, int(q_offset), int(kv_offset))
    key_mask = None if attention_mask is None else _key_mask(attention_mask, batch_size, whole)
    if own.documents is not None:
        spans = [_documents(ids) for ids in own.documents]
    elif attention_mask is None or all(map(is_diagonal, patterns)):
        spans = [[whole]] * batch_size
    else:
        spans = [_after_padding(whole, start) for start in attention_mask.byte().argmax(1).tolist()]
    runs = [Run(len(list(samples)), cut) for cut, samples in itertools.groupby(spans)]
    return Mask(patterns, own.causal, whole, runs, key_mask)


def _key_mask(padding: Tensor, batch_size: int, whole: Span) -> Tensor | None:
    if padding.dim() != 2 or len(padding) != batch_size:
        raise ValueError(
            f"attention_mask must be [{batch_size}, length], got shape {tuple(padding.shape)}"
        )
    # A static cache has slots past the end of the padding mask.
    missing = whole.k_offset + whole.keys - padding.shape[1]
    key_mask = functional.pad(padding, (0, missing))[:, whole.k_offset :]
    return None if key_mask.all() else key_mask


def _documents(ids: Tensor) -> list[Span]:
    lengths = ids.unique_consecutive(return_counts=True)[1].tolist()
    return [Span(length, length) for length in lengths]


def _after_padding(whole: Span, start: int) -> list[Span]:
    """`start` counts from the start of the cache, so the padding may be partly or wholly past."""
    queries = min(max(start - whole.q_offset, 0), whole.queries)
    keys = min(max(start - whole.k_offset, 0), whole.keys)
    real = Span(
        whole.queries - queries,
        whole.keys - keys,
        max(whole.q_offset - start, 0),
        max(whole.k_offset - start, 0),
    )
    return [Span(queries, keys, is_padding=True), real] if queries or keys else [real]
