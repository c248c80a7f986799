"""`interop.flex_attention`: its masks, their cache, and its results beside torch's."""

import inspect
import types

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py._compat import versions
from popsparse_py.interop import _block_mask, flex_attention

from support import dense, score_mods
from support.score_mods import assert_same, pick, random

if not versions.HAS_FLEX:
    pytest.skip("needs torch 2.6 or later", allow_module_level=True)

from torch.nn.attention import flex_attention as flex

SHAPE = BATCH, HEADS, LENGTH, DIM = 2, 4, 40, 8
needs_aux = pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="needs torch 2.9 or later")


def causal(b, h, i, j):
    return i >= j


def block_mask(mask_mod, batch=None, heads=None, length=LENGTH, block=128):
    return flex.create_block_mask(mask_mod, batch, heads, length, length, "cpu", block)


def expected(q, mask_mod):
    mask = mask_mod(*score_mods.positions(*q.shape[:3], q.shape[2]))
    return score_mods.attention(q, q, q, mask)


@needs_aux
def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(x).parameters for x in (flex_attention, flex.flex_attention))
    described = [[(x.name, x.kind, x.default) for x in each.values()] for each in (ours, theirs)]
    assert described[0] == described[1]


@needs_aux
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_are_torchs(backend, dtype, monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    q, (k, v), table = torch.randn(SHAPE), torch.randn(2, 1, 2, 50, DIM), torch.randn(HEADS)

    def mask_mod(b, h, i, j):
        return (i - 3 * b > j) & (j != h)

    mask = flex.create_block_mask(mask_mod, BATCH, HEADS, LENGTH, 50, "cpu", 16)
    kept = mask_mod(*score_mods.positions(BATCH, HEADS, LENGTH, 50))
    request = flex.AuxRequest(lse=True, max_scores=True)
    for mod in None, lambda s, b, h, i, j: s * table[h] + b:
        arguments = *[x.to(dtype) for x in (q, k, v)], mod, mask, 0.3, True
        out, aux = flex_attention(*arguments, return_aux=request)
        their_out, their_aux = flex.flex_attention(*arguments, return_aux=flex.AuxRequest(lse=True))
        assert type(aux) is flex.AuxOutput and aux.lse.isinf().any() and out.dtype == dtype
        dense.assert_close(out, their_out)
        torch.testing.assert_close(aux.lse, their_aux.lse)
        # torch has no `max_scores` on the CPU.
        scores = score_mods.scores(*[x.float() for x in arguments[:2]], kept, mod, 0.3)
        torch.testing.assert_close(aux.max_scores, scores.amax(3))
    assert flex_attention(q, q, q, return_aux=flex.AuxRequest())[1] == (None, None)


@hypothesis.settings(max_examples=40)
@hypothesis.given(strategies.integers(0, 2**16))
def test_masks_built_by_hand(seed):
    """Only listed blocks count, in any order, and `mask_mod` decides only in the partial ones."""
    torch.manual_seed(seed)
    queries, keys = pick(1, 30, 150), pick(7, 128, 200)
    height, width = block = pick((128, 128), (16, 32), (96, 5), (2**30, 2**30))
    grid = pick(1, BATCH), pick(1, HEADS), -(-queries // height), -(-keys // width)
    kinds, lists = torch.randint(pick(2, 3), grid), []
    for kind in range(1, 3 if kinds.max() == 2 else 2):
        order = (torch.rand(grid) - (kinds == kind).float()).argsort().int()
        lists += [(kinds == kind).sum(3, dtype=torch.int32), order]
    table = torch.rand(BATCH, HEADS, queries + keys) < 0.6
    mask_mod = pick(
        None,
        lambda b, h, i, j: table[b, 0, i + j],
        lambda b, h, i, j: table[0, h, i] | (i > j),
        flex.and_masks(causal, lambda b, h, i, j: table[b, h, j]),
    )
    settings = {"BLOCK_SIZE": block, "mask_mod": mask_mod, "seq_lengths": (queries, keys)}
    mask = flex.BlockMask.from_kv_blocks(*lists, **settings)
    _, _, i, j = positions = score_mods.positions(BATCH, HEADS, queries, keys)
    kinds = kinds[:, :, i[..., :1] // height, j // width]
    kept = (kinds == 2) | ((kinds == 1) & mask.mask_mod(*positions))
    q, k, v = random(BATCH, HEADS, queries, 4), *[random(BATCH, 2, keys, 4) for _ in range(2)]
    mod = pick(None, lambda s, b, h, i, j: s + (i - j) * h / 64, lambda s, b, h, i, j: s.sin() * b)
    with ps.use_backend(pick("cpu", "cpu", "portable")):
        found = flex_attention(q, k, v, mod, mask, enable_gqa=True, return_lse=True)
    wanted = score_mods.attention(q, k, v, kept, mod, True)
    assert_same(dense.joined(found), dense.joined(wanted), [q, k, v])


def test_a_row_of_a_mask_serves_a_decoding_step():
    q, whole, step = random(*SHAPE), block_mask(causal, block=16), torch.tensor(0)
    for position in 17, 20, 39:
        mask = whole[:, :, position // 16]
        mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: i + step >= j, (1, LENGTH)
        step.fill_(position)
        out = flex_attention(q[:, :, position, None], q, q, block_mask=mask)
        torch.testing.assert_close(out, expected(q, causal)[:, :, position, None])


@pytest.fixture
def lowerings(monkeypatch):
    calls, lower = [], _block_mask._lower
    monkeypatch.setattr(_block_mask, "_lower", lambda *x: calls.append(1) or lower(*x))
    monkeypatch.setattr("popsparse_py.interop._value_cache._entries", [])
    return calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_is_lowered_again_only_if_it_has_changed(lowerings, mode):
    with mode():
        q, state = torch.randn(SHAPE), types.SimpleNamespace(ids=torch.zeros(LENGTH), reach=9)
        compare = torch.eq

        def mask_mod(b, h, i, j):
            return compare(state.ids[i], state.ids[j]) & (i - j < state.reach)

        def rebind():
            nonlocal compare
            compare = torch.ge

        mask = block_mask(mask_mod)
        changes = [
            lambda: None,
            lambda: state.ids[5:].add_(1),
            lambda: state.ids.data[20:].add_(1),
            lambda: state.ids.numpy()[30:].fill(7),
            lambda: setattr(state, "ids", torch.arange(LENGTH).bfloat16() // 3),
            lambda: setattr(state, "reach", 2),
            rebind,
            lambda: setattr(mask, "mask_mod", causal),
        ]
        for count, change in enumerate(changes, 1):
            change()
            for _ in range(2):
                out = flex_attention(q, q, q, block_mask=mask)
                torch.testing.assert_close(out, expected(q, mask.mask_mod))
            assert len(lowerings) == count
        mask.kv_num_blocks.zero_()
        assert not flex_attention(q, q, q, block_mask=mask).any()


def test_a_mask_of_vectors_under_a_transform():
    q, points = random(*SHAPE), torch.randn(LENGTH, 3)
    mask = block_mask(lambda b, h, i, j: (points[i] - points[j]).norm() < 2)
    kept = (points[:, None] - points).norm(dim=2) < 2
    found = torch.func.grad(lambda x: flex_attention(x, x, x, block_mask=mask).sum())(q)
    (wanted,) = torch.autograd.grad(score_mods.attention(q, q, q, kept).sum(), q)
    torch.testing.assert_close(found, wanted)


def test_no_tensor_has_all_queries_by_all_keys(backend):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    q, table = torch.randn(1, 1, 2048, 4, requires_grad=True), torch.ones(2048, requires_grad=True)
    with Sizes() as sizes:
        flex_attention(q, q, q, lambda s, b, h, i, j: s * table[(i + j) // 2]).sum().backward()
    assert 0 < sizes.largest <= 2048**2 // 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    q, table, mask = random(*SHAPE), random(LENGTH), block_mask(causal)

    def attend(q):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s * table[j].exp(), mask).sum()

    checkpoint(attend, q, use_reentrant=reentrant).backward()
    torch.testing.assert_close((q.grad, table.grad), torch.autograd.grad(attend(q), [q, table]))


def test_autocast():
    q = torch.randn(SHAPE)
    with torch.autocast("cpu"):
        out = flex_attention(q, q, q, lambda s, b, h, i, j: s.sin(), block_mask(causal))
    narrow = q.bfloat16()
    wanted = flex_attention(*[narrow] * 3, lambda s, b, h, i, j: s.sin(), block_mask(causal))
    assert torch.equal(out, wanted)


def listing(counts, columns):
    lists = torch.tensor([[counts]]), torch.tensor([[columns]])
    mask = block_mask(causal, block=20)
    mask.kv_num_blocks, mask.kv_indices = lists
    mask.full_kv_num_blocks = mask.full_kv_indices = None
    return mask


@pytest.mark.parametrize(
    "mask, error, message",
    [
        (lambda: torch.ones(LENGTH, LENGTH), TypeError, "must be a BlockMask"),
        (lambda: block_mask(causal, length=41), ValueError, "made for 41 queries"),
        (lambda: block_mask(causal, heads=2), ValueError, "2 for its heads, but query has 4"),
        (lambda: listing([1], [[0, 1]]), ValueError, "must list 2 block rows"),
        (lambda: listing([1, 3], [[0, 1], [0, 1]]), ValueError, "kv_num_blocks"),
        (lambda: listing([1, 2], [[0, 1], [0, 2]]), ValueError, "kv_indices"),
        (lambda: listing([1, 2], [[0, 1], [1, 1]]), ValueError, "each block once"),
    ],
)
def test_bad_masks(mask, error, message):
    q = torch.randn(SHAPE)
    with pytest.raises(error, match=message):
        flex_attention(q, q, q, block_mask=mask())


def test_a_sliced_mask_has_lost_its_function():
    q, mask = torch.randn(SHAPE), block_mask(causal)[0]
    if mask.mask_mod is flex.noop_mask:  # older versions of torch keep all of each listed block
        torch.testing.assert_close(flex_attention(q, q, q, None, mask), expected(q, flex.noop_mask))
    else:
        with pytest.raises(RuntimeError, match="sliced"):
            flex_attention(q, q, q, None, mask)


def test_bad_arguments():
    q = torch.randn(SHAPE)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        flex_attention(q, q[:, :2], q[:, :2])
    with pytest.raises(TypeError, match="return_aux must be an AuxRequest"):
        flex_attention(q, q, q, return_aux=True)
    with pytest.raises(ValueError, match="not both"):
        flex_attention(q, q, q, return_lse=True, return_aux=types.SimpleNamespace(lse=True))


@pytest.mark.parametrize("empty", [0, 2])
def test_sizes_of_zero(backend, empty):
    q = random(*[0 if axis == empty else n for axis, n in enumerate(SHAPE)])
    mask = block_mask(causal) if empty == 0 else None
    for mod in lambda s, b, h, i, j: s + (i - j), lambda s, b, h, i, j: s * j:
        out = flex_attention(q, q, q, mod, mask)
        assert out.shape == q.shape == torch.autograd.grad(out.sum(), q)[0].shape
