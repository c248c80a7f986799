"""What the examples compare with: a dense encoder in OpenVINO, in floats or calibrated by NNCF.

Each function returns one from the model's inputs to its first output, on torch's number of threads.
"""

import warnings

import nncf
import openvino
import torch

NAME = "Dense int8, OpenVINO"


def floats(model, example, **settings):
    """By default, OpenVINO computes in bfloat16 where the processor has instructions for it."""
    return _compiled(_converted(model, example), settings)


def calibrated_int8(model, batches, **settings):
    graph, data = _converted(model, batches[0]), nncf.Dataset(batches, _arrays)
    kind = nncf.ModelType.TRANSFORMER
    graph = nncf.quantize(graph, data, model_type=kind, subset_size=len(batches))
    return _compiled(graph, settings)


def _converted(model, example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sizes = [(name, [-1, -1]) for name in example]
        return openvino.convert_model(model.eval(), example_input=example, input=sizes)


def _compiled(graph, settings):
    settings.update(PERFORMANCE_HINT="LATENCY", INFERENCE_NUM_THREADS=torch.get_num_threads())
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda **batch: torch.from_numpy(request.infer(_arrays(batch))[0])


def _arrays(batch):
    return {name: x.numpy() for name, x in batch.items()}
