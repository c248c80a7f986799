"""Trains attention on one sequence that is cut over several processes or machines.

torchrun --standalone --nproc-per-node 2 examples/long_sequence.py
"""

from __future__ import annotations

import time

import torch
from torch import distributed

import popsparse_py as ps
from popsparse_py import patterns as P

HEADS, PIECE, DEPTH = 4, 8192, 64


def main() -> None:
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    q, k, v = (torch.randn(1, HEADS, PIECE, DEPTH, requires_grad=True) for _ in range(3))

    pattern = (P.sliding_window(256) | P.global_tokens(4)) & P.causal()
    out = ps.distributed.attention(q, k, v, pattern)
    loss = out.square().mean()
    loss.backward()

    first = rank * PIECE
    print(f"rank {rank}: tokens {first} to {first + PIECE - 1}, loss {loss.item():.4f}")
    time.sleep(0.5)  # torch 2.0 deadlocks if a gloo thread is still freeing its tensors
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
