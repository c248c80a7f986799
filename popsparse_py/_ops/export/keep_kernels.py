"""`keep_kernels`, and the calls of `ops_v1` that it puts in an exported program."""

from __future__ import annotations

import contextlib
import json
import threading
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from ..._backends.interface import AttentionOptions, TopKConfig
from ..._compat import tracing, versions
from ...layout import Layout
from ...patterns import Pattern
from ..attention import layout_cache
from ..attention.offsets import FROM_ZERO, Offsets
from . import mask_args

_ops = torch.ops.popsparse_py
# What `attention_v1` takes, or finds from its other arguments. Dropout is not among them.
_STORED_OPTIONS = {
    *("scale", "scale_tensor", "softcap", "relative_bias", "distance", "distances", "bias"),
    *("key_mask", "q_segments", "k_segments", "block_indices", "q_block_size", "kv_block_size"),
    *("sinks", "returns_lse"),
    *(name for name in AttentionOptions._fields if name.endswith("_requires_grad")),
}


class _Request(threading.local):
    enabled = False


_request = _Request()


@contextlib.contextmanager
def keep_kernels() -> Iterator[None]:
    """Makes `torch.export`, on this thread, keep this package's kernels in its program.

    The program calls versioned custom ops, so it runs as fast as the eager model, and loads only
    after `import popsparse_py`. Without this context an export holds only torch's own ops.

    Returns:
        A context manager. It changes nothing but exports.

    Raises:
        RuntimeError: torch is older than 2.7.

    Examples:
        >>> layer = ps.nn.BlockSparseLinear.from_dense(torch.nn.Linear(8, 8), 4, 0.5)
        >>> with ps.keep_kernels():
        ...     program = torch.export.export(layer, (torch.randn(2, 8),))
        >>> "popsparse_py.matmul_v1" in str(program.graph)
        True
    """
    if not versions.HAS_EXPORT:
        raise RuntimeError(tracing.NO_EXPORT)
    previous, _request.enabled = _request.enabled, True
    try:
        yield
    finally:
        _request.enabled = previous


def is_on() -> bool:
    """Whether to emit a custom op for this call. Transforms can follow only torch's own ops."""
    return (
        not tracing.is_compiling()  # a strict export asks again in its next stage
        and _request.enabled
        and tracing.is_exporting()
        and not tracing.is_exporting_onnx()
        and tracing.is_recorded()
        and not tracing.under_transform()
    )


def spmm(
    values: Tensor, dense: Tensor, layout: Layout, transpose: bool, dense_first: bool
) -> Tensor:
    stored, outer = mask_args.write_layout(layout), layout.shape[transpose != dense_first]
    return _ops.matmul_v1.default(values, dense, stored, outer, transpose, dense_first)


def sddmm(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    stored = mask_args.write_layout(layout)
    return _ops.sampled_v1.default(a, b, stored, layout.num_blocks, *layout.block)


def softmax(values: Tensor, layout: Layout) -> Tensor:
    return _ops.softmax_v1.default(values, mask_args.write_layout(layout))


def quantized_linear(
    weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
) -> Tensor:
    stored = mask_args.write_layout(layout)
    return _ops.quantized_linear_v1.default(input, weight, scale, bias, stored)


def covers(mask: Any, options: AttentionOptions, topk: TopKConfig | None) -> bool:
    """Whether to emit this attention as one custom op. `mask` is a layout or patterns."""
    if not is_on():
        return False
    for name, value, default in zip(options._fields, options, AttentionOptions()):
        if name not in _STORED_OPTIONS and (isinstance(value, Tensor) or value != default):
            return False
    # TopK reads document boundaries from the pattern, but a function is stored as a layout.
    return topk is None or not calls_function(mask)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern],
    starts: Offsets,
    options: AttentionOptions,
    topk: TopKConfig | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if calls_function(mask):  # a program cannot hold a function
        mask = layout_cache.lower(mask, q, k, starts, "cpu", options.block_indices is not None)
        starts = FROM_ZERO if options.relative_bias is None else starts
    out, *lse = _ops.attention_v1.default(
        q,
        k,
        v,
        *_write_mask(mask),
        *starts,
        *(options.key_mask, options.q_segments, options.k_segments),
        "" if topk is None else _write_topk(topk),
        options.block_indices,
        options.q_block_size,
        options.kv_block_size,
        options.scale,
        options.scale_tensor,
        options.softcap,
        options.relative_bias,
        options.bias,
        options.sinks,
        options.returns_lse,
    )
    return (out, lse[0]) if lse else out


def choose(
    q: Tensor, k: Tensor, mask: Any, starts: Offsets, masks: Sequence[Any], topk: TopKConfig
) -> Tensor:
    arguments = *_write_mask(mask), *starts, *masks, _write_topk(topk)
    return _ops.choose_v1.default(q.detach(), k.detach(), *arguments)


def calls_function(mask: Layout | Sequence[Pattern]) -> bool:
    return not isinstance(mask, Layout) and any(pattern._functions for pattern in mask)


def _write_mask(mask: Layout | Sequence[Pattern]) -> tuple[Tensor | None, str]:
    if isinstance(mask, Layout):
        return mask_args.write_layout(mask), ""
    return None, mask_args.write_patterns([pattern._spec for pattern in mask])


def _write_topk(topk: TopKConfig) -> str:
    """Returns the keywords of `TopK`, as JSON."""
    keywords = {
        "keys": topk.blocks * topk.width,
        "block": (topk.height, topk.width),
        "local": topk.local,
        "first": topk.first,
        "score": "bound" if topk.bounds else "mean",
        "shared": topk.shared,
    }
    return json.dumps(keywords, default=int)
