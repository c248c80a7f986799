import contextlib
import functools
import importlib.util
from unittest import mock

import torch

from popsparse_py._backends import portable
from popsparse_py._index import BlockIndex

from . import Target


def _only_if_uncovered(operation, *arguments):
    """Were every call to fall back, the tests would pass without a kernel having run."""
    index = next(x for x in arguments if isinstance(x, BlockIndex))
    too_deep = operation.__name__ == "attention" and max(x.shape[3] for x in arguments[:3]) > 256
    odd_block = index.block[0] % 16 or index.block[1] % 16
    assert odd_block or too_deep or arguments[0].dtype is torch.float64, "fell back on portable"
    return operation(portable.Portable(), *arguments)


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
        """What must hold while the kernels run."""
        guarded = {
            name: functools.partial(_only_if_uncovered, getattr(portable.Portable, name))
            for name in ("matmul", "sampled", "softmax", "attention")
        }
        with mock.patch.multiple(portable.BACKEND, **guarded):
            yield

    def run(self, *arguments, **constants):
        with self.active():
            return super().run(*arguments, **constants)


TARGET = Cuda()
