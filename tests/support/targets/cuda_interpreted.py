"""The Triton kernels on CPU tensors, under TRITON_INTERPRET=1."""

import contextlib
import importlib.util
import os
import types
from unittest import mock

import numpy as np
import torch

from .cuda import Cuda

_MOST_LISTS = float("inf") if os.environ.get("POPSPARSE_ALL_KERNELS") == "1" else 40
_signatures = {}


def _extents(arguments):
    """Where the bytes of each tensor start and end, in arguments and their tuples."""
    for x in arguments:
        if isinstance(x, tuple):
            yield from _extents(x)
        elif isinstance(x, torch.Tensor) and x.numel():
            last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
            yield x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _check_specialisation(kernel, *arguments):
    """The interpreter ignores what a compiler would be told of the arguments. It must be true."""
    from popsparse_py._backends.cuda import arguments as records
    from popsparse_py._backends.cuda import launch

    *given, tiling = arguments
    named = types.SimpleNamespace(__name__=kernel.fn.__name__, arg_names=kernel.arg_names)
    source = launch._source(named, tiling, given)
    told = source.signature, source.attrs, list(source.constants)
    assert _signatures.setdefault((kernel.fn, launch._cache_key(given)), told) == told

    def check(x, kind, path, is_strided=False):
        if kind == "constexpr":
            assert isinstance(x, records.Specialization) or x == source.constants[path], path
        elif isinstance(x, tuple):
            for n, pair in enumerate(zip(x, kind)):
                check(*pair, (*path, n), isinstance(x, records.Matrices))
        elif isinstance(x, torch.Tensor):
            assert is_strided or x.is_contiguous(), path
        else:
            assert kind != "i32" or -(2**31) <= x < 2**31, path
        for _, multiple in source.attrs.get(path, ()):
            assert (x.data_ptr() if isinstance(x, torch.Tensor) else x) % multiple == 0, path

    for n, pair in enumerate(zip(given, source.signature.values())):
        check(*pair, (n,))


def _without_long_selections():
    """Each list is a program, which takes the interpreter 30 ms. So many go to torch's ops."""
    from popsparse_py._backends.cuda import attention

    is_within_limits = attention.is_within_limits

    def is_quick(q, v, index, options):
        if options.block_indices is not None:
            lines = options.block_indices.shape[2] + v.shape[2] // options.kv_block_size
            if len(q) * max(v.shape[1], options.block_indices.shape[1]) * lines > _MOST_LISTS:
                return False
        return is_within_limits(q, v, index, options)

    return mock.patch.object(attention, "is_within_limits", is_quick)


@contextlib.contextmanager
def _mended_interpreter():
    """Gives the interpreter a GPU's bfloat16, and a check of every address that it touches.

    As shipped, it multiplies bfloat16 bit patterns as integers, and truncates where a GPU rounds.
    Its BLAS also sums each element of a product in an order that depends on where it lies.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    plain = interpreter.InterpreterBuilder()
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    extents, patched = [], {}

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(x, dtype):
        if dtype.scalar != tl.bfloat16:
            return plain.cast_impl(widened(x), dtype)
        rounded = torch.tensor(x.data).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(a, b, total, *_):
        left, right = (np.ascontiguousarray(widened(x).data, total.data.dtype) for x in (a, b))
        return handle((left[:, :, None] * right).sum(1) + total.data, total.dtype.scalar)

    def check(pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            high += pointers.get_element_ty().primitive_bitwidth // 8
            assert any(start <= low and high <= end for start, end in extents), "out of bounds"

    def load(pointers, mask, *rest):
        check(pointers, mask)
        return plain.create_masked_load(pointers, mask, *rest)

    def store(pointers, values, mask, *rest):
        check(pointers, mask)
        return plain.create_masked_store(pointers, values, mask, *rest)

    def checked_launch(executor, *arguments, **options):
        _check_specialisation(executor, *arguments)
        extents[:] = _extents(arguments)
        patched.clear()
        return launch(executor, *arguments, **options)

    def patch_once(function):
        # Each call of a device function would patch the language anew: most of the running time.
        if function.__module__ not in patched:
            scope = patched[function.__module__] = patch_language(function)
            # Triton 3.6 calls int() on an array here, which NumPy 2.4 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())
        return patched[function.__module__]

    with contextlib.ExitStack() as stack:
        for context in (
            mock.patch.multiple(
                builder,
                options=interpreter.InterpreterOptions(sanitize_overflow=False),  # slow, and inert
                cast_impl=cast,
                create_dot=dot,
                create_masked_load=load,
                create_masked_store=store,
            ),
            mock.patch.object(interpreter.GridExecutor, "__call__", checked_launch),
            mock.patch.object(interpreter, "_patch_lang", patch_once),
            np.errstate(all="ignore"),  # as on a GPU, overflow is no event
        ):
            stack.enter_context(context)
        yield


class CudaInterpreted(Cuda):
    device = "cpu"
    blocks = (16, 32, 64, (32, 16), (16, 48))
    largest = 50
    examples = 8

    def missing(self):
        if importlib.util.find_spec("triton") is None:
            return "needs Triton"
        import triton

        return None if triton.knobs.runtime.interpret else "needs TRITON_INTERPRET=1"

    @contextlib.contextmanager
    def active(self):
        with super().active(), _mended_interpreter(), _without_long_selections():
            yield


TARGET = CudaInterpreted()
