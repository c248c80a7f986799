"""Modifications in FlexAttention's form that also broadcast, and dense attention with one."""

import torch

from . import dense

INFINITY = float("inf")


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def _gradients(out, inputs):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    found = torch.autograd.grad(out, inputs, upstream, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found)]


def assert_same(out, expected, inputs):
    """In values, and in the gradients of `inputs`."""
    ours, theirs = ([x, *_gradients(x, inputs)] for x in (out, expected))
    for found, wanted in zip(ours, theirs):
        dense.assert_close(found.detach(), wanted.detach(), 10)


def pick(*choices):
    return choices[torch.randint(len(choices), ())]


def positions(batch, heads, queries, keys):
    sizes = batch, heads, queries, keys
    return [torch.arange(n).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(sizes)]


def scores(q, k, mask, score_mod=None, scale=None, q_offset=0, k_offset=0):
    """`score_mod` sees only the kept elements, as flat tensors. The others are `-inf`."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    products = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    b, h, i, j = at = mask.expand(products.shape).nonzero(as_tuple=True)
    kept = products[at]
    if score_mod is not None:
        rows, cols = (torch.as_tensor(x).expand(len(q))[b] for x in (q_offset, k_offset))
        kept = score_mod(kept, b, h, i + rows, j + cols).to(q.dtype).expand(kept.shape)
    return torch.full_like(products, -INFINITY).index_put(at, kept)


def attention(q, k, v, mask, score_mod=None, return_lse=False, **settings):
    found = scores(q, k, mask, score_mod, **settings)
    out = dense.softmax(found, mask) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1)
    if not return_lse:
        return out
    is_empty = (found == -INFINITY).all(3)
    lse = found.masked_fill(is_empty[..., None], 0).logsumexp(3)
    return out, lse.masked_fill(is_empty, -INFINITY)


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 3
