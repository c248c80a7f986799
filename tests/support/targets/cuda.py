import contextlib
import importlib.util
from unittest import mock

import torch

from . import Target


class Cuda(Target):
    backend = "cuda"
    device = "cuda"
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    blocks = (16, 32, 64, 128, (32, 16), (16, 128), (48, 96))
    largest = 300
    examples = 20  # nearly every one compiles its own kernels

    def missing(self):
        if not torch.cuda.is_available():
            return "needs a GPU"
        if importlib.util.find_spec("triton") is None:
            return "needs Triton"
        import triton

        return "needs TRITON_INTERPRET unset" if triton.knobs.runtime.interpret else None

    @contextlib.contextmanager
    def active(self):
        """Were every call to fall back, the tests would pass without a kernel having run."""
        from popsparse_py._backends import cuda

        choose = cuda.CudaKernels._for

        def checked(kernels, operand, index, depth=0):
            chosen = choose(kernels, operand, index, depth)
            odd_block = index.block[0] % 16 or index.block[1] % 16
            uncovered = odd_block or operand.dtype is torch.float64 or depth > 256
            assert uncovered or isinstance(chosen, cuda.TritonKernels), "fell back on portable"
            return chosen

        with mock.patch.object(cuda.CudaKernels, "_for", checked):
            yield

    def run(self, *arguments, **constants):
        with self.active():
            return super().run(*arguments, **constants)


TARGET = Cuda()
