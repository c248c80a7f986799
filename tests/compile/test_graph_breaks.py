"""What cannot be in a graph runs outside it, on every supported torch."""

import pathlib
import subprocess
import sys

import pytest
import torch

import popsparse_py as ps
from popsparse_py import _backends
from popsparse_py import patterns as P
from popsparse_py._backends import portable
from popsparse_py._compat import versions


def model(x):
    layout = ps.Layout.from_pattern(P.causal(), (x.shape[2], x.shape[2]), 4).T
    weights = (ps.masked_matmul(x, x.mT, layout) * layout.density).softmax()
    return ps.attention(weights @ x, x, x, P.from_function(lambda i, j: i != j))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_layouts_and_function_patterns_built_inside(backend):
    fast = torch.compile(model, backend="aot_eager")
    for length in (8, 9):
        x = torch.randn(1, 2, length, 4, requires_grad=True)
        with ps.use_backend(backend):
            outs = fast(x), model(x)
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), x)) for out in outs])


def test_the_ipu_back_end_never_meets_an_operator(monkeypatch):
    monkeypatch.setitem(_backends._loaded, "ipu", portable.Portable())
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    def attend(x):
        return ps.attention(x.sin(), x, x, P.band(3, 1)).cos()

    x = torch.randn(1, 2, 8, 4)
    with ps.use_backend("ipu"):
        torch.testing.assert_close(torch.compile(attend, backend=record)(x), attend(x))
    assert graphs and not any("popsparse_py" in code for code in graphs)


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
def test_the_compiler_may_be_imported_after_the_package():
    program = """
import sys, torch, popsparse_py as ps
matrix = torch.randn(4, 4).tril()
sparse = ps.BlockSparseTensor.from_dense(matrix, ps.Layout.from_dense_mask(matrix != 0, 2))
x = sparse @ torch.randn(4, 4)
assert "torch._dynamo" not in sys.modules
both = torch.compile(lambda x: (sparse @ x, x @ sparse), fullgraph=True, backend="eager")
torch.testing.assert_close(both(x), (matrix @ x, x @ matrix))
"""
    root = pathlib.Path(ps.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True)
