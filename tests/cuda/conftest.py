from unittest import mock

import pytest

from support import targets


@pytest.fixture
def triton_target():
    """The kernels on a GPU, or else under the interpreter."""
    for name in ("cuda", "cuda_interpreted"):
        target = targets.load(name)
        if not target.missing():
            return target
    pytest.skip(f"needs a GPU or Triton's interpreter, which {target.missing()}")


@pytest.fixture
def launches(triton_target, monkeypatch):
    """A mock that passes on each launch."""
    from popsparse_py._backends.cuda import attention, launch, matmul_softmax

    spy = mock.Mock(wraps=launch.launch)
    for module in (attention, matmul_softmax):
        monkeypatch.setattr(module, "launch", spy)
    return spy
