"""The dense implementations of `x @ weight.T + bias` that a user could pick."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from . import dense_onnxruntime, dense_torch
from .baseline_selection import SAMPLE, Candidates, Variant
from .timing import Run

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


# Within a use, float32 comes before bfloat16, which is very slow without its instructions.
METHODS = {
    "inference": [
        Method("torch", "float32", dense_torch.default),
        Method("oneDNN", "float32", dense_torch.onednn_packed),
        Method("packed MKL", "float32", dense_torch.mkl_packed),
        Method("onnxruntime", "float32", dense_onnxruntime.float32, own_threads=True),
        Method("torch", "bfloat16", dense_torch.default),
        Method("oneDNN", "bfloat16", dense_torch.onednn_packed),
        *(
            Method(f"torch {engine}", "int8", partial(dense_torch.dynamic, engine), own_threads)
            for engine, own_threads in [
                ("x86", False),
                ("fbgemm", False),
                ("onednn", False),
                ("qnnpack", True),
            ]
        ),
        Method("onnxruntime", "int8", dense_onnxruntime.int8, own_threads=True),
        Method("oneDNN qlinear", "int8", dense_torch.onednn_qlinear),
        Method("torch int_mm", "int8", dense_torch.int_mm),
    ],
    "changing weights": [
        Method("torch", "float32", dense_torch.default),
        Method("oneDNN", "float32", dense_torch.onednn),
        Method("onnxruntime", "float32", dense_onnxruntime.unpacked, own_threads=True),
    ],
    "training": [
        Method(library, precision, build)
        for precision in ("float32", "bfloat16")
        for library, build in [
            ("torch", dense_torch.training),
            ("oneDNN", dense_torch.onednn_training),
        ]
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
        "onnxruntime": dense_onnxruntime.version(),
        "dense forms": ", ".join(names[True]),
        "missing dense forms": ", ".join(names[False]),
    }


def _candidates(
    use: str, precision: str, whole: Sequence[Any], sample: Sequence[Any]
) -> Candidates:
    # Where bfloat16 is slow a user stays in float32, so float32 competes too.
    allowed = {precision, "float32"} if precision == "bfloat16" else {precision}
    methods = [method for method in available(use) if method.precision in allowed]
    variants = [
        Variant(
            method.name,
            partial(method.built, *whole),
            partial(method.built, *sample),
            None if use == "changing weights" else whole[0].numel() * _BYTES[method.precision],
            method.own_threads,
        )
        for method in methods or [x for x in available(use) if x.precision == "float32"]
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
    variants = [
        variant._replace(build=partial(transposed, variant.build))
        for variant in candidates.variants
    ]
    return candidates._replace(variants=variants)


def product_of_inputs(a: Tensor, b: Tensor) -> Candidates:
    """`a @ b`, where neither is known early enough to be packed."""
    weight = b.T.contiguous()
    sample = weight[: -(-len(weight) // SAMPLE)]
    return _candidates("changing weights", "float32", [weight, None, a], [sample, None, a])
