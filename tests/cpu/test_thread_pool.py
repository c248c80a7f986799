"""The kernels run on torch's own OpenMP threads, whichever compiler built them."""

import subprocess
import sys

import pytest

PROGRAM = """
import os
import torch
import popsparse_py as ps

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(3)
x = torch.ones(1, 1, 1024, 16)  # too small for torch's threads
before = threads()
ps.attention(x, x, x, ps.patterns.causal())
ours = threads()
torch.ones(2**22).exp()
print(ours - before, threads() - ours)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_kernels_start_the_threads_that_torch_then_uses(pytestconfig):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=pytestconfig.rootpath)
    assert printed.split() == [b"2", b"0"]
