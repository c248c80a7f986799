"""The masked dense computations, in float64, that every operation must equal."""

import numpy as np
import torch

# The largest error allowed, relative to the largest magnitude in the result (or 1).
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _padded_blocks(matrices, layout):
    """[..., G, M, N] as [..., G, R, C, height, width]."""
    (height, width), (rows, cols) = layout.block, layout.shape
    padded = torch.nn.functional.pad(matrices, (0, -cols % width, 0, -rows % height))
    grid = (-(-rows // height), height, -(-cols // width), width)
    return padded.reshape(*matrices.shape[:-2], *grid).transpose(-3, -2)


def to_values(matrices, layout):
    """The values of dense matrices, with zeros outside the mask."""
    kept = torch.where(layout.to_dense_mask(), matrices, torch.zeros((), dtype=matrices.dtype))
    stored = layout.to_block_mask().reshape(layout.groups, *layout.to_block_mask().shape[-2:])
    return _padded_blocks(kept if layout.grouped else kept.unsqueeze(-3), layout)[..., stored, :, :]


def kept_slots(layout):
    return to_values(layout.to_dense_mask().float(), layout).bool()


def to_matrices(values, layout):
    """The dense matrices of values, whatever their slots outside the mask hold."""
    mask = layout.to_dense_mask()
    places = to_values(torch.arange(mask.numel()).view(mask.shape), layout)
    slots = kept_slots(layout)
    flat = values.new_zeros(*values.shape[:-3], mask.numel())
    return flat.index_add(-1, places[slots], values[..., slots]).view(
        *values.shape[:-3], *mask.shape
    )


def softmax(scores, mask):
    mask = mask & (scores != -float("inf"))
    alive = mask.any(-1, keepdim=True)
    return scores.masked_fill(~mask, -float("inf")).masked_fill(~alive, 0).softmax(-1) * alive


def attention(
    q,
    k,
    v,
    mask,
    key_mask=None,
    segment_ids=None,
    bias=None,
    scale=None,
    softcap=None,
    relative_bias=None,
    sinks=None,
    q_offset=None,
    k_offset=0,
    return_lse=False,
    select=None,
):
    """`mask` is a bool tensor, so the offsets serve `relative_bias` alone."""
    repeats = q.shape[1] // k.shape[1]
    if select is not None:
        mask = mask & selected(select, q, k)
    if key_mask is not None:
        k, v = (torch.where(key_mask[:, None, :, None], x, 0) for x in (k, v))
        mask = mask & key_mask[:, None, None, :]
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        mask = mask & (of_queries[:, None, :, None] == of_keys[:, None, None, :])
    k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if relative_bias is not None:
        i, j = positions(q, k_offset if q_offset is None else q_offset), positions(k, k_offset)
        reach = relative_bias.shape[1] // 2
        slots = reach + (j[:, None, :] - i[:, :, None]).clamp(-reach, reach)
        scores = scores + relative_bias[:, slots].transpose(0, 1)
    if bias is not None:
        scores = scores + bias
    mask = mask & (scores != -float("inf"))
    if sinks is None:
        out = softmax(scores, mask) @ v
    else:  # one more key, with no value
        column = sinks[:, None, None].expand(*scores.shape[:3], 1)
        with_sink = torch.cat([mask, torch.ones_like(column, dtype=torch.bool)], -1)
        out = softmax(torch.cat([scores, column], -1), with_sink)[..., :-1] @ v
    if not return_lse:
        return out
    alive = mask.any(-1)
    lse = scores.masked_fill(~mask, -float("inf")).masked_fill(~alive[..., None], 0).logsumexp(-1)
    return out, lse.masked_fill(~alive, -float("inf"))


def selected(selection, q, k):
    """Bool `[B or 1, H, Lq, Lk]`."""
    (height, width), indices = selection.block, selection.indices.long()
    of_rows = (indices[..., None] == torch.arange(k.shape[2]) // width).any(-2)
    of_queries = of_rows[:, :, torch.arange(q.shape[2]) // height]
    return of_queries.repeat_interleave(q.shape[1] // indices.shape[1], dim=1)


def positions(tokens, offset):
    """`[B or 1, L]`, for `[B, H, L, D]`."""
    return torch.as_tensor(offset).reshape(-1, 1) + torch.arange(tokens.shape[2])


def joined(result):
    """`(out, lse)` as one tensor, for a target's `run`. An empty row's `-inf` becomes -1."""
    if isinstance(result, torch.Tensor):
        return result
    out, lse = result
    lse = lse.masked_fill(lse == -float("inf"), -1)
    return torch.cat([out, lse[..., None].to(out.dtype)], -1)


def assert_close(actual, expected, slack=1, what="result"):
    assert actual.shape == expected.shape, what
    if expected.numel():
        allowed = slack * TOLERANCE[actual.dtype] * max(1.0, expected.abs().max().item())
        error = (actual.double() - expected.double()).abs().max().item()
        assert error <= allowed, f"{what}: error {error}, allowed {allowed}"


def assert_matches(target, fn, reference, inputs, slack=1, summed=(), **constants):
    """`fn` on the target equals `reference` in float64: values, and gradients of a random sum.

    The gradients numbered in `summed` add up every score's, so their errors do not shrink with
    their size. In bfloat16 they may be twice as far off as `reference` is in that type.
    """
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = reference(*exact, **constants)
    upstream = torch.randn(expected.shape).to(inputs[0].dtype)
    expected_grads = torch.autograd.grad(expected, exact, upstream.double())
    out, grads = target.run(fn, inputs, upstream, **constants)
    assert out.dtype == inputs[0].dtype
    assert_close(out, expected.detach(), slack)
    assert len(grads) == len(inputs)
    for n, (grad, expected_grad) in enumerate(zip(grads, expected_grads)):
        assert grad.dtype == inputs[n].dtype
        if n in summed and grad.dtype == torch.bfloat16:
            narrow = [x.detach().requires_grad_() for x in inputs]
            (torchs,) = torch.autograd.grad(reference(*narrow, **constants), narrow[n], upstream)
            if (grad - expected_grad).abs().max() <= 2 * (torchs - expected_grad).abs().max():
                continue
        assert_close(grad, expected_grad, slack, f"gradient {n}")
    return out, grads


def strongest(rows, count):
    """Flat bool: `count` blocks, from rows of scores. Each row's best goes before all the rest."""
    keys = [(bool(x > 0), bool(x == row.max()), float(x)) for row in rows for x in row]
    kept = sorted(keys, reverse=True)[:count]
    return torch.tensor([key in kept for key in keys])


def rotated(rows, size):
    """The rotation of an int8 layer's inputs, as docs/formats.md states it, on a NumPy array."""
    i = np.arange(rows.shape[-1])
    bits = [(i % size) >> n & 1 for n in range(6)]
    is_negated = (bits[0] & bits[1]) ^ (bits[2] & bits[3]) ^ (bits[4] & bits[5])
    rows = rows * (np.where(is_negated, -1, 1) / size).astype(rows.dtype)
    for distance in (1, 2, 4, 8, 16, 32):
        if distance < size:
            partners = rows[..., i ^ distance]
            rows = np.where(i & distance, partners - rows, rows + partners)
    return rows
