"""Prune BERT's encoder in 32 x 32 blocks, with no retraining: its speed beside its accuracy.

Needs the `hf` extra, and downloads google-bert/bert-base-uncased.
"""

import argparse
import copy
import statistics
import time
import warnings
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import popsparse_py as ps

NAME = "google-bert/bert-base-uncased"
BATCH, LENGTH = 8, 128
DENSITIES = 1.0, 0.95, 0.9, 0.75, 0.5, 0.1


def passages(tokenizer, count):
    """`[count, LENGTH]` tokens, spread over the Python language reference that `help()` shows."""
    text = " ".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[:: len(rows) // count][:count].clone()
    rows[:, 0], rows[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    return rows


def median_seconds(models, tokens, rounds):
    """The models take turns, so that noise falls on all alike."""
    times = [[] for _ in models]
    for _ in range(rounds):
        for model, own in zip(models, times):
            start = time.perf_counter()
            model(tokens)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def accuracy(model, inputs, tokens, hidden):
    """The share of `tokens` that the model guesses where `hidden` is True."""
    guesses = model.cls(model.bert(inputs).last_hidden_state[hidden]).argmax(-1)
    return (guesses == tokens[hidden]).float().mean()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each model")
    parser.add_argument("--densities", type=float, nargs="+", default=DENSITIES)
    arguments = parser.parse_args()
    dense = AutoModelForMaskedLM.from_pretrained(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = passages(tokenizer, 32)
    hidden = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0)) < 0.15
    hidden[:, [0, -1]] = False
    inputs = tokens.masked_fill(hidden, tokenizer.mask_token_id)

    warnings.filterwarnings("ignore", ".*Leave such a layer out")  # the table shows the harm
    print(
        f"{int(hidden.sum())} hidden tokens. Speed is over the dense model's, on a batch of "
        f"{BATCH} x {LENGTH} with {torch.get_num_threads()} threads."
    )
    print("blocks kept  tokens guessed  speed")
    for density in arguments.densities:
        sparse = copy.deepcopy(dense)
        ps.sparsify(sparse, 32, density, include="bert.encoder.*")
        guessed = accuracy(sparse, inputs, tokens, hidden)
        ours, theirs = median_seconds([sparse.bert, dense.bert], inputs[:BATCH], arguments.rounds)
        print(f"{density:11.0%}  {guessed:14.1%}  {theirs / ours:4.1f}x")


if __name__ == "__main__":
    main()
