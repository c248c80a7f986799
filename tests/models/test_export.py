"""Exported programs, with a dynamic batch."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.portable import matmul_softmax
from popsparse_py._compat import versions

pytestmark = pytest.mark.skipif(versions.TORCH_VERSION < (2, 7), reason="needs torch 2.7 or later")

BATCHES = 1, 2, 50


def is_near(i, j):
    return (i - j).abs() < 3


class Model(nn.Module):
    """Every operation, on `[batch, 10, 8]`."""

    def __init__(self):
        super().__init__()
        self.attention = ps.nn.BlockSparseAttention(8, 2, P.causal() & P.from_function(is_near))
        self.linear = ps.nn.BlockSparseLinear.from_dense(nn.Linear(8, 8), 4, 0.75)
        self.layout = ps.Layout.from_pattern(P.band(3, 1), (10, 10), 4)

    def forward(self, x):
        x = self.linear(self.attention(x))
        return ps.masked_matmul(x, x.mT, self.layout).softmax() @ x


class Products(nn.Module):
    """A layer on `[batch, 8]`, and then products with a batch of matrices."""

    def __init__(self):
        super().__init__()
        self.linear = ps.nn.BlockSparseLinear.from_dense(nn.Linear(8, 8), 4, 0.75)

    def forward(self, x):
        layout = self.linear.layout
        columns = ps.BlockSparseTensor(self.linear.weight, layout) @ self.linear(x)[..., None]
        return ps.masked_matmul(columns, columns.mT, layout).values


@pytest.fixture(autouse=True)
def _few_blocks_at_once(monkeypatch, set_chunk_elements):
    """So that a small batch takes one pass over the blocks, and a batch of 50 several."""
    set_chunk_elements(products=2**9)
    monkeypatch.setattr(matmul_softmax, "_ASSUMED_VECTORS", 1)  # one pass makes a small graph


def free_batch():
    return {"args": (torch.randn(3, 10, 8),), "dynamic_shapes": ({0: torch.export.Dim("b")},)}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_equals_eager_at_any_batch():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, free = Products().eval(), ({0: torch.export.Dim("b")},)
    # 1 is the usual size, and the one most easily frozen. Older versions always freeze it.
    example = (torch.randn(1 if versions.TORCH_VERSION >= (2, 10) else 2, 8),)
    program = torch.onnx.export(model, example, dynamic_shapes=free, dynamo=True, optimize=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for batch in BATCHES:
        x = torch.randn(batch, 8)
        (out,) = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(out), model(x))


def test_export_equals_eager_at_any_batch():
    model = Model()
    program = torch.export.export(model, **free_batch(), strict=False).module()
    for batch in BATCHES:
        x = torch.randn(batch, 10, 8)
        torch.testing.assert_close(program(x), model(x))


RUN_ALONE = """
import sys, torch

sys.modules["popsparse_py"] = None  # so that importing it fails
program = torch.export.load("program.pt2").module()
for x, expected in torch.load("cases.pt"):
    torch.testing.assert_close(program(x), expected)
"""


def test_a_strict_export_runs_in_a_process_without_this_package(tmp_path):
    model = Model()
    program = torch.export.export(model, **free_batch(), strict=True)
    torch.export.save(program, tmp_path / "program.pt2")
    inputs = [torch.randn(batch, 10, 8) for batch in BATCHES]
    torch.save([(x, model(x).detach()) for x in inputs], tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, check=True, timeout=300)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_the_latest_layout_and_refuses_the_state_of_another(strict):
    layer, other, x = Model().linear, Model().linear, torch.randn(3, 8)
    state = {key: value.clone() for key, value in layer.state_dict().items()}
    assert layer.layout != other.layout
    layer.weight, layer.layout = other.weight, other.get_buffer("layout").clone()  # as a loader may
    program = torch.export.export(layer, (x,), strict=strict).module()
    torch.testing.assert_close(program(x), layer(x))
    program.load_state_dict(state)
    with pytest.raises(RuntimeError, match="exported with another layout"):
        program(x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("inputs, strict", [(8, True), (2048, False)])
def test_gradients_pass_straight_through_an_exported_int8_layer(inputs, strict):
    model = nn.Sequential(nn.Linear(inputs, 6))
    nn.init.uniform_(model[0].weight, 0.9, 1)  # so that a long row's sum is too large for float32
    ps.sparsify(model, (2, 4), 0.75)
    ps.quantize(model)
    x = torch.rand(4, inputs).add_(5).index_fill_(0, torch.tensor(1), 0).requires_grad_()
    (layer,), grad = model, torch.randn(4, 6) * 1e-4
    dense = layer.to_dense()
    expected = torch.autograd.grad(dense(x), [x, dense.bias], grad)
    program = torch.export.export(model, (x,), strict=strict)
    out = (program if strict else program.run_decompositions()).module()(x)
    assert torch.equal(out, model(x))
    *found, of_scale = torch.autograd.grad(out, [x, layer.bias, layer.scale], grad)
    torch.testing.assert_close(tuple(found), expected, atol=1e-9, rtol=1e-4)
    torch.testing.assert_close(of_scale * layer.scale, (grad * (out - layer.bias)).sum(0))


@pytest.mark.skipif(
    importlib.util.find_spec("transformers") is not None, reason="test_docs.py runs the whole page"
)
def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text("utf-8")
    section = page.split("\n## Export\n")[1].split("\n## ")[0]
    examples = re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    exec("".join(examples), {})
    assert (tmp_path / "model.pt2").exists()


class Guarded(nn.Module):
    """Each op that turns bad input into NaN."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        ps.quantize(self, dense=True)

    def forward(self, x, key_mask):
        x = self.linear(x)
        return ps.attention(x, x, x, P.causal(), key_mask=key_mask, select=ps.TopK(4, (1, 2), 1, 0))


def test_a_program_that_can_give_nan_is_saved(tmp_path):
    model, inputs = Guarded(), (torch.randn(2, 1, 6, 8), torch.ones(2, 6, dtype=torch.long))
    torch.export.save(torch.export.export(model, inputs, strict=False), tmp_path / "program.pt2")
    run = torch.export.load(tmp_path / "program.pt2").module()
    torch.testing.assert_close(run(*inputs), model(*inputs))
    inputs[0][0, 0, 5, 0] = float("inf")
    assert run(*inputs).isnan().any(3).flatten().tolist() == [False] * 5 + [True] + [False] * 6
