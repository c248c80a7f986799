"""Runs a pretrained language model with a few global tokens and a sliding window.

Reports that the result equals dense attention under the same mask, and then perplexity and speed
against full attention. Needs the `hf` extra, and downloads the model.

    python examples/hf_long_context.py --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 4096
"""

import argparse
import math
import pathlib
import pydoc_data.topics
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import popsparse_py as ps
from popsparse_py import patterns as P

PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there", "Hi"]
NEW_TOKENS = 16
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--global-tokens", type=int, default=4)
    parser.add_argument(
        "--text", type=pathlib.Path, help="a UTF-8 file; by default, Python's language reference"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 for none")
    return parser.parse_args()


def require_equal(what, difference, largest):
    print(f"{what}: logits differ by at most {difference:.1e} (largest logit {largest:.0f})")
    if not difference <= 1e-4 * largest:
        raise SystemExit("that is more than rounding explains")


def compare_with_eager(model, tokenizer):
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    logits, tokens = [], []
    for name in ("eager", "everything"):
        model.set_attn_implementation(name)
        logits.append(model(**batch).logits[batch.attention_mask.bool()])
        tokens.append(model.generate(**batch, **GREEDY))
    difference = (logits[0] - logits[1]).abs().max()
    require_equal("full() against eager, left-padded", difference, logits[0].abs().max())
    if not torch.equal(*tokens):
        raise SystemExit("the greedy tokens differ")
    print(f"  and the {NEW_TOKENS} greedy tokens of each of {len(PROMPTS)} prompts are the same")


def logits_in_parts(model, name, ids, mask=None):
    """All at once, they would take more memory than the model."""
    model.set_attn_implementation(name)
    hidden = model.base_model(ids, attention_mask=mask, use_cache=False).last_hidden_state
    return map(model.get_output_embeddings(), hidden[0, :-1].split(256))


def compare_quality(model, ids, window, global_tokens):
    i, j = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
    mask = (j <= i) & ((i - j < window) | (j < global_tokens))
    runs = {
        "full attention": logits_in_parts(model, "sdpa", ids),
        "window and global tokens": logits_in_parts(model, "sparse", ids),
        "the same mask, dense": logits_in_parts(model, "sdpa", ids, mask[None, None]),
        "window alone": logits_in_parts(model, "window", ids),
    }
    losses, differences, magnitudes = dict.fromkeys(runs, 0.0), [], []
    for targets, *parts in zip(ids[0, 1:].split(256), *runs.values()):
        for name, logits in zip(runs, parts):
            losses[name] += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        differences.append((parts[1] - parts[2]).abs().max())
        magnitudes.append(parts[2].abs().max())
    difference, largest = torch.stack(differences).max(), max(magnitudes)
    require_equal("sparse against dense under the same mask", difference, largest)
    print(f"perplexity on {ids.shape[1]} tokens")
    for name, loss in losses.items():
        print(f"  {name:26}{math.exp(loss / (ids.shape[1] - 1)):9.2f}")


def time_once(model, name, ids):
    """Seconds until the first new token, and then for each further one."""
    model.set_attn_implementation(name)
    prompt, stamps = ids[:, :-NEW_TOKENS], [time.perf_counter()]

    def stamp(_, scores):
        stamps.append(time.perf_counter())
        return scores

    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, min_new_tokens=NEW_TOKENS, logits_processor=[stamp], **GREEDY
    )
    return stamps[1] - stamps[0], (stamps[-1] - stamps[1]) / (NEW_TOKENS - 1)


def compare_speed(model, ids, rounds):
    times = {"sdpa": [], "sparse": []}
    for _ in range(rounds):
        for name, own in times.items():
            own.append(time_once(model, name, ids))
    print(f"median of {rounds} rounds, {torch.get_num_threads()} threads")
    for n, step in enumerate([f"prefill of {ids.shape[1] - NEW_TOKENS} tokens", "one more token"]):
        dense, sparse = (statistics.median(row[n] for row in own) for own in times.values())
        print(
            f"  {step:26}full (sdpa) {dense * 1e3:8.1f} ms, "
            f"sparse {sparse * 1e3:8.1f} ms: {dense / sparse:.2f}x"
        )


@torch.no_grad()
def main():
    args = read_arguments()
    torch.set_num_threads(args.threads)
    window = P.sliding_window(args.window)
    ps.hf.register("everything", P.full())
    ps.hf.register("window", window)
    ps.hf.register("sparse", window | P.global_tokens(args.global_tokens))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    topics = pydoc_data.topics.topics
    text = args.text.read_text("utf-8-sig") if args.text else topics["compound"]
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    most = min(ids.shape[1], model.config.max_position_embeddings)
    if not NEW_TOKENS < args.tokens <= most:
        raise SystemExit(f"--tokens must be {NEW_TOKENS + 1} to {most} for this model and text")

    compare_with_eager(model, tokenizer)
    compare_quality(model, ids, args.window, args.global_tokens)
    if args.rounds > 0:
        compare_speed(model, ids, args.rounds)


if __name__ == "__main__":
    main()
