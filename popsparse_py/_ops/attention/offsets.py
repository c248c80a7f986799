"""Where attention's queries and keys start: `q_offset` and `k_offset`."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._backends import device_tables
from ..._compat import tracing
from ..._layout.limits import MAX_POSITION
from ..._utils import checks
from ...layout import Layout
from ...patterns import Pattern


class Positions(NamedTuple):
    """The positions of the first query and the first key: each a number, or int64 `[B]`.

    A tensor that came from the host stays there, where lowering can read it without a host sync.
    """

    queries: int | Tensor
    keys: int | Tensor

    def offsets(self) -> tuple[Positions, ...]:
        """As Python numbers: a pair for each batch element, or one pair for all."""
        queries, keys = self
        if type(queries) is int and type(keys) is int:
            return (self,)
        rows, cols = _as_numbers("q_offset", queries), _as_numbers("k_offset", keys)
        count = max(len(rows), len(cols))
        return tuple(map(Positions, rows * (count // len(rows)), cols * (count // len(cols))))

    def distance(self, q: Tensor) -> int | Tensor:
        """The first key's position minus the first query's. A tensor is on `q`'s device."""
        queries, keys = [device_tables.moved(x, q) if isinstance(x, Tensor) else x for x in self]
        return keys - queries


_FROM_ZERO = Positions(0, 0)


def check(
    q_offset: Any,
    k_offset: Any,
    q: Tensor,
    queries: int,
    keys: int,
    mask: Layout | Sequence[Pattern],
    are_needed: bool,
    are_allowed: bool,
) -> Positions:
    """Checks both offsets.

    `are_needed`: something reads them even under `full()`. `are_allowed`: they may be given with
    a layout, which has no use for them itself.
    """
    if q_offset is None and type(k_offset) is int and k_offset == 0 and queries == keys:
        return _FROM_ZERO
    must_read = not are_allowed if isinstance(mask, Layout) else _has_positions(mask)
    of_keys = _position("k_offset", k_offset, q, must_read)
    of_queries = of_keys if q_offset is None else _position("q_offset", q_offset, q, must_read)
    if isinstance(mask, Layout) and not are_allowed:
        if isinstance(of_queries, Tensor) or isinstance(of_keys, Tensor) or of_queries or of_keys:
            raise ValueError(
                f"a layout takes no offsets, got q_offset={q_offset} and k_offset={k_offset}: "
                "give them to Layout.from_pattern, or pass the pattern itself. With a layout, "
                "they apply only to relative_bias and select"
            )
    elif q_offset is None and queries != keys and (are_needed or _has_positions(mask)):
        aligned = f"k_offset + {keys - queries}"
        raise ValueError(
            f"q_offset is needed, as there are {queries} queries and {keys} keys: pass q_offset="
            f"{aligned if isinstance(of_keys, Tensor) else of_keys + keys - queries} "
            "to align their ends, as in decoding"
        )
    return Positions(of_queries, of_keys)


def _has_positions(mask: Layout | Sequence[Pattern]) -> bool:
    return not isinstance(mask, Layout) and any(pattern._spec.name != "full" for pattern in mask)


def _position(name: str, value: Any, q: Tensor, must_read: bool) -> int | Tensor:
    """A tensor stays on its device, with no host sync, unless lowering `must_read` it."""
    if type(value) is int or not isinstance(value, Tensor):
        return checks.integer(name, value, -MAX_POSITION, MAX_POSITION)
    checks.tensor(name, value)
    if value.dtype not in checks.INTEGER_DTYPES:
        checks.not_wide_unsigned(name, value)
        raise TypeError(f"{name} must be an integer or a tensor of integers, got {value.dtype}")
    if value.numel() != 1 and value.shape != q.shape[:1]:
        raise ValueError(
            f"{name} must have shape ({q.shape[0]},), one for each batch element, "
            f"got {tuple(value.shape)}"
        )
    if value.is_meta and not q.is_meta:
        raise ValueError(f"{name} must hold values, as q does, but it is on 'meta'")
    is_readable = not tracing.is_compiling() and _is_readable(value)
    if tracing.running_on_ipu() and not (is_readable and value.numel() == 1):
        raise ValueError(
            f"{name} must be a number under PopTorch, whose programs have fixed layouts, "
            "got a tensor: express the positions as a key_mask or a bias"
        )
    if is_readable and not (must_read or value.is_cpu or q.is_cpu):
        fault = f"{name} must lie between {-MAX_POSITION} and {MAX_POSITION}"
        tracing.require((value.long() >= -MAX_POSITION) & (value.long() <= MAX_POSITION), fault)
    elif is_readable:
        numbers = _as_numbers(name, value)
        if len(numbers) == 1:
            return numbers[0]
    device = value.device if is_readable and value.is_cpu else q.device
    return value.to(device, torch.int64).reshape(-1).expand(q.shape[0])


def _is_readable(tensor: Tensor) -> bool:
    values = None if tracing.is_recorded() else tracing.values_of(tensor)
    return values is not None and values.dim() == tensor.dim()


def _as_numbers(name: str, position: int | Tensor) -> list[int]:
    """One number for each batch element, or a single one if they are all the same."""
    if not isinstance(position, Tensor):
        return [position]
    if not _is_readable(position):
        raise ValueError(
            f"{name} decides which blocks a pattern keeps, so as a tensor it cannot be exported, "
            "traced or mapped over: pass a number, or use torch.compile"
        )
    values: Any = tracing.values_of(position)
    with tracing.disable_tracing_modes():
        numbers = values.reshape(-1).tolist() or [0]
    low, high = min(numbers), max(numbers)
    for extreme in (low, high):
        checks.integer(name, extreme, -MAX_POSITION, MAX_POSITION)
    return [low] if low == high else numbers
