"""`from_dense` and `to_dense` carry over what a layer does, or refuse."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm

import popsparse_py as ps
from popsparse_py.nn import BlockSparseAttention, BlockSparseConv1x1, BlockSparseLinear

KINDS = {
    "linear": (BlockSparseLinear, nn.Linear, (8, 8)),
    "convolution": (BlockSparseConv1x1, nn.Conv1d, (8, 8, 1)),
}
each_kind = pytest.mark.parametrize("sparse, dense, sizes", KINDS.values(), ids=KINDS)
FULL = ps.patterns.full()


@each_kind
def test_hooks_are_copied_in_both_directions(sparse, dense, sizes):
    layer, x, calls = dense(*sizes), torch.randn(2, 8, 8, requires_grad=True), []
    layer.register_forward_pre_hook(lambda _, args, kw: ((args[0] + 1,), kw), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, out: out * 2)
    layer.register_full_backward_hook(lambda module, *_: calls.append(module))
    prune.l1_unstructured(layer, "bias", 0.5)
    first = sparse.from_dense(layer, 4)
    copies = [first, first.to_dense()]
    for each in copies:
        torch.testing.assert_close(each(x), layer(x))
        each(x).sum().backward()
    assert calls == copies


@each_kind
def test_a_forward_of_its_own_is_refused(sparse, dense, sizes):
    def doubling(base):
        return type("Own", (base,), {"forward": lambda self, x: 2 * base.forward(self, x)})

    with pytest.raises(TypeError, match="forward of its own"):
        sparse.from_dense(doubling(dense)(*sizes), 4)
    with pytest.raises(TypeError, match="forward of its own"):
        doubling(sparse).from_dense(dense(*sizes), 4).to_dense()


def test_a_weight_that_a_hook_computes_is_copied_as_the_next_call_would_see_it():
    layer, x = spectral_norm(nn.Linear(8, 8)).eval(), torch.randn(3, 8)
    with torch.no_grad():
        sparse = BlockSparseLinear.from_dense(layer, 4)
    torch.testing.assert_close(sparse(x), layer(x))
    assert sparse.weight.requires_grad


def test_a_frozen_weight_stays_frozen_beside_a_child_that_trains():
    layer = nn.Linear(8, 8).requires_grad_(False)
    layer.norm = nn.LayerNorm(8)
    assert not BlockSparseLinear.from_dense(layer, 4).weight.requires_grad


def test_attention_refuses_what_it_would_drop():
    with pytest.raises(ValueError, match=r"set module\.batch_first"):
        BlockSparseAttention.from_dense(nn.MultiheadAttention(16, 2), FULL)
    own = type("Own", (nn.MultiheadAttention,), {"forward": lambda self, x: x})
    with pytest.raises(TypeError, match="forward of its own"):
        BlockSparseAttention.from_dense(own(16, 2, batch_first=True), FULL)
    module = nn.MultiheadAttention(16, 2, batch_first=True)
    module.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has hooks"):
        BlockSparseAttention.from_dense(module, FULL)


def test_attention_copies_masked_and_frozen_parameters():
    module, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 5, 16)
    prune.l1_unstructured(module, "in_proj_weight", 0.5)
    module.in_proj_weight_orig.data.mul_(2)
    module.in_proj_bias.requires_grad_(False)
    with torch.no_grad():
        layer = BlockSparseAttention.from_dense(module, FULL)
    torch.testing.assert_close(layer(x), module(x, x, x)[0])
    assert layer.k_proj.weight.requires_grad and not layer.k_proj.bias.requires_grad
