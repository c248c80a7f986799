import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py.nn import BlockSparseAttention

from support import dense

WINDOW = P.sliding_window(5) | P.global_tokens(1)


def mask_of(pattern, queries, keys):
    return ps.Layout.from_pattern(pattern, (queries, keys), 8).to_dense_mask()


def stock(**options):
    module = nn.MultiheadAttention(12, 3, batch_first=True, dtype=torch.float64, **options)
    for parameter in module.parameters():  # its biases start at zero
        nn.init.normal_(parameter, std=0.3)
    return module


def tokens(length, features=12):
    return torch.randn(2, length, features, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("bias", [True, False])
def test_self_attention_equals_multihead_attention_at_any_length(bias):
    module = stock(bias=bias)
    layer = BlockSparseAttention.from_dense(module, WINDOW)
    for length in 1, 17, 70:
        x = tokens(length)
        out, expected = layer(x), module(x, x, x, attn_mask=~mask_of(WINDOW, length, length))[0]
        dense.assert_close(out, expected)
        upstream = torch.randn_like(out)
        ours = torch.autograd.grad(out, [x, layer.k_proj.weight], upstream)
        theirs = torch.autograd.grad(expected, [x, module.in_proj_weight], upstream)
        dense.assert_close(ours[0], theirs[0])
        dense.assert_close(ours[1], theirs[1][12:24])


@pytest.mark.parametrize("pattern, q_offset", [(P.full(), None), (WINDOW, 0)])
def test_cross_attention_with_padding_and_other_widths(pattern, q_offset):
    module = stock(kdim=7, vdim=5)
    query, key, value = tokens(24), tokens(40, 7), tokens(40, 5)
    key_mask = torch.arange(40) < torch.tensor([[40], [9]])
    out = BlockSparseAttention.from_dense(module, pattern)(
        query, key, value, key_mask=key_mask, q_offset=q_offset
    )
    expected = module(query, key, value, ~key_mask, attn_mask=~mask_of(pattern, 24, 40))[0]
    dense.assert_close(out, expected)


@pytest.mark.parametrize("lowered", [False, True])
def test_grouped_heads_with_a_pattern_each_segments_and_bias(lowered):
    patterns = [P.causal(), WINDOW, P.strided(3), P.full()]
    layout = ps.Layout.from_pattern(patterns, (20, 20), 4)
    layer = BlockSparseAttention(12, 4, layout if lowered else patterns, num_kv_heads=2).double()
    assert layer.k_proj.weight.shape == (6, 12)
    x = tokens(20)
    extras = {"segment_ids": torch.randint(2, (2, 20)), "bias": torch.randn(4, 20, 20).double()}
    q, k, v = (
        projection(x).unflatten(2, (-1, 3)).transpose(1, 2)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    heads = dense.attention(q, k, v, layout.to_dense_mask(), **extras)
    dense.assert_close(layer(x, **extras), layer.out_proj(heads.transpose(1, 2).flatten(2)))


def test_a_decoding_step_equals_its_row_of_the_full_pass():
    layer, x = BlockSparseAttention(12, 3, P.sliding_window(5)).double(), tokens(20)
    dense.assert_close(layer(x[:, 19:], x[:, 12:], q_offset=19, k_offset=12), layer(x)[:, 19:])
    with pytest.raises(ValueError, match="q_offset=19"):
        layer(x[:, 19:], x)


def test_dropout_acts_only_in_training():
    module, x = stock(dropout=0.5).eval(), tokens(9)
    layer = BlockSparseAttention.from_dense(module, P.full())
    dense.assert_close(layer(x), module(x, x, x)[0])
    assert not torch.allclose(layer.train()(x), layer.eval()(x))


def test_its_projections_can_be_made_sparse():
    layer, x = BlockSparseAttention(12, 3, WINDOW).double(), tokens(9)
    assert ps.sparsify(layer, 4, 0.5).converted == ["q_proj", "k_proj", "v_proj", "out_proj"]
    dense.assert_close(layer(x), ps.densify(layer)(x))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: BlockSparseAttention(12, 5, WINDOW), ValueError, "num_heads must divide"),
        (lambda: BlockSparseAttention(12, 3, WINDOW, num_kv_heads=2), ValueError, "num_kv_heads"),
        (lambda: BlockSparseAttention(12, 3, WINDOW, dropout=2), ValueError, "dropout"),
        (lambda: BlockSparseAttention(12, 3, [WINDOW]), ValueError, "each of 3 heads"),
        (lambda: BlockSparseAttention(12, 3, torch.ones(4, 4)), TypeError, "pattern must be"),
        (lambda: BlockSparseAttention(12, 3, WINDOW)(torch.ones(4, 12)), ValueError, "query"),
        (lambda: BlockSparseAttention(12, 3, WINDOW, kdim=4)(tokens(3)), ValueError, "key must"),
        (lambda: BlockSparseAttention.from_dense(nn.ReLU(), WINDOW), TypeError, "got ReLU"),
        (
            lambda: BlockSparseAttention.from_dense(stock(add_bias_kv=True), WINDOW),
            ValueError,
            "add_bias_kv",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
