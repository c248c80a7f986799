"""`interop.varlen_attn` against dense attention on each sequence alone."""

import inspect
import math
import types

import hypothesis
import pytest
import torch
from hypothesis import strategies

import popsparse_py as ps
from popsparse_py import _backends
from popsparse_py._compat import versions
from popsparse_py.interop import varlen_attn

from support import dense
from support.score_mods import assert_same, pick, random

WITH_LSE = types.SimpleNamespace(lse=True)


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def joined(out, lse):
    return dense.joined((out.transpose(0, 1), lse))


def each_alone(q, lengths, keys_and_values, window, scale=None):
    parts = []
    for own, (k, v) in zip(q[: sum(lengths)].split(lengths), keys_and_values):
        distance = torch.arange(len(k)) - torch.arange(len(k) - len(own), len(k))[:, None]
        left, right = (math.inf if x < 0 else x for x in window)
        mask = (distance >= -left) & (distance <= right)
        qkv = (x.transpose(0, 1)[None] for x in (own, k, v))
        parts.append(dense.joined(dense.attention(*qkv, mask, scale=scale, return_lse=True))[0])
    padding = parts[0].new_zeros(q.shape[1], len(q) - sum(lengths), parts[0].shape[2])
    padding[..., -1] = -1
    return torch.cat([*parts, padding], 1)


def random_problem(seed):
    torch.manual_seed(seed)
    count = pick(1, 2, 5, 11)
    lengths = pick(*[[n] * count for n in (1, 3)], *[draw(count, n) for n in (3, 20, 150)])
    used, window = draw(count, pick(3, 70, 200)), (pick(-1, -1, 0, 5, 80), pick(-1, 0, 0, 2))
    q = random(sum(lengths) + pick(0, 0, 2), 4, 4)
    settings = {"window_size": window, "enable_gqa": True, "return_aux": WITH_LSE}
    return q, lengths, used, window, settings, ps.use_backend(pick("cpu", "cpu", "portable"))


def draw(count, end):
    return torch.randint(end, (count,)).tolist()


@hypothesis.given(strategies.integers(0, 2**16))
def test_packed_sequences(seed):
    q, lengths, used, window, settings, backend = random_problem(seed)
    room = pick(used, [n + 9 for n in used])
    heads, scale = pick(1, 2, 4), pick(None, 0.2)
    k, v = random(sum(room), heads, 4), random(sum(room), heads, 3)
    settings["seqused_k"] = None if room is used else torch.tensor(used)
    with backend:
        bounds = offsets(lengths), offsets(room), max(lengths), max(used)
        out, lse = varlen_attn(q, k, v, *bounds, scale=scale, **settings)
    assert out.is_contiguous() and lse.is_contiguous()
    own = [(x[:n], y[:n]) for x, y, n in zip(k.split(room), v.split(room), used)]
    assert_same(joined(out, lse), each_alone(q, lengths, own, window, scale), [q, k, v])


POOLS = [
    lambda pages, size: random(2, pages, size, 2, 4),
    lambda pages, size: random(pages, 2, size, 2, 4).transpose(0, 1),
    lambda pages, size: random(2, pages, 2, size, 4).transpose(2, 3),
    lambda pages, size: random(2, size, pages, 2, 4).transpose(1, 2),
]


@hypothesis.given(strategies.integers(0, 2**16))
def test_pages(seed):
    q, lengths, used, window, settings, backend = random_problem(seed)
    size = pick(1, 7, 16, 128)
    most, needed = -(-max(used) // size) + 1, torch.tensor(used)[:, None] / size
    pages = pick(most, most * len(used))  # the first makes sequences share pages
    rows = [pick(torch.randperm(pages), torch.randint(pages, (most,)))[:most] for _ in used]
    table = torch.stack(rows).int().masked_fill(torch.arange(most) >= needed, -1)
    pool = pick(*POOLS)(pages, size)
    own = [pool[:, row.long()].flatten(1, 2)[:, :n] for row, n in zip(table, used)]
    wanted = each_alone(q, lengths, own, window)
    settings.update(block_table=table, seqused_k=torch.tensor(used))
    arguments = offsets(lengths), None, max(lengths), max(used)
    with backend:
        with torch.no_grad():
            dense.assert_close(joined(*varlen_attn(q, *pool, *arguments, **settings)), wanted, 10)
        assert_same(joined(*varlen_attn(q, *pool, *arguments, **settings)), wanted, [q, pool])


@pytest.mark.parametrize("pool", POOLS[:3])
def test_one_kernel_call_reads_the_pages_where_they_lie(pool, monkeypatch):
    kernels, calls = _backends.load("cpu"), []
    attention = kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *x: calls.append(x) or attention(*x))
    (k, v), table = pool(6, 4).detach(), torch.tensor([[4, 1], [0, 3]])
    k[[2, 5]] = v[[2, 5]] = k[1, 3:] = v[3, 1:] = math.nan  # never written
    q, settings = random(5, 2, 4).detach(), {"seqused_k": torch.tensor([7, 5])}
    out = varlen_attn(q, k, v, offsets([4, 1]), None, 4, 7, block_table=table, **settings)
    ((_, keys, values, *_),) = calls
    assert (keys.data_ptr(), values.data_ptr()) == (k.data_ptr(), v.data_ptr())
    assert out.isfinite().all()


def test_offsets_and_tables_that_change_in_place():
    q, pool = random(6, 2, 4), random(2, 4, 4, 2, 4)
    ends, table, used = offsets([2, 4]), torch.tensor([[0], [1]]), torch.tensor([4, 4])
    for array, place, number in (ends, 1, 2), (ends, 1, 5), (table, 0, 3), (used, 1, 2):
        array.numpy()[place] = number
        settings = {"block_table": table, "seqused_k": used, "return_aux": WITH_LSE}
        found = joined(*varlen_attn(q, *pool, ends, None, 6, 4, **settings))
        own = [pool[:, page, :n] for (page,), n in zip(table, used)]
        dense.assert_close(found, each_alone(q, ends.diff().tolist(), own, (-1, -1)), 10)


def test_a_page_may_repeat_under_another_default_device():
    q, pool, ends = random(2, 2, 4), random(2, 3, 4, 2, 4), offsets([2])
    settings = {"block_table": torch.tensor([[1, 1]]), "seqused_k": torch.tensor([7])}
    with torch.device("meta"):
        found = varlen_attn(q, *pool, ends, None, 2, 7, return_aux=WITH_LSE, **settings)
    own = [pool[:, [1, 1]].flatten(1, 2)[:, :7]]
    dense.assert_close(joined(*found), each_alone(q, [2], own, (-1, -1)), 10)


def test_no_sequences():
    q = torch.ones(0, 2, 4)
    assert varlen_attn(q, q, q, offsets([]), offsets([]), 0, 0).shape == q.shape


@pytest.mark.skipif(versions.TORCH_VERSION < (2, 13), reason="needs torch 2.13")
def test_the_signature_and_the_shapes_are_torchs():
    from torch.nn.attention import varlen

    both = varlen_attn, varlen.varlen_attn
    parameters = [inspect.signature(x).parameters.values() for x in both]
    ours, theirs = ([(x.name, x.kind, x.default) for x in each] for each in parameters)
    assert ours == theirs
    results = []
    for function, device in zip(both, ("cpu", "meta")):
        q, ends = torch.ones(5, 2, 8, dtype=torch.bfloat16).to(device), offsets([2, 3]).to(device)
        found = function(q, q, q, ends, ends, 3, 3, return_aux=varlen.AuxRequest(lse=True))
        results.append([(x.shape, x.dtype) for x in found])
    assert results[0] == results[1]


PAGED = {"key": torch.ones(3, 4, 2, 8), "value": torch.ones(3, 4, 2, 8), "seqused_k": [5, 2]}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"cu_seq_q": [0, 4, 3]}, "cu_seq_q must not fall, but goes from 4 to 3 at entry 2"),
        ({"cu_seq_k": [0, -1, 6]}, "cu_seq_k must not fall"),
        ({"cu_seq_q": [1, 2, 6]}, "must start at 0"),
        ({"cu_seq_k": [0, 2, 7]}, "ends at 7, but there are only 6 keys"),
        ({"cu_seq_k": [0, 6]}, r"cu_seq_k must have shape \[3\]"),
        ({"cu_seq_k": None}, "cu_seq_k is needed"),
        ({"cu_seq_q": [0.0, 2.0, 6.0]}, "must hold integers"),
        ({"max_q": 3}, "max_q is 3, but a sequence has 4"),
        ({"seqused_k": [3, 4]}, r"seqused_k\[0\] is 3, but cu_seq_k gives it 0 to 2"),
        ({"return_aux": True}, "return_aux must be an AuxRequest or None, got True"),
        ({**PAGED}, "without a block_table"),
        ({"window_size": (-2, 0)}, "window_size"),
        ({"query": torch.ones(6, 4, 8)}, "enable_gqa"),
        ({"query": torch.ones(1, 6, 2, 8)}, r"query must be \[tokens"),
        ({"value": torch.ones(5, 2, 8)}, "value the tokens and heads of key"),
        ({**PAGED, "block_table": [[0, 3], [1, 1]]}, r"\[0, 1\] is 3, outside the pool of 3"),
        ({**PAGED, "block_table": [[0, 1], [-1, 1]]}, r"\[1, 0\] is -1, outside the pool"),
        ({**PAGED, "block_table": [[0], [1]]}, "block_table gives it 0 to 4 keys"),
        ({**PAGED, "block_table": [[0], [1]], "seqused_k": None}, "needs seqused_k"),
    ],
)
def test_bad_input(changes, message):
    given = dict.fromkeys(["query", "key", "value"], torch.ones(6, 2, 8))
    given.update({"cu_seq_q": [0, 2, 6], "cu_seq_k": [0, 2, 6], "max_q": 6, "max_k": 8, **changes})
    with pytest.raises((ValueError, TypeError), match=message):
        varlen_attn(**{x: torch.tensor(y) if type(y) is list else y for x, y in given.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("heads, kv_heads, queries, dim", [(11, 11, 1, 32), (6, 3, 3, 20)])
def test_decoding_on_keys_stored_by_token(dtype, heads, kv_heads, queries, dim):
    q = torch.randn(3, heads, queries, dim).to(dtype)
    k, v = (torch.randn(3, 1100, kv_heads, n).to(dtype).transpose(1, 2) for n in (dim, 16))
    k[1, :, 900] = math.nan
    settings = {"q_offset": torch.tensor([1090, 899, -2]), "sinks": torch.randn(heads)}
    for length in 1100, 900:  # with the NaN, a second pass follows
        found, wanted = (
            ps.attention(q, x[:, :, :length], y[:, :, :length], ps.patterns.causal(), **settings)
            for x, y in ((k, v), (k.contiguous(), v.contiguous()))
        )
        torch.testing.assert_close(found, wanted, equal_nan=True)
