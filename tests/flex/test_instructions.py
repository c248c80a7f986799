"""Programs that the CPU's fused kernel interprets, on every instruction set."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import _backends, _native
from popsparse_py import patterns as P
from popsparse_py._backends.cpu import CpuKernels
from popsparse_py._backends.interface import AttentionOptions
from popsparse_py._ops.attention.score_mod import chunked
from popsparse_py._ops.attention.score_mod.instructions import Instruction, Op

from support import dense, score_mods
from support.score_mods import pick

BATCH, HEADS, LENGTH = 2, 2, 150
TABLE = torch.randn(BATCH, HEADS, 2 * LENGTH, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(LENGTH) * 7 % 5
CENTRES = torch.tensor([0.3, 300.7], dtype=torch.bfloat16)
LOWEST = torch.finfo(torch.float32).min

INTERPRETED = [
    lambda s, b, h, i, j: s * torch.exp((j - i).abs() * -0.01 * (h + 1)),
    lambda s, b, h, i, j: s * TABLE[b, h, i] - TABLE[b, 0, j].sin() + TABLE[1, h, 3],
    lambda s, b, h, i, j: s + TABLE[b, h, i + j] * TABLE[0, -1, (j - 2 * i) // 2],
    lambda s, b, h, i, j: s + (i * j - 900) % -7 - (2 * i - j) // -64 + (i + j) / 300,
    lambda s, b, h, i, j: torch.where((IDS[i] == IDS[j]) | ~(s > i), s, -math.inf),
    lambda s, b, h, i, j: s.where((IDS[i] <= IDS[j]) & (i + j != 40), s.new_full((), -9.0)),
    lambda s, b, h, i, j: s.masked_fill((IDS[i] < IDS[j]) ^ (i + j >= 99), LOWEST),
    lambda s, b, h, i, j: functional.silu(s) + s.sigmoid() * torch.tanh(2 - s) + 1 / (s**2 + 1),
    lambda s, b, h, i, j: s.clamp(-1, 0.5) + s.clamp(max=TABLE[0, 0, j]) - functional.relu(-s) ** 3,
    lambda s, b, h, i, j: torch.minimum(s.abs(), (i + j).float() / 99) + (i + j - 75).bool().long(),
    lambda s, b, h, i, j: 1 / (1 + torch.exp(s * 60)),
    lambda s, b, h, i, j: TABLE[b, h, j],
    lambda s, b, h, i, j: s + TABLE[0, h, j - i],
]
IN_CHUNKS = [
    lambda s, b, h, i, j: s.sin(),
    lambda s, b, h, i, j: s + (i * 40503 * j + j) % 3,
    lambda s, b, h, i, j: s + (i + j) % (IDS[j] + 1),
    lambda s, b, h, i, j: s + ((i + j) & 3),
    lambda s, b, h, i, j: s + ((i + j) * 0.25).long() % 3,
    lambda s, b, h, i, j: s + (i + j).to(torch.int8) / 99,
    lambda s, b, h, i, j: s + (i + j).masked_fill(i > j, 2.5) % 3,
    lambda s, b, h, i, j: torch.add(s, s, alpha=2),
    lambda s, b, h, i, j: s + (i + CENTRES[h] - j) / 2,
    lambda s, b, h, i, j: s + (CENTRES[h] > i + j + 150),
]


@pytest.fixture
def in_chunks(monkeypatch):
    calls, forward = [], chunked.forward
    monkeypatch.setattr(chunked, "forward", lambda *x: calls.append(1) or forward(*x))
    return calls


def check(mod, mask, dtype=torch.float32, block=64):
    queries, keys = mask.shape[-2:]
    q, k, v = (torch.randn(BATCH, HEADS, n, 16).to(dtype) for n in (queries, keys, keys))
    layout = ps.Layout.from_dense_mask(mask, block)
    out = ps.attention(q, k, v, layout, score_mod=mod, q_offset=0)
    dense.assert_close(out, score_mods.attention(q.double(), k.double(), v.double(), mask, mod), 4)


@pytest.mark.parametrize("name", _native.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_operation(name, dtype, in_chunks, monkeypatch):
    monkeypatch.setitem(_backends._loaded, "cpu", CpuKernels(name))
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(3).triu(-40)
    for mod in INTERPRETED:
        check(mod, mask, dtype)
        assert not in_chunks


@pytest.mark.parametrize("mod", IN_CHUNKS)
def test_what_it_cannot_compute_exactly_runs_in_chunks(mod, in_chunks):
    check(mod, torch.ones(LENGTH, LENGTH, dtype=torch.bool))
    assert in_chunks


@hypothesis.settings(max_examples=30)
@hypothesis.given(strategies.integers(0, 2**16))
def test_any_layout(seed):
    torch.manual_seed(seed)
    shape = pick(1, HEADS), pick(9, 64, LENGTH), pick(1, 70, LENGTH)
    mask = (torch.rand(shape) < pick(0.01, 0.5, 1)).tril(pick(-20, 0, LENGTH)).triu(pick(-99, -30))
    check(pick(*INTERPRETED[:4]), mask, block=pick(4, 64, (16, 5)))


def test_a_table_may_divide_by_zero_at_a_masked_key():
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool) & (IDS > 0)
    check(lambda s, b, h, i, j: s * (4 // IDS[j]), mask)


@pytest.mark.parametrize("mod", INTERPRETED)
def test_the_default_device_has_no_effect(mod):
    q = torch.randn(BATCH, HEADS, LENGTH, 16)
    with torch.device("meta"):
        found = ps.attention(q, q, q, P.causal(), score_mod=mod)
    assert torch.equal(found, ps.attention(q, q, q, P.causal(), score_mod=mod))


def test_faults_are_left_to_the_chunks(in_chunks):
    q = torch.randn(BATCH, HEADS, LENGTH, 16)
    spoilt, mod = q.index_fill(2, torch.tensor([LENGTH - 1]), math.nan), INTERPRETED[0]
    found, wanted = (ps.attention(q, x, x, P.causal(), score_mod=mod) for x in (spoilt, q))
    torch.testing.assert_close(found[:, :, :-1], wanted[:, :, :-1])
    assert len(in_chunks) == 1
    with pytest.raises(IndexError, match="out of bounds"):
        ps.attention(q, q, q, P.causal(), score_mod=lambda s, b, h, i, j: s * (IDS[i + j] > 2))


@pytest.mark.parametrize(
    "code",
    [
        [Instruction(Op.SCORE)],
        [Instruction(Op.SCORE), Instruction(Op.ADD, 0, 1)],
        [Instruction(Op.SCORE), Instruction(99)],
        [Instruction(Op.SCORE), Instruction(Op.LOOK_UP)],
        [Instruction(Op.BY_QUERY, table=torch.ones(20)), Instruction(Op.TANH)],
        [Instruction(Op.BY_KEY, table=torch.ones(19)), Instruction(Op.TANH)],
        [Instruction(Op.BY_KEY, table=torch.ones(3, 1, 20)), Instruction(Op.TANH)],
        [Instruction(Op.BY_DISTANCE, table=torch.ones(39)), Instruction(Op.TANH)],
    ],
)
def test_the_kernel_checks_its_instructions(code):
    q, index = torch.ones(1, 2, 20, 4), ps.Layout.from_pattern(P.full(), (20, 20), 64)._index
    with pytest.raises(ValueError, match="score_mod"):
        _backends.load("cpu").attention(q, q, q, index, AttentionOptions(), code)
