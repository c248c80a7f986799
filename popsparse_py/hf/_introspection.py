"""Everything that reads stack frames, bytecode or closures.

transformers hands its hooks too little to keep these sentences of docs/transformers.md:

- "Packed documents see no other", in models that drop `cu_seq_lens_q` or `position_ids`: frames.
- "Cross attention keeps every real key": frames, which show the model around a layer.
- "Positions count real tokens only", in layers that turn their mask into a tensor: frames.
- "Only layers that use `AttentionInterface` can take a pattern": bytecode.
- "Masks take memory linear in the length": closures, since evaluating a mask function is quadratic.
"""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from .._compat.dynamo import captured
from ._attention.inputs import Window

INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def _method_frames() -> Iterator[FrameType]:
    """The frames of running methods. Like everything below, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back


def calling_modules(*, in_init: bool = False) -> list[nn.Module]:
    """The modules that are running a method, or with `in_init` their constructor."""
    frames = (x for x in _method_frames() if (x.f_code.co_name == "__init__") == in_init)
    return [x for x in (frame.f_locals.get("self") for frame in frames) if isinstance(x, nn.Module)]


def forward_locals() -> Iterator[dict[str, Any]]:
    """The local variables of each running `forward`."""
    return (frame.f_locals for frame in _method_frames() if frame.f_code.co_name == "forward")


def arguments(name: str, kind: type = Tensor) -> Iterator[Any]:
    """What each running `forward` holds under `name`, if that is a `kind`."""
    return (given[name] for given in forward_locals() if isinstance(given.get(name), kind))


def keyword(name: str) -> Tensor | None:
    """A tensor in the `**kwargs` of a running method."""
    for frame in _method_frames():
        if "kwargs" in frame.f_code.co_varnames:
            keywords = frame.f_locals.get("kwargs")
            if isinstance(keywords, dict) and isinstance(keywords.get(name), Tensor):
                return keywords[name]
    return None


def uses_interface(module: Any) -> bool:
    return _uses_interface(module.__class__)


@functools.lru_cache(None)
def _uses_interface(kind: type) -> bool:
    """Whether a method of the class looks its attention up in `AttentionInterface`."""
    members = (x for base in kind.__mro__ if base is not nn.Module for x in vars(base).values())
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in members if inspect.isfunction(x))
    return any(x is not None and INTERFACE in x.co_names and _finds_names(x) for x in codes)


def _finds_names(code: CodeType) -> bool:
    """`getattr(ALL_ATTENTION_FUNCTIONS, name, eager)` finds no name, since they are keys."""
    loaded = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    return ("getattr", INTERFACE) not in zip(loaded, loaded[1:]) or "get_interface" in code.co_names


class ModelMask:
    """What a mask function of transformers asks for, apart from padding."""

    def __init__(self, mask_function: Callable[..., Any]) -> None:
        self.window = Window()
        self.is_causal = False  # though an overlay may let some queries attend ahead
        self.documents: Tensor | None = None  # [B, L] ids of packed sequences
        self.is_understood = True  # if not, the function masks more than these attributes say
        self._read(mask_function)

    def _read(self, function: Any) -> None:
        factory = _factory(function)
        if factory == "and_masks":
            for part in captured(function, "mask_functions"):
                self._read(part)
        elif factory == "or_masks":
            parts = [x for x in captured(function, "mask_functions") if not _keeps_nothing(x)]
            if len(parts) == 1:
                self._read(parts[0])
            else:
                self.is_causal = self.is_causal or any(ModelMask(x).is_causal for x in parts)
                self.is_understood = False
        elif factory == "causal_mask_function":
            self.is_causal = True
            self._narrow(-1, 0)
        elif factory == "sliding_window_overlay":
            self._narrow(captured(function, "sliding_window") - 1, -1)
        elif factory == "sliding_window_bidirectional_overlay":
            size = captured(function, "sliding_window")
            self._narrow(size, size)
        elif factory == "chunked_overlay":  # it too counts from the first real token
            self.window = self.window._replace(chunk=captured(function, "chunk_size"))
        elif factory == "packed_sequence_mask_function":
            self.documents = captured(function, "packed_sequence_mask")
        elif factory == "remap_positions_for_packed_sequence":  # as we do for every pattern
            self._read(captured(function, "mask_function"))
        elif factory != "bidirectional_mask_function":
            self.is_understood = False

    def _narrow(self, before: int, after: int) -> None:
        old = self.window
        self.window = Window(_nearer(old.before, before), _nearer(old.after, after), old.chunk)


def _nearer(first: int, second: int) -> int:
    return max(first, second) if first == -1 or second == -1 else min(first, second)


def _keeps_nothing(function: Any) -> bool:
    """Whether this is the overlay for images, in a call that has none."""
    if _factory(function) != "blockwise_overlay" or torch.compiler.is_compiling():
        return False
    return bool((captured(function, "block_sequence_ids") < 0).all())


def _factory(function: Any) -> str | None:
    """The name of the function in `masking_utils` that made this one, or that it is."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return None
    if not function.__code__.co_freevars:  # Dynamo hides the qualified name of such a function
        return function.__code__.co_name
    return function.__qualname__.partition(".")[0]
