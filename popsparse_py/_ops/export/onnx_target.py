"""What the runtime of an ONNX export offers. `ps.onnx.export` says so, for its own thread."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

from ..._compat.tracing import assume_constant_result

ATTENTION_OPSET = 23  # the first with an `Attention` operator


class _Target(threading.local):
    opset: int | None = None  # known only along with our library


_target = _Target()


@contextlib.contextmanager
def onnxruntime_with_library(opset: int) -> Iterator[None]:
    previous, _target.opset = _target.opset, opset
    try:
        yield
    finally:
        _target.opset = previous


@assume_constant_result
def has_library() -> bool:
    return _target.opset is not None


def has_attention() -> bool:
    return (_target.opset or 0) >= ATTENTION_OPSET
