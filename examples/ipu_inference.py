"""Run a sparse attention layer on an IPU, and compare it with the same layer on the CPU."""

import argparse

import poptorch
import torch

import popsparse_py as ps
from popsparse_py import patterns as P


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipu-model", action="store_true", help="simulate the IPU on the host")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    pattern = P.causal() & (P.sliding_window(64) | P.global_tokens(4))
    layer = ps.nn.BlockSparseAttention(64, 2, pattern).eval()
    tokens = torch.randn(1, 256, 64)
    with torch.no_grad():
        expected = layer(tokens)

    options = poptorch.Options().useIpuModel(arguments.ipu_model)
    out = poptorch.inferenceModel(layer, options)(tokens)  # the first call compiles
    print(f"largest difference from the CPU: {(out - expected).abs().max():.2g}")


if __name__ == "__main__":
    main()
