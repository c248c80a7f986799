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

        covers = cuda._covers

        def checked(operand, block, depth=0):
            covered = covers(operand, block, depth)
            uncovered = block[0] % 16 or block[1] % 16 or operand.dtype is torch.float64
            assert covered or uncovered or depth > 256, "fell back on portable"
            return covered

        with mock.patch.object(cuda, "_covers", checked):
            yield

    def run(self, *arguments, **constants):
        with self.active():
            return super().run(*arguments, **constants)


TARGET = Cuda()
