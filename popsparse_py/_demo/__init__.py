"""A small byte-level language model, its text and its training: what `popsparse demo` runs."""

from .corpus import Corpus, read_text
from .model import PATTERN, ByteTransformer, sparse_attention
from .training import held_out_loss, loss_of, train

__all__ = [
    "PATTERN",
    "ByteTransformer",
    "Corpus",
    "held_out_loss",
    "loss_of",
    "read_text",
    "sparse_attention",
    "train",
]
