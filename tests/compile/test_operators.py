"""The registered operators keep torch.library's contract."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import popsparse_py as ps
from popsparse_py import _compat
from popsparse_py import patterns as P

if not _compat.HAS_CUSTOM_OPS:
    pytest.skip("needs torch 2.4 or later", allow_module_level=True)

from popsparse_py._compile import ops, specs, traced

LAYOUT = ps.Layout.from_pattern([P.causal(), P.band(1, 2)], (5, 7), (2, 3))
HANDLE, SIZES = LAYOUT._handle, traced._sizes(LAYOUT)


def strided(*shape):
    return torch.randn(shape[::-1]).permute(3, 2, 1, 0).requires_grad_()


def values():
    return strided(2, LAYOUT.num_blocks, 2, 3)


def test_opcheck_of_layout_operators():
    cpu = torch.device("cpu")
    pattern = P.sliding_window(2) | P.from_function(torch.eq)
    q = torch.zeros(1, 1, 5, 4)
    torch.library.opcheck(ops.transposed, (HANDLE,))
    torch.library.opcheck(ops.common, (HANDLE, HANDLE))
    torch.library.opcheck(ops.hidden_slots, (HANDLE, SIZES, cpu))
    torch.library.opcheck(ops.column_order, (HANDLE, SIZES, cpu))
    torch.library.opcheck(ops.from_dense, (strided(2, 1, 5, 7), HANDLE, SIZES))
    torch.library.opcheck(ops.to_dense, (values(), HANDLE, SIZES))
    torch.library.opcheck(ops.lower, (q, q, *specs.flatten([P.sliding_window(2)]), 3, 0, "cpu"))
    # Never cached, so its handles differ from call to call and cannot be compared.
    torch.library.opcheck(
        ops.lower,
        (q, q, *specs.flatten([pattern]), 3, 0, "cpu"),
        test_utils=["test_schema", "test_faketensor"],
    )


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_opcheck_of_the_steps(backend):
    layout = HANDLE, SIZES, backend
    torch.library.opcheck(ops.matmul, (values(), strided(2, 2, 7, 4), *layout, False, False))
    torch.library.opcheck(ops.matmul, (values(), strided(2, 2, 4, 7), *layout, True, True))
    torch.library.opcheck(ops.sampled, (strided(2, 2, 5, 4), strided(2, 2, 4, 7), *layout))
    torch.library.opcheck(ops.softmax, (values(), HANDLE, backend))
    torch.library.opcheck(ops.softmax_grad, (values().detach(), values().detach(), HANDLE, backend))


@pytest.mark.parametrize(
    ("backend", "learns_bias"), [("cpu", False), ("cpu", True), ("portable", False)]
)
def test_opcheck_of_attention(backend, learns_bias):
    operands = strided(2, 2, 5, 4), strided(2, 1, 7, 4), strided(2, 1, 7, 3)
    masks = torch.rand(2, 7) < 0.8, torch.randint(2, (2, 5)), torch.randint(2, (2, 7))
    bias = torch.randn(1, 2, 1, 7, requires_grad=learns_bias)
    inputs = *operands, HANDLE, torch.tensor([7]), *masks, bias
    settings = 0.5, 0.25, learns_bias, backend
    torch.library.opcheck(ops.attention, (*inputs, *settings))
    inputs = [x.detach() for x in inputs]
    out, statistics = ops.attention(*inputs, *settings)
    torch.library.opcheck(ops.attention_backward, (out.cos(), out, statistics, *inputs, *settings))


def test_a_handle_from_elsewhere_is_refused():
    with pytest.raises(RuntimeError, match="no longer exists"):
        ops.softmax(values(), torch.tensor([-1]), "cpu")


def test_eager_calls_use_no_operator():
    namespaces = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            namespaces.add(func.namespace)
            return func(*args, **(kwargs or {}))

    q, k = strided(2, 2, 5, 4), strided(2, 2, 7, 4)
    with Recording():
        steps = (ps.masked_matmul(q, k.mT, LAYOUT) * 2).softmax() @ k
        (steps + ps.attention(q, k, k, P.full())).sum().backward()
    assert namespaces == {"aten"}
