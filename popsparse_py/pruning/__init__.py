"""Pruning: a whole recipe, schedules for block-sparse layers, and masks for dense ones."""

from ._distillation import distill
from ._live import prune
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
