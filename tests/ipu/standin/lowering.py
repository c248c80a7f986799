"""What PopTorch 3.3 and 3.4 lower, and for which types PopLibs then has a codelet."""

import functools

import torch

from .session import Error

# Aten ops with a handler (poptorch/source/popart_canonicalization), in or out of place. Those that
# nobody here needs are left out, and so is triu, whose handler only raises.
HANDLED = """
    _log_softmax _reshape_alias _softmax _unsafe_view abs add addmm all amax amin any arange
    baddbmm bernoulli bitwise_and bitwise_not bitwise_or bmm cat clamp clamp_max clamp_min clone
    constant_pad_nd copy cumsum detach div embedding eq exp expand full full_like gather ge gelu gt
    index_select le log logical_and logical_not logical_or lt masked_fill maximum mean minimum mm
    mse_loss mul native_layer_norm ne neg new_full new_ones new_zeros nll_loss_forward ones
    ones_like permute pow reciprocal relu repeat rsqrt rsub scatter scatter_add scatter_reduce
    select sigmoid slice split split_with_sizes sqrt squeeze stack sub sum t tanh transpose unbind
    unsqueeze view where zeros zeros_like
"""
# These reach PopTorch as an allocation followed by a copy or a fill.
ALLOCATING = "_to_copy empty empty_like fill new_empty scalar_tensor zero"
# PopTorch lowers no alias, but its torch makes fewer than later ones: see `check_index`.
LOWERED = frozenset([*HANDLED.split(), *ALLOCATING.split(), "alias"])

# Views, copies and casts, which take any type.
MOVING = """
    _reshape_alias _to_copy _unsafe_view alias cat clone copy detach expand permute repeat select
    slice split split_with_sizes squeeze stack t transpose unbind unsqueeze view
"""
# The other ops that have a codelet for each narrow type (poplibs/lib/popops/codelets).
NARROW = {
    torch.uint8: "gather index_select",
    torch.int8: "gather index_select",
    torch.int16: "bitwise_and bitwise_not bitwise_or eq ne",
    torch.bool: "add all any bitwise_and bitwise_not bitwise_or eq gather ge gt index_select le "
    "logical_and logical_not logical_or lt masked_fill mul ne where",
}
COMPARISONS = "eq", "ge", "gt", "le", "lt", "ne"


def name_of(op):
    namespace, name = op._schema.name.split("::")
    return name.rstrip("_") if namespace == "aten" else op._schema.name


def check_op(op, args, kwargs):
    name = name_of(op)
    if name not in LOWERED:
        raise Error(f"PopTorch does not lower {op}")
    if name == "div" and kwargs.get("rounding_mode"):
        raise Error("PopTorch ignores the rounding mode of div")
    if name in ("amax", "amin") and not (args[1:] and args[1]):
        raise Error(f"PopTorch mis-lowers {name} without a dim")


def copies_bits(op, args, kwargs):
    """Whether it only moves or selects elements, with no arithmetic and no cast."""
    name = name_of(op)
    if name == "_to_copy":
        return kwargs.get("dtype") in (None, args[0].dtype)
    if name in ("cat", "copy", "stack", "where"):
        tensors = args[0] if name in ("cat", "stack") else args[name == "where" :]
        return len({x.dtype for x in tensors if torch.is_tensor(x)}) == 1
    return name in MOVING.split() or name in ("gather", "index_select", "masked_fill", "fill")


def check_empty_result(op, shape):
    """PopTorch works out other strides for these than torch does, and refuses them at once."""
    name = name_of(op)
    is_arithmetic = name in ("add", "div", "mul", "sub", *COMPARISONS)
    copies_strides = name == "clone" or name.endswith("_like")
    if (is_arithmetic and shape[-1] == 1) or (copies_strides and 0 in shape[1:]):
        raise Error(f"PopTorch may refuse the strides of an empty {name}")


def check_folding(op):
    """PopTorch computes an op of constants with torch, after it has made their integers int32."""
    if name_of(op) == "gather":
        raise Error("PopTorch fails to fold gather, which needs int64 indices")


def check_type(op, args, result):
    """For an op that runs on the device. PopTorch casts its operands to one type first."""
    name = name_of(op)
    dtype = torch.result_type(*args[:2]) if name in COMPARISONS else result.dtype
    if dtype in NARROW and name not in _ops_for(dtype):
        raise Error(f"PopLibs has no codelet for {name} of {dtype}")


@functools.lru_cache(maxsize=None)
def _ops_for(dtype):
    return frozenset(MOVING.split() + NARROW[dtype].split())


def check_index(index, takes_everything):
    """Torch 2.0 makes an alias of `x[...]`, `x[()]` and `x[:rows, :cols]`, but not of `x[:, :]`."""
    if takes_everything and (index is ... or isinstance(index, tuple)):
        items = index if isinstance(index, tuple) else ()
        if all(x is ... or (isinstance(x, slice) and x.stop is not None) for x in items):
            raise Error(f"PopTorch does not lower aten.alias, which the index {index} gives")
