"""The report of `distill`, and its verdict on the pruned model."""

from __future__ import annotations

import math

from .._convert.report import Report
from ._compare import Comparison

# Beyond these, the pruned model does not stand in for the dense one.
_LEAST_R2, _LEAST_AGREEMENT, _MOST_ERROR = 0.7, 0.8, 0.5


class DistillReport(Report):
    """A `Report` with the pruned model's quality.

    Attributes:
        compare: The pruned model against the dense one, or None if they cannot be compared.
        is_held_out: Whether it was measured on batches that were not trained on.
    """

    compare: Comparison | None = None
    is_held_out = False

    @property
    def share_of_bytes(self) -> float:
        """The size of the whole model over what it was."""
        return 1 - (self.bytes_before - self.bytes_after) / (self.model_bytes or 1)

    def __repr__(self) -> str:
        lines = [
            super().__repr__(),
            f"The whole model keeps {self.share_of_bytes:.1%} of its bytes",
        ]
        if self.compare is not None:
            which = "held-out batches" if self.is_held_out else "training batches"
            lines += [f"\nCompared with the dense model on {which}:", repr(self.compare)]
            lines += filter(None, [damage(self.compare)])
        return "\n".join(lines)


def damage(found: Comparison) -> str | None:
    """Says so if the pruned model is ruined."""
    if not math.isfinite(found.error):
        evidence = "its outputs are not finite"
    elif found.agreement is not None and found.agreement < _LEAST_AGREEMENT:
        evidence = f"only {found.agreement:.0%} of its top classes agree"
    elif found.r2 is not None and found.r2 < _LEAST_R2:
        evidence = f"it explains only {max(found.r2, 0):.0%} of the variance of the outputs"
    elif found.r2 is None and found.error > _MOST_ERROR:
        evidence = f"its outputs have an error of {found.error:.0%}"
    else:
        return None
    return (
        f"The pruned model has lost much of the dense one's quality: {evidence}. "
        "Start again with a greater density, more steps, more data or another lr."
    )
