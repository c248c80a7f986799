import collections
import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py.pruning import GradualPruner, RigL, prune

from support import dense

OPTIMIZERS = {
    "Adam": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, centered=True),
}


def sparse_mlp(density=1.0):
    model = nn.Sequential(nn.Linear(40, 38, bias=False), nn.ReLU(inplace=True), nn.Linear(38, 20))
    ps.sparsify(model, 4, density)
    return model


def train_step(model, optimizer, seed=None):
    optimizer.zero_grad()
    x = torch.randn(16, 40, generator=seed and torch.Generator().manual_seed(seed))
    loss = (model(x) - x[:, :20]).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def as_matrices(layer, optimizer):
    """The weight, its gradient and the optimizer's state for it."""
    state = [value for value in optimizer.state[layer.weight].values() if torch.is_tensor(value)]
    tensors = [layer.weight.detach(), layer.weight.grad, *(x for x in state if x.dim())]
    assert len(tensors) > 2
    return dense.to_matrices(torch.stack(tensors), layer.layout)


def block_norms(matrix):
    padded = nn.functional.pad(matrix, (0, -matrix.shape[1] % 4, 0, -matrix.shape[0] % 4))
    return padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).square().sum((1, 3))


def strongest(norms, count):
    return dense.strongest(norms, count).view(norms.shape)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pruning_keeps_the_strongest_blocks_with_their_state(name):
    model = sparse_mlp()
    layer, weight, optimizer = model[0], model[0].weight, OPTIMIZERS[name](model.parameters())
    for density, blocks in (0.5, 50), (0.07, 7):
        losses = [train_step(model, optimizer) for _ in range(3)]  # their graphs are still alive
        before = as_matrices(layer, optimizer)
        assert prune(model, optimizer, density)
        assert layer.weight is weight and all(loss.isfinite() for loss in losses)
        assert torch.equal(layer.layout.to_block_mask(), strongest(block_norms(before[0]), blocks))
        assert torch.equal(as_matrices(layer, optimizer), before * layer.layout.to_dense_mask())
    assert not prune(model, optimizer, 0.5)


def torchs_adafactor(parameters):
    if not hasattr(torch.optim, "Adafactor"):
        pytest.skip("Adafactor came with torch 2.5")
    return torch.optim.Adafactor(parameters)


def transformers_adafactor(parameters):
    return pytest.importorskip("transformers").Adafactor(parameters, beta1=0.9)


@pytest.mark.parametrize("make", [torchs_adafactor, transformers_adafactor])
def test_factored_state_follows_too(make):
    model = sparse_mlp()
    optimizer = make(model.parameters())
    train_step(model, optimizer)
    state = optimizer.state[model[0].weight]
    before = {key: x for key, x in state.items() if torch.is_tensor(x) and x.dim()}
    prune(model, optimizer, 0.5)
    kept = model[0].layout.to_block_mask().flatten()
    assert len(before) >= 2 and all(torch.equal(state[key], before[key][kept]) for key in before)
    assert train_step(model, optimizer).isfinite() and model[0].weight.isfinite().all()


def test_nested_state_follows_and_state_for_all_blocks_stays():
    model, Pair = sparse_mlp(), collections.namedtuple("Pair", "first second")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    shared = {"count": torch.ones(1), "rows": torch.rand(1, 4, 1), "none": None}

    def state_of(x):
        return {"history": [x, {"pair": Pair(x[:, 0], (x[:, 0, 0], 3))}], **shared}

    optimizer.state[model[0].weight] = state_of(model[0].weight.detach().clone())
    prune(model, optimizer, 0.5)
    state = optimizer.state[model[0].weight]
    torch.testing.assert_close(state, state_of(model[0].weight.detach()))
    assert isinstance(state["history"][1]["pair"], Pair)


@pytest.mark.parametrize("shares_state", [False, True])
def test_the_state_of_a_wrapped_optimizer_follows(shares_state):
    model = sparse_mlp()
    inner, wrapper = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    wrapper.inner, inner.outer = inner, wrapper
    if shares_state:
        wrapper.state = inner.state
    train_step(model, inner)
    before = as_matrices(model[0], inner)
    prune(model, wrapper, 0.5)
    assert torch.equal(as_matrices(model[0], inner), before * model[0].layout.to_dense_mask())


@pytest.mark.parametrize(
    "kind, option, key",
    [
        (torch.optim.Rprop, "lr", "step_size"),
        (torch.optim.Adagrad, "initial_accumulator_value", "sum"),
    ],
)
def test_grown_blocks_start_with_the_optimizers_own_initial_state(kind, option, key):
    model = sparse_mlp(0.5)
    optimizer, weight = kind(model.parameters(), **{option: 0.03}), model[0].weight
    rigl = RigL(model, optimizer, end=100, every=1)
    train_step(model, optimizer)
    assert rigl.step()
    state = optimizer.state[weight][key][~weight.flatten(1).any(1)]
    assert state.numel() and (state == 0.03).all()


def swap_blocks(layer):
    rigl = RigL(layer, None, end=100, every=1)
    plainly(layer, torch.randn(3, 40))
    assert rigl.step()


CHANGES = {
    "prune": lambda layer: prune(layer, None, 0.25),
    "swap": swap_blocks,
    "load": lambda layer: layer.load_state_dict(sparse_mlp(0.5)[0].state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    "backend, trains",
    [("cpu", "weight"), ("cpu", "input"), ("cpu", "both"), ("portable", "weight")],
)
def test_a_change_of_layout_between_forward_and_backward_is_named(change, backend, trains):
    layer, x = sparse_mlp(0.5)[0], torch.randn(3, 40, requires_grad=trains != "weight")
    with ps.use_backend(backend):
        loss = layer.requires_grad_(trains != "input")(x).sum()
    change(layer.requires_grad_())
    layer.zero_grad()
    with pytest.raises(RuntimeError, match=r"layout.*after backward"):
        loss.backward()
    assert layer.weight.grad is None

    reference = layer.to_dense()
    for each in layer, reference:
        plainly(each, x)
    grad = dense.to_matrices(layer.weight.grad, layer.layout)
    torch.testing.assert_close(grad, reference.weight.grad * layer.layout.to_dense_mask())


def test_loading_the_same_layout_mid_step_is_no_change_of_layout():
    layer = sparse_mlp(0.5)[0]
    loss = layer(torch.randn(3, 40)).sum()
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    loss.backward()
    assert layer.weight.grad.any()


def test_kept_blocks_keep_their_masks_and_masked_slots_do_not_count():
    band = ps.Layout.from_pattern(P.band(1, 1), (12, 12), 4)
    layer = ps.nn.BlockSparseLinear(12, 12, band)
    layer.weight.data = torch.where(dense.kept_slots(band), 1.0, 100.0)
    prune(layer, None, 1 / 3)
    assert layer.layout == ps.Layout.from_pattern(P.band(1, 1) & P.block_diagonal(4), (12, 12), 4)


def test_pruning_needs_no_dense_matrix():
    size = 2**20
    layer = ps.nn.BlockSparseLinear(
        size, size, ps.Layout.from_indices([0, 9], [5, 7], (size, size))
    )
    assert prune(layer, None, 1 / size**2) and layer.layout.num_blocks == 1


def test_gradual_pruning_follows_the_cubic_schedule():
    model = sparse_mlp(0.8)
    optimizer = torch.optim.Adam(model.parameters())
    pruner = GradualPruner(model, optimizer, 0.1, start=2, end=12, every=3, include="0")
    changes = {}
    for step in range(1, 18):
        train_step(model, optimizer)
        if pruner.step():
            changes[step] = model[0].layout.num_blocks
    assert changes == {n: math.ceil(10 + 70 * (1 - (n - 2) / 10) ** 3) for n in (5, 8, 11, 12)}
    assert model[2].layout.num_blocks == 40


def plainly(model, x):
    model(x).square().sum().backward()


def accumulated(model, x):
    for part in x.chunk(2):
        plainly(model, part)


def recomputed(model, x):
    plainly(lambda x: checkpoint(model, x, use_reentrant=False), x)


def recomputed_reentrantly(model, x):
    plainly(lambda x: checkpoint(model, x, use_reentrant=True), x.clone().requires_grad_())


@pytest.mark.parametrize("backward", [plainly, accumulated, recomputed, recomputed_reentrantly])
def test_rigl_swaps_the_weakest_blocks_for_those_of_largest_dense_gradient(backward):
    model, x = sparse_mlp(0.2), torch.randn(16, 40)
    layer, optimizer = model[0], torch.optim.Adam(model.parameters())
    rigl = RigL(model, optimizer, 0.4, end=9, every=3)
    for _ in range(2):
        train_step(model, optimizer)
        assert not rigl.step()
    reference = ps.densify(copy.deepcopy(model))
    plainly(reference, x)
    optimizer.zero_grad()
    backward(model, x)
    optimizer.step()
    before, stored = as_matrices(layer, optimizer), layer.layout.to_block_mask()
    torch.testing.assert_close(before[1], reference[0].weight.grad * layer.layout.to_dense_mask())

    assert rigl.step()
    swaps = 6  # of 20 blocks: 0.4 * (1 + cos(pi * 3 / 9)) / 2
    kept = strongest(block_norms(before[0]), 20 - swaps)
    absent = block_norms(reference[0].weight.grad) * ~stored
    grown = absent >= absent.flatten().topk(swaps).values[-1]
    assert torch.equal(layer.layout.to_block_mask(), kept | grown)
    assert torch.equal(as_matrices(layer, optimizer), before * layer.layout.to_dense_mask())


def test_rigl_finds_the_blocks_that_the_task_needs_under_autocast():
    needed = torch.eye(4, dtype=torch.bool)
    layer = ps.nn.BlockSparseLinear(16, 16, ps.Layout.from_block_mask(needed.flip(0), 4))
    optimizer = torch.optim.SGD(layer.parameters(), lr=2)
    rigl = RigL(layer, optimizer, 0.5, end=60, every=10)
    for _ in range(100):
        x = torch.randn(64, 16)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = (layer(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        rigl.step()
    assert torch.equal(layer.layout.to_block_mask(), needed) and loss < 1e-3


def test_rigl_leaves_layers_that_are_full_frozen_unused_or_overflowed():
    model = nn.ModuleList(sparse_mlp(density)[0] for density in (1.0, 0.5, 0.5, 0.5))
    model[1].requires_grad_(False)
    rigl, x = RigL(model, None, end=9, every=1), torch.randn(3, 40)
    (model[0](x) + model[1](x) + model[3](x) * math.inf).sum().backward()
    assert not rigl.step()
    with pytest.raises(RuntimeError, match="no layer has had a gradient"):
        rigl.step()


def test_a_copy_made_while_rigl_records_saves_no_dense_matrix():
    def size(model):
        file = io.BytesIO()
        torch.save(model, file)
        return len(file.getvalue())

    model = sparse_mlp(0.1)
    before = size(model)
    rigl = RigL(model, None, end=9, every=1)
    plainly(model, torch.randn(3, 40))
    assert size(model) == before and rigl.step()


def test_an_abandoned_rigl_stops_recording_and_its_successor_or_copy_does_not():
    model = sparse_mlp(0.1)
    rigl = RigL(model, None, end=9, every=1)
    rigl = RigL(model, None, end=9, every=1)
    for own, schedule in copy.deepcopy((model, rigl)), (model, rigl):
        plainly(own, torch.randn(3, 40))
        assert schedule.step()
    del rigl, schedule
    assert not model.requires_grad_(False)(torch.randn(3, 40)).requires_grad


@pytest.mark.parametrize("kind", [GradualPruner, RigL])
def test_a_resumed_run_equals_an_unbroken_one(kind):
    def start(model):
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, kind(model, optimizer, 0.3, end=10, every=2)

    def run(model, optimizer, schedule, steps):
        for step in steps:
            train_step(model, optimizer, seed=step)
            schedule.step()

    first, file = start(sparse_mlp(0.7)), io.BytesIO()
    run(*first, range(1, 4))
    torch.save([part.state_dict() for part in first], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = start(sparse_mlp())
    for part, state in zip(second, states):
        part.load_state_dict(state)
    run(*first, range(4, 9))
    run(*second, range(4, 9))
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="layers compile whole only on current torch")
@pytest.mark.parametrize("kind", [GradualPruner, RigL])
def test_a_compiled_model_is_pruned_as_an_eager_one(kind):
    torch.compiler.reset()
    eager = sparse_mlp(0.7)[0]
    layer = copy.deepcopy(eager)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for model in eager, compiled:
        optimizer = torch.optim.Adam(model.parameters())
        schedule = kind(model, optimizer, 0.3, end=5, every=2)
        for x in torch.randn(6, 8, 40, generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            plainly(model, x)
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())


def test_state_that_cannot_follow_is_refused_before_any_layer_changes():
    model = sparse_mlp()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model[2].weight]["flat"] = torch.zeros(7)
    with pytest.raises(ValueError, match="'flat' for layer '2'"):
        prune(model, optimizer, 0.5)
    assert model[0].layout.density == 1


def tied(model):
    model[2].weight = model[0].weight
    return model


def computed(model):
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    return model


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda model: prune(ps.densify(model), None, 0.5), ValueError, "sparsify"),
        (lambda model: prune(model, None, 2), ValueError, "density"),
        (lambda model: prune(model, 0.5, 0.5), TypeError, "optimizer must be"),
        (lambda model: prune(model, None, 0.5, include="1"), ValueError, "glob '1'"),
        (lambda model: prune(computed(model), None, 0.5), ValueError, "weight is computed"),
        (lambda model: prune(tied(model), None, 0.5), ValueError, "tied to 2.weight"),
        (lambda model: RigL(model, torch.optim.LBFGS(model.parameters()), end=9), TypeError, "LBF"),
        (
            lambda model: RigL(model, torch.optim.Adam(sparse_mlp().parameters()), end=9),
            ValueError,
            "make the optimizer after sparsify",
        ),
        (lambda model: RigL(model, None, 1.5, end=9), ValueError, "fraction"),
        (lambda model: RigL(model, None, end=9, every=0), ValueError, "every"),
        (lambda model: RigL(model, None, end=9).load_state_dict({}), ValueError, "from a RigL"),
        (lambda model: GradualPruner(model, None, 0.5, start=5, end=5), ValueError, "end"),
        (
            lambda model: GradualPruner(model, None, 0.5, end=5).load_state_dict({"steps": 1}),
            ValueError,
            "GradualPruner of 2 layers",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(sparse_mlp())
