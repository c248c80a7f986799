"""The bound on the IPU ops' temporary memory."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Iterator

from ..._utils import checks

bound = contextvars.ContextVar("max_temporary_bytes", default=0)  # 0 leaves it to the ops


@contextlib.contextmanager
def limit_temporary_memory(max_bytes: int | None) -> Iterator[None]:
    """Split each IPU op that is traced inside into passes of at most `max_bytes`, over all tiles.

    The bound holds for the op's gradients too. A pass is never less than one block row or column
    of one sample. `None` lifts an outer bound, and leaves the default: a quarter of the device's
    memory. Other back ends ignore it.
    """
    token = bound.set(0 if max_bytes is None else checks.integer("max_bytes", max_bytes, 1, 2**62))
    try:
        yield
    finally:
        bound.reset(token)
