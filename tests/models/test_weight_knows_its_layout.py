"""A weight is never read on another layout than its own: the result is right, or an error."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps

X = torch.randn(3, 16, generator=torch.Generator().manual_seed(1))
OTHER_LAYOUT = "another layout"


def linear(shift=0):
    mask = torch.eye(4).roll(shift, 1)
    return ps.nn.BlockSparseLinear(16, 16, ps.Layout.from_block_mask(mask, 4))


def saved(layer):
    """As from a file: no living layer has these tensors."""
    return copy.deepcopy(layer.state_dict())


def copy_in_place(layer, state):
    for key, tensor in layer.state_dict().items():
        tensor.copy_(state[key])


def swap(layer, optimizer=None):
    rigl = ps.pruning.RigL(layer, optimizer, 0.5, end=100, every=1)
    with torch.enable_grad():
        layer(X).square().sum().backward()
    assert rigl.step()


CHANGES = {
    "swap": swap,
    "load": lambda layer: layer.load_state_dict(saved(linear(1))),
    "copy": lambda layer: copy_in_place(layer, saved(linear(1))),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@each_change
def test_a_tensor_that_is_kept_across_a_change_is_refused(change):
    layer = linear()
    old, sparse = layer.layout, ps.BlockSparseTensor(layer.weight, layer.layout)
    transposed, shallow = sparse.mT, copy.copy(sparse)
    snapshot, expected = pickle.loads(pickle.dumps(sparse)), sparse.to_dense()
    change(layer)
    for use in (
        lambda: sparse @ X.T,
        lambda: X @ transposed,
        lambda: functional.linear(X, weight=sparse),
        lambda: sparse.grad,
        lambda: sparse.to(torch.float64),
        lambda: copy.deepcopy(sparse),
        lambda: ps.BlockSparseTensor(layer.weight, old),
        shallow.to_dense,
    ):
        with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
            use()
    assert torch.equal(snapshot.to_dense(), expected)
    layer = None
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        sparse.to_dense()


def test_a_tensor_of_a_detached_weight_is_refused_only_if_its_memory_changes():
    layer = linear()
    sparse = ps.BlockSparseTensor(layer.weight.detach(), layer.layout)
    expected = sparse.to_dense()
    swap(layer)
    assert torch.equal(sparse.to_dense(), expected)
    sparse = ps.BlockSparseTensor(layer.weight.detach(), layer.layout)
    CHANGES["copy"](layer)
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        sparse.to_dense()


def test_a_tensor_of_a_weight_with_a_batch_dimension_is_refused_too():
    layer = linear()
    sparse = ps.BlockSparseTensor(layer.weight[None], layer.layout)
    CHANGES["copy"](layer)
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        sparse.to_dense()


def test_a_tensor_follows_a_weight_that_keeps_its_layout():
    layer = linear()
    sparse = ps.BlockSparseTensor(layer.weight, layer.layout)
    layer.double().load_state_dict(saved(linear()))
    torch.testing.assert_close(sparse.to_dense(), layer.to_dense().weight)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="our operators need torch 2.4")
def test_compiled_code_checks_a_kept_tensor_and_a_recomputed_layer():
    layer, x = linear(), X.clone().requires_grad_()
    sparse = ps.BlockSparseTensor(layer.weight, layer.layout)
    product = torch.compile(lambda: X @ sparse.mT, fullgraph=True, backend="eager")
    torch.testing.assert_close(product(), X @ sparse.to_dense().mT)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    loss = checkpoint(compiled, x, use_reentrant=True).sum()
    CHANGES["load"](layer)
    with pytest.raises(RuntimeError, match="layout changed"):
        loss.backward()
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        torch.compile(lambda: X @ sparse.mT, backend="eager")()


def test_another_view_of_a_weight_may_have_its_own_layout():
    layer, other = linear(), linear(1).layout
    view = layer.weight.detach().mT
    expected = ps.BlockSparseTensor(view.clone(), other).to_dense()
    assert torch.equal(ps.BlockSparseTensor(view, other).to_dense(), expected)


def tied():
    pair = nn.Sequential(linear(), linear())
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize("change", [swap, CHANGES["load"]])
@pytest.mark.parametrize("was_used", [False, True])
def test_a_layer_is_refused_once_its_tied_weight_has_another_layout(change, was_used):
    pair = tied()
    if was_used:
        pair(X)
    change(pair[0])
    with pytest.raises(RuntimeError, match="tied weight together"):
        pair[1](X)
    pair[1].load_state_dict(pair[0].state_dict())
    assert pair[1].weight is pair[0].weight and torch.equal(pair[1](X), pair[0](X))


def test_a_tied_weight_is_refused_after_the_layer_that_changed_it_is_gone():
    first, second = tied()
    second(X)
    swap(first)
    del first
    gc.collect()
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        second(X)


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, copy_in_place])
def test_tied_layers_that_load_together_stay_tied(load):
    pair, source = copy.deepcopy(tied()), nn.Sequential(*[linear(1)] * 2)
    load(pair, saved(source))
    assert pair[0].weight is pair[1].weight
    torch.testing.assert_close(pair.double()(X.double()).float(), source(X))


def test_a_tied_layer_follows_a_copy_into_the_other_layers_state_dict():
    pair, source = tied(), linear(1)
    pair(X)
    copy_in_place(pair[0], saved(source))
    assert torch.equal(pair[1].to_dense().weight, source.to_dense().weight)


def test_a_weight_is_refused_without_its_layout():
    layer, other = linear(), linear(1)
    for part in dict(other.named_parameters()), dict(other.named_buffers()):
        with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
            functional_call(layer, part, X)
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        torch.func.grad(lambda p: functional_call(layer, p, X).sum())(
            dict(other.named_parameters())
        )
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        layer.load_state_dict(dict(other.named_parameters()), strict=False)
    layer.weight = other.weight
    with pytest.raises(RuntimeError, match=OTHER_LAYOUT):
        layer(X)
    layer.layout, layer.bias = other.get_buffer("layout"), other.bias
    assert torch.equal(layer(X), other(X))


@pytest.mark.parametrize(
    "change", [*CHANGES.values(), lambda layer: ps.pruning.prune(layer, None, 0.125)]
)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_used_again", [False, True])
def test_checkpointing_across_a_change_is_refused(change, reentrant, is_used_again):
    if reentrant and torch.__version__ < "2.1" and is_used_again:
        pytest.skip("torch 2.0 does not tell when a graph was recorded")
    layer, x = linear(), X.clone().requires_grad_()
    early = checkpoint(layer, x, use_reentrant=reentrant).sum()
    change(layer)
    late = checkpoint(layer, x, use_reentrant=reentrant).sum() if is_used_again else None
    with pytest.raises(RuntimeError, match=r"layout changed|Recomputed values"):
        early.backward()
    x.grad = None
    (checkpoint(layer, x, use_reentrant=reentrant).sum() if late is None else late).backward()
    torch.testing.assert_close(x.grad, layer.to_dense().weight.sum(0).expand_as(x))


def test_checkpointing_in_another_thread_is_not_taken_for_an_earlier_pass():
    layer, x = linear(), X.clone().requires_grad_()
    for _ in range(3):  # so that this thread has recorded more nodes than the new one will
        layer(x)
    CHANGES["load"](layer)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: checkpoint(layer, x, use_reentrant=True).sum().backward()).result()
    torch.testing.assert_close(x.grad, layer.to_dense().weight.sum(0).expand_as(x))


def test_a_frozen_layer_is_refused_when_it_is_recomputed_on_another_layout():
    layer, x = linear().requires_grad_(False), X.clone().requires_grad_()
    loss = checkpoint(layer, x, use_reentrant=False).sum()
    CHANGES["load"](layer)
    with pytest.raises(RuntimeError, match="layout changed"):
        loss.backward()


@pytest.mark.parametrize("preload", [None, ["Sequential"], ["BlockSparseLinear"]])
def test_accelerate_offloads_a_state_with_other_layouts(preload):
    accelerate = pytest.importorskip("accelerate")
    model, source = (nn.Sequential(nn.Sequential(linear(n)), linear(2 * n)) for n in (0, 1))
    accelerate.cpu_offload(model, "cpu", False, saved(source), preload)
    for _ in range(2):
        torch.testing.assert_close(model(X), source(X))


def test_a_step_after_a_copy_applies_no_gradient_of_the_old_blocks():
    layer, source = linear(), linear(1)
    optimizer = torch.optim.SGD([layer.weight], lr=1)
    layer(X).sum().backward()
    copy_in_place(layer, saved(source))
    optimizer.step()
    assert torch.equal(layer(X), source(X))


def step(layer, optimizer):
    optimizer.zero_grad()
    layer(X).square().sum().backward()
    optimizer.step()


@each_change
def test_an_optimizers_state_is_refused_on_other_blocks_until_it_is_loaded(change):
    layer = linear()
    optimizer = torch.optim.Adam(layer.parameters())
    fresh = copy.deepcopy(optimizer.state_dict())
    step(layer, optimizer)
    change(layer)
    with pytest.raises(RuntimeError, match="state belongs to its old blocks"):
        step(layer, optimizer)
    optimizer.load_state_dict(fresh)
    step(layer, optimizer)
    swap(layer, optimizer)
    step(layer, optimizer)
    assert optimizer.state[layer.weight]["step"] == 2


def test_an_optimizers_state_is_refused_in_a_step_with_a_closure():
    layer = linear()
    optimizer = torch.optim.Adam(layer.parameters())
    step(layer, optimizer)
    CHANGES["load"](layer)
    with pytest.raises(RuntimeError, match="state belongs to its old blocks"):
        optimizer.step(lambda: layer(X).sum().backward())


@pytest.mark.skipif(torch.__version__ < "2.4", reason="compiled optimizers need a later torch")
def test_a_compiled_step_is_checked_too():
    layer = linear()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    layer(X).sum().backward()
    compiled()
    CHANGES["copy"](layer)
    with pytest.raises(RuntimeError, match="state belongs to its old blocks"):
        compiled()


def one_block(column):
    return ps.nn.BlockSparseLinear(16, 4, ps.Layout.from_block_mask(torch.eye(4)[[column]], 4))


@pytest.mark.parametrize("make", [lambda x: x, copy.deepcopy])
def test_a_layout_that_looks_like_rounding_is_refused_unless_the_layer_is_an_average(make):
    state, original = saved(one_block(2)), one_block(3)
    original.state_dict()
    gc.collect()
    layer = make(original)
    copy_in_place(layer, state)
    with pytest.raises(RuntimeError, match="could be a new one"):
        layer(X)
    layer.load_state_dict(state)
    assert layer.layout == one_block(2).layout


def loaded_copy(layer):
    twin = linear()
    twin.load_state_dict(layer.state_dict())
    return twin


def copy_of_a_copy(layer):
    return copy.deepcopy(copy.deepcopy(layer))


@torch.no_grad()
def lerp(average, layer):
    for mean, new in zip(average.parameters(), layer.parameters()):
        mean.lerp_(new, 0.5)


def lerp_data(average, layer):
    average.weight.data.lerp_(layer.weight.data, 0.5)


def rebind_data(average, layer):
    average.weight.data = (average.weight.data + layer.weight.data) / 2


def lerp_floats_and_copy_integers(average, layer):
    for mean, new in zip(average.state_dict().values(), layer.state_dict().values()):
        mean.lerp_(new, 0.5) if mean.is_floating_point() else mean.copy_(new)


@pytest.mark.parametrize("update", [lerp, lerp_data, rebind_data, lerp_floats_and_copy_integers])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, loaded_copy, copy_of_a_copy])
def test_an_average_across_a_swap_is_refused_until_it_is_loaded(update, duplicate):
    layer = linear()
    average = duplicate(layer)
    layer.reset_parameters()
    update(average, layer)
    before = average(X)
    swap(layer)
    assert torch.equal(average(X), before)
    update(average, layer)
    for use in lambda: average(X), average.state_dict:
        with pytest.raises(RuntimeError, match="after the last change of layout"):
            use()
    average.load_state_dict(layer.state_dict())
    update(average, layer)
    torch.testing.assert_close(average(X), layer(X))


def test_an_average_is_refused_if_only_its_last_block_is_mixed():
    def on(columns):
        layout = ps.Layout.from_block_mask(torch.eye(4)[columns], 4)
        return ps.nn.BlockSparseLinear(16, 32, layout)

    layer, state = on([0] * 8), saved(on([0] * 7 + [3]))
    average = copy.deepcopy(layer)
    state["weight"][:7] = layer.weight.detach()[:7]
    layer.load_state_dict(state)
    lerp(average, layer)
    with pytest.raises(RuntimeError, match="after the last change of layout"):
        average(X)


def test_a_copy_of_an_outdated_average_is_refused_too():
    layer = linear()
    average = copy.deepcopy(layer)
    swap(layer)
    average = copy.deepcopy(average)
    lerp(average, layer)
    with pytest.raises(RuntimeError, match="after the last change of layout"):
        average(X)


def test_an_average_of_a_trained_copy_ignores_where_that_came_from():
    base = linear()
    layer = copy.deepcopy(base)
    average = copy.deepcopy(layer)
    step(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    swap(base)
    expected = (average(X) + layer(X)) / 2
    lerp(average, layer)
    torch.testing.assert_close(average(X), expected)


def test_a_copy_that_is_no_average_may_change_after_its_original():
    layer, source = linear(), linear()
    trained, loaded, cast, synced, reset, called = (copy.deepcopy(layer) for _ in range(6))
    swap(layer)
    step(trained, torch.optim.SGD(trained.parameters(), lr=0.1))
    torch.testing.assert_close(trained(X), trained.to_dense()(X))
    loaded.load_state_dict(saved(source))
    assert torch.equal(loaded(X), source(X))
    assert torch.equal(functional_call(called, saved(source), X), source(X))
    torch.testing.assert_close(cast.bfloat16().float()(X), called(X), atol=0.05, rtol=0)
    reset.reset_parameters()
    assert not torch.equal(reset(X), called(X))
    copy_in_place(synced, layer.state_dict())
    expected = layer(X)
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert torch.equal(synced(X), expected)
