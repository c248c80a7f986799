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
    """A set of `(i, j)` positions. Build one with the functions of `popsparse_py.patterns`.

    Patterns are hashable and picklable, and combine with `&`, `|` and `~`.

    Args:
        spec: Private. Use those functions instead of the constructor.
        functions: Private.

    Examples:
        >>> P.causal() & (P.sliding_window(8) | P.global_tokens(2))
        causal() & (sliding_window(8) | global_tokens(2))
    """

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

    def shifted(self, n: int) -> Pattern:
        """Keeps `(i, j)` when both are at least `n` and this pattern keeps `(i - n, j - n)`.

        Args:
            n: How many leading positions to skip, such as class and register tokens.

        Returns:
            The pattern.

        Examples:
            >>> pattern = P.block_diagonal(2).shifted(1) | P.global_tokens(1)
            >>> print(ps.Layout.from_pattern(pattern, (5, 5), 1).draw())
            █████
            ███··
            ███··
            █··██
            █··██
        """
        return Pattern(Spec("shifted", (_count("n", n, 0),), (self._spec,)), self._functions)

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
    """Adapts a user's function of tensors to the NumPy arrays that lowering passes."""

    of_tensors: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        # Under an export, the function would otherwise get fake tensors.
        with disable_tracing_modes() if is_recorded() else contextlib.nullcontext():
            result = self.of_tensors(torch.from_numpy(i), torch.from_numpy(j))
            return np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)

    def __repr__(self) -> str:
        return repr(self.of_tensors)


def _to_stored(spec: Spec) -> tuple[Any, ...]:
    """The form in pickles: the name, then the arguments, then the parts in this form."""
    arguments = (x.of_tensors if isinstance(x, _Function) else x for x in spec.arguments)
    return (spec.name, *arguments, *map(_to_stored, spec.parts))


def _from_stored(stored: tuple[Any, ...]) -> Spec:
    name, *rest = stored
    if name in COMBINATIONS:
        return Spec(name, (), tuple(map(_from_stored, rest)))
    if name == "shifted":
        return Spec(name, (rest[0],), (_from_stored(rest[1]),))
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
    if spec.name == "shifted":
        (part,), (n,) = spec.parts, spec.arguments
        text = _describe(part)
        return f"({text}).shifted({n})" if part.name in COMBINATIONS else f"{text}.shifted({n})"
    return f"{spec.name}({', '.join(map(repr, spec.arguments))})"


def _named(name: str, *arguments: Any) -> Pattern:
    return Pattern(Spec(name, arguments, ()))  # torch 2.0 cannot compile a default here


def _count(name: str, value: Any, low: int) -> int:
    """Clamps a count. All that exceed every position mean the same, so `sys.maxsize` works."""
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
    """Keeps everything.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.full(), (2, 6), 1).draw())
        ██████
        ██████
    """
    return _named("full")


def band(lower: int, upper: int) -> Pattern:
    """Keeps `i - j <= lower and j - i <= upper`.

    Args:
        lower: How many diagonals to keep below the main one; all of them if negative.
        upper: The same above it.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.band(1, 2), (4, 6), 1).draw())
        ███···
        ████··
        ·████·
        ··████
    """
    lower = _count("lower", max(checks.integer("lower", lower), -1), -1)
    upper = _count("upper", max(checks.integer("upper", upper), -1), -1)
    return _named("band", lower, upper)


def causal() -> Pattern:
    """Keeps `j <= i`.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.causal(), (3, 3), 1).draw())
        █··
        ██·
        ███
    """
    return _named("causal")


def sliding_window(size: int) -> Pattern:
    """Keeps `0 <= i - j < size`: a causal window, as in transformers.

    Args:
        size: How many keys each query attends to, including its own position.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.sliding_window(2), (4, 4), 1).draw())
        █···
        ██··
        ·██·
        ··██
    """
    return _named("sliding_window", _count("size", size, 0))


def nearly_diagonal(nearliness: int) -> Pattern:
    """Keeps `abs(i - j) <= nearliness // 2`.

    Args:
        nearliness: How many central diagonals to keep: an odd number, or none if it is not
            positive.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.nearly_diagonal(3), (4, 4), 1).draw())
        ██··
        ███·
        ·███
        ··██
    """
    nearliness = checks.integer("nearliness", nearliness)
    if nearliness > 0 and nearliness % 2 == 0:
        raise ValueError(f"nearliness must be odd when it is positive, got {nearliness}")
    nearliness = max(0, min(nearliness, 2 * limits.MAX_POSITION + 1))  # as `_count`, but still odd
    return _named("nearly_diagonal", nearliness)


def strided(stride: int) -> Pattern:
    """Keeps `(i - j) % stride == 0`. Intersect it with a band for a dilated window.

    Args:
        stride: The distance between kept diagonals.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.strided(3), (3, 6), 1).draw())
        █··█··
        ·█··█·
        ··█··█
    """
    return _named("strided", _count("stride", stride, 1))


def global_tokens(tokens: int | Iterable[int]) -> Pattern:
    """Keeps the whole rows and columns of some positions.

    Args:
        tokens: How many leading positions are global, or a list of the global positions.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.global_tokens([1]), (3, 6), 1).draw())
        ·█····
        ██████
        ·█····
    """
    return _named("global_tokens", _tokens("tokens", tokens))


def block_diagonal(size: int) -> Pattern:
    """Keeps `i // size == j // size`.

    Args:
        size: The side of each square on the diagonal.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.block_diagonal(2), (4, 4), 1).draw())
        ██··
        ██··
        ··██
        ··██
    """
    return _named("block_diagonal", _count("size", size, 1))


def documents(lengths: Iterable[int]) -> Pattern:
    """Keeps pairs within one packed document, and nothing past the last document.

    For packing that changes from batch to batch, pass `segment_ids` to `attention` instead.

    Args:
        lengths: The length of each document, in order.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.documents([1, 2]), (4, 4), 1).draw())
        █···
        ·██·
        ·██·
        ····
    """
    lengths = _counts("lengths", lengths)
    limits.check("the sum of lengths", sum(lengths), limits.MAX_POSITION)
    return _named("documents", lengths)


def prefix_lm(n: int) -> Pattern:
    """Keeps `j <= i or j < n`: causal, with a prefix that every query attends to.

    Args:
        n: The length of the prefix.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.prefix_lm(3), (4, 4), 1).draw())
        ███·
        ███·
        ███·
        ████
    """
    return _named("prefix_lm", _count("n", n, 0))


@dynamo_disable
def from_function(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Pattern:
    """Keeps the positions where `fn(i, j)` is true.

    `fn` is evaluated on every block that the rest of the pattern leaves undecided, so intersect it
    with a band or the like where you can. `attention` never caches its layout: if `fn` always gives
    the same answers, pass a `Layout`. The pattern pickles only if `fn` does.

    Args:
        fn: Takes broadcastable int64 CPU tensors of positions inside the shape, at most 4
            million pairs or one block at a time, and returns booleans.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.from_function(torch.ne), (3, 3), 1).draw())
        ·██
        █·█
        ██·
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
    """Keeps `per_row` distinct random blocks in each block row.

    Args:
        length: The number of positions. Nothing is kept past the block that holds the last.
        block: The side of each random block, which need not be the layout's.
        per_row: How many blocks each block row keeps.
        seed: From 0 to `2**64 - 1`. It gives the same pattern on every platform and in every
            release.

    Returns:
        The pattern. Only the block rows that a layout covers are drawn.

    Examples:
        >>> ps.Layout.from_pattern(P.random_blocks(64, 8, 2), (64, 64), 8).num_blocks
        16
    """
    return _named("random_blocks", *_random_choice(length, block, "per_row", per_row, seed))


def fixed(stride: int, summary: int = 1) -> Pattern:
    """The Sparse Transformer's fixed pattern (Child et al., 2019), which is causal.

    Args:
        stride: The length of a span. A query attends to its own span.
        summary: How many of the last positions of each earlier span it also attends to; at most
            `stride`.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.fixed(2), (5, 5), 1).draw())
        █····
        ██···
        ·██··
        ·███·
        ·█·██
    """
    stride = _count("stride", stride, 1)
    return _named("fixed", stride, checks.integer("summary", summary, 0, stride))


def longformer(window: int, global_tokens: int | Iterable[int] = 0, dilation: int = 1) -> Pattern:
    """Longformer (Beltagy et al., 2020): a centered window, and global tokens.

    Args:
        window: An even number. A query attends to itself and to `window / 2` keys on each side.
        global_tokens: How many leading positions are global, or a list of the global positions.
        dilation: The step between the keys of the window.

    Returns:
        The pattern.

    Examples:
        >>> print(ps.Layout.from_pattern(P.longformer(2, 1), (5, 5), 1).draw())
        █████
        ███··
        ████·
        █·███
        █··██
    """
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
    """BigBird (Zaheer et al., 2020): a centered window, leading global blocks and random blocks.

    The random choices differ from those of other implementations.

    Args:
        length: The number of positions among which random blocks are drawn.
        block: The side of the blocks that the other arguments count.
        window_blocks: The width of the window; odd.
        global_blocks: How many leading block rows and block columns are kept whole.
        random_blocks: How many more each block row draws, outside its window and the global
            ones.
        seed: From 0 to `2**64 - 1`. It gives the same pattern on every platform and in every
            release.

    Returns:
        The pattern.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.bigbird(1024), (1024, 1024), 64)
        >>> int(layout.to_block_mask()[8].sum())  # 3 + 2 + 3
        8
    """
    length, block, count, seed = _random_choice(length, block, "random_blocks", random_blocks, seed)
    window_blocks = checks.integer("window_blocks", window_blocks, 1, limits.MAX_SIDE)
    if window_blocks % 2 == 0:
        raise ValueError(f"window_blocks must be odd, got {window_blocks}")
    global_blocks = checks.integer("global_blocks", global_blocks, 0, limits.MAX_SIDE)
    return _named("bigbird", length, block, window_blocks, global_blocks, count, seed)


def _kernel(kernel: Any, sides: tuple[int, ...]) -> tuple[int, ...]:
    """A neighborhood's size along each axis."""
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

    Each pixel attends to the nearest `kernel` x `kernel` pixels: at a border the window shifts
    inwards. Positions past the image keep nothing.

    Args:
        height: The image's rows.
        width: Its columns.
        kernel: The window's side, or its `(height, width)`; odd, and no larger than the image.

    Returns:
        The pattern.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.neighborhood_2d(8, 8, 3), (64, 64), 8)
        >>> layout.to_dense_mask().sum(1).unique()
        tensor([9])
    """
    sides = checks.integer("height", height, 1, 2**30), checks.integer("width", width, 1, 2**30)
    return _named("neighborhood_2d", *sides, _kernel(kernel, sides))


def neighborhood_3d(frames: int, height: int, width: int, kernel: int | Sequence[int]) -> Pattern:
    """Neighborhood attention on a video, as `neighborhood_2d` along three axes.

    Token `(t * height + y) * width + x` is the pixel `(y, x)` of frame `t`. Lowering is quickest
    when the layout's block width is a multiple of 8.

    Args:
        frames: The number of frames.
        height: The rows of a frame.
        width: Its columns.
        kernel: The window's side, or its `(frames, height, width)`; odd, and no larger than the
            video.

    Returns:
        The pattern.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.neighborhood_3d(4, 4, 4, (1, 3, 3)), (64, 64), 8)
        >>> layout.to_dense_mask().sum(1).unique()
        tensor([9])
    """
    frames = checks.integer("frames", frames, 1)
    height, width = checks.integer("height", height, 1), checks.integer("width", width, 1)
    limits.check("frames * height * width", frames * height * width, limits.MAX_POSITION)
    sides = frames, height, width
    return _named("neighborhood_3d", *sides, _kernel(kernel, sides))
