"""Runs a script as the ranks of a gloo group, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import popsparse_py as ps


def results_of_ranks(script, count, folder):
    """The script takes the folder and its rank, and saves `<rank>.pt` there."""
    _run([[sys.executable, script, folder, str(rank)] for rank in range(count)])
    return _results(count, folder)


def results_under_torchrun(script, count, folder):
    """The script takes the folder alone."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc_per_node={count}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    _run([[sys.executable, "-m", "torch.distributed.run", *options, script, folder]])
    return _results(count, folder)


def _run(commands):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(ps.__file__).parents[1]),
    }
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.terminate()  # torchrun then ends its workers


def _results(count, folder):
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(count)]
