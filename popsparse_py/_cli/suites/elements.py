"""Element-level sparsity against torch's sparse tensors, and `band_part` against its triangles."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from ... import interop
from ..._ops.band_part import band_part
from ...layout import Layout
from ...tensor import BlockSparseTensor, masked_matmul
from ..timing import Case, Contest, Peer
from ..workloads import against_dense

_SIDE, _DENSITY = 4096, 0.1


def _matrix() -> BlockSparseTensor:
    layout = Layout.from_dense_mask(torch.rand(_SIDE, _SIDE) < _DENSITY, 1)
    return BlockSparseTensor(torch.randn(layout.num_blocks, 1, 1), layout)


def _csr(sparse: BlockSparseTensor, index_dtype: torch.dtype) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        csr = interop.to_torch(sparse, "csr")
    offsets, columns = csr.crow_indices().to(index_dtype), csr.col_indices().to(index_dtype)
    return torch.sparse_csr_tensor(offsets, columns, csr.values(), csr.shape, check_invariants=True)


def _stored_values(result: BlockSparseTensor | Tensor) -> Tensor:
    if isinstance(result, BlockSparseTensor):
        return result.values.flatten()
    return (result.coalesce() if result.is_sparse else result).values()


def _product() -> Contest:
    sparse, x = _matrix(), torch.randn(_SIDE, 512)
    narrow, wide = _csr(sparse, torch.int32), _csr(sparse, torch.int64)
    return against_dense(sparse, x, [Peer("torch CSR", [lambda: narrow @ x, lambda: wide @ x])])


def _sampled() -> Contest:
    sparse = _matrix()
    narrow, wide = _csr(sparse, torch.int32), _csr(sparse, torch.int64)
    a, b = torch.randn(_SIDE, 64), torch.randn(_SIDE, 64).mT
    settings = [
        lambda: torch.sparse.sampled_addmm(narrow, a, b, beta=0),
        lambda: torch.sparse.sampled_addmm(wide, a, b, beta=0),
    ]
    return Contest(
        lambda: masked_matmul(a, b, sparse.layout),
        [Peer("sampled_addmm", settings)],
        2 * sparse.layout.num_blocks * 64,
        comparable=_stored_values,
    )


def _softmax() -> Contest:
    sparse = _matrix()
    coo = interop.to_torch(sparse, "coo")
    peer = Peer("torch COO", lambda: torch.sparse.softmax(coo, 1))
    return Contest(sparse.softmax, [peer], comparable=_stored_values)


def _band() -> Contest:
    x = torch.randn(64, 512, 512)
    peer = Peer("triu and tril", lambda: x.triu(-64).tril(32))
    return Contest(lambda: band_part(x, 64, 32), [peer])


CASES = [
    Case("4096x4096, 10% kept, times 512 columns", _product),
    Case("sampled product on it, inner size 64", _sampled),
    Case("softmax on it", _softmax),
    Case("band_part on [64, 512, 512]", _band),
]
