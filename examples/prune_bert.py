"""Prune BERT's encoder to a tenth in 32 x 32 blocks, and compare it with the masked dense model.

Needs the `hf` extra, and downloads google-bert/bert-base-uncased.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import popsparse_py as ps

NAME = "google-bert/bert-base-uncased"
BATCH, LENGTH = 8, 128


def pruned(model, density):
    model = copy.deepcopy(model)
    return model, ps.sparsify(model, 32, density, include="bert.encoder.*")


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


def compare(model, tokenizer, rounds):
    sparse, report = pruned(model, 0.1)
    masked = ps.densify(copy.deepcopy(sparse))
    tokens = passages(tokenizer, BATCH)
    ours, theirs = (each.bert(tokens).last_hidden_state for each in (sparse, masked))
    print(report)
    print(f"Encoder weights: {report.bytes_after / report.bytes_before:.2%} of the dense bytes")
    print(f"Largest difference from the masked dense model: {(ours - theirs).abs().max():.1e}")
    fast, slow = median_seconds([sparse.bert, masked.bert], tokens, rounds)
    print(
        f"A batch of {BATCH} x {LENGTH} on {torch.get_num_threads()} threads: {fast * 1e3:.0f} ms, "
        f"against {slow * 1e3:.0f} ms dense ({slow / fast:.2f}x)"
    )


def measure_accuracy(model, tokenizer):
    tokens = passages(tokenizer, 32)
    hidden = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0)) < 0.15
    hidden[:, [0, -1]] = False
    inputs = tokens.masked_fill(hidden, tokenizer.mask_token_id)
    print(f"Share of {int(hidden.sum())} hidden tokens guessed, with no retraining:")
    for density in 1.0, 0.95, 0.9, 0.75, 0.5, 0.1:
        sparse, _ = pruned(model, density)
        guesses = sparse.cls(sparse.bert(inputs).last_hidden_state[hidden]).argmax(-1)
        print(f"{density:5.0%} of blocks kept: {(guesses == tokens[hidden]).float().mean():.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timings of each model")
    parser.add_argument("--accuracy", action="store_true", help="measure that instead, by density")
    arguments = parser.parse_args()
    model = AutoModelForMaskedLM.from_pretrained(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    with torch.no_grad():
        if arguments.accuracy:
            measure_accuracy(model, tokenizer)
        else:
            compare(model, tokenizer, arguments.rounds)


if __name__ == "__main__":
    main()
