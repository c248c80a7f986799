"""Runs a script as the ranks of a gloo group, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import popsparse_py as ps


def results_of_ranks(script, count, folder):
    """The script takes the folder and its rank, and saves `<rank>.pt` there."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(ps.__file__).parents[1]),
    }
    commands = [[sys.executable, script, folder, str(rank)] for rank in range(count)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(count)]
