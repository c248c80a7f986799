"""Prunes a pretrained encoder, and sets its accuracy and speed beside onnxruntime's dense int8.

It needs the `hf` and `onnx` extras and `onnxruntime`, and downloads the model. The folder is
`data/SST2` of https://github.com/clairett/pytorch-sentiment-classification: the Stanford Sentiment
Treebank (Socher et al., 2013). The default run takes about half an hour on 2 cores.

A model that is no classifier gives sentence embeddings, which are judged by a linear probe that is
fitted to the dense model's.
"""

import argparse
import copy
import logging
import pathlib
import random
import tempfile
import time

import torch
import transformers
from onnxruntime_baseline import dense_int8, milliseconds, session_of

import popsparse_py as ps

BATCH, LENGTH = 16, 128
TIMED_BATCHES = 8, 1
INPUTS = ["input_ids", "attention_mask"]


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=pathlib.Path, help="holds train.tsv and the split to score")
    add("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    add("--split", choices=["dev", "test"], default="dev", help="the one to score")
    add("--density", type=float, default=0.2)
    add("--block", type=int, nargs=2, default=[16, 4])
    add("--steps", type=int, default=2000)
    add("--pruned", type=pathlib.Path, help="keep the pruned model in this folder, or reuse it")
    add("--openvino", action="store_true", help="add its int8; needs `openvino` and `nncf`")
    add("--rounds", type=int, default=15, help="timings of each model")
    add("--threads", type=int, default=2)
    return parser.parse_args()


def read_split(path):
    """Sentences and their labels, from lines that hold one of each with a tab between."""
    sentences, labels = [], []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        sentence, _, label = line.strip().rpartition("\t")
        if sentence and label in ("0", "1"):
            sentences.append(sentence)
            labels.append(int(label))
        elif line.strip():
            raise SystemExit(f"{path}, line {number}: expected a sentence, a tab, and 0 or 1")
    if not sentences:
        raise SystemExit(f"{path} has no sentences")
    return sentences, torch.tensor(labels)


def encode(tokenizer, sentences):
    batch = tokenizer(sentences, padding=True, truncation=True, max_length=LENGTH)
    return {name: torch.tensor(batch[name]) for name in INPUTS}


def training_batches(tokenizer, sentences):
    """Without end. Half are spliced from two sentences: the teacher can answer for any text."""
    chance, words = random.Random(0), [sentence.split() for sentence in sentences]

    def draw():
        a, b = chance.choices(words, k=2)
        is_spliced = chance.random() < 0.5
        return a[: chance.randint(1, len(a))] + b[chance.randrange(len(b)) :] if is_spliced else a

    while True:
        pool = sorted((draw() for _ in range(32 * BATCH)), key=len)  # so that little is padding
        for start in chance.sample(range(0, len(pool), BATCH), 32):
            yield encode(tokenizer, [" ".join(own) for own in pool[start : start + BATCH]])


class Features(torch.nn.Module):
    """A classifier's logits, or the mean of an encoder's tokens."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        out = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        if out.dim() == 2:
            return out
        return (out * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def features_of(run, tokenizer, sentences):
    order = sorted(range(len(sentences)), key=lambda n: len(sentences[n]))
    parts = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
    found = [run(**encode(tokenizer, [sentences[n] for n in part])) for part in parts]
    return torch.cat(found)[torch.tensor(order).argsort()]


def fit_probe(features, labels):
    """Ridge regression, as a function from features to two scores."""
    mean, targets = features.mean(0), torch.nn.functional.one_hot(labels, 2).float()
    x = features - mean
    weights = torch.linalg.solve(
        x.T @ x + x.square().mean() * 100 * torch.eye(len(mean)), x.T @ targets
    )
    return lambda features: (features - mean) @ weights + targets.mean(0)


def bytes_of(model, layers):
    """All that these layers store: weights, biases, scales and layouts."""
    return sum(x.nbytes for name in layers for x in model.get_submodule(name).state_dict().values())


def prune(dense, batches, arguments):
    if arguments.pruned and arguments.pruned.exists():
        return ps.hf.from_pretrained(type(dense), arguments.pruned)
    model, start = copy.deepcopy(dense), time.perf_counter()
    block = tuple(arguments.block)
    ps.pruning.distill(model, batches, arguments.density, block=block, steps=arguments.steps)
    print(f"Pruning took {(time.perf_counter() - start) / 60:.1f} minutes")
    if arguments.pruned:
        model.save_pretrained(arguments.pruned)
    return model


@torch.no_grad()
def main():
    arguments = read_arguments()
    torch.set_num_threads(arguments.threads)
    logging.disable(logging.WARNING)
    training, training_labels = read_split(arguments.folder / "train.tsv")
    sentences, labels = read_split(arguments.folder / f"{arguments.split}.tsv")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    (kind,) = transformers.AutoConfig.from_pretrained(arguments.model).architectures
    classifies = kind.endswith("ForSequenceClassification")
    auto = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    dense = auto.from_pretrained(arguments.model, dtype=torch.float32)
    eager = copy.deepcopy(dense)
    eager.set_attn_implementation("eager")
    example = encode(tokenizer, ["A good film", "Dull"])
    rivals = dense_int8(Features(eager), eager.config, example)
    if arguments.openvino:
        from openvino_baseline import NAME, calibrated_int8

        samples = [encode(tokenizer, [sentence]) for sentence in training[::25]]
        rivals[NAME] = calibrated_int8(Features(dense), [example, *samples])

    pruned = prune(dense, training_batches(tokenizer, training), arguments)
    layers = [name for name, x in pruned.named_modules() if isinstance(x, ps.nn.BlockSparseLinear)]
    ps.hf.register("popsparse", ps.patterns.full())
    pruned.set_attn_implementation("popsparse")
    int8 = copy.deepcopy(pruned)
    ps.quantize(int8)
    with tempfile.TemporaryDirectory() as folder:
        ps.onnx.export(Features(int8), example, f"{folder}/model.onnx")
        exported = session_of(f"{folder}/model.onnx", ps.onnx.library_path())

    runs = {
        "Dense float32, torch": Features(dense),
        **rivals,
        "Pruned float32": Features(pruned),
        "Pruned int8": Features(int8),
        "Pruned int8, compiled": torch.compile(Features(int8)),
        "Pruned int8, onnxruntime": exported,
    }
    passages = encode(tokenizer, [" ".join(training[n::100]) for n in range(max(TIMED_BATCHES))])
    batches = [{name: x[:size] for name, x in passages.items()} for size in TIMED_BATCHES]
    repeated = [[batch] * (max(TIMED_BATCHES) // len(batch["input_ids"])) for batch in batches]
    times = [milliseconds(runs, own, arguments.rounds) for own in repeated]
    scores = torch.nn.Identity()
    if not classifies:
        scores = fit_probe(features_of(Features(dense), tokenizer, training), training_labels)
    guesses = {k: scores(features_of(x, tokenizer, sentences)).argmax(1) for k, x in runs.items()}

    print(
        f"\n{len(labels)} sentences of the {arguments.split} split, {arguments.threads} threads. "
        "Bytes are the pruned layers'. Speed is over the fastest dense int8.\n"
    )
    shapes = " | ".join("{} x {}".format(*batch["input_ids"].shape) for batch in batches)
    print(f"| Model | Accuracy | Bytes | {shapes} |\n|---|---|---|---|---|")
    for name, run in runs.items():
        accuracy = f"{(guesses[name] == labels).float().mean():.1%}"
        size = ""
        if isinstance(run, torch.nn.Module):
            size = f"{bytes_of(run.model, layers) / bytes_of(dense, layers):.1%}"
        speeds = [
            f"{own[name]:.1f} ms, {min(map(own.get, rivals)) / own[name]:.2f}x" for own in times
        ]
        print("|", " | ".join([name, accuracy, size, *speeds]), "|")


if __name__ == "__main__":
    main()
