"""Prunes a sentence encoder, saves it, loads it in a new process and exports it for onnxruntime.

It prints the Spearman correlation on the STS benchmark (Cer et al., 2017), and the speed beside
onnxruntime's dense int8. It needs the `hf` and `onnx` extras, `sentence-transformers` and
`onnxruntime`, and downloads the model. The folder is `data` of
https://github.com/PhilipMay/stsb-multi-mt. Pruning reads the training sentences, and no scores.

If it is stopped, the same command resumes.
"""

import argparse
import csv
import logging
import math
import pathlib
import random
import subprocess
import sys
import time

import torch
from onnxruntime_baseline import dense_int8, milliseconds, session_of
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import popsparse_py as ps

BATCH, PASSAGES = 32, (8, 128)
INPUTS = ["input_ids", "attention_mask"]


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=pathlib.Path, help="holds stsb-en-train.csv and the other splits")
    add("--out", type=pathlib.Path, default="build/retrieval", help="for all that it writes")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--split", choices=["dev", "test"], default="dev", help="the one to score")
    add("--density", type=float, default=0.2)
    add("--steps", type=int, default=4000)
    add("--evaluate", action="store_true", help="only load, export and measure the saved model")
    add("--rounds", type=int, default=15, help="timings of each model")
    add("--threads", type=int, default=2)
    return parser.parse_args()


def read_split(folder, split):
    """The sentences, pair after pair, and each pair's similarity."""
    path, sentences, scores = folder / f"stsb-en-{split}.csv", [], []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            for first, second, score in filter(lambda row: "".join(row).strip(), rows):
                if not (first.strip() and second.strip() and math.isfinite(float(score))):
                    raise ValueError
                sentences += first.strip(), second.strip()
                scores.append(float(score))
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    except (ValueError, csv.Error):
        expected = "two texts and a score, with commas between"
        raise SystemExit(f"{path}, line {rows.line_num}: expected {expected}") from None
    if not scores:
        raise SystemExit(f"{path} has no sentences")
    return sentences, scores


def varied(sentences, vocabulary):
    """Texts without end, since the teacher can answer for any, and the sentences are few.

    Half are spliced from two sentences. Some words are swapped, to cover the vocabulary.
    """
    chance, words = random.Random(0), [sentence.split() for sentence in sorted(set(sentences))]
    while True:
        a, b = chance.choices(words, k=2)
        if chance.random() < 0.5:
            a = a[: chance.randint(1, len(a))] + b[chance.randrange(len(b)) :]
        share = chance.uniform(0, 0.15)
        yield " ".join(chance.choice(vocabulary) if chance.random() < share else x for x in a)


def load_dense(name):
    # On a CPU, sdpa's backward pass in bfloat16 takes longer than all the rest of a step.
    return SentenceTransformer(name, device="cpu", model_kwargs={"attn_implementation": "eager"})


def prune(arguments):
    (training, _), (development, _) = (read_split(arguments.folder, x) for x in ("train", "dev"))
    model, start = load_dense(arguments.model), time.perf_counter()
    vocabulary = sorted(x for x in model.tokenizer.get_vocab() if x.isascii() and x.isalpha())
    with torch.autocast("cpu", enabled=torch.cpu.get_capabilities().get("avx512_bf16", False)):
        report = ps.pruning.distill(
            model,
            varied(training, vocabulary),
            arguments.density,
            batch_size=BATCH,
            held_out=development[::10],
            steps=arguments.steps,
            lr=1e-3,
            checkpoint=arguments.out / "checkpoint",
        )
    print(f"{report}\nPruning took {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    ps.quantize(model, embeddings=True)
    ps.hf.register("popsparse", ps.patterns.full())
    model[0].auto_model.set_attn_implementation("popsparse")
    model.save(str(arguments.out / "model"), create_model_card=False)


class Embeddings(torch.nn.Module):
    """A sentence encoder with a tensor for each input, as an export needs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.model(features)["sentence_embedding"]


def encode(model, texts):
    features = model.preprocess(texts)
    return {name: features[name] for name in INPUTS}


def spearman(embeddings, scores):
    return 100 * spearmanr(torch.cosine_similarity(embeddings[::2], embeddings[1::2]), scores)[0]


@torch.no_grad()
def evaluate(arguments):
    sentences, scores = read_split(arguments.folder, arguments.split)
    ps.hf.enable()
    pruned = SentenceTransformer(str(arguments.out / "model"), device="cpu")
    dense, exported = load_dense(arguments.model), arguments.out / "model.onnx"
    example = encode(pruned, ["A plane is taking off.", "It rains."])
    ps.onnx.export(Embeddings(pruned), example, exported, output_names=["sentence_embedding"])
    # onnxruntime's optimizer fuses nothing in a graph that ends by normalizing. Cosines stay equal.
    parts = torch.nn.Sequential(*(x for x in dense if type(x).__name__ != "Normalize"))
    rivals = dense_int8(Embeddings(parts), dense[0].auto_model.config, example)
    runs = {**rivals, "Pruned int8, onnxruntime": session_of(exported, ps.onnx.library_path())}

    order = sorted(range(len(sentences)), key=lambda n: len(sentences[n]))
    ordered = [sentences[n] for n in order]
    batches = [encode(dense, ordered[n : n + BATCH]) for n in range(0, len(ordered), BATCH)]
    count, length = PASSAGES
    passages = encode(dense, [" ".join(sentences[n::count]) for n in range(count)])
    timed = {
        "One sentence": [encode(dense, [x]) for x in ordered[50::100] or ordered],
        f"{BATCH} sentences": batches[8::16] or batches,
        f"{count} x {length} tokens": [{name: x[:, :length] for name, x in passages.items()}] * 2,
    }
    times = [milliseconds(runs, own, arguments.rounds) for own in timed.values()]

    print(
        f"\n{len(scores)} pairs of the {arguments.split} split, {arguments.threads} threads. "
        "Speed is over the faster form of dense int8.\n"
    )
    print(f"| Model | Spearman | {' | '.join(timed)} |\n|---|---|---|---|---|")
    for name, model in ("Dense float32", dense), ("Pruned int8", pruned):
        embeddings = model.encode(sentences, convert_to_tensor=True)
        print(f"| {name}, SentenceTransformer | {spearman(embeddings, scores):.2f} | | | |")
    for name, run in runs.items():
        embeddings = torch.cat([run(**batch) for batch in batches])[torch.tensor(order).argsort()]
        speeds = [f"{x[name]:.2f} ms, {min(map(x.get, rivals)) / x[name]:.2f}x" for x in times]
        print("|", " | ".join([name, f"{spearman(embeddings, scores):.2f}", *speeds]), "|")
    for path in arguments.out / "model" / "model.safetensors", exported:
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


def main():
    arguments = read_arguments()
    torch.set_num_threads(arguments.threads)
    logging.disable(logging.WARNING)
    if arguments.evaluate:
        evaluate(arguments)
    else:
        prune(arguments)
        sys.exit(subprocess.call([sys.executable, *sys.argv, "--evaluate"]))


if __name__ == "__main__":
    main()
