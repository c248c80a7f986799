"""What `import poptorch` gives under the stand-in. Each call of a model traces it anew."""

import contextlib
import sys
import types

import torch
from torch.utils._pytree import tree_flatten, tree_map

from . import sdk, session, tracing
from .session import Error
from .tracing import Traced

optim = types.SimpleNamespace(SGD=torch.optim.SGD, AdamW=torch.optim.AdamW)

_trace = None  # the losses of the trace that is under way


@contextlib.contextmanager
def installed():
    """Only for a while, since the package's other tests expect to find no SDK."""
    sys.modules["poptorch"] = sys.modules[__name__]
    try:
        with sdk.enabled():
            yield sys.modules[__name__]
    finally:
        del sys.modules["poptorch"]


def isRunningOnIpu():
    return _trace is not None


class Options:
    def __init__(self):
        self.seed = None
        self._Popart = types.SimpleNamespace(set=lambda name, value: None)  # checks are always on

    def useIpuModel(self, use):
        return self

    def deviceIterations(self, count):
        if count != 1:
            raise Error("the stand-in runs one iteration at a time")
        return self

    def randomSeed(self, seed):
        self.seed = seed
        return self


class _CustomOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, op, *inputs):
        with tracing.untraced():
            values = [x.value.clone() for x in inputs]
            output = session.run(op, dict(enumerate(values)))
            ctx.call = op, values, output
            return Traced(output.clone())

    @staticmethod
    def backward(ctx, upstream):
        with tracing.untraced():
            grads = session.gradients(*ctx.call, upstream.value, ctx.needs_input_grad[1:])
        return None, *[None if grad is None else Traced(grad) for grad in grads]


def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
    if not isRunningOnIpu():
        return [torch.zeros_like(example) for example in example_outputs]
    if not all(isinstance(x, Traced) for x in [*inputs, *example_outputs]):
        raise Error(f"{name} was given a CPU tensor")
    if all(x.constant for x in inputs):  # source/type_and_constant_canonicalization
        raise Error(f"PopTorch would fold {name} of constants on the CPU, where it gives zeros")
    out = _CustomOp.apply(session.create(domain, name, domain_version, attributes or {}), *inputs)
    if [(out.shape, out.dtype)] != [(x.shape, x.dtype) for x in example_outputs]:
        raise Error(f"the example output of {name} disagrees with setup")
    return [out]


def identity_loss(x, reduction):
    loss = {"sum": torch.sum, "mean": torch.mean}[reduction](x)
    if isRunningOnIpu():
        _trace.append(loss)
    return loss


def _refuse_autograd_functions(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if getattr(node, "_forward_cls", _CustomOp) is not _CustomOp:
                raise Error(f"PopTorch would ignore {node.name()}")
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)


@contextlib.contextmanager
def _on_device(model):
    """Yields each parameter that trains, with the traced tensor that is in its place meanwhile."""
    tables = [table for m in model.modules() for table in (m._parameters, m._buffers)]
    held = [(table, name, x) for table in tables for name, x in table.items() if x is not None]
    traced = {x: tracing.to_device(x).requires_grad_(x.requires_grad) for _, _, x in held}
    try:
        for table, name, x in held:
            table[name] = traced[x]
        yield {x: stand_in for x, stand_in in traced.items() if x.requires_grad}
    finally:
        for table, name, x in held:
            table[name] = x


@contextlib.contextmanager
def _tracing():
    global _trace
    session.reset()
    _trace = []
    try:
        with tracing.trace():
            yield _trace
    finally:
        _trace = None


class _Executor:
    def __init__(self, model, options, optimizer):
        self._model, self._optimizer = model, optimizer
        if options is not None and options.seed is not None:
            torch.manual_seed(options.seed)

    def __call__(self, *args, **kwargs):
        if any(getattr(x, "requires_grad", False) for x in tree_flatten((args, kwargs))[0]):
            raise Error("an input cannot have requires_grad set")
        args, kwargs = tree_map(
            lambda x: tracing.to_device(x) if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        with _on_device(self._model) as trained, _tracing() as losses:
            outputs = self._model(*args, **kwargs)
        if self._optimizer is not None:
            self._step(losses, trained)
        return tree_map(lambda x: x.value.clone(), outputs)

    def _step(self, losses, trained):
        if len(losses) != 1:
            raise Error(f"a training model needs one identity_loss, got {len(losses)}")
        _refuse_autograd_functions(losses[0])
        with tracing.Tracer(strict=False):
            grads = torch.autograd.grad(losses[0], list(trained.values()), allow_unused=True)
        for parameter, grad in zip(trained, grads):
            parameter.grad = None if grad is None else grad.value.to(parameter.dtype)
        self._optimizer.step()

    def copyWeightsToHost(self):
        """They never left."""

    def destroy(self):
        """Nothing is held."""


def inferenceModel(model, options=None):
    return _Executor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return _Executor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))
