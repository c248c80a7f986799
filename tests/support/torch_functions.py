"""torch's own functions on a BlockSparseTensor, to be checked both eager and compiled.

The operands are square and not symmetric, so that swapping them is wrong and raises nothing.
"""

import torch
from torch.nn import functional

import popsparse_py as ps

LAYOUT = ps.Layout.from_pattern(ps.patterns.band(3, 1), (8, 8), 4)
MASK = LAYOUT.to_dense_mask()

# The batch, and a function of a sparse and a dense operand.
CASES = {
    "matmul": ((), lambda s, d: [s @ d, d @ s, torch.matmul(s, d), torch.matmul(d, s)]),
    "methods": ((), lambda s, d: [d.matmul(s), torch.mm(torch.transpose(s, 0, 1), d, out=None)]),
    "bmm": ((2,), lambda s, d: [torch.bmm(s, d), torch.bmm(d, mat2=s)]),
    "linear": ((), lambda s, d: [functional.linear(d, s, d[0]), functional.linear(s, d)]),
    "softmax": ((2,), lambda s, d: [torch.softmax(s, -1) @ d, functional.softmax(s, dim=1) @ d]),
    "requires_grad_": ((), lambda s, d: [s.requires_grad_() @ d]),
}


def check(name, prepare):
    """Compares values and gradients with dense torch's. `prepare` may compile the function."""
    batch, function = CASES[name]
    matrix, dense = (torch.randn(*batch, 8, 8, requires_grad=True) for _ in range(2))
    sparse = ps.BlockSparseTensor.from_dense(matrix.detach(), LAYOUT).requires_grad_()
    masked = matrix.masked_fill(~MASK, -torch.inf if name == "softmax" else 0)
    ours = torch.stack(prepare(function)(sparse, dense))
    expected = torch.stack(function(masked, dense))
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    ours.backward(upstream)
    grads = torch.autograd.grad(expected, (matrix, dense), upstream)
    torch.testing.assert_close((sparse.grad.to_dense(), dense.grad), grads)
