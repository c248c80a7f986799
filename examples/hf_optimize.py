"""Measures `ps.hf.optimize` against the float32 model for quality, and against OpenVINO for speed.

It needs the `hf` extra, and downloads the model. An encoder gets OpenVINO's rows when `openvino`
and `nncf` are installed. A decoder needs `openvino-genai`, and folders from `optimum-intel`'s
exporter, which needs transformers 4.57 and so an environment of its own:

    optimum-cli export openvino -m HuggingFaceTB/SmolLM2-135M-Instruct --weight-format int8 ov-int8
    python examples/hf_optimize.py --openvino ov-int8 --openvino ov-fp16
    python examples/hf_optimize.py --model answerdotai/ModernBERT-base --parts encoder
"""

import argparse
import importlib.util
import inspect
import math
import pathlib
import pydoc_data.topics
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from hf_long_context import find_codes, generate, plant_codes
from tabulate import tabulate
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import popsparse_py as ps

TOPICS = pydoc_data.topics.topics
TEXTS = {
    "Compound statements": TOPICS["compound"],
    "Special method names": TOPICS["specialnames"],
    "argparse.py": inspect.getsource(argparse),
}
STEPS = 32  # tokens whose decoding is timed


def load(args, dtype=torch.float32, kind=AutoModelForCausalLM):
    return kind.from_pretrained(args.model, dtype=dtype, attn_implementation="sdpa")


def optimized(args, kind=AutoModelForCausalLM, **options):
    return ps.hf.optimize(load(args, "auto", kind), **options)


def encode(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    cut = {"truncation": True, "max_length": args.tokens}
    return tokenizer, {name: tokenizer(text, **cut).input_ids for name, text in TEXTS.items()}


def time_ours(model, ids):
    """Seconds to the first token, and tokens a second after it."""
    start = time.perf_counter()
    first = generate(model, ids, STEPS + 1)[2]
    return first, STEPS / (time.perf_counter() - start - first)


def openvino_timer(folder, threads):
    import openvino
    import openvino_genai

    # Without prefix caching, which would answer a repeated prompt from memory.
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2**20
    pipeline = openvino_genai.LLMPipeline(
        folder, "CPU", INFERENCE_NUM_THREADS=threads, scheduler_config=scheduler
    )

    def run(ids):
        tensors = (openvino.Tensor(torch.tensor([x]).numpy()) for x in (ids, [1] * len(ids)))
        options = {"max_new_tokens": STEPS + 1, "ignore_eos": True, "do_sample": False}
        times = pipeline.generate(openvino_genai.TokenizedInputs(*tensors), **options).perf_metrics
        return times.get_ttft().mean / 1e3, 1e3 / times.get_tpot().mean

    return run


def speed(args):
    ids = encode(args)[1]["Compound statements"][: args.tokens - STEPS - 1]
    timers = {"optimize": partial(time_ours, optimized(args))}
    timers.update({f"OpenVINO {x.name}": openvino_timer(x, args.threads) for x in args.openvino})
    for timer in timers.values():
        timer(ids[:64])
    for length in args.tokens // 16, args.tokens // 4, args.tokens:
        rounds = [[timer(ids[:length]) for timer in timers.values()] for _ in range(args.rounds)]
        for name, results in zip(timers, zip(*rounds)):
            first, rate = map(statistics.median, zip(*results))
            yield (
                f"{length} tokens, {name}",
                f"first token in {first:.2f} s, then {rate:.1f} a second",
            )


def perplexity_of_second_half(model, ids):
    ids, half, loss = torch.tensor(ids), len(ids) // 2, 0.0
    hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
    for rows, targets in zip(hidden[half - 1 : -1].split(256), ids[half:].split(256)):
        logits = model.get_output_embeddings()(rows).float()
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(loss / (len(ids) - half))


def quality(args):
    model, reference, texts = optimized(args), load(args), encode(args)[1]
    for name, ids in texts.items():
        ours, dense = (perplexity_of_second_half(x, ids) for x in (model, reference))
        yield f"Perplexity, {name}", f"{ours:.2f} against {dense:.2f}: {ours / dense - 1:+.1%}"
    batches = [{"input_ids": torch.tensor([ids[:512]])} for ids in texts.values()]
    yield (
        "KL at 512 tokens, of int8 alone",
        f"{ps.compare(model, reference, batches).divergence:.4f}",
    )


def codes(args):
    (tokenizer, texts), models = encode(args), (optimized(args), load(args))
    wanted = kept = others = 0
    for seed, ids in enumerate([*texts.values()] * args.codes):
        if wanted >= args.codes:
            break
        prompts = plant_codes(tokenizer, ids, seed)
        ours, dense = (find_codes(x, tokenizer, prompts, 64)[0] for x in models)
        wanted, kept = wanted + len(dense), kept + len(dense & ours)
        others += len(ours - dense)
    yield "Planted codes found", f"{kept} of the {wanted} that float32 finds, and {others} others"


def peak_megabytes(args, is_ours):
    torch.set_num_threads(args.threads)
    model = optimized(args) if is_ours else load(args, torch.bfloat16)
    generate(model, encode(args)[1]["Compound statements"][:-STEPS], STEPS)
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def memory(args):
    for name, is_ours in ("optimize", True), ("bfloat16 with sdpa", False):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield (
                f"Peak memory, {name}",
                f"{process.submit(peak_megabytes, args, is_ours).result():.0f} MB",
            )


class HiddenStates(torch.nn.Module):
    """An encoder that takes and returns tensors, as OpenVINO's tracing needs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids)[:1]


def openvino_encoders(args):
    from openvino_baseline import calibrated_int8, floats

    model, ids = HiddenStates(load(args, kind=AutoModel)), encode(args)[1]["argparse.py"]
    samples = [{"input_ids": x[None]} for x in torch.tensor(ids).split(512)]
    runs = {
        "float32": floats(model, samples[0], INFERENCE_PRECISION_HINT="f32"),
        "by default": floats(model, samples[0]),
        "int8": calibrated_int8(model, samples),
        "int8 and float32": calibrated_int8(model, samples, INFERENCE_PRECISION_HINT="f32"),
    }
    return {
        f"OpenVINO {name}": lambda ids, run=run: [run(input_ids=ids)] for name, run in runs.items()
    }


def encoder(args):
    """The error is that of the last hidden states, from float32's."""
    models = {
        "float32 sdpa": load(args, kind=AutoModel),
        "bfloat16 sdpa": load(args, torch.bfloat16, AutoModel),
        "optimize": optimized(args, AutoModel),
        "optimize(int8=False)": optimized(args, AutoModel, int8=False),
        **(openvino_encoders(args) if importlib.util.find_spec("nncf") else {}),
    }
    ids = torch.tensor([encode(args)[1]["Compound statements"]])
    for model in models.values():
        model(ids[:, :64])
    for length in args.tokens // 2, args.tokens:
        times, states = {name: [] for name in models}, {}
        for name, model in [*models.items()] * args.rounds:
            start = time.perf_counter()
            states[name] = model(ids[:, :length])[0].float()
            times[name].append(time.perf_counter() - start)
        exact = states["float32 sdpa"]
        for name, seconds in zip(models, map(statistics.median, times.values())):
            error = (states[name] - exact).norm() / exact.norm()
            yield f"{length} tokens, {name}", f"{seconds:.2f} s, error {error:.1%}"


@torch.no_grad()
def main():
    parts = {part.__name__: part for part in (speed, quality, codes, memory, encoder)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--parts", nargs="+", choices=parts, default=list(parts)[:-1])
    add("--openvino", type=pathlib.Path, action="append", default=[], help="an exported folder")
    add("--tokens", type=int, default=8192)
    add("--rounds", type=int, default=3, help="of each timing")
    add("--codes", type=int, default=30, help="plant codes until float32 has found so many")
    add("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.filterwarnings("ignore", "`past_key_values`")  # transformers 5.4 lacks its new name
    for name in args.parts:
        print(tabulate(parts[name](args), tablefmt="plain"), flush=True)


if __name__ == "__main__":
    main()
