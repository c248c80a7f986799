"""Private members of tensors."""

from __future__ import annotations

import operator
from typing import Callable

from torch import Tensor

# Rises with each write in place, except those through `.data` or NumPy.
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


def raw_coo_indices(sparse: Tensor) -> Tensor:
    """As they were given: `indices()` needs them coalesced first."""
    return sparse._indices()
