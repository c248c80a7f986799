"""Holds torch code to the rules of PopTorch's tracer, while computing it on the CPU.

Torch has no IPU device without PopTorch, so traced tensors claim to be on "meta".
"""

import contextlib
import functools
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map

from . import lowering, session
from .session import Error

DEVICE = torch.device("meta")

# PopTorch sends these to the IPU unless they are given a device (python/_poplar_executor.py).
REDIRECTED = (
    "arange empty full full_like linspace ones rand randint randn randperm zeros zeros_like"
)

current = None  # the `Program` that is being traced


class Traced(torch.Tensor):
    """`constant` if PopTorch would compute it on the CPU, as it depends on no input or variable.

    `reads_empty` if the device would need an empty tensor to compute it. That is a fault only if it
    leads to an output, since PopTorch drops the other ops.
    """

    is_meta = False  # as on an IPU
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, value, constant=False, reads_empty=False):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            value.shape,
            strides=value.stride(),
            storage_offset=value.storage_offset(),
            dtype=value.dtype,
            device=DEVICE,
        )
        self.value, self.constant, self.reads_empty = value, constant, reads_empty
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise Error("a traced tensor was used after its trace")

    def __getitem__(self, index):
        result = super().__getitem__(index)
        if current is not None and not self.constant:
            lowering.check_index(index, result.shape == self.shape)
        return result

    def __repr__(self):
        return f"Traced({self.value})"


class CustomOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, op, *inputs):
        with _disable_current_modes():
            values = [x.value.clone() for x in inputs]
            results = session.run(op, dict(enumerate(values)))
            outputs = tuple(Traced(x.clone()) for x in results)
        ctx.call = op, values, results
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):  # for those who watch what a model keeps
            wanted = ctx.needs_input_grad[1:]
            ctx.save_for_backward(*session.kept_for_gradients(op, inputs, outputs, wanted))
        return outputs

    @staticmethod
    def backward(ctx, *upstream):
        with _disable_current_modes():
            values = [None if x is None else x.value for x in upstream]
            grads = session.gradients(*ctx.call, values, ctx.needs_input_grad[1:])
        return None, *[None if grad is None else Traced(grad) for grad in grads]


class _Step(NamedTuple):
    function: Callable
    args: Any
    kwargs: dict
    result: Any
    has_gradient: bool


class Program:
    """The ops of one trace, which never asks the model again."""

    def __init__(self, arguments):
        self.arguments, self.steps, self.losses = arguments, [], []
        self._custom_results = []  # the ids of each custom op's outputs

    def record(self, function, args, kwargs, result):
        def frozen(x):
            return x.clone() if torch.is_tensor(x) and not _is_traced(x) else x

        given = tree_map(frozen, (args, kwargs))
        self.steps.append(_Step(function, *given, result, torch.is_grad_enabled()))

    def add(self, function, inputs):
        """An op that torch's dispatcher does not see."""
        outputs = function(*inputs)
        for output in outputs:
            output.reads_empty = any(x.reads_empty for x in inputs)
        self.record(function, inputs, {}, outputs)
        self._custom_results.append(set(map(id, outputs)))
        return outputs

    def constants(self):
        """Those that are left once PopTorch has folded every op of constants, views included."""
        running = [x for x in self.steps if not all(y.constant for y in _traced_in(x.result))]
        used = (y for x in running for y in _traced_in((x.args, x.kwargs)) if y.constant)
        return list({id(x): x for x in used}.values())

    def finish(self, outputs):
        self.outputs = outputs
        if any(x.reads_empty for x in _traced_in((outputs, self.losses))):
            raise Error("PopART would misread a size of zero (op/expand.cpp, op/reshape.cpp)")
        used, served = self._behind_losses(lambda x: not x.constant), self._behind_losses(_learns)
        for results in self._custom_results:
            if results & served and results & used - served:  # autodiff/opgradregistry.cpp
                raise Error("PopART drops an op's gradients if an output that is used gets none")

    def _behind_losses(self, follows):
        """The ids of the tensors that lead to a loss through those that it `follows`."""
        found = {id(x) for x in self.losses if follows(x)}
        for step in reversed(self.steps):
            if not found.isdisjoint(map(id, _traced_in(step.result))):
                found.update(id(x) for x in _traced_in((step.args, step.kwargs)) if follows(x))
        return found

    def repeat(self, arguments, replaced):
        """The outputs and losses. `replaced` pairs each traced variable with its present value."""
        if tree_map(_description, arguments) != tree_map(_description, self.arguments):
            raise Error("the inputs differ from those for which the model was compiled")
        inputs = zip(_traced_in(self.arguments), _traced_in(arguments))
        now = {id(then): x for then, x in [*inputs, *replaced]}

        def present(tree):
            return tree_map(lambda x: now.get(id(x), x), tree)

        with Tracer():
            for step in self.steps:
                with torch.set_grad_enabled(step.has_gradient):
                    result = step.function(*present(step.args), **present(step.kwargs))
                now.update(zip(map(id, _traced_in(step.result)), _traced_in(result)))
        return present((self.outputs, self.losses))


def _learns(x):
    return x.requires_grad


def _description(x):
    return (x.shape, x.dtype) if isinstance(x, Traced) else x


def _traced_in(tree):
    return [x for x in tree_flatten(tree)[0] if isinstance(x, Traced)]


def _is_traced(x):
    return isinstance(x, Traced) or (isinstance(x, torch.device) and x == DEVICE)


def _on_host(x):
    if not _is_traced(x):
        return x
    return x.value if isinstance(x, Traced) else torch.device("cpu")


def _compute(op, args, kwargs):
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):  # as much is, on torch 2.0's CPU
            raise

    def cast(source, target, x):
        return x.to(target) if isinstance(x, torch.Tensor) and x.dtype == source else x

    args, kwargs = tree_map(functools.partial(cast, torch.float16, torch.float32), (args, kwargs))
    return tree_map(functools.partial(cast, torch.float32, torch.float16), op(*args, **kwargs))


def _compute_on_chip(op, args, kwargs):
    """Half has no infinity there. As an operand or a result of arithmetic, one becomes NaN."""

    def without_infinities(x):
        if not (torch.is_tensor(x) and x.dtype == torch.float16 and x.isinf().any()):
            return x
        return x.masked_fill(x.isinf(), float("nan"))

    result = tree_map(
        without_infinities, _compute(op, *tree_map(without_infinities, (args, kwargs)))
    )
    return args[0].copy_(result) if op._schema.is_mutable and result is not args[0] else result


class Tracer(TorchDispatchMode):
    """Computes with traced tensors. If `strict`, it checks each op, and adds it to `current`."""

    def __init__(self, strict=False):
        super().__init__()
        self.strict = strict

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = tree_flatten((args, kwargs))[0]
        if not any(map(_is_traced, arguments)):
            return op(*args, **kwargs)
        name, operands = lowering.name_of(op), [x for x in arguments if isinstance(x, Traced)]
        if self.strict:
            lowering.check_op(op, args, kwargs)
            _check_devices(op, args, kwargs, filter(torch.is_tensor, arguments))
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        reads_no_value = name.startswith("new_") or name.endswith("_like")
        constant = reads_no_value or all(x.constant for x in operands)
        if constant or lowering.copies_bits(op, host_args, host_kwargs):
            result = _compute(op, host_args, host_kwargs)
        else:
            result = _compute_on_chip(op, host_args, host_kwargs)
        values = [x for x in tree_flatten(result)[0] if torch.is_tensor(x)]
        reads_empty = not constant and (
            any(x.reads_empty for x in operands) or any(0 in x.shape for x in [*operands, *values])
        )
        if self.strict and values and not values[0].numel():
            lowering.check_empty_result(op, values[0].shape)
        if self.strict and constant:
            lowering.check_folding(op)
        if self.strict and values and not constant:
            lowering.check_type(op, host_args, values[0])
        if op._schema.is_mutable:
            result = args[0]
            result.constant, result.reads_empty = constant, reads_empty
        else:
            result = tree_map(
                lambda x: Traced(x, constant, reads_empty) if torch.is_tensor(x) else x, result
            )
        if self.strict and current is not None:
            current.record(op, args, kwargs, result)
        return result


def _check_devices(op, args, kwargs, tensors):
    name = lowering.name_of(op)
    if name == "_to_copy" and not _is_traced(kwargs.get("device") or DEVICE):
        raise Error("a traced tensor cannot move to the CPU")
    if name == "_to_copy" and not _is_traced(args[0]):
        odd = args[0].stride() != torch.empty(args[0].shape, device="cpu").stride()
        if odd and kwargs.get("memory_format") != torch.contiguous_format:
            raise Error("a constant must have default strides")
    elif not all(map(_is_traced, tensors)):
        raise Error(f"{op} was given a CPU tensor: a constant must be moved to the IPU")


@contextlib.contextmanager
def trace(program):
    global current

    def on_device(factory):
        return lambda *args, **kwargs: factory(*args, **{"device": DEVICE, **kwargs})

    def tensor(data, *, device=DEVICE, real=torch.tensor, **kwargs):
        return real(data, device="cpu", **kwargs).to(device)

    def feature_dropout(x, p, train):
        """PopTorch takes this for random even when it is off (source/Utils.cpp)."""
        if train:
            raise Error("the stand-in has feature_dropout only as an identity")
        out = x.clone()
        out.constant = False
        return out

    patches = {name: on_device(getattr(torch, name)) for name in REDIRECTED.split()}
    patches.update(tensor=tensor, feature_dropout=feature_dropout)
    current = program
    try:
        with Tracer(strict=True), mock.patch.multiple(torch, **patches):
            yield
    finally:
        current = None


def to_device(x):
    """An input or a variable, as PopTorch takes it."""
    if not x.numel():
        raise Error("PopTorch does not take zero-sized tensors")
    if x.dtype == torch.bfloat16:
        raise Error("PopTorch does not take bfloat16")
    dtype = torch.float32 if x.dtype == torch.float64 else x.dtype
    return Traced(x.detach().to(dtype, memory_format=torch.contiguous_format, copy=True))


def parameter_to_device(x):
    """PopART has no variables of integers, so PopTorch makes constants of those."""
    if isinstance(x, Traced):  # a module that is used twice is moved twice
        return x
    return to_device(x) if x.is_floating_point() else Traced(x.detach().clone(), constant=True)
