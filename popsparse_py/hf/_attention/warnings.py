"""Says where a registered name does not do what its user may expect.

They take plain strings, so that under `torch.compile` each runs once, and breaks no graph.
"""

from __future__ import annotations

import warnings

from ..._compat.tracing import assume_constant_result
from .registry import REGISTERED


def _warn(name: str, text: str) -> None:
    settings = REGISTERED[name]
    if not settings.is_dense:
        warnings.warn(f"the pattern {settings.description} {text}", stacklevel=2)


@assume_constant_result
def of_own_attention(name: str, kind: str) -> None:
    _warn(name, f"is ignored by {kind}, which does not use transformers' AttentionInterface")


@assume_constant_result
def of_dense_mask(name: str) -> None:
    _warn(
        name,
        "meets a model that computes with its attention mask itself. That mask takes memory of the "
        "length squared, and a layer that does not use transformers' AttentionInterface ignores "
        "the pattern",
    )


@assume_constant_result
def of_other_keys(name: str, kind: str) -> None:
    _warn(name, f"is ignored by {kind}, whose queries and keys have no positions in common")


@assume_constant_result
def of_bidirectional_layer(name: str, kind: str) -> None:
    _warn(
        name,
        f"is causal, but reaches {kind}, which is bidirectional. Give it to the decoder alone, as "
        f'with attn_implementation={{"text_config": "{name}"}}, or use a two-sided pattern such as '
        "band",
    )


def of_mixed_documents(kind: str) -> None:
    warnings.warn(
        f"{kind} chooses or compresses keys across packed documents, so a document's results "
        "depend on its neighbours: pad the documents instead",
        stacklevel=2,
    )


def of_unmarked_documents() -> None:
    warnings.warn(
        "position_ids restart, but the documents see each other: mark them with cu_seq_lens_q. "
        "Most models also keep them apart with use_cache=False and no attention_mask",
        stacklevel=2,
    )


def of_gaps() -> None:
    warnings.warn(
        "attention_mask has padding between real tokens, as when a learnt prefix precedes left "
        "padding. The pattern counts it as positions, so the sample differs from its unpadded run",
        stacklevel=2,
    )


def of_cut_block() -> None:
    warnings.warn(
        "a TopK with first=0 scores a block whose earlier keys a sliding cache has dropped, so "
        "decoding differs from a whole pass: use ps.hf.EvictingCache(model), or first=1",
        stacklevel=2,
    )
