"""The dense forms of `x @ weight.T + bias` that a user could pick, in each precision."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._bench import dense_ops
from ..clock import Run
from ..heats import SAMPLE, Field, Form
from . import in_onnxruntime, in_torch

PRECISIONS = ("float32", "bfloat16", "int8")
_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


class Method(NamedTuple):
    library: str
    precision: str
    build: Callable[..., Run]  # takes the weight, bias and input; in training, a gradient too
    own_threads: bool = False

    @property
    def name(self) -> str:
        return f"{self.library} {self.precision}"

    def built(self, *tensors: Any) -> Run:
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        return self.build(*(x if x is None else x.to(dtype) for x in tensors))


# Within a use, float32 comes before bfloat16, which is hopeless without its instructions.
METHODS = {
    "inference": [
        Method("torch", "float32", in_torch.default),
        Method("oneDNN", "float32", dense_ops.onednn_packed),
        Method("packed MKL", "float32", dense_ops.mkl_packed),
        Method("onnxruntime", "float32", in_onnxruntime.float32, own_threads=True),
        Method("torch", "bfloat16", in_torch.default),
        Method("oneDNN", "bfloat16", dense_ops.onednn_packed),
        *(
            Method(f"torch {engine}", "int8", partial(in_torch.dynamic, engine), own_threads)
            for engine, own_threads in [
                ("x86", False),
                ("fbgemm", False),
                ("onednn", False),
                ("qnnpack", True),
            ]
        ),
        Method("onnxruntime", "int8", in_onnxruntime.int8, own_threads=True),
        Method("oneDNN qlinear", "int8", in_torch.onednn_qlinear),
        Method("torch int_mm", "int8", in_torch.int_mm),
    ],
    "changing weights": [
        Method("torch", "float32", in_torch.default),
        Method("oneDNN", "float32", dense_ops.onednn),
        Method("onnxruntime", "float32", in_onnxruntime.of_two_inputs, own_threads=True),
    ],
    "training": [
        Method(library, precision, build)
        for precision in ("float32", "bfloat16")
        for library, build in [("torch", in_torch.training), ("oneDNN", in_torch.onednn_training)]
    ],
}


def _works(method: Method, use: str) -> bool:
    """Only a trial tells what this build of a library offers on this processor."""
    square = torch.ones(32, 32)
    try:
        method.built(square, None, square, *[square] * (use == "training"))()
    except (AttributeError, ImportError, RuntimeError):
        return False
    return True


@functools.lru_cache(maxsize=None)
def available(use: str) -> list[Method]:
    return [method for method in METHODS[use] if _works(method, use)]


def describe() -> dict[str, str]:
    names = {
        is_there: [
            x.name for x in METHODS["inference"] if (x in available("inference")) == is_there
        ]
        for is_there in (True, False)
    }
    return {
        "onnxruntime": in_onnxruntime.version(),
        "dense forms": ", ".join(names[True]),
        "missing dense forms": ", ".join(names[False]),
    }


def _field(use: str, precision: str, whole: Sequence[Any], sample: Sequence[Any]) -> Field:
    # Whoever finds bfloat16 slow stays in float32, and so pays for no conversion.
    allowed = {precision, "float32"} if precision == "bfloat16" else {precision}
    methods = [method for method in available(use) if method.precision in allowed]
    forms = [
        Form(
            method.name,
            partial(method.built, *whole),
            partial(method.built, *sample),
            None if use == "changing weights" else whole[0].numel() * _BYTES[method.precision],
            method.own_threads,
        )
        for method in methods or [x for x in available(use) if x.precision == "float32"]
    ]
    return Field((use, precision, *(x if x is None else x.shape for x in whole)), forms)


def linear(
    weight: Tensor,
    bias: Tensor | None,
    x: Tensor,
    precision: str = "float32",
    upstream: Tensor | None = None,
) -> Field:
    """All are given in float32. With `upstream`, the gradients of all three are found too."""
    few = slice(-(-len(weight) // SAMPLE))
    whole, sample = [weight, bias, x], [weight[few], bias if bias is None else bias[few], x]
    if upstream is None:
        return _field("inference", precision, whole, sample)
    return _field("training", precision, [*whole, upstream], [*sample, upstream[:, few]])


def sparse_times_dense(matrix: Tensor, x: Tensor) -> Field:
    """`matrix @ x` as a layer. It is spared the transposing of `x` and of the result."""

    def transposed(build: Callable[[], Run]) -> Run:
        run = build()
        return lambda: run().T

    field = linear(matrix, None, x.T.contiguous())
    forms = [form._replace(build=partial(transposed, form.build)) for form in field.forms]
    return field._replace(forms=forms)


def product_of_inputs(a: Tensor, b: Tensor) -> Field:
    """`a @ b`, where neither is known early enough to be packed."""
    weight = b.T.contiguous()
    sample = weight[: -(-len(weight) // SAMPLE)]
    return _field("changing weights", "float32", [weight, None, a], [sample, None, a])
