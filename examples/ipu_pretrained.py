"""Fill in a word on an IPU, with a pretrained BERT or RoBERTa that attends within a window.

It needs optimum-graphcore 0.7, which installs transformers 4.29.
"""

import argparse

import poptorch
import torch
from optimum.graphcore import IPUConfig
from optimum.graphcore.modeling_utils import to_pipelined
from transformers import AutoModelForMaskedLM, AutoTokenizer

import popsparse_py as ps
from popsparse_py import patterns as P

TEXT = "The train was late again, so we sat on the platform and drank a cup of _ while we waited."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT, help="with one _ for the missing word")
    parser.add_argument("--ipu-model", action="store_true", help="simulate the IPU on the host")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--length", type=int, default=128, help="tokens, with the padding")
    parser.add_argument("--window", type=int, default=16, help="tokens on each side")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.replace("_", tokenizer.mask_token)
    # A compiled model takes one length.
    inputs = tokenizer(text, padding="max_length", max_length=arguments.length, return_tensors="pt")
    missing = inputs["input_ids"] == tokenizer.mask_token_id
    if missing.sum() != 1 or missing.numel() > arguments.length:
        parser.error(f"the text must have one _, and at most {arguments.length} tokens")

    model = AutoModelForMaskedLM.from_pretrained(arguments.model)
    ps.ipu.set_attention(model, P.band(arguments.window, arguments.window) | P.global_tokens(1))
    with torch.no_grad():
        on_cpu = model(**inputs).logits[missing][0].softmax(0)

    config = IPUConfig(layers_per_ipu=[-1, -1], ipus_per_replica=2)
    model = to_pipelined(model, config).parallelize().half().eval()
    options = poptorch.Options().useIpuModel(arguments.ipu_model)
    options.setExecutionStrategy(poptorch.ShardedExecution())
    logits = poptorch.inferenceModel(model, options)(**inputs).logits
    on_ipu = logits[missing][0].float().softmax(0)

    for index in on_ipu.topk(3).indices:
        print(f"{tokenizer.decode(index).strip():16} {on_ipu[index]:.3f}")
    print(f"largest difference from the CPU's probabilities: {(on_ipu - on_cpu).abs().max():.4f}")


if __name__ == "__main__":
    main()
