"""The dense implementations of `x @ weight.T + bias` that a user could pick."""

from __future__ import annotations

import contextlib
import functools
import sys
from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import dense
from .baseline_selection import SAMPLE, Candidates, Variant
from .timing import Run

PRECISIONS = {"float32": 4, "bfloat16": 2, "int8": 1}  # with the bytes of a weight

_FORWARDS: dict[str, Any] = {"torch": functional.linear, "oneDNN": dense.onednn_linear}
# Each name ends in its precision. float32 comes first: bfloat16 is very slow on older processors.
METHODS: dict[str, dict[str, Callable[..., Run]]] = {
    "inference": {
        "torch float32": dense.default,
        "oneDNN float32": dense.onednn_packed,
        "packed MKL float32": dense.mkl_packed,
        "onnxruntime float32": dense.onnx_packed,
        "torch bfloat16": dense.default,
        "oneDNN bfloat16": dense.onednn_packed,
        **{
            f"torch {engine} int8": partial(dense.dynamic, engine)
            for engine in ("x86", "fbgemm", "onednn", "qnnpack")
        },
        "onnxruntime int8": dense.onnx_int8,
        "oneDNN qlinear int8": dense.onednn_qlinear,
        "torch int_mm int8": dense.int_mm,
    },
    "changing weights": {
        "torch float32": dense.default,
        "oneDNN float32": dense.onednn,
        "onnxruntime float32": dense.onnx_unpacked,
    },
    "training": {
        f"{library} {precision}": partial(dense.training, forward)
        for precision in ("float32", "bfloat16")
        for library, forward in _FORWARDS.items()
    },
}


def _build(use: str, name: str, tensors: Sequence[Any]) -> Run:
    """`tensors` are the weight, bias and input; in training, a gradient too."""
    dtype = torch.bfloat16 if name.endswith("bfloat16") else torch.float32
    return METHODS[use][name](*(x if x is None else x.to(dtype) for x in tensors))


@functools.lru_cache(maxsize=None)
def available(use: str) -> list[str]:
    """Only a trial tells what this build of a library offers on this processor."""
    square, names = torch.ones(32, 32), []
    for name in METHODS[use]:
        with contextlib.suppress(AttributeError, ImportError, RuntimeError):
            _build(use, name, [square, None, square, *[square] * (use == "training")])()
            names.append(name)
    return names


def describe() -> dict[str, str]:
    found = available("inference")
    return {
        # The trial has imported it, if it is installed.
        "onnxruntime": getattr(sys.modules.get("onnxruntime"), "__version__", "not installed"),
        "dense forms": ", ".join(found),
        "missing dense forms": ", ".join(x for x in METHODS["inference"] if x not in found),
    }


def _candidates(
    use: str, precision: str, whole: Sequence[Any], sample: Sequence[Any]
) -> Candidates:
    # Where bfloat16 is slow a user stays in float32, so float32 competes too.
    allowed = (precision, "float32") if precision == "bfloat16" else precision
    names = [name for name in available(use) if name.endswith(allowed)]
    variants = [
        Variant(
            name,
            partial(_build, use, name, whole),
            partial(_build, use, name, sample),
            None if use == "changing weights" else whole[0].numel() * PRECISIONS[name.split()[-1]],
            own_threads=name.startswith(("onnxruntime", "torch qnnpack")),
        )
        for name in names or [x for x in available(use) if x.endswith("float32")]
    ]
    return Candidates((use, precision, *(x if x is None else x.shape for x in whole)), variants)


def linear(
    weight: Tensor,
    bias: Tensor | None,
    x: Tensor,
    precision: str = "float32",
    grad_output: Tensor | None = None,
) -> Candidates:
    """All are given in float32. With `grad_output`, the gradients of all three are found too."""
    few = slice(-(-len(weight) // SAMPLE))
    whole, sample = [weight, bias, x], [weight[few], bias if bias is None else bias[few], x]
    if grad_output is None:
        return _candidates("inference", precision, whole, sample)
    return _candidates("training", precision, [*whole, grad_output], [*sample, grad_output[:, few]])


def sparse_times_dense(matrix: Tensor, x: Tensor) -> Candidates:
    """`matrix @ x` as a layer. Transposing `x` and the result is not timed."""

    def transposed(build: Callable[[], Run]) -> Run:
        run = build()
        return lambda: run().T

    candidates = linear(matrix, None, x.T.contiguous())
    variants = [x._replace(build=partial(transposed, x.build)) for x in candidates.variants]
    return candidates._replace(variants=variants)


def product_of_inputs(a: Tensor, b: Tensor) -> Candidates:
    """`a @ b`, where neither is known early enough to be packed."""
    weight = b.T.contiguous()
    sample = weight[: -(-len(weight) // SAMPLE)]
    return _candidates("changing weights", "float32", [weight, None, a], [sample, None, a])
