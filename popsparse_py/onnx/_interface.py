"""The inputs and outputs of an exported graph: their names, and which of their sizes are free."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from typing import Any, Callable, Dict, Iterator, Mapping, Set, Tuple

import torch
from torch import Tensor, nn

Example = Tuple[Tuple[Any, ...], Dict[str, Any]]
Sizes = Set[Tuple[int, int]]  # each is a position among the input tensors, and a dimension

_FREE_SIZES = "batch", "length"


def read_example(model: nn.Module, args: Any, keywords: Mapping[str, Any] | None) -> Example:
    """Positional arguments, and keyword arguments in the order of `forward`'s parameters."""
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    signature = inspect.signature(model.forward)
    if keywords is None and args and isinstance(args[-1], Mapping):
        if _are_keywords(args[-1], signature, len(args) - 1):
            args, keywords = args[:-1], args[-1]
        else:
            args = *args[:-1], dict(args[-1])
    bound = signature.bind(*args, **(keywords or {}))
    leaves = [x for _, x in _leaves("", (bound.args, bound.kwargs))]
    if leaves and not any(isinstance(x, Tensor) for x in leaves):
        raise TypeError(
            f"args must hold a tensor, but has only values such as {type(leaves[0]).__name__}. "
            'Call a tokenizer with return_tensors="pt"'
        )
    # torch would take one tensor in two places for one input, and a view's strides for fixed.
    return _mapped(_copy, (bound.args, bound.kwargs))


def _are_keywords(mapping: Mapping[str, Any], signature: inspect.Signature, position: int) -> bool:
    """Not if they name no parameter, and the one at the mapping's `position` needs a value."""
    if not signature.parameters.keys().isdisjoint(mapping):
        return True
    own = list(signature.parameters.values())[position : position + 1]
    return not any(x.kind <= x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in own)


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _mapped(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(_mapped(function, item) for item in x)
    if type(x) is dict:
        return {key: _mapped(function, value) for key, value in x.items()}
    return function(x) if isinstance(x, Tensor) else x


def without_ones(model: nn.Module, example: Example, fixed: Sizes) -> Example:
    """Doubles a batch and a length of 1, since a trace takes such a size to be broadcast.

    Only a run can tell them from other sizes of 1, such as a single channel.
    """
    shapes = [x.shape for x in _tensors(example)]
    for dim in range(len(_FREE_SIZES)):
        ones = {(n, dim) for n, shape in enumerate(shapes) if shape[dim : dim + 1] == (1,)}
        if not ones or ones & fixed:
            continue
        for least_dims in range(dim + 1, 3):  # a vector of one element may be just a number
            args, keywords = larger = _mapped(functools.partial(_doubled, dim, least_dims), example)
            with contextlib.suppress(Exception), torch.no_grad():
                model(*_mapped(_copy, args), **_mapped(_copy, keywords))
                example = larger
                break
    return example


def _doubled(dim: int, least_dims: int, x: Tensor) -> Tensor:
    return torch.cat([x, x], dim) if x.dim() >= least_dims and x.shape[dim] == 1 else x


def _leaves(name: str, x: Any) -> Iterator[tuple[str, Any]]:
    """What nested containers hold, each with a name that is made of its keys."""
    if not isinstance(x, (Mapping, tuple, list)):
        yield name, x
        return
    for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
        yield from _leaves(f"{name}_{key}" if name else str(key), value)


def _tensors(example: Example) -> list[Tensor]:
    return [x for _, x in _leaves("", example) if isinstance(x, Tensor)]


def input_names(model: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
    positional = inspect.signature(model.forward).bind_partial(*args).arguments
    return [name for name, x in _leaves("", {**positional, **keywords}) if isinstance(x, Tensor)]


def free_sizes(
    model: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], fixed: Sizes
) -> Any:
    """The `dynamic_shapes`. `AUTO` lets the model fix a size, such as a number of features."""
    shapes = torch.export.ShapesCollection()
    for n, x in enumerate(_tensors((args, keywords))):
        sizes = enumerate(x.shape[: len(_FREE_SIZES)])
        free = [dim for dim, size in sizes if size > 1 and (n, dim) not in fixed]
        shapes[x] = dict.fromkeys(free, torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(model, args, keywords)


def fixed_sizes(program: Any) -> Sizes:
    """Those that the model fixed, but that torch left free, with an assertion that ONNX drops."""
    ranges = program.exported_program.range_constraints
    names = {str(symbol) for symbol, bounds in ranges.items() if bounds.lower == bounds.upper}
    return {
        (n, dim)
        for n, value in enumerate(program.model.graph.inputs)
        for dim, size in enumerate(value.shape)
        if not isinstance(size, int) and size.value in names
    }


def name_sizes(model: Any) -> None:
    """Replaces torch's symbols, such as `s72`, throughout an `onnx_ir.Model`."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for size, name in zip(value.shape, _FREE_SIZES):
            if not isinstance(size, int) and size.value.isidentifier():
                # Sizes of one name must be equal.
                own = f"{value.name}_{name}" if name in names.values() else name
                names.setdefault(size.value, re.sub(r"\W", "_", own))
    outputs = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in (*model.graph.inputs, *outputs):
        if value.shape is not None:
            value.shape = type(value.shape)([_renamed(size, names) for size in value.shape])


def _renamed(size: Any, names: dict[str, str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)


def name_outputs(program: Any) -> None:
    """Leaves torch's names if the outputs are not just the tensors of the model's result."""
    graph, exported = program.model.graph, program.exported_program
    result = exported.call_spec.out_spec.unflatten(exported.graph_signature.user_outputs)
    leaves = _leaves("" if isinstance(result, Mapping) else "output", result)
    names = [name for name, leaf in leaves if isinstance(leaf, str)]
    taken = {value.name for node in graph.all_nodes() for value in node.outputs}
    taken |= {value.name for value in graph.inputs} | set(graph.initializers)
    if len(names) == len(graph.outputs):
        for name, value in zip(names, graph.outputs):
            if name not in taken and not value.is_graph_input():
                value.name = name
                taken.add(name)
