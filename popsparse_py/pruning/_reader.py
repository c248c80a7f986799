"""Turns what a user gives as a batch into a model's arguments, or says why it cannot."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._convert import find_modules
from ._batches import Batch, device_of, tensors
from ._texts import TextEncoder, Texts, is_sentence_model

# What a model raises on input that it cannot use.
_INPUT_ERRORS = TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError
_MAX_SHOWN = 6  # items of a container, and parameters of `forward`

_FORMS = """Each batch must be one of:
  a tensor
  a tuple of the model's arguments, with or without labels at its end, such as (x, y)
  a dictionary of its keywords, such as {'input_ids': ..., 'attention_mask': ...}
Texts, such as ['a text', ...] or [('a query', 'a passage'), ...], need a SentenceTransformer,
a CrossEncoder (of sentence-transformers 5.4 or later), or the argument tokenizer."""


def check(name: str, batches: Any) -> None:
    is_iterable = hasattr(batches, "__iter__") and not isinstance(batches, (Tensor, Mapping, str))
    if not is_iterable:
        raise TypeError(
            f"{name} must be a list, loader or generator of batches or of texts, got "
            f"{type(batches).__name__}. Put a single batch in a list, and a dataset in a DataLoader"
        )
    if hasattr(batches, "iloc") and hasattr(batches, "columns"):
        raise TypeError(
            f"{name} is a data frame, which would give only the names of its columns: "
            "pass a column of texts, or a list of pairs"
        )


class Reader:
    """Reads batches for `model`, which it may run, and which must be in evaluation mode."""

    def __init__(self, model: nn.Module, tokenizer: Any, batch_size: int) -> None:
        takes_texts = tokenizer is not None or is_sentence_model(model)
        self._encoder = TextEncoder(model, tokenizer) if takes_texts else None
        self._model, self.batch_size = model, batch_size
        self._parameters = inspect.signature(model.forward).parameters
        self._has_labels: dict[int, bool] = {}  # by the length of a tuple

    def batches(self, source: Iterable[Any], shuffle: bool = False) -> Iterator[Any]:
        """One pass over `source`. Single texts are put in batches."""
        if self._encoder is None:
            return iter(source)
        return filter(_has_content, self._encoder.batches(source, self.batch_size, shuffle))

    def by_length(self, texts: list[Any]) -> list[Texts]:
        return [] if self._encoder is None else self._encoder.by_length(texts, self.batch_size)

    def __call__(self, given: Any) -> Batch:
        if self._encoder is not None and isinstance(given, Texts):
            given = self._encoder(list(given))
        if isinstance(given, Mapping):
            is_features = is_sentence_model(self._model) and "input" not in given
            return Batch([dict(given)], {}) if is_features else Batch([], given)
        if not isinstance(given, (list, tuple)):
            return Batch([given], {})
        if len(given) not in self._has_labels:
            self._has_labels[len(given)] = len(given) > 1 and self._ends_in_labels(given)
        return self._without_labels(given) if self._has_labels[len(given)] else Batch(given, {})

    def try_out(self, batch: Batch) -> Any:
        """The model's output. If it cannot run on `batch`, the error shows what is expected."""
        try:
            return self._run(batch)
        except torch.cuda.OutOfMemoryError:
            raise
        except _INPUT_ERRORS as error:
            given = [*map(_described, batch.args)]
            given += [f"{name}={_described(x)}" for name, x in batch.kwargs.items()]
            raise ValueError(
                f"model cannot run on the batch ({_listed(given)}). Its forward takes "
                f"({_listed(list(self._parameters))}), and raised {type(error).__name__}: {error}\n"
                + _FORMS
            ) from error

    @torch.no_grad()
    def _run(self, batch: Batch) -> Any:
        return batch.to(device_of(self._model)).run(self._model, {})

    def _problem_with(self, batch: Batch) -> str | None:
        try:
            output = self.try_out(batch)
        except ValueError as error:
            return f"raise {error.__cause__!r}"
        has_output = any(x.is_floating_point() for _, x in tensors(output))
        return None if has_output else "return only a loss"

    def _without_labels(self, items: Sequence[Any]) -> Batch:
        are_keywords = (
            len(items) == 2
            and isinstance(items[0], Mapping)
            and (find_modules.is_pretrained(self._model) or set(items[0]) <= set(self._parameters))
        )
        return Batch([], items[0]) if are_keywords else Batch(items[:-1], {})

    def _ends_in_labels(self, items: Sequence[Any]) -> bool:
        parameters = self._parameters.values()
        named = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        last = named[len(items) - 1] if len(items) <= len(named) else None
        if last is None:
            if not any(x.kind is x.VAR_POSITIONAL for x in parameters):
                return len(items) == len(named) + 1
        elif last.default is last.empty:
            return False
        elif not _may_be(last.name, items[-1]):
            return True
        problem = self._problem_with(Batch(items, {}))
        if problem is None or self._problem_with(self._without_labels(items)) is not None:
            return False
        if last is not None:
            warnings.warn(
                f"the last item of each batch is taken for labels and left out, since as "
                f"{last.name!r} it makes the model {problem}",
                stacklevel=2,
            )
        return True


def _has_content(batch: Any) -> bool:
    return not isinstance(batch, Texts) or bool(batch)


def _may_be(name: str, x: Any) -> bool:
    """False for labels in the place of a mask or of token ids, which a model may well accept."""
    if not isinstance(x, Tensor) or x.dtype is torch.bool:
        return True
    if x.dim() < 2:
        return not name.endswith(("mask", "_ids"))
    if not name.endswith("attention_mask") or x.is_floating_point():
        return True
    return bool(
        (x >= 0).all() and (x.diff()[x[..., 1:] != 0] >= 0).all()
    )  # it may number documents


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).replace('torch.', '')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + _listed([f"{name!r}: {_described(x)}" for name, x in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return f"[{_listed([*map(_described, value[: _MAX_SHOWN + 1])])}]"
    return type(value).__name__


def _listed(words: list[str]) -> str:
    return ", ".join(words[:_MAX_SHOWN] + ["..."] * (len(words) > _MAX_SHOWN))
