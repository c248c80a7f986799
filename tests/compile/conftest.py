import pytest
import torch
import torch._dynamo


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
