"""A tiny random model of every architecture that uses transformers' `AttentionInterface`.

PYTHONPATH=tests python -m hf.sweep [MODEL_TYPE ...]
"""

from .inputs import inputs_for, left_padded
from .models import build

__all__ = ["build", "inputs_for", "left_padded"]
