"""A child that is forked during another thread's first call inherits no lock of an import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import popsparse_py as ps

# The import stops, holding its module's lock, until the fork has begun. Hooks run latest first, so
# this one runs before the package's own. An unguarded fork then keeps the GIL until it is done.
FORK_DURING_AN_IMPORT = """
import importlib.machinery, os, signal, sys, threading
import popsparse_py as ps

importing, forking = threading.Event(), threading.Event()
execute = importlib.machinery.SourceFileLoader.exec_module

def paused(loader, module):
    if module.__name__ == "popsparse_py.csr":
        importing.set()
        forking.wait()
    execute(loader, module)

importlib.machinery.SourceFileLoader.exec_module = paused
os.register_at_fork(before=forking.set)
threading.Thread(target=lambda: ps.csr).start()
importing.wait()
sys.setswitchinterval(100)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(0 if callable(ps.csr.transpose) else 1)
assert os.wait()[1] == 0
"""


def run(*arguments, folder):
    root = str(Path(ps.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": root, "MPLBACKEND": "agg"}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def test_a_fork_waits_for_an_import(tmp_path):
    run("-c", FORK_DURING_AN_IMPORT, folder=tmp_path)


def test_no_first_call_imports_anything_that_a_fork_would_not_wait_for(tmp_path):
    unguarded = run(str(Path(__file__).with_name("first_calls.py")), folder=tmp_path)
    assert json.loads(unguarded) == {}
