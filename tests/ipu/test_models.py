"""Whole models through PopTorch: the stand-in, and the real one where it is installed."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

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
