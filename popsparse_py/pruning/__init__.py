"""Pruning: masks for dense layers, and schedules for layers that are already block-sparse."""

from ._live import prune
from .schedules import GradualPruner, RigL
from .sparsifiers import BlockMagnitudeSparsifier, NearlyDiagonalSparsifier

__all__ = ["BlockMagnitudeSparsifier", "GradualPruner", "NearlyDiagonalSparsifier", "RigL", "prune"]
