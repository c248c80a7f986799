"""`flex_attention`: FlexAttention's interface on our kernels."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from .. import _backends, patterns
from .._compat import tracing
from .._ops import dispatch
from .._ops.attention import api, checks, layout_cache
from .._ops.attention.offsets import FROM_ZERO
from .._ops.attention.score_mod import function, trace
from . import _block_mask
from ._flex import flex_module

_ANY_LENGTH = 2**30  # the block size of a `BlockMask` that is one block, whatever the lengths
_FULL = (patterns.full(),)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with a backward pass on the CPU.

    It needs no compilation, and never builds a matrix of all queries by all keys. A query with no
    unmasked key gives zeros.

    Args:
        query: `[B, H, Lq, D]`, in float32, float16, bfloat16 or float64.
        key: `[B or 1, Hkv, Lk, D]`.
        value: `[B or 1, Hkv, Lk, Dv]`.
        score_mod: `score_mod(score, batch, head, q_idx, kv_idx)` gives the new score, for 0-d
            tensors. The tensors that it captures get gradients.
        block_mask: A `BlockMask`, or None to keep everything. As in compiled FlexAttention, only
            the blocks that it lists count, and its `mask_mod` decides inside the partial ones.
        scale: The default is `D ** -0.5`.
        enable_gqa: Whether `H` may be a multiple of `Hkv`.
        return_lse: Whether to return the log-sum-exp too.
        kernel_options: Ignored, since they tune torch's own kernels.
        return_aux: torch's `AuxRequest`, in place of `return_lse`.

    Returns:
        `out`, `[B, H, Lq, Dv]`; with `return_lse`, `(out, lse)`; or with `return_aux`, `out` and
            torch's `AuxOutput`. `lse` and `max_scores` are `[B, H, Lq]`, and `-inf` in an empty
            row. `lse` is a natural log, and differentiable.

    Raises:
        ValueError: If the shapes do not fit each other or the mask, or if a function branches on
            its arguments or changes a captured tensor.
        IndexError: If a function indexes a tensor out of range at a position that counts.

    Examples:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 200, "cpu")
        >>> slopes = torch.tensor([0.5, 0.25], requires_grad=True)
        >>> def alibi(score, b, h, i, j):
        ...     return score + slopes[h] * (j - i)
        >>> q, k, v = torch.randn(3, 1, 2, 200, 16)
        >>> ps.interop.flex_attention(q, k, v, alibi, mask).sum().backward()
        >>> slopes.grad.shape
        torch.Size([2])
    """
    q, k, v = checks.operands(query, key, value)
    check_heads(q.shape[1], k.shape[1], enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, not both")
    wants_lse = bool(return_lse) or requests_lse(return_aux)
    options = checks.plain_options(q, k, scale, wants_lse)
    mask = _FULL if block_mask is None else _layout(block_mask, q, k)
    program = None if score_mod is None else trace.score_mod(score_mod, q, k)
    results = api.attend(q, k, v, mask, FROM_ZERO, options, None, program)
    if return_aux is None:
        return results
    out, lse = results if wants_lse else (results, None)
    maxima = None
    if return_aux.max_scores:
        scaled = q if options.scale_tensor is None else q * options.scale_tensor
        program = program or trace.score_mod(lambda score, b, h, i, j: score, q, k)
        maxima = _max_scores(scaled, k, mask, options.scale, program)
    return out, flex_module().AuxOutput(lse, maxima)


def check_heads(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if heads != kv_heads and not enable_gqa:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}: pass enable_gqa=True to share them"
        )


def requests_lse(return_aux: Any) -> bool:
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise TypeError(f"return_aux must be an AuxRequest or None, got {return_aux!r}")
    return return_aux is not None and bool(return_aux.lse)


def _layout(block_mask: Any, q: Tensor, k: Tensor) -> Any:
    if not isinstance(block_mask, flex_module().BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    (queries, keys), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    fits = queries == q.shape[2] and keys == k.shape[2]
    if not (fits or (height == _ANY_LENGTH and width == _ANY_LENGTH)):
        raise ValueError(
            f"block_mask was made for {queries} queries and {keys} keys, "
            f"but there are {q.shape[2]} and {k.shape[2]}"
        )
    lists = _block_mask.lists_of(block_mask)
    mask = _block_mask.BlockLists(lists, [height, width], [*q.shape[:3], k.shape[2]])
    return _block_mask.for_attention(mask, trace.mask_mod(block_mask.mask_mod, lists[0]))


def _max_scores(q: Tensor, k: Tensor, mask: Any, scale: float, program: trace.Traced) -> Tensor:
    if dispatch.custom_ops_unavailable():
        return tracing.uncompiled(_max_scores)(q, k, mask, scale, program)
    backend = _backends.name_for(q)
    layout = layout_cache.lower(mask, q, k, FROM_ZERO, backend, False)
    return function.max_scores(layout, backend, q, k, scale, program)
