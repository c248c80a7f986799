"""Pruning: self-distillation, schedules for block-sparse layers, and masks for dense ones."""

from .._compat.moved import publish
from ._distill import distill
from ._prune import prune
from .schedules import GradualPruner, RigL
from .sparsifiers import BlockMagnitudeSparsifier, NearlyDiagonalSparsifier

__all__ = [
    "BlockMagnitudeSparsifier",
    "GradualPruner",
    "NearlyDiagonalSparsifier",
    "RigL",
    "distill",
    "prune",
]

publish(__name__, distill, prune)
