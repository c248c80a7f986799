import pytest
import torch

from popsparse_py import _backends, _native
from popsparse_py._backends import cpu

from support import targets


@pytest.fixture(params=_native.instruction_sets())
def kernels(request, monkeypatch):
    """The cpu target, on each instruction set that this machine runs."""
    monkeypatch.setitem(_backends._loaded, "cpu", cpu.CpuKernels(request.param))
    return targets.load("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
