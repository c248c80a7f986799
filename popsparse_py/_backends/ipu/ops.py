"""Adds ops to the graph that PopTorch is tracing, and works round what an IPU lacks."""

from __future__ import annotations

import contextlib
import contextvars
import struct
import sys
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.tracing import running_on_ipu
from ..._layout import serialization
from ..._layout.index import BlockIndex
from ..._utils import checks
from ..interface import AttentionOptions, AttentionOutput
from ..portable import Portable, blocks, score_mods
from . import build

_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_LEAST_DROPOUT = 2**-32  # the fused op's hashes have 32 bits
_MOST_FUSED_DROPOUT = 0.999  # the weights that stay are scaled up, and must fit in float16
_SEED_BITS = 24  # in each word, so that float32 sums them exactly

_max_temporary_bytes = contextvars.ContextVar("max_temporary_bytes", default=0)  # 0: the default


@contextlib.contextmanager
def limit_temporary_memory(max_bytes: int | None) -> Iterator[None]:
    """Bounds the temporary memory of each IPU op that is traced inside, and of its gradient.

    An op then works in more passes. A pass is never less than one block row or column of one batch
    element. Other backends ignore the bound.

    Args:
        max_bytes: The bound, in bytes over all tiles. `None` lifts an outer bound, and restores
            the default: a quarter of the device's memory.

    Returns:
        A context manager, for use around a model's first call or around a layer in `forward`.

    Examples:
        >>> x = torch.ones(1, 1, 4, 8)
        >>> with ps.ipu.limit_temporary_memory(64 * 2**20):
        ...     ps.attention(x, x, x, P.causal()).shape
        torch.Size([1, 1, 4, 8])
    """
    bound = 0 if max_bytes is None else checks.integer("max_bytes", max_bytes, 1, 2**62)
    token = _max_temporary_bytes.set(bound)
    try:
        yield
    finally:
        _max_temporary_bytes.reset(token)


def via_int32(operation: Callable[..., Tensor], values: Tensor, *others: Any) -> Tensor:
    """`operation(values, *others)`. PopLibs has few codelets for narrow integers, so widen them.

    `others` is at most one tensor or number, with which `values` is promoted.
    """
    if values.dtype not in _NARROW_INTEGERS or not running_on_ipu():
        return operation(values, *others)
    dtype = torch.result_type(values, *others) if others else values.dtype
    result = operation(values.int(), *others)
    return result if result.is_floating_point() else result.to(dtype)


def widen_half(x: Tensor, use_custom_op: bool) -> Tensor:
    """`x.float()` for a float16 `x` that may hold `-inf`, which an IPU's cast turns into NaN.

    The custom op knows `-inf` by its bits. Standard ops cannot tell it from NaN, so both mask.
    """
    if use_custom_op and x.numel():
        example = x.new_zeros(x.numel(), dtype=torch.float32)
        return _add_op("Widen", [x.reshape(-1)], None, [example])[0].reshape(x.shape)
    wide = x.float()
    return wide.masked_fill(wide != wide, -float("inf")) if x.numel() else wide


def _require_trace(like: Tensor) -> None:
    if not running_on_ipu():  # poptorch.custom_op would give zeros
        raise RuntimeError(
            "the ipu backend runs only inside a model that poptorch.inferenceModel or "
            "poptorch.trainingModel is compiling"
        )
    if like.dtype not in (torch.float16, torch.float32):
        raise TypeError(f"operands on an IPU must be float16 or float32, got {like.dtype}")


def _custom_op(
    name: str, inputs: list[Tensor], index: BlockIndex, shape: Sequence[int], **numbers: int
) -> Tensor:
    """Adds an op that has one result. Its operands may be empty."""
    like = inputs[0]
    _require_trace(like)
    if 0 in shape:
        return like.new_zeros(shape)
    if any(0 in x.shape for x in inputs):
        return zeros(shape, inputs)
    return _add_op(name, inputs, index, [like.new_zeros(shape)], **numbers)[0]


def _add_op(
    name: str,
    inputs: list[Tensor],
    index: BlockIndex | None,
    examples: list[Tensor],
    **numbers: float,
) -> list[Tensor]:
    build.load()
    if not any(x.requires_grad for x in inputs):
        # They may all be constants. PopTorch would then fold the op on the CPU, into zeros. It
        # never folds feature_dropout, which it lowers to an identity when that is off.
        inputs = [torch.feature_dropout(inputs[0], 0.0, False), *inputs[1:]]
    attributes: dict[str, Any] = {"max_temporary_bytes": _max_temporary_bytes.get(), **numbers}
    if index is not None:  # PopTorch keeps every distinct dictionary, so they all share one list
        layout = index.derived("serialized", lambda index: serialization.encode(index).tolist())
        attributes.update(layout=layout, digest=index.digest)
    return sys.modules["poptorch"].custom_op(
        inputs, f"PopsparsePy{name}", "ai.graphcore", 1, examples, attributes
    )


def require_elements(shape: Sequence[int]) -> None:
    """Refuses an empty result: PopART's Expand reads 0 as 1, and its Reshape as "unchanged".

    Empty values are harmless, as long as they are constants: PopTorch folds what is done to them.
    """
    if 0 in shape:
        raise ValueError(
            "a batch, length or head dimension of 0 cannot run under PopTorch, since PopART "
            "misreads sizes of zero: skip the call"
        )


def zeros(shape: Sequence[int], operands: Sequence[Tensor]) -> Tensor:
    """Zeros that give the operands zero gradients, and depend on none that is empty."""
    require_elements(shape)
    zero = operands[0].new_zeros(1)
    never = zero != 0
    for x in operands:
        if x.numel():
            zero = torch.where(never, x.reshape(-1)[:1], zero)
    return zero.expand(*shape)


def _tied(x: Tensor, other: Tensor) -> Tensor:
    """Returns `x`, linked so that `other` gets a zero gradient, even if `x`'s is NaN."""
    link = zeros((1,), [other]).to(x.dtype)
    return torch.cat([x.reshape(-1), link])[: x.numel()].reshape(x.shape)


def _dropout_seed(like: Tensor) -> Tensor:
    """int32 `[2]`, from PopART's own dropout, so that the fused op's behaves as that does.

    It follows `randomSeed`, and a recomputation repeats it. Under `inferenceModel` it is zero,
    which turns dropout off.
    """
    ones = blocks.unfolded(np.ones((2, _SEED_BITS), np.float32), like)
    bits = (functional.dropout(ones, 0.5) > 1).float()
    return (bits * blocks.constant(2 ** np.arange(_SEED_BITS, dtype=np.float32), like)).sum(1).int()


def _by_query(indices: Tensor, height: int, sizes: Sequence[int]) -> Tensor:
    """A selection as int32 `[B, H, Lq, K]`, for those first three `sizes`."""
    (batch, heads, queries), (_, groups, rows, count) = sizes, indices.shape
    shape = batch, groups, heads // groups, rows, min(height, queries), count
    spread = indices.int().unsqueeze(2).unsqueeze(4).expand(shape)
    return spread.reshape(batch, heads, -1, count).narrow(2, 0, queries)


class Ipu:
    """The `ipu` backend: custom ops, which PopART differentiates."""

    def fill_masked(self, values: Tensor, index: BlockIndex, fill: float = 0) -> Tensor:
        """`[..., blocks, height, width]` with `fill` in the slots outside the mask."""
        if not (len(index.tiles) and values.is_floating_point() and running_on_ipu()):
            return blocks.fill_masked(values, index, fill)
        stacked = values.reshape(values.shape[:-3].numel(), *values.shape[-3:])
        (bits,) = struct.unpack("i", struct.pack("f", fill))  # a float attribute cannot be infinite
        filled = _custom_op("Mask", [stacked], index, stacked.shape, fill_bits=bits)
        return filled.reshape(values.shape)

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        shape = list(dense.shape)
        shape[3 if dense_first else 2] = index.outer_size(transpose, dense_first)
        require_elements(shape)
        flags = {"transpose": int(transpose), "dense_first": int(dense_first)}
        return _custom_op("MatMul", [values, dense], index, shape, **flags)

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        return _custom_op("Sampled", [a, b], index, (len(a), index.num_blocks, *index.block))

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return _custom_op("Softmax", [values], index, values.shape)

    def supports_fused_attention(
        self, q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> bool:
        """Whether `attention` covers this call. Unfused attention handles sizes of zero."""
        uncovered = options.bias, options.relative_bias
        is_empty = 0 in (index.num_blocks, *q.shape, v.shape[3])
        covers_rate = options.dropout_p <= _MOST_FUSED_DROPOUT
        return covers_rate and not is_empty and all(x is None for x in uncovered)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> AttentionOutput:
        _require_trace(q)
        scale = float(options.scale)
        if options.scale_tensor is not None:
            # In float32, as its gradient is a long sum of terms that cancel.
            q, scale = (q.float() * options.scale_tensor).to(q.dtype), 1.0
        if len(k) != len(q):
            k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
        masks = options.key_mask, options.q_segments, options.k_segments
        inputs, rows = [q, k, v, *[x for x in masks if x is not None]], q.shape[:3]
        examples = [q.new_zeros((*rows, v.shape[3])), q.new_zeros((*rows, 2), dtype=torch.float32)]
        numbers = {"scale": scale, "softcap": float(options.softcap)}
        if options.block_indices is not None:
            inputs.append(_by_query(options.block_indices, options.q_block_size, rows))
            numbers["selection_width"] = min(options.kv_block_size, k.shape[2])
        if options.dropout_p >= _LEAST_DROPOUT:
            inputs.append(_dropout_seed(q))
            numbers["dropout"] = float(options.dropout_p)
        out, parts = _add_op("Attention", inputs, index, examples, **numbers)
        lse = parts.sum(3, keepdim=True)
        # PopART silently drops all the gradients of an op if one of its outputs reaches the loss
        # only through `detach` or a comparison.
        if options.returns_lse:
            out, lse = _tied(out, lse), _tied(lse, out)
        return score_mods.as_output(*score_mods.finish(out, lse, options, q.dtype))

    # Smaller blocks would copy the keys more often, and make more views to compile.
    pattern_block = staticmethod(Portable().pattern_block)


class StandardOps(Portable):
    """The `portable` backend under PopTorch. `Ipu` takes empty operands, with no custom op."""

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        backend: Any = super() if index.num_blocks and dense.numel() else Ipu()
        return backend.spmm(values, index, dense, transpose, dense_first)

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        backend: Any = super() if index.num_blocks and a.numel() else Ipu()
        return backend.sddmm(a, b, index)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        if not values.numel():
            return Ipu().softmax(values, index)
        wide = widen_half(values, False) if values.dtype == torch.float16 else values
        return super().softmax(wide, index).to(values.dtype)
