"""What a pattern can keep, told from its form and without a layout."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .. import limits
from .predicates import Boxes
from .registry import Region, rule_for
from .spec import Spec


def columns_in_use(specs: Sequence[Spec], first_row: int, cols: np.ndarray) -> np.ndarray:
    """Bool like the rising `cols`. False where no row from `first_row` on can keep that column."""
    in_use = np.zeros(len(cols), bool)
    if len(cols):
        rows = range(first_row, limits.MAX_POSITION)
        boxes = Boxes(np.full_like(cols, rows[0]), np.full_like(cols, rows[-1]), cols, cols)
        for spec in set(specs):
            rule = rule_for(spec, [Region(rows, range(cols[0], cols[-1] + 1))])
            in_use |= rule.judge(boxes).some
    return in_use


def looks_back(spec: Spec) -> bool:
    """Whether a part of it is made for a decoder: it keeps earlier positions, and no later ones."""
    if spec.name in ("&", "|"):
        return any(map(looks_back, spec.parts))
    if spec.name == "band":
        return spec.arguments[0] != 0 and spec.arguments[1] == 0
    return spec.name in ("causal", "sliding_window", "fixed")
