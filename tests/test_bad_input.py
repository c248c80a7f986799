"""Bad operands get an error that names the cause, before any kernel sees them."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import popsparse_py as ps
from popsparse_py import BlockSparseTensor
from popsparse_py import patterns as P

LAYOUT = ps.Layout.from_pattern(P.causal(), (6, 8), 4)
GROUPED = ps.Layout.from_pattern([P.causal()] * 3, (6, 8), 4)
SPARSE = BlockSparseTensor(torch.ones(2, 3, 4, 4), LAYOUT)
ones = torch.ones


def triangle(**options):
    return ps.create_mask_tensor([[1]], 2, ps.SubBlockMask.ZERO_UPPER_TRIANGLE, **options)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: BlockSparseTensor(ones(2, 4, 4), LAYOUT), ValueError, r"\[\.\.\., 3, 4, 4\]"),
        (lambda: BlockSparseTensor([1], LAYOUT), TypeError, "values must be a torch.Tensor"),
        (lambda: BlockSparseTensor(ones(1), P.full()), TypeError, "layout must be a Layout"),
        (lambda: BlockSparseTensor.from_dense(ones(8, 6), LAYOUT), ValueError, "layout's shape"),
        (lambda: BlockSparseTensor.from_dense(ones(2, 6, 8), GROUPED), ValueError, "3 groups"),
        (lambda: BlockSparseTensor.from_coo([0], [0], [1, 2], (1, 1)), ValueError, "1 coordinates"),
        (lambda: SPARSE @ ones(6, 2), ValueError, r"\(6, 8\) and \(6, 2\)"),
        (lambda: ones(2, 8) @ SPARSE, ValueError, r"\(2, 8\) and \(6, 8\)"),
        (lambda: SPARSE.mT @ ones(8, 2), ValueError, r"\(8, 6\) and \(8, 2\)"),
        (lambda: SPARSE @ ones(()), ValueError, "cannot multiply"),
        (lambda: SPARSE @ ones(3, 8, 2), ValueError, "must broadcast"),
        (lambda: SPARSE @ ones(8, 2).double(), TypeError, "float64, but must be torch.float32"),
        (lambda: SPARSE @ ones(8, 2, device="meta"), ValueError, "on meta, but must be on cpu"),
        (lambda: SPARSE @ ones(8, 2).to_sparse(), TypeError, "must be a dense tensor"),
        (lambda: SPARSE @ SPARSE.mT, TypeError, "dense operand must be a torch.Tensor"),
        (lambda: SPARSE.to(torch.int32) @ ones(8, 2).int(), TypeError, "got torch.int32"),
        (lambda: SPARSE.to(torch.int32).softmax(), TypeError, "got torch.int32"),
        (lambda: SPARSE + SPARSE.mT, ValueError, "same elements"),
        (lambda: SPARSE + 1, TypeError, "unsupported"),
        (lambda: SPARSE * ones(6, 8), TypeError, "scalar"),
        (lambda: ps.masked_matmul(ones(6, 2), ones(3, 8), LAYOUT), ValueError, "for this layout"),
        (lambda: ps.masked_matmul(ones(6), ones(8), LAYOUT), ValueError, "for this layout"),
        (lambda: ps.masked_matmul(ones(2, 6, 2), ones(2, 8), GROUPED), ValueError, "3 groups"),
        (lambda: BlockSparseTensor.from_coo([0], [0], ["a"], (1, 1)), TypeError, "values must be"),
        (lambda: ps.Layout.from_dense_mask([[1], [1, 0]], 1), ValueError, "rectangular"),
        (lambda: ps.Layout.from_dense_mask(ones(2, 2, device="meta"), 1), ValueError, "'meta'"),
        (lambda: ps.Layout.from_tensor(LAYOUT.to_tensor().to("meta")), ValueError, "'meta'"),
        (lambda: P.documents(ones(2, device="meta").long()), ValueError, "'meta'"),
        (lambda: triangle(masked_value=1000, dtype=torch.int8), ValueError, "masked_value must"),
        (lambda: triangle(dtype="float32"), TypeError, "dtype must be a torch.dtype"),
        (lambda: ps.use_backend("tpu").__enter__(), ValueError, "portable, cpu, ipu, cuda"),
    ],
)
def test_tensors_and_products(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"q": ones(2, 6, 5)}, ValueError, r"\[batch, heads, length, head_dim\]"),
        ({"q": ones(1, 2, 6, 4)}, ValueError, "batch and head dimension"),
        ({"q": ones(1, 3, 6, 5)}, ValueError, "multiple of the heads"),
        ({"v": ones(1, 2, 7, 5)}, ValueError, "length of k"),
        ({"v": ones(1, 2, 8, 5).half()}, TypeError, "v is torch.float16"),
        ({"k": ones(1, 2, 8, 5, device="meta")}, ValueError, "k is on meta"),
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"mask": LAYOUT.T}, ValueError, "6 queries and 8 keys"),
        ({"mask": GROUPED}, ValueError, "1 group or one per head"),
        ({"mask": ones(6, 8)}, TypeError, "from_dense_mask"),
        ({"mask": [P.full()]}, ValueError, "each of 2 heads"),
        ({"mask": P.causal()}, ValueError, "q_offset=2 "),
        ({"mask": P.causal(), "k_offset": 10}, ValueError, "q_offset=12 "),
        ({"mask": P.causal(), "q_offset": 2.0}, TypeError, "q_offset must be an integer"),
        ({"mask": P.causal(), "q_offset": 2**63}, ValueError, "q_offset must be at most"),
        ({"mask": P.causal(), "q_offset": ones(1, device="meta").int()}, ValueError, "q_offset m"),
        ({"mask": P.causal(), "k_offset": ones(1, device="meta").int()}, ValueError, "k_offset m"),
        ({"q_offset": 2}, ValueError, "takes no offsets"),
        ({"key_mask": ones(1, 8)}, TypeError, "additive mask as bias"),
        ({"key_mask": ones(1, 6).bool()}, ValueError, r"key_mask must have shape \(1, 8\)"),
        ({"segment_ids": ones(1, 8).int()}, ValueError, "must be a pair"),
        ({"segment_ids": (ones(1, 6), ones(1, 8))}, TypeError, "integers"),
        ({"bias": ones(6, 8).bool()}, TypeError, "bias must be float32"),
        ({"bias": ones(8, 6)}, ValueError, "bias must broadcast"),
        ({"bias": ones(1, 1, 1, 1, 1)}, ValueError, "bias must broadcast"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": ones(1)}, ValueError, "scale must be a number or a 0-d tensor"),
        ({"scale": torch.tensor(2)}, TypeError, "scale must be float32"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": float("inf")}, ValueError, "softcap must be finite"),
        ({"softcap": ones(())}, TypeError, "softcap must be a number"),
        ({"softcap": True}, TypeError, "softcap must be a number"),
        ({"relative_bias": ones(2, 3)}, ValueError, "q_offset=2 "),
        ({"relative_bias": ones(2, 3), "mask": P.full()}, ValueError, "q_offset=2 "),
        ({"relative_bias": ones(2, 4), "q_offset": 0}, ValueError, r"relative_bias must be \[2 or"),
        ({"relative_bias": ones(3, 3), "q_offset": 0}, ValueError, r"relative_bias must be \[2 or"),
        ({"relative_bias": ones(3), "q_offset": 0}, ValueError, r"relative_bias must be \[2 or"),
        ({"relative_bias": ones(2, 3).int(), "q_offset": 0}, TypeError, "relative_bias must be f"),
        ({"relative_bias": [[0.0]], "q_offset": 0}, TypeError, "relative_bias must be a torch"),
        ({"sinks": ones(1)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"sinks": ones(2, device="meta")}, ValueError, "sinks is on meta"),
        ({"sinks": 0.5}, TypeError, "sinks must be a torch.Tensor"),
        ({"return_lse": "yes"}, TypeError, "return_lse must be True or False"),
        ({"k": ones(2, 2, 8, 5), "v": ones(2, 2, 8, 5)}, ValueError, "batch and head dimension"),
        ({"mask": P.causal(), "q_offset": ones(1)}, TypeError, "q_offset must be an integer or"),
        ({"mask": P.causal(), "k_offset": ones(3).int()}, ValueError, "k_offset must have shape"),
        (
            {"mask": P.causal(), "q_offset": torch.tensor([2**62])},
            ValueError,
            "q_offset must be at",
        ),
        ({"q_offset": torch.tensor([2])}, ValueError, "takes no offsets"),
        ({"dropout_p": 1.5}, ValueError, r"\[0, 1\]"),
    ],
)
def test_attention(change, error, words):
    good = {"q": ones(1, 2, 6, 5), "k": ones(1, 2, 8, 5), "v": ones(1, 2, 8, 5), "mask": LAYOUT}
    with pytest.raises(error, match=words):
        ps.attention(**{**good, **change})


@pytest.mark.parametrize(
    "outs, lses, error, words",
    [
        ([], [], ValueError, "outs must hold at least one"),
        (None, [ones(3)], TypeError, "outs must be a sequence"),
        ([ones(3, 4)], [ones(3)] * 2, ValueError, "one length, got 1 and 2"),
        ([ones(3, 4), ones(2, 4)], [ones(3)] * 2, ValueError, r"outs\[1\] must have the shape"),
        ([ones(3, 4), ones(3, 4).half()], [ones(3)] * 2, TypeError, r"outs\[1\] is torch.float16"),
        ([ones(3, 4)], [ones(3, 1)], ValueError, "lses must have the shape of outs without"),
        ([ones(3, 4)], [ones(3).int()], TypeError, r"lses\[0\] must be float32"),
    ],
)
def test_merge_attention(outs, lses, error, words):
    with pytest.raises(error, match=words):
        ps.merge_attention(outs, lses)


def test_the_cpu_back_end_refuses_tensors_that_it_cannot_read():
    with ps.use_backend("cpu"), pytest.raises(ValueError, match="needs CPU tensors"):
        SPARSE.to("meta").softmax()


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("dtype, hidden", [(torch.int64, -10000), (torch.int8, -1)])
def test_an_additive_key_mask_of_integers_is_refused(backend, dtype, hidden):
    x, key_mask = ones(1, 1, 3, 2), torch.tensor([[0, 0, hidden]], dtype=dtype)
    attend = functools.partial(ps.attention, x, x, x, P.full())
    for call in (attend, torch.compile(lambda **mask: attend(**mask), backend="eager")):
        with ps.use_backend(backend), pytest.raises(ValueError, match="additive mask as bias"):
            call(key_mask=key_mask)


def test_offsets_for_each_sample_cannot_become_constants_of_a_graph():
    def attend(x, steps):
        return ps.attention(x, x, x, P.causal(), q_offset=steps)

    x, steps = ones(2, 1, 3, 2), torch.tensor([1, 2])
    with pytest.raises(ValueError, match="q_offset decides which blocks"):
        make_fx(attend)(x, steps)
    with pytest.raises(ValueError, match="q_offset decides which blocks"):
        torch.vmap(attend, (None, 0))(x, steps)
