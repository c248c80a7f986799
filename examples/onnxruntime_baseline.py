"""What the pruning examples compare with: a dense encoder in onnxruntime, with int8 weights."""

import statistics
import tempfile
import time
import warnings

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model


def session_of(path, library=None):
    """A function from the model's inputs to its first output, on as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if library is not None:
        options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **batch: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in batch.items()})[0]
    )


def dense_int8(model, config, example):
    """Sessions by name: plain, and with fused attention, which is found only in eager models."""
    runs = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, fused, int8 = (f"{folder}/{name}.onnx" for name in ("plain", "fused", "int8"))
        torch.onnx.export(
            model.eval(),
            tuple(example.values()),
            plain,
            dynamo=False,
            input_names=list(example),
            dynamic_axes={name: {0: "batch", 1: "length"} for name in example},
        )
        sizes = config.num_attention_heads, config.hidden_size
        optimize_model(plain, "bert", *sizes, opt_level=0).save_model_to_file(fused)
        for name, path in ("plain", plain), ("fused", fused):
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(path, int8, extra_options=options)
            runs[f"Dense int8, onnxruntime, {name}"] = session_of(int8)
    return runs


def milliseconds(runs, batches, rounds):
    """The median time of a batch. The models take turns, so that noise falls on all alike."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.2)  # the last runtime's threads spin for a while, and hold on to the cores
            run(**batches[0])
            start = time.perf_counter()
            for batch in batches:
                run(**batch)
            times[name].append((time.perf_counter() - start) * 1000 / len(batches))
    return {name: statistics.median(own) for name, own in times.items()}
