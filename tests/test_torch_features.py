"""The operations among torch's own machinery, on the back ends that run in this process."""

import subprocess
import sys
import threading

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

LAYOUT = ps.Layout.from_pattern(P.band(3, 1) & ~P.global_tokens([2]), (6, 7), (4, 2))


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with ps.use_backend(request.param):
        yield


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def step_by_step(q, k, v):
    return ps.masked_matmul(q, k.mT, LAYOUT).softmax() @ v


def fused(q, k, v):
    return ps.attention(q, k, v, LAYOUT, scale=1)


def test_gradcheck(backend):
    inputs = leaves((1, 1, 6, 2), (1, 1, 7, 2), (1, 1, 7, 2))
    assert torch.autograd.gradcheck(fused, inputs)
    assert torch.autograd.gradcheck(step_by_step, inputs)
    assert torch.autograd.gradgradcheck(step_by_step, inputs, fast_mode=True)


@pytest.mark.parametrize("attend", [fused, step_by_step])
def test_autocast(backend, attend):
    inputs = [torch.randn(1, 2, length, 8, requires_grad=True) for length in (6, 7, 7)]
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(inputs[0].bfloat16(), *inputs[1:])
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, attend(*[x.bfloat16() for x in inputs]))
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("zero", ["batch", "queries", "keys", "depth", "value_depth"])
def test_sizes_of_zero(backend, zero):
    size = {"batch": 2, "queries": 20, "keys": 20, "depth": 4, "value_depth": 4, zero: 0}
    batch, queries, keys, depth, value_depth = size.values()
    inputs = leaves(
        (batch, 2, queries, depth), (batch, 2, keys, depth), (batch, 2, keys, value_depth)
    )
    layout = ps.Layout.from_pattern(P.full(), (queries, keys), 8)
    expected = (inputs[0] @ inputs[1].mT).softmax(-1) @ inputs[2]
    expected_grads = torch.autograd.grad(expected.sum(), inputs)
    steps = ps.masked_matmul(inputs[0], inputs[1].mT, layout).softmax() @ inputs[2]
    for out in (ps.attention(*inputs, P.full(), scale=1), steps):
        dense.assert_close(out, expected)
        for grad, wanted in zip(torch.autograd.grad(out.sum(), inputs), expected_grads):
            dense.assert_close(grad, wanted)


def test_expanded_operands_and_results_changed_in_place(backend):
    q, k, v = leaves((1, 1, 1, 3), (1, 1, 7, 1), (1, 1, 1, 1))
    wide = q.expand(2, 2, 6, 3), k.expand(2, 2, 7, 3), v.expand(2, 2, 7, 4)
    expected = dense.attention(*wide, LAYOUT.to_dense_mask(), scale=1)
    dense.assert_close(fused(*wide), expected)
    out = step_by_step(*wide).add_(1)
    dense.assert_close(out, expected + 1)
    dense.assert_close(*(torch.autograd.grad(x.sum(), v)[0] for x in (out, expected)))


def test_a_layout_first_used_in_inference_mode_still_trains(backend):
    inputs = leaves(*[(1, 1, 9, 2)] * 3)
    with torch.inference_mode():
        expected = ps.attention(*inputs, P.band(4, 3))
    out = ps.attention(*inputs, P.band(4, 3))
    assert torch.equal(out, expected) and torch.autograd.grad(out.sum(), inputs)[2].any()


def test_meta_tensors_run_on_the_portable_back_end():
    q = torch.empty(2, 4, 100, 8, device="meta", requires_grad=True)
    ids = torch.empty(2, 100, dtype=torch.int64, device="meta")
    options = {"key_mask": ids > 0, "segment_ids": ids, "bias": q[..., :1], "dropout_p": 0.1}
    assert ps.backend_for(q) == "portable"
    with torch.device("meta"):
        out = ps.attention(q, q[:, :2], q[:, :2], P.causal() & P.strided(3), **options)
    assert out.shape == q.shape and out.is_meta
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def test_the_choice_of_back_end_nests_and_belongs_to_one_thread():
    x, seen = torch.ones(1), []
    with ps.use_backend("portable"):
        other = threading.Thread(target=lambda: seen.append(ps.backend_for(x)))
        other.start()
        other.join()
        with ps.use_backend("cpu"):
            seen.append(ps.backend_for(x))
        seen.append(ps.backend_for(x))
    assert [*seen, ps.backend_for(x)] == ["cpu", "cpu", "portable", "cpu"]


def test_no_optional_dependency_is_imported(pytestconfig):
    program = (
        "import sys, torch; before = set(sys.modules); from popsparse_py import *;"
        "print(*{'cppimport', 'scipy', 'matplotlib', 'transformers', 'triton', 'poptorch', 'peft'}"
        " & (set(sys.modules) - before))"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath)
    assert not imported.strip()


def test_linear_on_a_sparse_weight_casts_its_bias_under_autocast():
    matrix, bias, x = torch.randn(4, 4), torch.randn(4), torch.randn(3, 4)
    weight = ps.BlockSparseTensor.from_dense(matrix, ps.Layout.from_block_mask([[1]], 4))
    with torch.autocast("cpu", torch.bfloat16):
        ours, torchs = (torch.nn.functional.linear(x, w, bias) for w in (weight, matrix))
    torch.testing.assert_close(ours, torchs, atol=0.03, rtol=0.03)
