import pytest

import popsparse_py as ps


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with ps.use_backend(request.param):
        yield request.param
