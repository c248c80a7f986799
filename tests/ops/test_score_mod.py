"""`attention(score_mod=)` on every target."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense, score_mods

BATCH, HEADS, LENGTH = 2, 4, 21
PATTERN = P.sliding_window(6) | (P.causal() & P.global_tokens(1))
LAYOUT = ps.Layout.from_pattern(PATTERN, (LENGTH, LENGTH), 8)
MASK = LAYOUT.to_dense_mask()

# By name: the shape of the captured tensor, and the modification as a function of that.
MODS = {
    "soft cap": ((), lambda t, s, b, h, i, j: 2 * torch.tanh(s / 2) + t),
    "ALiBi": ((HEADS,), lambda t, s, b, h, i, j: s + t[h] * (j - i) / 8),
    "by distance": ((HEADS, 2 * LENGTH), lambda t, s, b, h, i, j: s - t[h, j - i]),
    "by element": ((BATCH, LENGTH, LENGTH), lambda t, s, b, h, i, j: s * t[b, i, j].sigmoid()),
    "masking": ((LENGTH,), lambda t, s, b, h, i, j: torch.where(j == i - h, -1e30, s + t[j])),
    "short table": ((LENGTH,), lambda t, s, b, h, i, j: s * t[j - i + LENGTH - 1]),
    "NaN where masked": ((), lambda t, s, b, h, i, j: (s + t) * (i - j + 1).to(s.dtype).log()),
}


def operands(kv_heads=2, queries=LENGTH):
    shapes = (HEADS, queries, 8), (kv_heads, LENGTH, 8), (kv_heads, LENGTH, 4)
    return [torch.randn(BATCH, *shape) for shape in shapes]


def bound(mod, table):
    return lambda *arguments: mod(table, *arguments)


@pytest.mark.parametrize("name", MODS)
def test_values_and_gradients(target, name):
    shape, mod = MODS[name]

    def ours(q, k, v, table):
        results = ps.attention(q, k, v, LAYOUT, score_mod=bound(mod, table), return_lse=True)
        return dense.joined(results)

    def reference(q, k, v, table):
        return dense.joined(score_mods.attention(q, k, v, MASK, bound(mod, table), True))

    dense.assert_matches(target, ours, reference, [*operands(), torch.randn(shape)], slack=4)


def test_it_comes_before_the_other_options(target):
    kept = torch.rand(BATCH, LENGTH) > 0.3

    def mod(s, b, h, i, j):
        return s * s + h

    def ours(q, k, v, bias, key_mask):
        return ps.attention(q, k, v, LAYOUT, score_mod=mod, softcap=3, bias=bias, key_mask=key_mask)

    def reference(q, k, v, bias, key_mask):
        def whole(s, b, h, i, j):
            return 3 * torch.tanh(mod(s, b, h, i, j) / 3) + bias[i, j]

        return score_mods.attention(q, k, v, MASK & key_mask[:, None, None], whole)

    inputs = [*operands(), torch.randn(LENGTH, LENGTH)]
    dense.assert_matches(target, ours, reference, inputs, slack=4, key_mask=kept)


@pytest.mark.parametrize("mod", [lambda s, b, h, i, j: s + (j - i) / 4, MODS["masking"][1]])
@pytest.mark.parametrize("q_offset", [23, torch.tensor([23, 9])])
def test_it_reads_the_offsets(target, mod, q_offset):
    if isinstance(q_offset, torch.Tensor) and not target.takes_tensor_offsets:
        pytest.skip("needs offsets that are tensors")
    mod = bound(mod, torch.randn(2 * LENGTH)) if mod is MODS["masking"][1] else mod
    _, _, i, j = score_mods.positions(1, 1, 3, LENGTH)
    mask = i + torch.as_tensor(q_offset).view(-1, 1, 1, 1) >= j + 5
    offsets = {"q_offset": q_offset, "k_offset": 5}
    dense.assert_matches(
        target,
        lambda q, k, v: ps.attention(q, k, v, P.causal(), score_mod=mod, **offsets),
        lambda q, k, v: score_mods.attention(q, k, v, mask, mod, **offsets),
        operands(queries=3),
        slack=4,
    )
