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


class Offsets(NamedTuple):
    """The positions of the first query and the first key. A tensor takes the place of its number.

    A tensor that came from the host stays there, where lowering can read it without a host sync.
    """

    q_offset: int
    k_offset: int
    q_offsets: Tensor | None  # int64 [B]
    k_offsets: Tensor | None

    def pairs(self) -> tuple[Any, ...]:
        """As Python numbers: a pair for each batch element, or one pair for all."""
        if self.q_offsets is None and self.k_offsets is None:
            return (self[:2],)
        rows = [self[0]] if self.q_offsets is None else _as_numbers("q_offset", self.q_offsets)
        cols = [self[1]] if self.k_offsets is None else _as_numbers("k_offset", self.k_offsets)
        count = max(len(rows), len(cols))
        return tuple(zip(rows * (count // len(rows)), cols * (count // len(cols))))

    def distance(self, q: Tensor) -> tuple[int, Any]:
        """The `distance` and `distances` of `AttentionOptions`."""
        if self.q_offsets is None and self.k_offsets is None:
            return self.k_offset - self.q_offset, None
        rows = self.q_offset if self.q_offsets is None else device_tables.moved(self.q_offsets, q)
        cols = self.k_offset if self.k_offsets is None else device_tables.moved(self.k_offsets, q)
        return 0, cols - rows


FROM_ZERO = Offsets(0, 0, None, None)


def check_offsets(
    q_offset: Any, k_offset: Any, q: Tensor, k: Tensor, mask: Any, needed: bool, allowed: bool
) -> Offsets:
    """Checks both offsets against a mask: a layout, or patterns.

    They are `needed` if something reads them even under `full()`, and `allowed` if they may be
    given with a layout, which has no use for them itself.
    """
    queries, keys = q.shape[2], k.shape[2]
    if q_offset is None and type(k_offset) is int and k_offset == 0 and queries == keys:
        return FROM_ZERO
    is_refused = isinstance(mask, Layout) and not allowed
    must_read = is_refused or _has_positions(mask)
    col, cols = _position("k_offset", k_offset, q, must_read)
    row, rows = (col, cols) if q_offset is None else _position("q_offset", q_offset, q, must_read)
    if is_refused:
        if rows is not None or cols is not None or row or col:
            raise ValueError(
                f"a layout takes no offsets, got q_offset={q_offset} and k_offset={k_offset}: "
                "give them to Layout.from_pattern, or pass the pattern itself. With a layout, "
                "they apply only to relative_bias, score_mod and select"
            )
    elif q_offset is None and queries != keys and (needed or must_read):
        aligned = col + keys - queries if cols is None else f"k_offset + {keys - queries}"
        raise ValueError(
            f"q_offset is needed, as there are {queries} queries and {keys} keys: "
            f"pass q_offset={aligned} to align their ends, as in decoding"
        )
    return Offsets(row, col, rows, cols)


def _has_positions(mask: Layout | Sequence[Pattern]) -> bool:
    return not isinstance(mask, Layout) and any(pattern._spec.name != "full" for pattern in mask)


def _position(name: str, value: Any, q: Tensor, must_read: bool) -> tuple[int, Tensor | None]:
    """A number, or 0 and a tensor. One on a device is read only if lowering `must_read` it."""
    if type(value) is int or not isinstance(value, Tensor):
        return checks.integer(name, value, -MAX_POSITION, MAX_POSITION), None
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
            return numbers[0], None
    device = value.device if is_readable and value.is_cpu else q.device
    return 0, value.to(device, torch.int64).reshape(-1).expand(q.shape[0])


def _is_readable(tensor: Tensor) -> bool:
    values = None if tracing.is_recorded() else tracing.values_of(tensor)
    return values is not None and values.dim() == tensor.dim()


def _as_numbers(name: str, position: Tensor) -> list[int]:
    """One number for each batch element, or a single one if they are all the same."""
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
