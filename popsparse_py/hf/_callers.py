"""Reads from the call stack what transformers does not hand to its hooks."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any, Iterator

from torch import Tensor, nn


def running() -> list[nn.Module]:
    """The modules whose methods are under way, from the innermost outwards."""
    owners = (x.f_locals.get("self") for x in _methods() if x.f_code.co_name != "__init__")
    return [x for x in owners if isinstance(x, nn.Module)]


def being_built() -> Iterator[nn.Module]:
    """From the innermost outwards."""
    owners = (x.f_locals.get("self") for x in _methods() if x.f_code.co_name == "__init__")
    return (x for x in owners if isinstance(x, nn.Module))


def arguments(name: str, kind: type = Tensor) -> Iterator[Any]:
    """What the running modules were given under that name, from the innermost outwards."""
    for frame in _methods():
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get(name), kind):
            yield frame.f_locals[name]


def arguments_of(layer: nn.Module) -> dict[str, Any]:
    """Those of its `forward`, if that is the innermost one under way."""
    frame = next((x for x in _methods() if x.f_code.co_name == "forward"), None)
    return frame.f_locals if frame is not None and frame.f_locals.get("self") is layer else {}


def document_ends() -> Tensor | None:
    """`cu_seq_lens_q`, which some models take among their keywords and do not pass on."""
    for frame in _methods():
        if "kwargs" in frame.f_code.co_varnames:
            keywords = frame.f_locals.get("kwargs")
            if isinstance(keywords, dict) and isinstance(keywords.get("cu_seq_lens_q"), Tensor):
                return keywords["cu_seq_lens_q"]
    return None


def _methods() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back
