"""Measures what sparse attention gains and loses on a pretrained language model.

It prints perplexity, planted codes found, and the time to the first token, for dense attention, for
a window and for keys chosen from the data. It needs the `hf` extra, and downloads the model. The
default run takes about half an hour on 2 cores; a shorter one:

    python examples/hf_long_context.py --tokens 2048 --rounds 1
"""

import argparse
import inspect
import math
import pathlib
import pydoc_data.topics
import random
import statistics
import time
import warnings

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import popsparse_py as ps
from popsparse_py import patterns as P

COLUMNS = {"sdpa": "sdpa", "everything": "full()", "window": "Window", "chosen": "TopK"}
OWNERS = ["harbour", "library", "garden", "tower", "bakery", "museum", "station", "theatre"]
FACT = "\n\nThe secret code of the {owner} is {code}.\n\n"
QUESTION = "\n\nWhat is the secret code of the {owner}? The secret code of the {owner} is"
QUESTION_TOKENS, ANSWER_TOKENS, EVICTING_TOKENS = 64, 7, 32  # room for each
GREEDY = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True}


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--text", type=pathlib.Path, action="append", help="a UTF-8 file; may be repeated")
    add("--tokens", type=int, help="by default 8192, or as many as the model takes")
    add("--keys", "--window", type=int, help="for each query; by default tokens / 8, at least 256")
    add("--global-tokens", type=int, default=4, help="first tokens that the window keeps too")
    add("--dense-tail", type=int, default=64)
    add("--rounds", type=int, default=6, help=f"each plants {len(OWNERS)} codes, and is timed")
    add("--threads", type=int, default=2)
    return parser.parse_args()


def read_texts(paths, tokenizer, tokens):
    """Each text's first tokens, by its name. The defaults come with Python."""
    texts = {path.name: path.read_text("utf-8-sig") for path in paths or []} or {
        "Python's reference": pydoc_data.topics.topics["compound"],
        "argparse.py": inspect.getsource(argparse),
    }
    for name, text in texts.items():
        texts[name] = tokenizer(text, truncation=True, max_length=tokens).input_ids
        if len(texts[name]) < tokens:
            raise SystemExit(f"{name} has {len(texts[name])} tokens, but --tokens is {tokens}")
    return texts


def register(keys, first, dense_tail):
    window = P.sliding_window(keys - first) | P.global_tokens(first)
    ps.hf.register("everything", P.full())
    ps.hf.register("window", window, dense_tail=dense_tail)
    ps.hf.register("chosen", P.full(), select=ps.TopK(keys), dense_tail=dense_tail)


def each_column(model, progress):
    for name in COLUMNS:
        model.set_attn_implementation(name)
        yield name
        progress.update()


def perplexity(model, ids):
    """Of all but the first token. The logits of all at once would outweigh the model."""
    ids, loss = torch.tensor(ids), 0.0
    hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
    for rows, targets in zip(hidden[:-1].split(256), ids[1:].split(256)):
        logits = model.get_output_embeddings()(rows)
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(loss / (len(ids) - 1))


def perplexity_cells(model, ids, progress):
    dense, *others = (perplexity(model, ids) for _ in each_column(model, progress))
    if not math.isclose(others[0], dense, rel_tol=1e-3):
        raise SystemExit(f"full() gives {others[0]} and sdpa {dense}: more than rounding explains")
    return [
        f"{dense:.2f}",
        *(f"{x:.2f} ({round(100 * (x / dense - 1), 1) + 0:+}%)" for x in others),
    ]


def generate(model, ids, new_tokens, cache=None):
    """The new tokens, the cache, and the seconds until the first of them."""
    prompt, stamps = torch.tensor([ids]), [time.perf_counter()]

    def stamp(_, scores):
        stamps.append(time.perf_counter())
        return scores

    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        eos_token_id=None,
        max_new_tokens=new_tokens,
        logits_processor=[stamp],
        **GREEDY,
    )
    return result.sequences[0, len(ids) :].tolist(), result.past_key_values, stamps[1] - stamps[0]


def plant_codes(tokenizer, ids, seed):
    """One prompt for each code. They have one length, and differ only in the closing question."""

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    rng, document, length = random.Random(seed), list(ids), len(ids) - ANSWER_TOKENS
    owners = rng.sample(OWNERS, len(OWNERS))
    codes = [str(code) for code in rng.sample(range(10000, 100000), len(owners))]
    for n, (owner, code) in enumerate(zip(owners, codes)):
        place = int(length * 0.8 * (n + rng.uniform(0.2, 0.8)) / len(owners))
        document[place:place] = encode(FACT.format(owner=owner, code=code))
    questions = [encode(QUESTION.format(owner=owner)) for owner in owners]
    return {code: document[: length - len(end)] + end for code, end in zip(codes, questions)}


def find_codes(model, tokenizer, prompts, dense_tail):
    """Those that the model answers with, and the time to the first prompt's first token."""
    found, cache, times = set(), None, []
    for code, ids in prompts.items():
        answer, cache, seconds = generate(model, ids, ANSWER_TOKENS, cache)
        times.append(seconds)
        if code in tokenizer.decode(answer):
            found.add(code)
        # What lies before both the question and the dense tail is the same for the next prompt.
        cache.crop(-(ANSWER_TOKENS - 1 + max(dense_tail, QUESTION_TOKENS)))
    return found, times[0]


def recall_rows(model, tokenizer, texts, args, progress):
    found, times = {name: set() for name in COLUMNS}, {name: [] for name in COLUMNS}
    for seed in range(args.rounds):
        prompts = plant_codes(tokenizer, texts[seed % len(texts)], seed)
        for name in each_column(model, progress):
            codes, seconds = find_codes(model, tokenizer, prompts, args.dense_tail)
            found[name] |= {(seed, code) for code in codes}
            times[name].append(seconds)
    medians = [statistics.median(own) for own in times.values()]
    return {
        f"  Codes found, of {args.rounds * len(OWNERS)}": [len(own) for own in found.values()],
        "  Of those that sdpa finds": [len(own & found["sdpa"]) for own in found.values()],
        "  Time to the first token": [f"{x:.2f} s ({medians[0] / x:.2f}x)" for x in medians],
    }


def compare_caches(model, ids, window, first, progress):
    ps.hf.register("evicting", P.sliding_window(window) | P.global_tokens(first))
    model.set_attn_implementation("evicting")
    answers, sizes = [], []
    for given in (None, ps.hf.EvictingCache(model)):
        answer, cache, _ = generate(model, ids[:-EVICTING_TOKENS], EVICTING_TOKENS, given)
        held = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        answers.append(answer)
        sizes.append(sum(x.untyped_storage().nbytes() for x in held) / 1e6)
        progress.update()
    if answers[0] != answers[1]:
        raise SystemExit("EvictingCache gives other tokens than the ordinary cache")
    return (
        f"EvictingCache, window of {window} and {first} first tokens: the same {EVICTING_TOKENS} "
        f"tokens in {sizes[1]:.0f} MB, {sizes[1] / sizes[0]:.1%} of the ordinary {sizes[0]:.0f} MB"
    )


def print_table(rows):
    lines = [["", *COLUMNS.values()], *([work, *map(str, cells)] for work, cells in rows.items())]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())


@torch.no_grad()
def main():
    args = read_arguments()
    torch.set_num_threads(args.threads)
    warnings.filterwarnings("ignore", "`past_key_values`")  # transformers 5.4 lacks its new name
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    most = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
    tokens = min(8192, most) if args.tokens is None else args.tokens
    least = 2 * max(args.dense_tail, QUESTION_TOKENS)
    if not least <= tokens <= most:
        raise SystemExit(f"--tokens must be {least} to {most} for this model and --dense-tail")
    keys = max(tokens // 8, 256) if args.keys is None else args.keys
    if keys < 192:
        raise SystemExit("--keys must be at least 192, as TopK's first and local keys need 96")
    texts = read_texts(args.text, tokenizer, tokens)

    rows, passes = {}, len(COLUMNS) * (2 * len(texts) + args.rounds) + 2
    with tqdm(total=passes, desc="passes over a text", leave=False) as progress:
        for length, budget, tail in ((tokens // 2, keys // 2, 0), (tokens, keys, args.dense_tail)):
            register(budget, args.global_tokens, tail)
            rows[f"{length} tokens, {budget} keys, dense tail of {tail}"] = [""] * len(COLUMNS)
            for name, ids in texts.items():
                work = f"  Perplexity, {length} tokens of {name}"
                rows[work] = perplexity_cells(model, ids[:length], progress)
        documents = list(texts.values())
        if args.rounds > 0:
            rows.update(recall_rows(model, tokenizer, documents, args, progress))
        eviction = compare_caches(model, documents[0], keys, args.global_tokens, progress)
    print(f"{args.model}, float32, {args.threads} threads\n")
    print_table(rows)
    print(f"\n{eviction}")


if __name__ == "__main__":
    main()
