"""The registered operators keep torch.library's contract."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

if not versions.HAS_OPERATORS:
    pytest.skip("needs torch 2.4 or later", allow_module_level=True)

from popsparse_py._backends.interface import AttentionOptions
from popsparse_py._ops.attention import pattern_args

ops = torch.ops.popsparse_py
LAYOUT = ps.Layout.from_pattern([P.causal(), P.band(1, 2)], (5, 7), (2, 3))
HANDLE, BLOCKS = LAYOUT._handle, [LAYOUT.num_blocks, 2, 3]
SIZES = [2, 5, 7, *BLOCKS]


def strided(*shape):
    return torch.randn(shape[::-1]).permute(3, 2, 1, 0)


def values():
    return strided(2, LAYOUT.num_blocks, 2, 3)


def check(operator, *arguments, **options):
    torch.library.opcheck(operator.default, arguments, **options)


def test_opcheck_of_layout_operators():
    cpu, q = torch.device("cpu"), torch.zeros(1, 1, 5, 4)
    layer = ps.nn.BlockSparseLinear(4, 4, ps.Layout.from_block_mask([[1]], 4))
    offsets = 3, 0, None, torch.tensor([1])
    check(ops.transposed, HANDLE)
    check(ops.hidden, HANDLE, HANDLE, BLOCKS, cpu)
    check(ops.column_order, HANDLE, LAYOUT.num_blocks, cpu)
    check(ops.from_dense, strided(2, 1, 5, 7), HANDLE, SIZES)
    check(ops.to_dense, values(), HANDLE, SIZES)
    check(ops.kept_keys, torch.randint(2, (3, 4)).mT)
    check(ops.layer_layout, *layer.buffers(), layer._state._handle, [4, 4, 1, 4, 4, 0, 1])
    check(ops.lower, q, q, *pattern_args.write([P.sliding_window(2)]), *offsets, "cpu", False)
    # Never cached, so its handles differ from call to call and cannot be compared.
    pattern = P.sliding_window(2) | P.from_function(torch.eq)
    only = ["test_schema", "test_faketensor"]
    check(ops.lower, q, q, *pattern_args.write([pattern]), *offsets, "cpu", False, test_utils=only)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_opcheck_of_the_steps(backend):
    check(ops.spmm, values(), strided(2, 2, 7, 4), HANDLE, 5, False, False, backend)
    check(ops.spmm, values(), strided(2, 2, 4, 7), HANDLE, 5, True, True, backend)
    check(ops.sddmm, strided(2, 2, 5, 4), strided(2, 2, 4, 7), HANDLE, SIZES, backend)
    check(ops.softmax, values(), HANDLE, backend)
    check(ops.softmax_grad, values(), values(), HANDLE, backend)


@pytest.mark.parametrize(
    ("backend", "bias_requires_grad"), [("cpu", False), ("cpu", True), ("portable", False)]
)
def test_opcheck_of_attention(backend, bias_requires_grad):
    operands = strided(2, 2, 5, 4), strided(2, 1, 7, 4), strided(2, 1, 7, 3)
    options = AttentionOptions(
        scale_tensor=torch.tensor(0.5),
        softcap=2.0,
        relative_bias=torch.randn(5, 2).mT,
        distances=torch.tensor([1, -2]),
        sinks=torch.randn(2),
        returns_lse=True,
        key_mask=torch.rand(2, 7) < 0.8,
        q_segments=torch.randint(2, (2, 5)),
        k_segments=torch.randint(2, (2, 7)),
        bias=torch.randn(1, 2, 1, 7),
        bias_requires_grad=bias_requires_grad,
        dropout_p=0.25,
        seed=torch.tensor([7]),
    )
    check(ops.attention, HANDLE, backend, *operands, *options)
    out, softmax_stats, lse = ops.attention(HANDLE, backend, *operands, *options)
    wanted = (
        ["q", "v", "bias"]
        if bias_requires_grad
        else ["k", "scale_tensor", "relative_bias", "sinks"]
    )
    results = out, softmax_stats, out.cos(), lse.cos()
    check(ops.attention_backward, HANDLE, backend, wanted, [*operands, *results], *options)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_opcheck_of_the_int8_product(backend):
    layer = ps.nn.BlockSparseLinear(7, 5, ps.Layout.from_pattern(P.band(1, 2), (5, 7), (2, 3)))
    ps.quantize(layer.requires_grad_(False))
    operands = layer.weight, layer.scale, layer.bias, torch.randn(7, 4).mT
    check(ops.quantized_linear, *operands, layer.layout._handle, 5, backend)
    check(ops.quantized_linear, *operands, layer._state._handle, 5, backend)


def test_a_handle_from_elsewhere_is_refused():
    with pytest.raises(RuntimeError, match="no longer exists"):
        ops.softmax(values(), torch.tensor([-1]), "cpu")


def test_eager_calls_use_no_operator():
    namespaces = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            namespaces.add(func.namespace)
            return func(*args, **(kwargs or {}))

    q, k = strided(2, 2, 5, 4).requires_grad_(), strided(2, 2, 7, 4)
    with Recording():
        steps = (ps.masked_matmul(q, k.mT, LAYOUT) * 2).softmax() @ k
        (steps + ps.attention(q, k, k, P.full())).sum().backward()
    assert namespaces == {"aten"}
