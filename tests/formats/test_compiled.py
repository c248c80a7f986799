import pytest
import torch

import popsparse_py as ps
from popsparse_py import csr, interop
from popsparse_py._compat import versions

band_part, SparseCS = ps.band_part, ps.SparseCS


def assert_compiles(function, **options):
    x = torch.randn(2, 6, 6, requires_grad=True)
    outs = torch.compile(function, backend="aot_eager", **options)(x), function(x)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), x)) for out in outs])


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
def test_arithmetic_is_one_graph():
    mask = SparseCS(torch.rand(6, 6) < 0.5)

    def attend(x):
        scores = mask.matmul_with_mask(x, band_part(x, 1, 2))
        return (scores * 0.5 + scores).softmax().transpose().spmm(x)

    assert_compiles(attend, fullgraph=True)


def test_patterns_may_be_built_inside():
    def convert(x):
        s = SparseCS(band_part(x, 1, 2))
        indices = s.row_indices, s.row_offsets, s.column_indices
        info = csr.transpose_info(6, 6, *indices)
        s = SparseCS.wrap(s.shape, s.values.sin(), *indices, info)
        return s.spmm(x) * (s & torch.eye(6)).to_dense()

    assert_compiles(convert)


def test_torch_sparse_tensors_may_be_converted_inside():
    source = torch.eye(6).flip(0).to_sparse()
    assert_compiles(lambda x: interop.from_torch(source, 4) @ x)
