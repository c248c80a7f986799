"""The host's side of a launch. The tensors have no values, so a wait for one would raise."""

import importlib.util
from unittest import mock

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture
def compiled(monkeypatch):
    """The name of each kernel that would be compiled."""
    from popsparse_py._backends import cuda
    from popsparse_py._backends.cuda import launch

    names = []

    def choose(kernel, config, arguments):
        names.append(kernel.fn.__name__)
        return mock.MagicMock(), config.tiling

    monkeypatch.setattr(cuda, "_covers", lambda *_: True)
    monkeypatch.setattr(launch, "_is_interpreted", lambda kernel: False)
    monkeypatch.setattr(launch, "_choose", choose)
    monkeypatch.setattr(launch, "_chosen", {})
    with ps.use_backend("cuda"):
        yield names


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def train(out):
    out.backward(torch.empty_like(out))


@pytest.mark.parametrize("pattern", [P.causal(), P.full()], ids=str)
def test_lengths_and_batches_share_the_kernels_of_training(compiled, pattern):
    for batch, length in [(1, 17), (2, 32), (16, 100), (1, 128), (3, 1000), (2, 1024)]:
        q, k = empty(batch, 4, length, 64), empty(batch, 2, length, 64)
        masks = empty(batch, length, dtype=torch.bool), empty(batch, length, dtype=torch.int64)
        train(ps.attention(q, k, k, pattern, key_mask=masks[0], segment_ids=masks[1]))
    assert compiled == ["narrow", "forward", "backward_queries", "narrow", "backward_keys"]


def test_a_growing_cache_shares_the_kernels_of_decoding(compiled):
    q, cache, table = empty(1, 8, 1, 64), empty(1, 2, 5000, 64), empty(8, 9)
    for length in [1, 2, 16, 17, 128, 129, 1024, 4097]:
        for k in (cache[:, :, :length], empty(1, 2, length, 64)):
            ps.attention(q, k, k, P.causal(), q_offset=length - 1, relative_bias=table)
    assert compiled == ["forward", "merge"]


def test_lengths_and_budgets_share_the_kernels_of_a_selection(compiled):
    for length, listed in [(17, 1), (64, 16), (1000, 7), (1024, 32)]:
        q, k = empty(2, 4, length, 64), empty(2, 1, length, 64)
        lists = ps.Selection(empty(2, 1, length, listed, dtype=torch.int64), (1, 32))
        train(ps.attention(q, k, k, P.causal(), select=lists))
    assert compiled == ["forward", "backward_queries", "backward_keys"]


def test_any_number_of_tokens_past_a_panel_shares_a_layer_s_kernel(compiled):
    layout = ps.Layout.from_block_mask([[1, 0], [1, 1]], 64)
    weight = ps.BlockSparseTensor(empty(3, 64, 64), layout)
    for tokens in [129, 256, 1000, 1001]:
        empty(tokens, 128) @ weight.mT
    assert compiled == ["spmm"]


def test_strides_that_forbid_whole_vectors_get_their_own_kernel(compiled):
    wide = empty(1, 1, 32, 136)
    for x in (wide[..., :64], wide[..., 8:72], wide[..., 1:65], wide[..., :128:2]):
        ps.attention(x, x, x, P.causal())
    assert compiled == ["forward"] * 3
