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
