"""`PoplarExecutor`, as in poptorch/python/_poplar_executor.py.

Its first call traces the model. Later calls repeat those ops, on the device's own weights.
"""

import contextlib
import copy
import inspect
import weakref

import torch
from torch.utils._pytree import tree_flatten, tree_map

from . import derivatives, session, tracing
from .session import Error

_wrapped = weakref.WeakSet()  # the models whose weights follow those of a training executor


class PoptorchBuffer(torch.Tensor):
    """The class of a wrapped model's buffers, which `copy.deepcopy` refuses."""


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self._model, self._optimizer = copy.copy(model), optimizer
        self._training = optimizer is not None
        self._user_model = model if self._training else self._model
        self._program, self._popart_options = None, options and options.popart
        self._unwrapped_buffers = []
        if self._training:
            if model in _wrapped:
                raise Error("Model has already been wrapped in 'poptorch.trainingModel'")
            if any(type(buffer) is not torch.Tensor for buffer in model.buffers()):
                raise Error("All buffers must be an instance of torch.Tensor")
            _wrapped.add(model)
            _set_class_of_buffers(model, PoptorchBuffer)
        if options is not None and options.seed is not None:
            torch.manual_seed(options.seed)

    def __getattr__(self, name):
        return getattr(self._user_model, name)

    def __call__(self, *args, **kwargs):
        arguments = _by_position(self._model.forward, args, kwargs)
        if any(getattr(x, "requires_grad", False) for x in tree_flatten(arguments)[0]):
            raise Error("an input cannot have requires_grad set")
        session.reset(self._popart_options)
        arguments = tree_map(lambda x: tracing.to_device(x) if torch.is_tensor(x) else x, arguments)
        weights, outputs, losses = (
            self._repeat(arguments) if self._program else self._compile(arguments)
        )
        if self._training:
            self._step(weights, losses)
        return tree_map(lambda x: x.value.clone(), outputs)

    def isCompiled(self):
        return self._program is not None

    def load_state_dict(self, state_dict, strict=True):
        result = self._user_model.load_state_dict(state_dict, strict)
        if self.isCompiled():
            self.copyWeightsToDevice()
        return result

    def copyWeightsToDevice(self):
        for host, device in self._pairs():
            device.copy_(host)

    def copyWeightsToHost(self):
        for host, device in self._pairs():
            host.copy_(device)

    def destroy(self):
        was_compiled, self._program = self.isCompiled(), None
        if was_compiled and self._training:
            if self._user_model not in _wrapped:
                raise Error("model was never wrapped")
            _wrapped.remove(self._user_model)
            self._unwrapped_buffers = list(self._model.buffers())
            _set_class_of_buffers(self._model, torch.Tensor)

    def _pairs(self):
        """The host's and the device's memory for each variable, matched by name alone."""
        if not self.isCompiled():
            raise Error("Model has not been compiled or has been destroyed.")
        on_host = _tensors_of(self._model)
        for name, device in self._on_device.items():
            if on_host[name].shape != device.shape:
                raise Error(f"PopTorch would copy {name} between memory of different sizes")
            yield on_host[name].data, device

    def _compile(self, arguments):
        program = tracing.Program(arguments)
        with self._moved_to_device() as tensors, tracing.trace(program):
            outputs = self._model(*arguments[0], **arguments[1])
        program.finish(outputs)
        self._traced = {name: x for name, x in tensors.items() if not x.constant}
        self._on_device = {name: x.value.clone() for name, x in self._traced.items()}
        self._program = program
        return self._traced, outputs, program.losses

    def _repeat(self, arguments):
        weights = {
            name: tracing.to_device(self._on_device[name]).requires_grad_(x.requires_grad)
            for name, x in self._traced.items()
        }
        replaced = [(x, weights[name]) for name, x in self._traced.items()]
        return weights, *self._program.repeat(arguments, replaced)

    @contextlib.contextmanager
    def _moved_to_device(self):
        model = self._model
        _set_class_of_buffers(model, torch.Tensor)
        places = [
            (owner, table, name, x)
            for owner in model.modules()
            for table in (owner._parameters, owner._buffers)
            for name, x in table.items()
            if x is not None
        ]
        saved = model.state_dict(keep_vars=True).values()
        buffers = [x for x in saved if not isinstance(x, torch.nn.Parameter)]
        if len(set(buffers)) < len(buffers):
            raise Error("PopTorch fails on a buffer that has two names")
        try:
            with tracing.Tracer(strict=True):
                model._apply(tracing.parameter_to_device)
                moved = {}
                for _, table, name, x in places:  # tied tensors are tied again
                    table[name] = moved.setdefault(x, table[name])
                model.state_dict(keep_vars=True)
            yield _tensors_of(model)
        finally:
            for owner, _, name, x in places:
                setattr(owner, name, x)
            if self._user_model in _wrapped:
                _set_class_of_buffers(model, PoptorchBuffer)
            for buffer in self._unwrapped_buffers:  # even a trace that fails wraps these again
                buffer.__class__ = PoptorchBuffer

    def _step(self, weights, losses):
        if len(losses) != 1:
            raise Error(f"a training model needs one identity_loss, got {len(losses)}")
        names = [name for name, x in weights.items() if x.requires_grad]
        grads = derivatives.gradients(losses[0], [weights[name] for name in names])
        parameters = dict(self._model.named_parameters())
        on_host = {name: parameters[name].data for name in names}
        for name, grad in zip(names, grads):  # the optimizer knows the host's parameters
            parameters[name].data = self._on_device[name]
            parameters[name].grad = None if grad is None else grad.value
        self._optimizer.step()
        for name in names:
            parameters[name].grad = None
            parameters[name].data = on_host[name]
        if self._user_model in _wrapped:  # PopTorch waits until the model is next looked at
            self.copyWeightsToHost()


def _tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def _set_class_of_buffers(model, kind):
    for buffer in model.buffers():
        buffer.__class__ = kind


def _by_position(forward, args, kwargs):
    """Up to a `*args`, every parameter is passed by position (python/_args_parser.py)."""
    signature = inspect.signature(forward)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return bound.args, bound.kwargs
    keywords = dict(bound.kwargs)
    named = [keywords.pop(name) for name in signature.parameters if name in keywords]
    return (*bound.args, *named), keywords
