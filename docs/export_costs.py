"""Prints the table in benchmarks.md. Needs onnxruntime and onnxscript.

OMP_NUM_THREADS=1 python docs/export_costs.py
"""

from __future__ import annotations

import contextlib
import copy
import io
import tempfile
import time
from typing import Any, Callable, Iterator

import onnxruntime
import torch
from torch import Tensor, nn

import popsparse_py as ps

WIDTH, HIDDEN, ROWS, ROUNDS = 768, 3072, (128, 1024), 5
Run = Callable[[Tensor], Any]


def models() -> dict[str, nn.Module]:
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH)).eval()
    sparse = copy.deepcopy(dense)
    ps.sparsify(sparse, block=16, density=0.15)
    int8 = copy.deepcopy(sparse)
    ps.quantize(int8)
    return {"Dense": dense, "Sparse": sparse, "Sparse int8": int8}


def forms(model: nn.Module, is_sparse: bool) -> Iterator[tuple[str, Run, int]]:
    """Each one's name, what runs it once it is loaded, and the bytes of its file."""
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    yield "eager", model, file.tell()

    example, free = (torch.randn(2, WIDTH),), ({0: torch.export.Dim("rows")},)
    requests: dict[str, Any] = {"`keep_kernels`": ps.keep_kernels} if is_sparse else {}
    for name, request in {**requests, "default export": contextlib.nullcontext}.items():
        with request():
            program = torch.export.export(model, example, dynamic_shapes=free)
        file = io.BytesIO()
        torch.export.save(program, file)
        saved = file.getvalue()
        yield name, torch.export.load(io.BytesIO(saved)).module(), len(saved)

    converted = torch.onnx.export(model, example, dynamic_shapes=free, dynamo=True, verbose=False)
    yield "ONNX", *in_onnxruntime(converted)
    if is_sparse:
        with tempfile.TemporaryDirectory() as folder:
            converted = ps.onnx.export(model, example, f"{folder}/model.onnx")
        yield "`ps.onnx.export`", *in_onnxruntime(converted)


def in_onnxruntime(program: Any) -> tuple[Run, int]:
    saved, options = program.model_proto.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.register_custom_ops_library(ps.onnx.library_path())
    session = onnxruntime.InferenceSession(saved, options)
    return lambda x: session.run(None, {"input": x.numpy()})[0], len(saved)


def seconds(run: Run, x: Tensor) -> float:
    """The best of a burst, since the first call finds the caches cold."""
    times: list[float] = []
    while sum(times) < 0.05:
        start = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def main() -> None:
    inputs, runs, sizes = [torch.randn(rows, WIDTH) for rows in ROWS], {}, {}
    for kind, model in models().items():
        for form, run, size in forms(model, kind != "Dense"):
            runs[kind, form], sizes[kind, form] = run, size
            out = torch.as_tensor(run(inputs[0]))
            torch.testing.assert_close(out, model(inputs[0]), rtol=0, atol=0.01)
    rounds = [[[seconds(run, x) for x in inputs] for run in runs.values()] for _ in range(ROUNDS)]
    print("| Model | Form |", *(f"{rows} rows |" for rows in ROWS), "File |")
    for (kind, form), best in zip(runs, torch.tensor(rounds).amin(0).tolist()):
        times = (f"{1e3 * x:.3g} ms |" for x in best)
        print(f"| {kind} | {form} |", *times, f"{sizes[kind, form] / 1e6:.3g} MB |")


if __name__ == "__main__":
    main()
