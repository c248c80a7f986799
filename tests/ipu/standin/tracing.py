"""Holds torch code to the rules of PopTorch's tracer, while computing it on the CPU.

Torch has no IPU device without PopTorch, so traced tensors claim to be on "meta".
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map

from .session import Error

DEVICE = torch.device("meta")

# Aten ops that PopTorch 3.3 and 3.4 lower (poptorch/source/popart_canonicalization), in or out of
# place. Those that nobody here needs are left out, and so is triu, whose handler only raises.
HANDLED = """
    _log_softmax _reshape_alias _softmax _unsafe_view abs add addmm alias all amax amin any arange
    baddbmm bernoulli bitwise_and bitwise_not bitwise_or bmm cat clamp clone constant_pad_nd copy
    cumsum detach div embedding eq exp expand full full_like gather ge gelu gt index_select le log
    logical_and logical_not logical_or lt masked_fill maximum mean minimum mm mse_loss mul
    native_layer_norm ne neg new_full new_ones new_zeros nll_loss_forward ones ones_like permute
    pow reciprocal relu repeat rsqrt rsub scatter scatter_add scatter_reduce select sigmoid slice
    split split_with_sizes sqrt squeeze stack sub sum t tanh transpose unbind unsqueeze view where
    zeros zeros_like
"""
# These reach PopTorch as an allocation followed by a copy or a fill.
ALLOCATING = "_to_copy empty empty_like fill new_empty scalar_tensor zero"
LOWERED = frozenset(HANDLED.split() + ALLOCATING.split())

# PopTorch sends these to the IPU unless they are given a device (python/_poplar_executor.py).
REDIRECTED = (
    "arange empty full full_like linspace ones rand randint randn randperm zeros zeros_like"
)


class Traced(torch.Tensor):
    """`constant` if PopTorch would compute it on the CPU, as it depends on no input or variable."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, value, constant=False):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            value.shape,
            strides=value.stride(),
            storage_offset=value.storage_offset(),
            dtype=value.dtype,
            device=DEVICE,
        )
        self.value, self.constant = value, constant
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise Error("a traced tensor was used after its trace")

    def __repr__(self):
        return f"Traced({self.value})"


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


class Tracer(TorchDispatchMode):
    """Not `strict` for the backward pass, which PopART derives by itself."""

    def __init__(self, strict):
        super().__init__()
        self.strict = strict

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = tree_flatten((args, kwargs))[0]
        if not any(map(_is_traced, arguments)):
            return op(*args, **kwargs)
        if self.strict:
            _check(op, args, kwargs, [x for x in arguments if isinstance(x, torch.Tensor)])
        result = _compute(op, *tree_map(_on_host, (args, kwargs)))
        name = op._schema.name
        constant = name.startswith("aten::new_") or name.endswith("_like")  # which read no value
        constant = constant or all(x.constant for x in arguments if isinstance(x, Traced))
        if op._schema.is_mutable:
            args[0].constant = constant
            return args[0]
        return tree_map(lambda x: Traced(x, constant) if isinstance(x, torch.Tensor) else x, result)


def _check(op, args, kwargs, tensors):
    namespace, name = op._schema.name.split("::")
    if namespace != "aten" or name.rstrip("_") not in LOWERED:
        raise Error(f"PopTorch does not lower {op}")
    if name == "_to_copy" and not _is_traced(kwargs.get("device") or DEVICE):
        raise Error("a traced tensor cannot move to the CPU")
    if name == "_to_copy" and not _is_traced(args[0]):
        odd = args[0].stride() != torch.empty(args[0].shape, device="cpu").stride()
        if odd and kwargs.get("memory_format") != torch.contiguous_format:
            raise Error("a constant must have default strides")
    elif not all(map(_is_traced, tensors)):
        raise Error(f"{op} was given a CPU tensor: a constant must be moved to the IPU")


@contextlib.contextmanager
def trace():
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
    with Tracer(strict=True), mock.patch.multiple(torch, **patches):
        yield


def to_device(x):
    """An input, parameter or buffer, as PopTorch takes it."""
    if not x.numel():
        raise Error("PopTorch does not take zero-sized tensors")
    if x.dtype == torch.bfloat16:
        raise Error("PopTorch does not take bfloat16")
    dtype = torch.float32 if x.dtype == torch.float64 else x.dtype
    return Traced(x.detach().to(dtype, memory_format=torch.contiguous_format, copy=True))


untraced = _disable_current_modes
