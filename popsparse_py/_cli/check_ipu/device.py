"""The steps that need PopTorch. They run in the worker."""

from __future__ import annotations

import copy
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ... import ipu
from ..._backends.ipu import build
from .cases import CASES, Problem

# The largest difference from the CPU, over the largest magnitude there.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}


class Device(NamedTuple):
    is_model: bool
    folder: Path  # for profiles


class Compilation(NamedTuple):
    seconds: float
    tile_bytes: tuple[int, int] | None  # used on the fullest tile, and available
    note: str  # why that is unknown


class Comparison(NamedTuple):
    compilation: Compilation
    errors: dict[str, float]  # of the output, and of each parameter's update
    tolerance: float


def describe(force_model: bool) -> tuple[bool, dict[str, str]]:
    """Whether to use the IPU Model, and the facts for the report."""
    import poptorch

    is_model = force_model or not poptorch.ipuHardwareIsAvailable()
    device = "IPU Model" if is_model else f"IPU, version {poptorch.ipuHardwareVersion()}"
    return is_model, {"device": device, "poptorch": poptorch.__version__}


def build_ops() -> dict[str, str]:
    start = time.perf_counter()
    ipu.load()
    return {**build.describe(), "ops built or found in": f"{time.perf_counter() - start:.1f} s"}


def compiled(
    device: Device,
    model: nn.Module,
    inputs: Sequence[Any],
    rate: float | None = None,
    iterations: int = 1,
) -> tuple[Any, Compilation]:
    """An executor for `model`, which trains with SGD if there is a learning `rate`."""
    import poptorch

    os.environ.pop("POPTORCH_CACHE_DIR", None)  # a cached executable has no compile time
    options = poptorch.Options().useIpuModel(device.is_model).deviceIterations(iterations)
    options.randomSeed(0).showCompilationProgressBar(False)
    folder = tempfile.mkdtemp(dir=device.folder)
    # `enableProfiling` would also instrument the program, and let it overflow the tiles.
    profile = {"autoReport.directory": folder, "autoReport.outputGraphProfile": "true"}
    options._Popart.set("engineOptions", profile)
    if rate is None:
        executor = poptorch.inferenceModel(model.eval(), options)
    else:
        optimizer = poptorch.optim.SGD(model.parameters(), lr=rate)
        executor = poptorch.trainingModel(model.train(), options, optimizer)
    start = time.perf_counter()
    executor.compile(*inputs)
    seconds = time.perf_counter() - start
    try:
        return executor, Compilation(seconds, _tile_bytes(Path(folder)), "")
    except Exception as error:  # the results still count
        return executor, Compilation(seconds, None, f"{type(error).__name__}: {error}")


def _tile_bytes(folder: Path) -> tuple[int, int]:
    import pva

    path = next(folder.rglob("profile.pop"), None)
    if path is None:
        raise FileNotFoundError("Poplar wrote no profile.pop")
    report = pva.openReport(str(path))
    used = max(tile.memory.total.includingGaps for tile in report.compilation.tiles)
    return used, report.compilation.target.bytesPerTile


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite where it would be NaN, so that it compares as too large."""
    if found.shape != expected.shape:
        raise ValueError(f"a result has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    error = (found.float() - expected).abs().max() / expected.abs().max()
    return float("inf") if error.isnan() else error.item()


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: tuple[Tensor, ...], upstream: Tensor) -> tuple[Tensor, Tensor]:
        import poptorch

        out = self.model(*inputs)
        return out, poptorch.identity_loss(out * upstream, reduction="sum")


def compare(device: Device, name: str) -> Comparison:
    """Runs a case on the device, and on the CPU in float32 from the same rounded numbers."""
    torch.manual_seed(0)
    problem, dtype = CASES[name].make(), CASES[name].dtype
    model, inputs = problem.model.to(dtype), _cast(problem.inputs, dtype)
    on_cpu = copy.deepcopy(model).float()
    before = {key: x.detach().clone() for key, x in on_cpu.named_parameters()}
    upstream = torch.randn(on_cpu(*_cast(inputs, torch.float32)).shape).to(dtype)

    out, compilation = _run_on_device(device, problem._replace(inputs=inputs), upstream)
    on_cpu = problem.reference(out) if problem.reference else on_cpu
    wide = problem._replace(model=on_cpu, inputs=_cast(inputs, torch.float32))
    errors = {"the output": relative_error(out, _run_on_cpu(wide, upstream.float()))}
    for key, expected in on_cpu.named_parameters() if problem.steps else ():
        updates = (x.detach().float() - before[key] for x in (model.get_parameter(key), expected))
        errors[f"the gradient of {key}"] = relative_error(*updates)
    return Comparison(compilation, errors, TOLERANCES[dtype])


def _cast(inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def _run_on_device(
    device: Device, problem: Problem, upstream: Tensor
) -> tuple[Tensor, Compilation]:
    if problem.steps:
        arguments = problem.inputs, upstream
        executor, compilation = compiled(device, _WithLoss(problem.model), arguments, problem.rate)
        for _ in range(problem.steps):
            out, _ = executor(*arguments)
        executor.copyWeightsToHost()
    else:
        executor, compilation = compiled(device, problem.model, problem.inputs)
        out = executor(*problem.inputs)
    out = out.detach().clone()
    executor.destroy()
    return out, compilation


def _run_on_cpu(problem: Problem, upstream: Tensor) -> Tensor:
    """The output of the last step."""
    optimizer = torch.optim.SGD(problem.model.parameters(), lr=problem.rate)
    for _ in range(max(problem.steps, 1)):
        optimizer.zero_grad()
        out = problem.model(*problem.inputs)
        if problem.steps:
            out.backward(upstream)
            optimizer.step()
    return out.detach()
