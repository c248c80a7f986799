"""Times a pruned int8 encoder in onnxruntime, against dense int8 there and in OpenVINO.

It needs the `hf` and `onnx` extras, `onnxruntime`, `openvino` and `nncf`, and downloads the model.
Weights are pruned by magnitude, which gives a trained model's speed but not its accuracy.
"""

import argparse
import logging
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import openvino_baseline
import torch
import transformers
from onnxruntime_baseline import dense_int8, milliseconds

import popsparse_py as ps

OURS = "Pruned int8, onnxruntime"


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    add("--batches", nargs="+", default=["1x32", "1x128", "8x128"], help="each as size x length")
    add("--density", type=float, default=0.2)
    add("--rounds", type=int, default=9, help="timings of each model")
    add("--threads", type=int, default=2)
    return parser.parse_args()


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def random_batch(size, length):
    ids = torch.randint(1000, 10_000, (size, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def pruned_session(path, threads, disabled=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(ps.onnx.library_path())
    options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **batch: session.run(None, {name: x.numpy() for name, x in batch.items()})[0]


def queries_a_second(run, batch, clients):
    def ask(deadline):
        count = 0
        while time.perf_counter() < deadline:
            run(**batch)
            count += 1
        return count

    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return sum(pool.map(ask, [start + 0.2] * clients)) / (time.perf_counter() - start)


def build(arguments, path):
    """Returns the dense runs by name, and exports the pruned model."""
    model = transformers.AutoModel.from_pretrained(arguments.model, attn_implementation="eager")
    example = random_batch(2, 16)
    example["attention_mask"][1, 9:] = 0  # so that a trace keeps the mask
    rivals = dense_int8(Encoder(model), model.config, example)
    model.set_attn_implementation("sdpa")
    samples = [example, *(random_batch(1, 24) for _ in range(7))]
    rivals[openvino_baseline.NAME] = openvino_baseline.calibrated_int8(Encoder(model), samples)

    ps.hf.register("popsparse", ps.patterns.full())
    model.set_attn_implementation("popsparse")
    ps.sparsify(model, (16, 4), arguments.density)
    ps.quantize(model)
    ps.onnx.export(Encoder(model), example, path)
    return rivals


@torch.no_grad()
def main():
    arguments = read_arguments()
    threads, rounds = arguments.threads, arguments.rounds
    torch.set_num_threads(threads)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        rivals, single = build(arguments, path), pruned_session(path, 1)
        runs = {
            **rivals,
            OURS: pruned_session(path, threads),
            f"{OURS}, without SkipLayerNormFusion": pruned_session(
                path, threads, "SkipLayerNormFusion"
            ),
        }
    batches = [random_batch(*map(int, shape.split("x"))) for shape in arguments.batches]
    times = [
        milliseconds(runs, [batch] * max(1, 512 // batch["input_ids"].numel()), rounds)
        for batch in batches
    ]

    print(f"\n{threads} threads. Speed is over the fastest dense form.\n")
    print("| Model |", " | ".join(arguments.batches), "|\n|---|" + "---|" * len(batches))
    for name in runs:
        speeds = [
            f"{own[name]:.3g} ms, {min(map(own.get, rivals)) / own[name]:.2f}x" for own in times
        ]
        print("|", " | ".join([name, *speeds]), "|")
    gain = statistics.median(
        queries_a_second(single, batches[0], threads) / queries_a_second(single, batches[0], 1)
        for _ in range(rounds)
    )
    print(f"\n{threads} clients of a session with no pool get {gain:.2f}x the answers of one.")


if __name__ == "__main__":
    main()
