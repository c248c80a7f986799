import pytest
import torch

from popsparse_py import _backends, _native
from popsparse_py._backends import cpu

from support import targets

# The others differ from one of these in int8 alone.
FLOAT_SETS = [name for name in _native.instruction_sets() if not name.endswith(("vnni", "dot"))]


@pytest.fixture(params=FLOAT_SETS)
def kernels(request, monkeypatch):
    """The cpu target, on each instruction set that this machine runs."""
    monkeypatch.setitem(_backends._loaded, "cpu", cpu.CpuKernels(request.param))
    return targets.load("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
