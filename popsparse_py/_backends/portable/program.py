"""A traced `score_mod` or `mask_mod`, and its evaluation on many scores at once.

The function was written for 0-d tensors. Here every value gains the leading dimensions of the
positions, of size 1 where it does not vary. So what reads the head alone is computed once a head.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ..._compat import tracing
from . import blocks, non_finite
from .recompute import GatherIndex

# What an argument is: a result of a step or an input; an entry of the program's tensors or of its
# numbers; anything else, as it is; or a container of further arguments.
VALUE, CAPTURED, NUMBER, CONSTANT = "value", "captured", "number", "constant"
Argument = Tuple[str, Any]
CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "slice": lambda x: slice(*x)}

INPUTS = SCORE, BATCH, HEAD, QUERY, KEY = range(5)  # the first values
LOOKUP = "lookup"  # a step's function: `source[indices]`, for integers and 0-d integer tensors

_FILLS = "new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_UPDATES = frozenset(f"__i{name}__" for name in _OPERATORS.split())
# These are pointwise, though some version of torch does not tag them so under these names.
_UNTAGGED = """
    invert floor_divide to type_as float double half bfloat16 long int bool detach contiguous clone
    where masked_fill clamp clip relu gelu silu elu leaky_relu softplus log_sigmoid
"""
_POINTWISE = frozenset(
    [*_FILLS, *_UNTAGGED.split(), *[side + x for x in _OPERATORS.split() for side in ("", "r")]]
)
_EXTREMES = ("max", 2), ("min", 2)  # which are pointwise with so many tensors
_DIVISIONS = "div divide floordiv ifloordiv floor_divide mod imod remainder fmod"
_DIVISORS = {**dict.fromkeys(_DIVISIONS.split(), 1), "rfloordiv": 0, "rmod": 0}  # their places


class Step(NamedTuple):
    function: Any
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    output: int  # which of several results, or -1 for the only one
    size: int  # the program's number that counts the result's elements, or -1 if it is 0-d
    dtype: torch.dtype
    is_detached: bool

    @property
    def name(self) -> str:
        return LOOKUP if self.function == LOOKUP else name_of(self.function).strip("_")

    def tensors(self) -> list[Argument]:
        return list(_tensors_in([*self.args, *[x for _, x in self.kwargs]]))


def _tensors_in(arguments: Sequence[Argument]) -> Iterator[Argument]:
    for kind, content in arguments:
        if kind in CONTAINERS:
            yield from _tensors_in(content)
        elif kind in (VALUE, CAPTURED):
            yield kind, content


@tracing.assume_constant_result
def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


def updates_in_place(function: Any) -> bool:
    name = name_of(function)
    return name in _UPDATES or (name.endswith("_") and not name.endswith("__"))


def is_divisor(function: Any, place: int) -> bool:
    """Whether the function divides by its argument at this place."""
    return _DIVISORS.get(name_of(function).strip("_")) == place


@functools.lru_cache(1024)
def _is_pointwise(function: Any, operands: int) -> bool:
    name = name_of(function).strip("_")
    if name in _POINTWISE or updates_in_place(function) or (name, operands) in _EXTREMES:
        return True
    op: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = op.overloads() if callable(getattr(op, "overloads", None)) else ()
    return any(torch.Tag.pointwise in getattr(op, x).tags for x in overloads)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """torch's own takes only one value for all positions."""
    if isinstance(value, Tensor):
        return torch.where(mask, value.to(input.dtype), input)
    return input.masked_fill(mask, value)


class Graph(NamedTuple):
    """The steps that lead to the result."""

    steps: dict[Argument, Step]  # by the value that each gives, in order
    result: Argument
    reads: dict[Argument, frozenset[int]]  # the inputs on which each value depends
    operands: dict[Argument, list[Argument]]  # the distinct tensors among each step's arguments
    last_uses: dict[Argument, Argument]


@functools.lru_cache(256)
def _graph(form: tuple[Any, ...]) -> Graph:
    *recorded, result = form
    steps: dict[Argument, Step] = {}
    reads = {(VALUE, n): frozenset([n]) for n in INPUTS}
    for n, fields in enumerate(recorded, len(INPUTS)):
        step = Step(*fields)
        earlier = steps.get(step.args[0]) if step.function == LOOKUP else None
        if earlier is not None and earlier.function == LOOKUP and not earlier.is_detached:
            step = step._replace(args=earlier.args + step.args[1:])  # x[b][i] is x[b, i]
        steps[VALUE, n] = step
        sources = () if step.name in _FILLS else step.tensors()
        reads[VALUE, n] = frozenset().union(*[reads.get(x, ()) for x in sources])
    last_uses = {result: (VALUE, -1)}
    for value in reversed(list(steps)):
        if value not in last_uses:
            del steps[value]
            continue
        for operand in steps[value].tensors():
            last_uses.setdefault(operand, value)
    operands = {value: list(dict.fromkeys(step.tensors())) for value, step in steps.items()}
    return Graph(steps, result, reads, operands, last_uses)


class Lookup(NamedTuple):
    """Entries of a captured tensor, cut off from autograd's graph as a leaf of their own."""

    captured: int
    places: GatherIndex
    found: Tensor


class Program(NamedTuple):
    """The function as it was when it was traced. Nothing that it refers to can be rebound."""

    form: tuple[Any, ...]  # hashable: the fields of each `Step`, and then the result
    numbers: list[Any]
    tensors: list[Tensor]

    @property
    def graph(self) -> Graph:
        return _graph(self.form)

    def reads(self, *inputs: int) -> bool:
        return not self.graph.reads.get(self.graph.result, frozenset()).isdisjoint(inputs)

    def up_to(self, value: Argument) -> Program:
        """The program whose result is this value."""
        return self._replace(form=(*self.form[:-1], value))

    def width(self) -> int:
        """The most elements that one value has for each score."""
        graph, widths = self.graph, [1]
        for value, step in graph.steps.items():
            reads = graph.reads[value]
            if step.size >= 0 and (SCORE in reads or reads >= {QUERY, KEY}):
                widths.append(int(self.numbers[step.size]))
        return max(widths)

    def run(
        self,
        inputs: Sequence[Tensor],
        masked: Callable[[], Tensor | None] = lambda: None,
        lookups: list[Lookup] | None = None,
    ) -> Tensor:
        """The result for `INPUTS` of one rank, which broadcast.

        Where `masked()` is true, an index may be out of range, a divisor may be zero, and no
        captured tensor gets a gradient. Given `lookups`, differentiable lookups are listed there,
        since autograd would make each a gradient of the whole tensor.
        """
        return _Evaluation(self, inputs, masked, lookups).result()


class _Evaluation:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        masked: Callable[[], Tensor | None],
        lookups: list[Lookup] | None,
    ) -> None:
        self._program, self._masked, self._lookups = program, masked, lookups
        self._like, self._rank = inputs[KEY], inputs[KEY].dim()
        self._values: dict[Argument, Tensor] = {(VALUE, n): x for n, x in enumerate(inputs)}
        self._shielded = set(self._values)  # no gradient passes from these at a masked position

    def result(self) -> Tensor:
        graph = self._program.graph
        for value, step in graph.steps.items():
            operands = graph.operands[value]
            found = self._look_up(step) if step.function == LOOKUP else self._call(value, step)
            found = found.detach() if step.is_detached else found
            self._values[value] = self._with_rank(found) if found.dim() == 0 else found
            for operand in operands:
                if graph.last_uses[operand] == value:
                    self._values.pop(operand, None)
        return self._tensor(graph.result)

    def _with_rank(self, x: Tensor) -> Tensor:
        return x.reshape(*[1] * self._rank, *x.shape)

    def _tensor(self, argument: Argument) -> Tensor:
        if argument not in self._values:
            self._values[argument] = self._with_rank(self._program.tensors[argument[1]])
        return self._values[argument]

    def _fill(self, argument: Argument, tensors: dict[Argument, Tensor]) -> Any:
        kind, content = argument
        if kind in CONTAINERS:
            return CONTAINERS[kind]([self._fill(x, tensors) for x in content])
        if kind == NUMBER:
            return self._program.numbers[content]
        return content if kind == CONSTANT else tensors[argument]

    def _call(self, value: Argument, step: Step) -> Tensor:
        operands = self._program.graph.operands[value]
        tensors = [self._tensor(x) for x in operands]

        def call(*own: Tensor) -> Tensor:
            by_name = dict(zip(operands, own))
            args = [self._fill(x, by_name) for x in step.args]
            kwargs = {name: self._fill(x, by_name) for name, x in step.kwargs}
            if updates_in_place(step.function) or kwargs.get("inplace"):
                args[0] = torch.broadcast_tensors(args[0], *own)[0].clone()
            found = (_masked_fill if step.name == "masked_fill" else step.function)(*args, **kwargs)
            return found if step.output < 0 else found[step.output]

        is_scalar = step.size < 0 and all(x.dim() == self._rank for x in tensors)
        if is_scalar and not step.dtype.is_floating_point:
            divisors = [x for n, x in enumerate(step.args) if is_divisor(step.function, n)]
            tensors = [self._nonzero(x) if y in divisors else x for x, y in zip(tensors, operands)]
        if is_scalar and _is_pointwise(step.function, len(tensors)):
            # torch takes a 0-d tensor for a number, as in `clamp(x, 0, limit)`, but no larger one.
            with contextlib.suppress(TypeError):
                found = call(*map(self._shield, operands, tensors))
                self._shielded.add(value)
                return found
        if step.name == "dot" and len(tensors) == 2:  # a matrix product, with nothing expanded
            return torch.einsum("...n,...n->...", *tensors)
        return _mapped(call, self._rank, *tensors)

    def _shield(self, name: Argument, x: Tensor) -> Tensor:
        """A masked score's gradient is zero, but a derivative there may be NaN, as a log's is."""
        if name in self._shielded or not (x.is_floating_point() and non_finite.may_need_grad([x])):
            return x
        return without_gradient(x, self._masked())

    def _nonzero(self, divisor: Tensor) -> Tensor:
        if not non_finite.can_branch(divisor) or divisor.all():
            return divisor
        zeros = divisor == 0
        if self._unmasked(zeros).any():
            raise ZeroDivisionError("the function divides an integer by zero")
        return divisor.masked_fill(zeros, 1)

    def _unmasked(self, flags: Tensor) -> Tensor:
        masked = self._masked()
        return flags if masked is None else flags & ~masked

    def _look_up(self, step: Step) -> Tensor:
        name, *picks = step.args
        indices = [
            self._like.new_full([1] * self._rank, self._program.numbers[x[1]])
            if x[0] == NUMBER
            else self._tensor(x).long()
            for x in picks
        ]
        can_check = all(map(non_finite.can_branch, indices))
        if name[0] == VALUE:
            source = self._tensor(name)
            if can_check:
                indices = list(map(self._in_range, indices, source.shape[self._rank :]))
            return _mapped(_entry, self._rank, source, *indices)
        source = self._program.tensors[name[1]]
        if not (can_check or tracing.running_on_ipu()):
            return source[tuple(indices)]
        index = GatherIndex(source.shape, list(map(self._in_range, indices, source.shape)))
        if self._lookups is None or not source.requires_grad:
            return index.take(source)
        self._lookups.append(Lookup(name[1], index, index.take(source.detach()).requires_grad_()))
        return self._lookups[-1].found

    def _in_range(self, index: Tensor, size: int) -> Tensor:
        """Counts negative indices from the end. Under PopTorch nothing can be checked."""
        if not tracing.running_on_ipu():
            low, high = map(int, torch.aminmax(index)) if index.numel() else (0, 0)
            if low < -size or high >= size:
                faults = self._unmasked((index < -size) | (index >= size))
                if faults.any():
                    raise IndexError(
                        f"index {int(index.expand(faults.shape)[faults][0])} is out of bounds for "
                        f"a dimension of size {size}"
                    )
                index = blocks.clamp(index, -size, size - 1)
            if low >= 0:
                return index
        return torch.where(index < 0, index + size, index)


def without_gradient(x: Tensor, masked: Tensor | None) -> Tensor:
    """`x`, with no gradient where `masked` is true."""
    return x if masked is None else torch.where(masked, x.detach(), x)


def _entry(source: Tensor, *indices: Tensor) -> Tensor:
    return source[tuple(x[None] for x in indices)][0]  # torch would read a 0-d index as a number


def _mapped(function: Callable[..., Tensor], rank: int, *tensors: Tensor) -> Tensor:
    """Maps `function` over `rank` leading dimensions, which broadcast."""
    with tracing.allow_vmap():
        return _nested(function, rank, *tensors)


def _nested(function: Callable[..., Tensor], rank: int, *tensors: Tensor) -> Tensor:
    if rank == 0:
        return function(*tensors)
    inner = functools.partial(_nested, function, rank - 1)
    dims = tuple(None if tracing.is_one(x.shape[0]) else 0 for x in tensors)
    own = [x[0] if dim is None else x for x, dim in zip(tensors, dims)]
    return torch.vmap(inner, dims)(*own) if 0 in dims else inner(*own)[None]
