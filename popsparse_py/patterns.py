"""Which elements of a matrix are kept. Row `i` is the query and column `j` the key.

Patterns are lazy, hashable and picklable, and combine with `&`, `|` and `~`. Whether `(i, j)` is
kept depends only on `i`, `j` and the arguments, so decoding agrees with a full pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import torch

from ._compat import handles
from ._compat.tracing import disable_tracing_modes, dynamo_disable, is_recorded
from ._layout import limits
from ._layout.lowering import COMBINATIONS, Spec
from ._utils import checks

__all__ = [
    "Pattern",
    "band",
    "bigbird",
    "block_diagonal",
    "causal",
    "documents",
    "fixed",
    "from_function",
    "full",
    "global_tokens",
    "longformer",
    "nearly_diagonal",
    "neighborhood_2d",
    "neighborhood_3d",
    "prefix_lm",
    "random_blocks",
    "sliding_window",
    "strided",
]


class Pattern:
    """A set of `(i, j)` positions. Build one with the functions of this module."""

    def __init__(self, spec: Spec, functions: tuple[torch.Tensor, ...] = ()) -> None:
        self._spec = spec
        self._functions = functions  # a handle for each `_Function` in the spec, in its order

    def _join(self, symbol: str, other: Pattern) -> Pattern:
        if not isinstance(other, Pattern):
            return NotImplemented
        return Pattern(self._spec.join(symbol, other._spec), self._functions + other._functions)

    def __and__(self, other: Pattern) -> Pattern:
        return self._join("&", other)

    def __or__(self, other: Pattern) -> Pattern:
        return self._join("|", other)

    def __invert__(self) -> Pattern:
        return Pattern(self._spec.invert(), self._functions)

    def __bool__(self) -> bool:
        raise TypeError("a pattern has no truth value: combine with &, | and ~, not and, or, not")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        return _describe(self._spec)

    def __getstate__(self) -> dict[str, Any]:
        return {"_spec": _to_stored(self._spec)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec = _from_stored(state["_spec"])
        Pattern.__init__(self, spec, _function_handles(spec))


@dataclasses.dataclass(frozen=True, repr=False)
class _Function:
    """A user's function of tensors, as the function of arrays that lowering calls."""

    of_tensors: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        # An exporter would give it tensors that have no values.
        with disable_tracing_modes() if is_recorded() else contextlib.nullcontext():
            result = self.of_tensors(torch.from_numpy(i), torch.from_numpy(j))
            return np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)

    def __repr__(self) -> str:
        return repr(self.of_tensors)


def _to_stored(spec: Spec) -> tuple[Any, ...]:
    """The form in pickles: the name, followed by the arguments or by the parts in this form."""
    arguments = (x.of_tensors if isinstance(x, _Function) else x for x in spec.arguments)
    return (spec.name, *arguments, *map(_to_stored, spec.parts))


def _from_stored(stored: tuple[Any, ...]) -> Spec:
    name, *rest = stored
    if name in COMBINATIONS:
        return Spec(name, (), tuple(map(_from_stored, rest)))
    return Spec(name, tuple(map(_Function, rest) if name == "from_function" else rest))


def _function_handles(spec: Spec) -> tuple[torch.Tensor, ...]:
    own = (handles.make(x) for x in spec.arguments if isinstance(x, _Function))
    return (*own, *(handle for part in spec.parts for handle in _function_handles(part)))


def _describe(spec: Spec, nested: bool = False) -> str:
    if spec.name == "~":
        return "~" + _describe(spec.parts[0], nested=True)
    if spec.name in COMBINATIONS:
        text = f" {spec.name} ".join(_describe(part, nested=True) for part in spec.parts)
        return f"({text})" if nested else text
    return f"{spec.name}({', '.join(map(repr, spec.arguments))})"


def _named(name: str, *arguments: Any) -> Pattern:
    return Pattern(Spec(name, arguments, ()))  # torch 2.0 cannot compile a default here


def _count(name: str, value: Any, low: int) -> int:
    """Larger counts than any position all mean the same, so `sys.maxsize` is welcome."""
    return min(checks.integer(name, value, low), 2 * limits.MAX_POSITION)


def _counts(name: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, torch.Tensor):
        checks.readable(name, values)
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    return tuple(_count(name, value, 0) for value in values)


def _tokens(name: str, value: Any) -> int | tuple[int, ...]:
    if isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0:
        return tuple(sorted(set(_counts(name, value))))
    return _count(name, value, 0)


def full() -> Pattern:
    """Keep everything."""
    return _named("full")


def band(lower: int, upper: int) -> Pattern:
    """Keep `lower` diagonals below the main one and `upper` above; a negative count keeps all."""
    lower = _count("lower", max(checks.integer("lower", lower), -1), -1)
    upper = _count("upper", max(checks.integer("upper", upper), -1), -1)
    return _named("band", lower, upper)


def causal() -> Pattern:
    """Keep `j <= i`."""
    return _named("causal")


def sliding_window(size: int) -> Pattern:
    """Keep `0 <= i - j < size`: each query sees itself and the `size - 1` keys before it."""
    return _named("sliding_window", _count("size", size, 0))


def nearly_diagonal(nearliness: int) -> Pattern:
    """Keep the `nearliness` central diagonals: an odd number, or none if it is not positive."""
    nearliness = checks.integer("nearliness", nearliness)
    if nearliness > 0 and nearliness % 2 == 0:
        raise ValueError(f"nearliness must be odd when it is positive, got {nearliness}")
    nearliness = max(0, min(nearliness, 2 * limits.MAX_POSITION + 1))  # as `_count`, but still odd
    return _named("nearly_diagonal", nearliness)


def strided(stride: int) -> Pattern:
    """Keep `(i - j) % stride == 0`. Intersect it with a band for a dilated window."""
    return _named("strided", _count("stride", stride, 1))


def global_tokens(tokens: int | Iterable[int]) -> Pattern:
    """Keep the rows and columns of the first `tokens` positions, or of the listed ones."""
    return _named("global_tokens", _tokens("tokens", tokens))


def block_diagonal(size: int) -> Pattern:
    """Keep `i // size == j // size`."""
    return _named("block_diagonal", _count("size", size, 1))


def documents(lengths: Iterable[int]) -> Pattern:
    """Keep positions in the same packed document, and nothing past the last one."""
    lengths = _counts("lengths", lengths)
    limits.check("the sum of lengths", sum(lengths), limits.MAX_POSITION)
    return _named("documents", lengths)


def prefix_lm(n: int) -> Pattern:
    """Keep `j <= i or j < n`: causal, with a prefix that every query sees."""
    return _named("prefix_lm", _count("n", n, 0))


@dynamo_disable
def from_function(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Pattern:
    """Keep where `fn(i, j)` is true; it gets broadcastable int64 CPU tensors inside the shape.

    It is called in bounded chunks, only on blocks that the rest of the pattern leaves undecided,
    so intersect it with a band or the like where you can. `attention` never caches its layout.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    spec = Spec("from_function", (_Function(fn),))
    return Pattern(spec, _function_handles(spec))


def _random_choice(length: Any, block: Any, name: str, count: Any, seed: Any) -> tuple[int, ...]:
    length, block = checks.integer("length", length, 0), _count("block", block, 1)
    count = checks.integer(name, count, 0)
    lines = -(-length // block)
    limits.check("length / block", lines, limits.MAX_BLOCK_LINES)
    limits.check_blocks(lines * min(count, lines))
    return length, block, count, checks.integer("seed", seed, 0, 2**64 - 1)


def random_blocks(length: int, block: int, per_row: int, seed: int = 0) -> Pattern:
    """Cut `length` positions into blocks, and keep `per_row` distinct ones in each block row."""
    return _named("random_blocks", *_random_choice(length, block, "per_row", per_row, seed))


def fixed(stride: int, summary: int = 1) -> Pattern:
    """The Sparse Transformer's fixed pattern (Child et al., 2019), which is causal.

    A query sees its own span of `stride` positions, and the last `summary` of every earlier span.
    """
    stride = _count("stride", stride, 1)
    return _named("fixed", stride, checks.integer("summary", summary, 0, stride))


def longformer(window: int, global_tokens: int | Iterable[int] = 0, dilation: int = 1) -> Pattern:
    """Longformer (Beltagy et al., 2020): `window / 2` keys on each side, and global tokens."""
    window = checks.integer("window", window, 0, limits.MAX_SIDE)
    if window % 2:
        raise ValueError(f"window must be even, half of it on each side, got {window}")
    dilation = checks.integer("dilation", dilation, 1, limits.MAX_SIDE)
    return _named("longformer", window, _tokens("global_tokens", global_tokens), dilation)


def bigbird(
    length: int,
    block: int = 64,
    window_blocks: int = 3,
    global_blocks: int = 2,
    random_blocks: int = 3,
    seed: int = 0,
) -> Pattern:
    """BigBird (Zaheer et al., 2020): a centred window, leading global blocks and random blocks.

    The random blocks of a row are drawn from those that its window and the global ones leave out.
    """
    length, block, count, seed = _random_choice(length, block, "random_blocks", random_blocks, seed)
    window_blocks = checks.integer("window_blocks", window_blocks, 1, limits.MAX_SIDE)
    if window_blocks % 2 == 0:
        raise ValueError(f"window_blocks must be odd, got {window_blocks}")
    global_blocks = checks.integer("global_blocks", global_blocks, 0, limits.MAX_SIDE)
    return _named("bigbird", length, block, window_blocks, global_blocks, count, seed)


def _kernel(kernel: Any, sides: tuple[int, ...]) -> tuple[int, ...]:
    """A neighbourhood's size along each axis."""
    sizes = kernel if isinstance(kernel, (tuple, list)) else [kernel] * len(sides)
    if len(sizes) != len(sides):
        raise ValueError(f"kernel must be one integer or {len(sides)} of them, got {tuple(sizes)}")
    sizes = tuple([checks.integer("kernel", size, 1) for size in sizes])
    for size, side in zip(sizes, sides):
        if size % 2 == 0 or size > side:
            grid = " x ".join(map(str, sides))
            raise ValueError(f"kernel must be odd and fit in {grid}, got {sizes}")
    return sizes


def neighborhood_2d(height: int, width: int, kernel: int | Sequence[int]) -> Pattern:
    """Neighborhood attention (Hassani et al., 2022) on an image flattened row by row.

    Each pixel sees the nearest `kernel` x `kernel` pixels: at a border the window shifts inwards.
    `kernel` is odd, and may be `(height, width)`.
    """
    sides = checks.integer("height", height, 1, 2**30), checks.integer("width", width, 1, 2**30)
    return _named("neighborhood_2d", *sides, _kernel(kernel, sides))


def neighborhood_3d(frames: int, height: int, width: int, kernel: int | Sequence[int]) -> Pattern:
    """Neighborhood attention on a video flattened frame by frame, and each frame row by row.

    Each token sees the nearest `kernel` tokens along each axis: at a border the window shifts
    inwards. `kernel` is odd, and may be `(frames, height, width)`.
    """
    frames = checks.integer("frames", frames, 1)
    height, width = checks.integer("height", height, 1), checks.integer("width", width, 1)
    limits.check("frames * height * width", frames * height * width, limits.MAX_POSITION)
    sides = frames, height, width
    return _named("neighborhood_3d", *sides, _kernel(kernel, sides))
