"""A tiny random model of every architecture that uses transformers' `AttentionInterface`.

make sweep [ARGS="MODEL_TYPE ..."]
"""

from .inputs import inputs_for, left_padded
from .models import build, build_class

__all__ = ["build", "build_class", "inputs_for", "left_padded"]
