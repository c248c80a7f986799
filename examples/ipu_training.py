"""Train sparse attention and a sparse linear layer on an IPU, to recall the previous token."""

import argparse

import poptorch
import torch
from torch import Tensor, nn

import popsparse_py as ps
from popsparse_py import patterns as P

LENGTH, WIDTH = 128, 32


class Recall(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = ps.nn.BlockSparseAttention(WIDTH, 2, P.sliding_window(2))
        layout = ps.Layout.from_pattern(P.block_diagonal(16), (WIDTH, WIDTH), block=16)
        self.linear = ps.nn.BlockSparseLinear(WIDTH, WIDTH, layout)

    def forward(self, tokens: Tensor) -> Tensor:
        out = self.linear(self.attention(tokens))
        # PopTorch wants the loss to be computed, and marked, inside the model.
        return poptorch.identity_loss((out[:, 1:] - tokens[:, :-1]) ** 2, reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipu-model", action="store_true", help="simulate the IPU on the host")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Recall()
    options = poptorch.Options().useIpuModel(arguments.ipu_model)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01)
    train = poptorch.trainingModel(model, options, optimizer)
    for step in range(1, arguments.steps + 1):
        loss = train(torch.randn(4, LENGTH, WIDTH))
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
