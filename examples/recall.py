"""Learns to recall facts from far back with TopK, which a window of the same budget cannot do.

A sequence states 448 facts, each a name with a colour, and then asks for the colours of 64 names.
"""

import argparse

import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P

NAMES, COLOURS, FACTS, QUESTIONS, WIDTH = 512, 16, 448, 64, 64
BUDGET = 64  # keys that a query sees


class Recall(nn.Module):
    def __init__(self, pattern, select=None):
        super().__init__()
        self.names = nn.Embedding(NAMES, WIDTH)
        self.colours = nn.Embedding(COLOURS + 1, WIDTH)  # the last stands for a question
        self.attention = ps.nn.BlockSparseAttention(WIDTH, 1, pattern, select=select)
        self.head = nn.Linear(WIDTH, COLOURS)

    def forward(self, names, colours):
        names, colours = self.names(names), self.colours(colours)
        return self.head(self.attention(names + colours)[:, FACTS:])


def sequences(count):
    """The names, the colours and the answers. Every sequence pairs them in its own way."""
    names = torch.rand(count, NAMES).argsort(1)[:, :FACTS]
    colours = torch.randint(COLOURS, (count, FACTS))
    asked = torch.rand(count, FACTS).argsort(1)[:, :QUESTIONS]
    blanks = torch.full((count, QUESTIONS), COLOURS)
    questions, answers = names.gather(1, asked), colours.gather(1, asked)
    return torch.cat([names, questions], 1), torch.cat([colours, blanks], 1), answers


def accuracy_after_training(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        *inputs, answers = sequences(16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*inputs).mT, answers).backward()
        optimizer.step()
    *inputs, answers = sequences(64)
    with torch.no_grad():
        return (model(*inputs).argmax(2) == answers).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    rule = ps.TopK(BUDGET, block=(1, 4), local=4, first=0)
    for name, arguments in [("window", [P.sliding_window(BUDGET)]), ("TopK", [P.causal(), rule])]:
        torch.manual_seed(0)
        accuracy = accuracy_after_training(Recall(*arguments), steps)
        print(f"{name}, {BUDGET} keys a query: {accuracy:.0%} of the answers are right")
    print(f"chance: {1 / COLOURS:.0%}")


if __name__ == "__main__":
    main()
