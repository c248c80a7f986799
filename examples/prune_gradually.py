"""Prune the demo's byte model to a quarter while it trains, beside the same model left dense."""

import argparse

import torch

import popsparse_py as ps
from popsparse_py._cli import byte_model as demo

BLOCK, DENSITY = 16, 0.25
LAYERS = "layers.*"  # every linear layer but the output head


def new_model():
    torch.manual_seed(0)
    return demo.ByteTransformer()


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))


def train_dense(corpus, steps):
    model = new_model()
    for _ in demo.train(model, new_optimizer(model), corpus, steps):
        pass
    return model


def train_while_pruning(corpus, steps):
    model = new_model()
    ps.sparsify(model, BLOCK, density=1.0, include=LAYERS)  # block-sparse, with every block
    optimizer = new_optimizer(model)
    pruner = ps.pruning.GradualPruner(
        model, optimizer, DENSITY, start=steps // 10, end=steps * 2 // 3, every=10
    )
    for _ in demo.train(model, optimizer, corpus, steps):
        pruner.step()
    return model


def show(name, model, corpus):
    parameters = sum(parameter.numel() for parameter in model.layers.parameters())
    print(f"{name:31} {parameters:10,} {demo.held_out_loss(model, corpus, 64):14.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--context", type=int, default=1024)
    arguments = parser.parse_args()
    corpus = demo.Corpus(demo.read_text(), arguments.context)

    print(f"{'':31} parameters  held-out loss")
    model = train_dense(corpus, arguments.steps)
    show("dense", model, corpus)
    ps.sparsify(model, BLOCK, DENSITY, include=LAYERS)
    show(f"pruned to {DENSITY:.0%} after training", model, corpus)
    model = train_while_pruning(corpus, arguments.steps)
    show(f"pruned to {DENSITY:.0%} while training", model, corpus)


if __name__ == "__main__":
    main()
