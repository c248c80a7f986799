"""What the pruning examples compare with: a dense encoder in OpenVINO, calibrated by NNCF."""

import warnings

import nncf
import openvino
import torch

NAME = "Dense int8, OpenVINO"


def calibrated_int8(model, batches):
    """A function from the model's inputs to its first output, on as many threads as torch has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sizes = [(name, [-1, -1]) for name in batches[0]]
        graph = openvino.convert_model(model.eval(), example_input=batches[0], input=sizes)
    data = nncf.Dataset(batches, _arrays)
    graph = nncf.quantize(
        graph, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(batches)
    )
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda **batch: torch.from_numpy(request.infer(_arrays(batch))[0])


def _arrays(batch):
    return {name: x.numpy() for name, x in batch.items()}
