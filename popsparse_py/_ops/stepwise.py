"""Attention composed of the sampled product, softmax and the product, on any back end.

`listed` takes the place of those steps on `portable` and for a selection, unless the call is
traced for another runtime. There `gathered` serves a selection.
"""

from __future__ import annotations

from torch import SymInt, Tensor

from .._backends.interface import Attended, AttentionOptions, accumulator
from .._backends.ipu.ops import require_elements, zeros
from .._backends.portable import blocks
from .._backends.portable.steps import logsumexp
from .._torch.tracing import running_on_ipu
from ..layout import Layout
from . import gathered, listed, scores
from .folding import Folding
from .products import matmul, sampled
from .softmax import softmax


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: AttentionOptions, backend: str
) -> Attended:
    if running_on_ipu():
        require_elements((*q.shape, v.shape[3]))
        if not layout.num_blocks:
            return _of_no_keys(q, k, v, options)
    selects = options.indices is not None
    is_traced = blocks.leaves_torch() or isinstance(q.shape[0], SymInt)
    if (selects or (backend == "portable" and not is_traced)) and layout.num_blocks and q.shape[0]:
        return (gathered if is_traced else listed).attention(q, k, v, layout._index, options)
    dtype = q.dtype if backend == "ipu" else accumulator(q.dtype)  # of the two products
    folding = Folding(q, layout._index)
    if options.key_mask is not None:
        hidden = ~options.key_mask[:, None, :, None]
        k, v = (x.expand(folding.batch, -1, -1, -1).masked_fill(hidden, 0) for x in (k, v))
    queries, keys, values = (folding.fold(x.to(dtype)) for x in (q, k, v))
    scale = options.scale if options.scale_tensor is None else options.scale_tensor.to(dtype)
    products = sampled(queries * scale, keys.transpose(2, 3), layout, backend)
    found = scores.from_products(folding.by_sample(products), folding, options)
    found = found.reshape(products.shape)
    weights = softmax(found, layout, backend).to(dtype)
    if options.dropout_p:
        weights = scores.drop(folding.by_sample(weights), folding, options).reshape(products.shape)
    out = folding.unfold(matmul(weights, values, layout, False, False, backend))
    if options.sinks is None and not options.returns_lse:
        return Attended(out.to(q.dtype), None, None)
    return scores.finish(out, folding.unfold(logsumexp(found, layout._index)), options, q.dtype)


def _of_no_keys(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Attended:
    out = zeros((*q.shape[:3], v.shape[3]), [q, k, v])
    lse = zeros(q.shape[:3], [q]).float() + scores.MASKED if options.returns_lse else None
    return Attended(out, None, lse)
