"""Whole models through PopTorch: the stand-in, and the real one where it is installed."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense, properties
from support.problems import for_random_problems

EXAMPLES = Path(__file__).parents[2] / "examples"


class TwoLayers(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        pattern = P.causal() & (P.sliding_window(5) | P.global_tokens(1))
        layout = ps.Layout.from_pattern(P.band(5, 3), (12, 16), 4)
        self.attention = ps.nn.BlockSparseAttention(16, 4, pattern, num_kv_heads=2)
        self.linear = ps.nn.BlockSparseLinear(16, 12, layout)
        self.loss = loss

    def forward(self, x, key_mask, wanted):
        out = self.linear(torch.relu(x + self.attention(x, key_mask=key_mask)))
        return self.loss((out - wanted) ** 2)


def batch():
    key_mask = torch.arange(70) < torch.tensor([[70], [41]])
    return torch.randn(2, 70, 16), key_mask, torch.randn(2, 70, 12)


def test_training_matches_the_cpu(target):
    on_cpu, inputs = TwoLayers(torch.mean), batch()
    on_ipu, start = copy.deepcopy(on_cpu), copy.deepcopy(on_cpu)
    optimizer, expected = torch.optim.SGD(on_cpu.parameters(), lr=0.5), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = on_cpu(*inputs)
        loss.backward()
        optimizer.step()
        expected.append(loss.detach())

    with target.poptorch() as poptorch:
        on_ipu.loss = lambda errors: poptorch.identity_loss(errors, reduction="mean")
    with target.compiled(on_ipu, poptorch.optim.SGD(on_ipu.parameters(), lr=0.5)) as step:
        losses = [step(*inputs).clone() for _ in range(5)]

    dense.assert_close(torch.stack(losses), torch.stack(expected))
    assert losses[-1] < losses[0]
    for (name, ours), theirs in zip(on_ipu.named_parameters(), on_cpu.parameters()):
        dense.assert_close(ours.detach(), theirs.detach(), what=name)
    assert not torch.allclose(on_ipu.linear.weight, start.linear.weight)
    assert not torch.allclose(on_ipu.attention.k_proj.weight, start.attention.k_proj.weight)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_inference_matches_the_cpu(target, grad_mode):
    model, inputs = TwoLayers(torch.sqrt).eval(), batch()
    expected = model(*inputs).detach()
    with grad_mode(), target.compiled(model) as compiled:
        dense.assert_close(compiled(*inputs), expected)


@pytest.mark.parametrize("options", [{}, {"stride": (2, 1), "padding": 1}])
def test_a_convolution_infers_and_trains_as_on_the_cpu(target, options):
    class Convolved(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.loss = nn.Conv2d(8, 12, 1, **options), torch.mean

        def forward(self, x):
            return self.loss(self.convolution(x) ** 2)

    on_cpu, x = Convolved(), torch.randn(2, 8, 5, 3)
    ps.sparsify(on_cpu, 4, 0.5, convolutions=True)
    on_ipu = copy.deepcopy(on_cpu)
    with target.compiled(copy.deepcopy(on_cpu.convolution).eval()) as compiled:
        dense.assert_close(compiled(x), on_cpu.convolution(x).detach())

    on_cpu(x).backward()
    torch.optim.SGD(on_cpu.parameters(), lr=0.5).step()
    with target.poptorch() as poptorch:
        on_ipu.loss = lambda errors: poptorch.identity_loss(errors, reduction="mean")
    with target.compiled(on_ipu, poptorch.optim.SGD(on_ipu.parameters(), lr=0.5)) as step:
        step(x)
    for ours, theirs in zip(on_ipu.parameters(), on_cpu.parameters()):
        dense.assert_close(ours.detach(), theirs.detach())


def test_the_ipu_back_end_is_chosen_only_while_tracing(target):
    chosen = []

    def record(x):
        chosen.append(ps.backend_for(x))
        return x + 1

    target.run(record, [torch.ones(2)])
    with target.poptorch():
        assert (chosen[0], ps.backend_for(torch.ones(2))) == ("ipu", "cpu")


def test_naming_the_back_end_outside_a_trace_raises_rather_than_giving_zeros():
    x = torch.randn(1, 1, 4, 4)
    with ps.use_backend("ipu"), pytest.raises(RuntimeError, match="inferenceModel"):
        ps.attention(x, x, x, P.causal())


@pytest.mark.parametrize(
    "pattern",
    [
        P.bigbird(75, 8, seed=5),
        P.documents([30, 45]) & P.strided(3),
        P.neighborhood_2d(5, 15, 3),
        P.from_function(lambda i, j: (i * j) % 7 < 3),
    ],
    ids=["bigbird", "documents", "neighborhood", "function"],
)
def test_a_pattern_first_lowered_in_a_trace_serves_later_traces_and_the_cpu(target, pattern):
    def attend(x):
        return ps.attention(x, x, x, pattern, bias=x[..., :1])

    x = torch.randn(1, 2, 75, 4)
    results = [target.run(attend, [x])[0] for _ in range(2)]
    with ps.use_backend("portable"):
        results.append(attend(x))
    kept = ps.Layout.from_pattern(pattern, (75, 75), 8).to_dense_mask()
    for result in results:
        dense.assert_close(result, dense.attention(*[x.double()] * 3, kept))


def test_a_tensor_can_be_built_from_coordinates_in_a_trace(target):
    rows, cols = [0, 4, 4, 2], [1, 3, 3, 0]
    places = torch.tensor(rows), torch.tensor(cols)
    dense.assert_matches(
        target,
        lambda x: ps.BlockSparseTensor.from_coo(rows, cols, x, (5, 4), 2).to_dense(),
        lambda x: x.new_zeros(5, 4).index_put(places, x, accumulate=True),
        [torch.randn(4)],
    )


@pytest.mark.parametrize(
    "operation",
    [
        lambda sparse: sparse.to_dense(),
        lambda sparse: sparse.softmax().to_dense(),
        lambda sparse: sparse @ torch.ones(6, 6, device=sparse.device),
    ],
    ids=["mask", "softmax", "product"],
)
def test_an_operation_on_constants_alone_is_not_folded_to_zeros(target, operation):
    layout = ps.Layout.from_pattern(P.causal(), (6, 6), 2)
    sparse = ps.BlockSparseTensor(torch.randn(layout.num_blocks, 2, 2), layout)
    dense.assert_matches(
        target,
        lambda x: x * operation(sparse.to(x.device)),
        lambda x: x * operation(sparse),
        [torch.randn(6, 6)],
    )


def test_half_attention_takes_a_bias_beyond_its_range(target):
    x, bias = torch.randn(1, 2, 20, 8).half(), torch.zeros(20, 20)
    bias[3] = bias[4, 1:] = torch.finfo(torch.float32).min
    out, _ = target.run(lambda x, bias: ps.attention(x, x, x, P.full(), bias=bias), [x], bias=bias)
    dense.assert_close(out, dense.attention(*[x.double()] * 3, torch.tensor(True), bias=bias), 4)


def test_float32_holds_the_infinities_of_a_half_model(target):
    x, kept = torch.randn(1, 2, 20, 20).half(), torch.rand(20, 20) < 0.5
    layout = ps.Layout.from_pattern(P.full(), (20, 20), 8)

    def both(x, bias):
        scores = ps.BlockSparseTensor.from_dense(x.float() + bias, layout)
        return ps.attention(x, x, x, layout, bias=bias) + scores.softmax().to_dense().half()

    out, _ = target.run(both, [x], bias=kept.float().log())
    dense.assert_close(
        out, dense.attention(*[x.double()] * 3, kept) + dense.softmax(x.double(), kept), 4
    )


@pytest.mark.parametrize("settings", [{}, {"score": "bound", "shared": True}])
def test_a_layer_with_a_rule_matches_the_cpu_for_new_data(target, settings):
    rule = ps.TopK(20, block=(1, 4), local=3, first=2, **settings)
    layer = ps.nn.BlockSparseAttention(16, 4, P.causal(), num_kv_heads=2, select=rule).eval()
    batches = torch.randn(2, 2, 50, 16)
    expected = [layer(x).detach() for x in batches]
    with target.compiled(layer) as compiled:
        for x, wanted in zip(batches, expected):
            dense.assert_close(compiled(x.clone()), wanted)


def test_indices_are_an_input_of_the_compiled_model(target):
    class Selecting(nn.Module):
        def forward(self, x, indices):
            return ps.attention(x, x, x, P.causal(), select=ps.Selection(indices, (2, 4)))

    x = torch.randn(1, 2, 30, 8)
    with target.compiled(Selecting()) as compiled:
        for _ in range(2):
            indices = torch.randint(-1, 10, (1, 2, 15, 3), dtype=torch.int32)
            dense.assert_close(compiled(x, indices), Selecting()(x, indices))


@pytest.mark.parametrize("check", properties.ALL)
def test_the_portable_back_end_runs_under_poptorch(target, check):
    portable = copy.copy(target)
    portable.backend, portable.examples = "portable", min(target.examples, 10)
    for_random_problems(portable, check)


@pytest.mark.parametrize("max_bytes", [1, 20_000])
@pytest.mark.parametrize("check", properties.ALL)
def test_a_memory_bound_changes_no_result(target, check, max_bytes):
    few = copy.copy(target)
    few.examples, few.largest = 4, 20
    with ps.ipu.limit_temporary_memory(max_bytes):
        for_random_problems(few, check)


@pytest.mark.parametrize(
    "name, arguments, last_words",
    [
        ("ipu_inference", [], "largest difference from the CPU"),
        ("ipu_training", ["--steps", "2"], "step 2: loss"),
        ("ipu_benchmark", ["--lengths", "128", "--heads", "1", "--rounds", "1"], " ms"),
    ],
)
def test_examples_run(target, name, arguments, last_words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--ipu-model", *arguments])
    with target.poptorch():
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert last_words in capsys.readouterr().out.splitlines()[-1]


# A layer as the top module, whose every parameter PopTorch passes by position

DIAGONAL = torch.eye(4, dtype=torch.bool)


def linear(stored=DIAGONAL):
    return ps.nn.BlockSparseLinear(16, 16, ps.Layout.from_block_mask(stored, 4))


def attention():
    return ps.nn.BlockSparseAttention(16, 4, P.sliding_window(3))


@pytest.mark.parametrize(
    "make, keywords",
    [
        (linear, {}),
        (attention, {}),
        (attention, {"key_mask": torch.arange(9).repeat(2, 1) < 7, "q_offset": 2}),
    ],
)
def test_a_layer_is_the_top_module(target, make, keywords):
    layer = make().eval()
    with target.compiled(layer) as compiled:
        for x in torch.randn(2, 2, 9, 16):
            dense.assert_close(compiled(x, **keywords), layer(x, **keywords))


class Sliced(nn.Module):
    """PopTorch takes no empty input."""

    def __init__(self, layer, *indices):
        super().__init__()
        self.layer, self.indices = layer, indices

    def forward(self, x):
        return self.layer(*[x[index] for index in self.indices])


@pytest.mark.parametrize("index", [slice(0), (slice(None), slice(0))], ids=["batch", "length"])
@pytest.mark.parametrize("make", [linear, attention])
def test_a_layer_refuses_an_empty_input(target, make, index):
    refusal = pytest.raises(ValueError, match="of 0 cannot run under PopTorch")
    with target.compiled(Sliced(make(), index)) as compiled, refusal:
        compiled(torch.randn(2, 9, 16))


def test_an_attention_layer_takes_no_keys(target):
    layer = ps.nn.BlockSparseAttention(16, 4, P.full())
    with target.compiled(Sliced(layer, slice(None), (slice(None), slice(0)))) as compiled:
        dense.assert_close(compiled(torch.randn(2, 9, 16)), layer.out_proj.bias.expand(2, 9, 16))


# Layouts under an executor

TOKENS = torch.linspace(-2, 3, 48).sin().view(3, 16)
OTHERS = {"moved": DIAGONAL.flip(0), "grown": torch.ones(4, 4, dtype=torch.bool).tril()}


class WithLoss:
    def forward(self, x):
        out = super().forward(x)
        if not self.training or "poptorch" not in sys.modules:
            return out
        return out, sys.modules["poptorch"].identity_loss(out**2, reduction="mean")


class Top(WithLoss, ps.nn.BlockSparseLinear):
    pass


class Nested(WithLoss, nn.Sequential):
    pass


def top(stored=DIAGONAL):
    return Top(16, 16, ps.Layout.from_block_mask(stored, 4))


def nested(stored=DIAGONAL):
    """A dense layer loads first, and a second sparse one last."""
    return Nested(nn.Linear(16, 16), linear(stored), linear(stored))


def wrap(poptorch, model, trains):
    options = poptorch.Options().useIpuModel(True)
    if not trains:
        return poptorch.inferenceModel(model.eval(), options)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.5)
    return poptorch.trainingModel(model.train(), options, optimizer)


def on_cpu(model):
    return copy.deepcopy(model).eval()(TOKENS).detach()


def run(executor):
    result = executor(TOKENS)
    return result[0] if isinstance(result, tuple) else result


@pytest.fixture
def poptorch(target):
    with target.poptorch() as module:
        yield module


every_executor = pytest.mark.parametrize(
    "make, trains", [(top, False), (top, True), (nested, False), (nested, True)]
)


def destroys_the_executable():
    return pytest.warns(UserWarning, match="executable was destroyed: wrap the model again")


def assert_goes_on(poptorch, executor, model, trains, expected):
    """After a change of layout, on the CPU, in the old executor and in a new one."""
    dense.assert_close(on_cpu(model), expected)
    if trains:
        with pytest.raises(RuntimeError, match="wrap the model again"):
            run(executor)
    else:
        dense.assert_close(run(executor), expected)
    dense.assert_close(run(wrap(poptorch, model, trains)), expected)


@every_executor
def test_loading_the_same_layout_keeps_the_executable(poptorch, make, trains):
    model, other = make(), make()
    executor = wrap(poptorch, model, trains)
    run(executor)
    executor.load_state_dict(other.state_dict())
    assert executor.isCompiled()
    dense.assert_close(run(executor), on_cpu(other))


@every_executor
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("through_executor", [True, False])
def test_loading_another_layout(poptorch, make, trains, name, through_executor):
    model, other = make(), make(OTHERS[name])
    executor = wrap(poptorch, model, trains)
    run(executor)
    with destroys_the_executable():
        (executor if through_executor else model).load_state_dict(other.state_dict())
    assert_goes_on(poptorch, executor, model, trains, on_cpu(other))


@every_executor
@pytest.mark.filterwarnings("error:a layout")
def test_loading_another_layout_before_the_first_call(poptorch, make, trains):
    model, other = make(), make(OTHERS["grown"])
    executor = wrap(poptorch, model, trains)
    executor.load_state_dict(other.state_dict())
    dense.assert_close(run(executor), on_cpu(other))


@every_executor
def test_pruning_ranks_and_keeps_the_weights_of_the_device(poptorch, make, trains):
    model = make(OTHERS["grown"])
    twin = copy.deepcopy(model).eval()
    pruner = ps.pruning.GradualPruner(model, None, 0.3, end=1)  # it holds the layers themselves
    executor = wrap(poptorch, model, trains)
    for _ in range(2):
        run(executor)
        if trains:
            twin.zero_grad()
            twin(TOKENS).square().mean().backward()
            torch.optim.SGD(twin.parameters(), lr=0.5).step()
    with destroys_the_executable():
        pruner.step()
    ps.pruning.prune(twin, None, 0.3)
    assert_goes_on(poptorch, executor, model, trains, on_cpu(twin))


def test_every_executor_of_a_model_is_destroyed(poptorch):
    model = nested(OTHERS["grown"])
    executors = [wrap(poptorch, model, trains) for trains in (False, True)]
    for executor in executors:
        run(executor)
    with destroys_the_executable():
        ps.pruning.prune(model, None, 0.3)
    assert not any(executor.isCompiled() for executor in executors)


def test_rigl_on_the_cpu_is_evaluated_by_an_executor(poptorch):
    model = nested().eval()
    rigl, executor = ps.pruning.RigL(model, None, 1.0, end=9, every=1), wrap(poptorch, model, False)
    dense.assert_close(run(executor), on_cpu(model))
    model(TOKENS).square().sum().backward()
    with destroys_the_executable():
        assert rigl.step()
    model.zero_grad()
    dense.assert_close(run(executor), on_cpu(model))


def write_in_place(model, state):
    for key, entry in model.state_dict().items():
        entry.copy_(state[key])


def assign_the_layouts(model, state):
    """As the loaders do that set each tensor by its name."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(state[name])
    for name in [name for name, _ in model.named_buffers()]:
        model.get_submodule(name.rpartition(".")[0]).layout = state[name].clone()


@every_executor
@pytest.mark.parametrize("load", [write_in_place, assign_the_layouts])
def test_weights_are_not_copied_to_an_executable_of_another_layout(poptorch, make, trains, load):
    model, other = make(), make(OTHERS["moved"])
    executor = wrap(poptorch, model, trains)
    run(executor)
    load(model, other.state_dict())
    with pytest.raises(RuntimeError, match="wrap the model again"):
        executor.copyWeightsToDevice()
    executor.destroy()
    dense.assert_close(run(wrap(poptorch, model, trains)), on_cpu(other))


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_may_be_used_twice(poptorch, trains):
    model = Nested(*[linear()] * 2)
    expected = on_cpu(model)
    dense.assert_close(run(wrap(poptorch, model, trains)), expected)


@every_executor
def test_a_wrapped_model_is_copied_and_saved(poptorch, make, trains):
    model, loaded, file = make(), make(OTHERS["grown"]), io.BytesIO()
    executor = wrap(poptorch, model, trains)
    run(executor)
    loaded.load_state_dict(executor.state_dict())
    torch.save(model, file)
    file.seek(0)
    copies = loaded, copy.deepcopy(model), torch.load(file, weights_only=False)
    expected = run(executor)
    for twin in copies:
        dense.assert_close(on_cpu(twin), expected)


@every_executor
@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_with_no_blocks_is_refused_and_left_whole(poptorch, make, trains, masked):
    model = make(DIAGONAL & ~DIAGONAL)
    if masked:
        torch_prune.identity(model if make is top else model[1], "weight")
    before = {name: (x, x.dtype) for name, x in model.state_dict(keep_vars=True).items()}
    with pytest.raises(ValueError, match="no blocks cannot run under PopTorch"):
        run(wrap(poptorch, model, trains))
    after = dict([*model.named_parameters(), *model.named_buffers()])
    assert all(after[name] is x and x.dtype == dtype for name, (x, dtype) in before.items())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("stored", [DIAGONAL, DIAGONAL & ~DIAGONAL], ids=["blocks", "no blocks"])
def test_an_int8_layer_is_refused_and_left_whole(poptorch, stored, trains):
    model = nested(stored)
    ps.quantize(model)
    expected = on_cpu(model)
    with pytest.raises(ValueError, match="cannot run under PopTorch"):
        run(wrap(poptorch, model, trains))
    assert model[1].weight.dtype is torch.int8 and torch.equal(on_cpu(model), expected)
