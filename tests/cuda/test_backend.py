import contextlib
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends import device_tables

from support import dense, targets

needs_gpu = pytest.mark.skipif(bool(targets.load("cuda").missing()), reason="needs a GPU")


def train(layout, x):
    """Every kernel, forward and backward."""
    out = ps.attention(x, x, x, layout) + ps.masked_matmul(x, x.mT, layout).softmax() @ x
    return torch.autograd.grad(out.square().sum(), x)[0]


def problem(device):
    layout = ps.Layout.from_pattern(P.causal(), (32, 32), 16)
    return layout, torch.randn(1, 1, 32, 16, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("triton", "message"),
    [
        ("None", "needs Triton, which comes with"),
        ("types.SimpleNamespace(__version__='3.5.1')", "needs Triton 3.6 or later, got 3.5.1"),
    ],
)
def test_triton_is_needed_only_once_the_back_end_is_used(triton, message):
    program = f"""
import sys, types, torch, popsparse_py as ps
x = torch.randn(1, 1, 16, 16)
ps.attention(x, x, x, ps.patterns.causal())
assert "triton" not in sys.modules
sys.modules["triton"] = {triton}
with ps.use_backend("cuda"):
    ps.attention(x, x, x, ps.patterns.causal())
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert message in result.stderr.decode().splitlines()[-1]


def test_cpu_tensors_are_refused_outside_the_interpreter(triton_target, monkeypatch):
    with triton_target.active():
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        with ps.use_backend("cuda"), pytest.raises(ValueError, match="got one on cpu"):
            train(*problem("cpu"))


def test_every_kernel_runs_and_tables_are_copied_once(triton_target, launches):
    from popsparse_py._backends.cuda import tables

    layout, x = problem(triton_target.device)
    upload = mock.patch.object(tables, "_Upload", wraps=tables._Upload)
    with triton_target.active(), ps.use_backend("cuda"), upload as copies:
        with torch.inference_mode():
            ps.attention(x, x, x, layout)
        train(layout, x)
    assert len({call.args[0] for call in launches.call_args_list}) == 8
    assert copies.call_count == 3  # by rows, by columns, and each block's row


@pytest.fixture
def capturing(monkeypatch):
    """Only the flag of a CUDA graph's capture."""
    monkeypatch.setattr(device_tables, "_read_by_graphs", set())
    return mock.patch.object(device_tables, "is_capturing", lambda device: True)


def test_a_first_copy_during_a_capture_raises_and_caches_nothing(triton_target, capturing):
    layout, x = problem(triton_target.device)
    with triton_target.active(), ps.use_backend("cuda"):
        with capturing, pytest.raises(RuntimeError, match="once just before the capture"):
            ps.attention(x, x, x, layout)
        out = ps.attention(x, x, x, layout).cpu()
    dense.assert_close(out, dense.attention(*[x.cpu().double()] * 3, layout.to_dense_mask()))


@pytest.mark.parametrize("is_captured", [False, True])
def test_tables_outlive_their_layout_only_if_a_graph_reads_them(
    triton_target, capturing, is_captured
):
    layout, x = problem(triton_target.device)
    copies, copy = [], device_tables.copy

    def watched(*arguments):
        result = copy(*arguments)
        copies.append(weakref.ref(result))
        return result

    with triton_target.active(), ps.use_backend("cuda"), torch.no_grad():
        with mock.patch.object(device_tables, "copy", watched):
            ps.attention(x, x, x, layout)
        with capturing if is_captured else contextlib.nullcontext():
            ps.attention(x, x, x, layout)
    del layout
    gc.collect()
    assert [copy() is not None for copy in copies] == [is_captured]


@pytest.mark.parametrize("block", [16, 8])
def test_compiled_equals_eager(triton_target, block):
    layout = ps.Layout.from_pattern(P.causal(), (20, 20), block)

    def model(x):
        x = ps.attention(x, x, x, P.sliding_window(5)) + ps.attention(x, x, x, layout)
        return ps.masked_matmul(x, x.mT, layout).softmax() @ x

    inputs, upstream = [torch.randn(1, 1, 20, 16) / 4], torch.randn(1, 1, 20, 16)
    out, (grad,) = triton_target.run(model, inputs, upstream)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled_out, (compiled_grad,) = triton_target.run(compiled, inputs, upstream)
    dense.assert_close(compiled_out, out)
    dense.assert_close(compiled_grad, grad)


@needs_gpu
def test_cuda_tensors_go_to_portable_by_default():
    assert ps.backend_for(torch.zeros(1, device="cuda")) == "portable"


@needs_gpu
def test_no_call_waits_for_the_device():
    layout, x = problem("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with ps.use_backend("cuda"):
            train(layout, x)
            ps.attention(x, x, x, P.sliding_window(3), dropout_p=0.1).sum().backward()
            lists = ps.Selection(torch.randint(8, (1, 1, 32, 3), device="cuda"), (1, 4))
            ps.attention(x, x, x, P.causal(), select=lists).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_layout_serves_other_streams_and_graphs():
    layout, x = problem("cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with ps.use_backend("cuda"), torch.no_grad():
        expected = ps.attention(x, x, x, layout)
        with torch.cuda.stream(side):
            beside = ps.attention(x, x, x, layout)
        with torch.cuda.graph(graph):
            replayed = ps.attention(x, x, x, layout)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(beside, expected) and torch.equal(replayed, expected)
