"""Plain texts as input: finds them in a user's data, batches them by length and tokenizes them."""

from __future__ import annotations

import copy
import itertools
import random
import reprlib
import sys
from typing import Any, Iterable, Iterator, List, Mapping, Sized, Tuple, Union

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, default_collate

Example = Union[str, Tuple[str, ...]]  # a text, or a pair of them

_POOL_BATCHES = 32  # this many are sorted by length together
_QUERY_WORDS = 3, 10


class Texts(List[Example]):
    """A batch that is yet to be tokenized."""


def is_sentence_model(model: nn.Module) -> bool:
    """Whether it is a model of sentence-transformers, which has none until it is imported."""
    module = sys.modules.get("sentence_transformers.base.model")
    return isinstance(model, getattr(module, "BaseModel", ()))


def _is_cross_encoder(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("sentence_transformers"), "CrossEncoder", ()))


def result_of(model: nn.Module, output: Any) -> Any:
    """Of the features that a sentence-transformers model returns, what its user gets."""
    if is_sentence_model(model) and isinstance(output, Mapping):
        for feature, name in ("scores", "logits"), ("sentence_embedding", "sentence_embedding"):
            if feature in output:
                return {name: output[feature]}
    return output


class TextEncoder:
    """Tokenizes for `model`: by `tokenizer`, or without one as sentence-transformers does."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if tokenizer is not None:
            if is_sentence_model(model):
                raise ValueError(f"a {type(model).__name__} has its own tokenizer: pass none")
            if not callable(tokenizer) or not hasattr(tokenizer, "pad_token"):
                raise TypeError(
                    "tokenizer must be a tokenizer of transformers, as from "
                    f"AutoTokenizer.from_pretrained, got {type(tokenizer).__name__}"
                )
            tokenizer = copy.deepcopy(tokenizer)  # a call changes its padding and truncation
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
        self._model, self._tokenizer = model, tokenizer
        self._needs_pairs = _is_cross_encoder(model)
        self._takes_pairs = self._needs_pairs or tokenizer is not None

    def __call__(self, texts: list[Example]) -> dict[str, Any]:
        model = self._model
        if self._tokenizer is None:
            return dict(model.preprocess(texts, model.prompts.get(model.default_prompt_name)))
        positions = getattr(getattr(model, "config", None), "max_position_embeddings", 0) or 0
        limit = positions if 0 < positions < self._tokenizer.model_max_length else None
        options = {"padding": True, "truncation": True, "return_attention_mask": True}
        return dict(self._tokenizer(texts, max_length=limit, return_tensors="pt", **options))

    def batches(self, source: Iterable[Any], size: int, shuffle: bool) -> Iterator[Any]:
        """One pass over `source`, whose first item shows whether it holds texts or batches."""
        items = iter(source)
        for first in itertools.islice(items, 1):
            items = itertools.chain([first], items)
            is_collated = isinstance(source, DataLoader) and source.batch_sampler is not None
            if isinstance(first, Texts) or not _starts_with_text(first):
                yield from items
            elif is_collated or not _is_example(first):
                in_columns = is_collated and getattr(source, "collate_fn", None) is default_collate
                yield from (Texts(self._examples(_rows(x, in_columns))) for x in items)
            else:
                examples = self._examples(items)
                if shuffle and isinstance(source, Sized):
                    everything = sorted(examples, key=str)  # a set has a new order in each process
                    examples = iter(random.sample(everything, len(everything)))
                while pool := list(itertools.islice(examples, size * _POOL_BATCHES)):
                    found = self.by_length(pool, size)
                    yield from random.sample(found, len(found)) if shuffle else found

    def by_length(self, examples: list[Example], size: int) -> list[Texts]:
        """Batches with little padding. A text of no tokens is left out."""
        lengths: list[int] = []
        for start in range(0, len(examples), size):
            own = examples[start : start + size]
            mask = self(own).get("attention_mask")
            lengths += [len(str(x)) for x in own] if mask is None else mask.sum(1).tolist()
        ordered = [x for length, x in sorted(zip(lengths, examples), key=lambda x: x[0]) if length]
        return [Texts(ordered[start : start + size]) for start in range(0, len(ordered), size)]

    def _examples(self, items: Iterable[Any]) -> Iterator[Example]:
        previous = ""
        for item in items:
            texts = _leading_texts(item)
            if not texts or (self._takes_pairs and len(texts) > 2):
                raise ValueError(
                    "batches starts with a text, so each item must be a text or a pair of texts, "
                    f"with or without a label after it, got {reprlib.repr(item)}"
                )
            if self._needs_pairs and len(texts) == 1:
                texts, previous = _with_query(texts[0], previous), texts[0]
            yield from [texts] if self._takes_pairs and len(texts) == 2 else texts


def _with_query(text: str, other: str) -> tuple[str, str]:
    """A pair for a cross-encoder. The query is a run of words, half the time from another text."""
    chance = random.Random(text.encode(errors="replace"))
    words = chance.choice([text, other or text]).split()
    length = chance.randint(*_QUERY_WORDS)
    start = chance.randint(0, max(len(words) - length, 0))
    return " ".join(words[start : start + length]), text


def _parts(item: Any) -> list[Any]:
    is_sequence = isinstance(item, (list, tuple)) or (isinstance(item, np.ndarray) and item.ndim)
    return list(item) if is_sequence else []


def _leading_texts(item: Any) -> tuple[str, ...]:
    parts = [item] if isinstance(item, str) else _parts(item)
    return tuple(map(str, itertools.takewhile(lambda x: isinstance(x, str), parts)))


def _starts_with_text(item: Any) -> bool:
    return isinstance(item, str) or any(map(_starts_with_text, _parts(item)[:1]))


def _is_example(item: Any) -> bool:
    """A text, a pair, or either with a label. Any other list of texts is a batch."""
    count = len(_leading_texts(item))
    return isinstance(item, str) or count == 2 or (count == 1 and len(item) == 2)


def _rows(batch: Any, in_columns: bool) -> Iterable[Any]:
    """A batch's examples. It may hold columns instead, as in `(texts, labels)`."""
    parts = _parts(batch) or [batch]
    is_nested = _leading_texts(parts[0]) and not isinstance(parts[0], str)
    if is_nested and (in_columns or not _starts_with_text(parts[-1])):
        return zip(*filter(_starts_with_text, parts))
    return parts
