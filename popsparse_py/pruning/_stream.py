"""The endless stream of training batches: it can be replayed, and holds some batches out."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ._batches import Batch, digest
from ._randomness import Randomness
from ._ranks import Ranks
from ._reader import Reader
from ._texts import Texts

_CACHED_BYTES = 2**30  # a generator may be endless
_HELD_OUT = range(4, 80, 10)  # the positions of the batches that are held out
_LOADER_OPTIONS = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class Stream(Iterator[Batch]):
    """This rank's batches. The same arguments give the same stream, even from a shuffling loader.

    Attributes:
        digests: A hash of each rank's first batch.
        has_leaked: Whether the source reshuffled, which mixes held-out samples into training.
    """

    def __init__(
        self,
        source: Iterable[Any],
        held_out: Iterable[Any] | None,
        reader: Reader,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self._reader, self._device = reader, ranks.device
        owners = source, getattr(source, "sampler", None)
        generators = {getattr(x, "generator", None) for x in owners}
        generators = {x for x in generators if isinstance(x, torch.Generator)}
        self._randomness = Randomness(seed, ranks.device, list(generators))
        self._held: dict[int, Any] = {}  # by position
        self.has_leaked = False
        self._held_texts: dict[Any, None] = {}
        self._seen_texts: set[Any] = set()
        self._randomness.run(self._start, source, held_out, ranks)

    def _start(self, source: Iterable[Any], held_out: Iterable[Any] | None, ranks: Ranks) -> None:
        if held_out is None and _is_indexed_loader(source):
            source, held_out = _split(source)
        elif held_out is not None:
            held_out = list(self._reader.batches(held_out))
            if not held_out:
                raise ValueError("held_out must not be empty")
            self._reader.try_out(self._reader(held_out[0]))
        self._holds_out, self._set_aside = held_out is None, held_out
        self._items = self._repeated(source)
        first = next(self._items)
        self._reader.try_out(self._reader(first))
        self.digests = ranks.gather(digest(self._reader(first)))
        self._items = itertools.chain([first], self._items)
        if len(set(self.digests)) == 1:  # else the user has given each rank its own share
            self._items = itertools.islice(self._items, ranks.rank, None, ranks.size)

    def __next__(self) -> Batch:
        return self._randomness.run(lambda: self._reader(next(self._items)).to(self._device))

    def explain_failure(self, batch: Batch) -> None:
        """Raises an error that shows what is expected, if the dense model fails on `batch` too."""
        self._randomness.run(self._reader.try_out, batch)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._randomness.run(next, self._items)

    def take(self, count: int) -> list[Any]:
        """The next batches, as the user gave them."""
        return self._randomness.run(list, itertools.islice(self._items, count))

    def held_out(self) -> list[Any]:
        """The batches that were not trained on. It may have to read on to find one."""
        if self._set_aside is not None:
            return self._randomness.run(lambda: list(self._reader.batches(self._set_aside or ())))
        for _ in range(_HELD_OUT[0] + 1):
            self.skip(0 if self._held or self._held_texts else 1)
        return [*self._held.values(), *self._reader.by_length(list(self._held_texts))]

    def _repeated(self, source: Iterable[Any]) -> Iterator[Any]:
        for items in _passes(source):
            is_empty = True
            for position, batch in enumerate(self._reader.batches(items, shuffle=True)):
                if self._holds_out and isinstance(batch, Texts):
                    batch = Texts(filter(self._may_train_on, batch))
                    if not batch:
                        continue
                elif self._holds_out and position in _HELD_OUT:
                    held = self._held.setdefault(position, batch)
                    self.has_leaked |= held is not batch and digest(held) != digest(batch)
                    continue
                is_empty = False
                yield batch
            if is_empty:
                raise ValueError("batches must not be empty")

    def _may_train_on(self, text: Any) -> bool:
        """Texts are held out by value, since they are shuffled and may occur twice."""
        is_full = len(self._held_texts) == len(_HELD_OUT) * self._reader.batch_size
        if not is_full and text not in self._seen_texts:
            if len(self._seen_texts) % _HELD_OUT.step == _HELD_OUT.start:
                self._held_texts[text] = None
            self._seen_texts.add(text)
        return text not in self._held_texts


def _passes(source: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """A loader is read again, and reshuffles. Of a generator, the start is cached."""
    if isinstance(source, Iterator):
        cached: list[Any] = []
        yield _cached_in(cached, source)
        source = cached
    yield from itertools.repeat(source)


def _cached_in(cache: list[Any], items: Iterable[Any]) -> Iterator[Any]:
    room = _CACHED_BYTES
    for item in items:
        if room > 0:
            cache.append(item)
            room -= _bytes_of(item)
        yield item


def _bytes_of(item: Any) -> int:
    if isinstance(item, (Mapping, list, tuple)):
        return sum(map(_bytes_of, item.values() if isinstance(item, Mapping) else item))
    return item.numel() * item.element_size() if isinstance(item, Tensor) else sys.getsizeof(item)


def _is_indexed_loader(source: Any) -> bool:
    """A subclass may do anything, so it cannot be rebuilt."""
    if type(source) is not DataLoader:
        return False
    return source.batch_sampler is not None and not isinstance(source.dataset, IterableDataset)


def _split(loader: Any) -> tuple[Iterable[Any], Iterable[Any]]:
    """Loaders for training and for testing, with no sample in common however they shuffle."""
    first = [list(x) for x in itertools.islice(loader.batch_sampler, _HELD_OUT.stop)]
    held = first[_HELD_OUT.start :: _HELD_OUT.step]
    training = _WithoutSamples(loader, [index for batch in held for index in batch])
    if not any(training.keeps(index) for batch in first for index in batch):
        return loader, []
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    samplers: list[Any] = [training, held]
    trained, tested = (DataLoader(loader.dataset, batch_sampler=x, **options) for x in samplers)
    return trained, tested


class _WithoutSamples:
    """A loader's batches of indices, without `indices`."""

    def __init__(self, loader: Any, indices: list[Any]) -> None:
        self._loader, self._left_out = loader, set(map(repr, indices))  # one may be a tensor

    def keeps(self, index: Any) -> bool:
        return repr(index) not in self._left_out

    def __iter__(self) -> Iterator[list[Any]]:
        loader = self._loader
        if loader.batch_size is None:
            return filter(None, ([*filter(self.keeps, x)] for x in loader.batch_sampler))
        indices = filter(self.keeps, loader.sampler)
        return iter(BatchSampler(indices, loader.batch_size, loader.drop_last))
