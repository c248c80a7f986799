"""Runs sparse and int8 layers at full speed in onnxruntime, with no Python."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._compat import versions
from .._ops.export import onnx_target
from .._utils import optional
from .._utils.interrupts import with_cleanup
from . import _interface

__all__ = ["export", "library_path"]

# The keywords of `torch.onnx.export` that it passes to `ONNXProgram.save`, and their names there.
_SAVING = {
    "external_data": "external_data",
    "export_params": "include_initializers",
    "keep_initializers_as_inputs": "keep_initializers_as_inputs",
}


def export(model: nn.Module, args: Any, path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """`torch.onnx.export`, with each sparse or int8 linear layer as one node of our domain.

    A node also takes over the activation that follows it. A session can load the file once it has
    registered `library_path()`. This needs torch 2.9 or later, and the `onnx` extra.

    Args:
        model: The model. It is exported in eval mode, and then gets its own mode back.
        args: An example input: a tensor, a tuple of positional arguments, or a mapping of keyword
            arguments, such as a tokenizer's result. A mapping that names no parameter of `forward`
            is an argument itself, if one is missing in its place.
        path: The file to write. It holds the weights too, unless they need over 1.5 GiB.
        **kwargs: Passed to `torch.onnx.export`. By default the first two dimensions of each input
            are free, unless the model fixes them. Inputs are named after the parameters of
            `forward`, and outputs after the keys of its result, or else `output`.

    Returns:
        torch's `ONNXProgram`.

    Examples:
        >>> import onnxruntime
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.GELU()).eval()
        >>> report = ps.sparsify(model, block=(16, 4), density=0.5)
        >>> program = ps.onnx.export(model, (torch.randn(2, 32),), "model.onnx")
        >>> options = onnxruntime.SessionOptions()
        >>> options.register_custom_ops_library(ps.onnx.library_path())
        >>> session = onnxruntime.InferenceSession("model.onnx", options)
        >>> session.run(["output"], {"input": torch.randn(5, 32).numpy()})[0].shape
        (5, 16)
    """
    if not versions.HAS_ONNX_OPS:
        raise RuntimeError(f"ps.onnx.export needs torch 2.9 or later, got {torch.__version__}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not kwargs.pop("dynamo", True):
        raise ValueError("dynamo must be True: the older exporter cannot trace sparse layers")
    path = os.fspath(path)
    optional.require("onnxscript", "onnx")
    from . import _activations, _graph

    saving = {name: kwargs.pop(keyword) for keyword, name in _SAVING.items() if keyword in kwargs}
    example = _interface.read_example(model, args, kwargs.pop("kwargs", None))
    defaults = {"verbose": False, "input_names": _interface.input_names(model, *example)}
    frees_sizes = kwargs.get("dynamic_shapes") is None and kwargs.get("dynamic_axes") is None
    kwargs["opset_version"] = kwargs.get("opset_version") or onnx_target.ATTENTION_OPSET
    optimizes = kwargs.pop("optimize", True)
    modes = {module: module.training for module in model.modules()}

    def trace(fixed: _interface.Sizes) -> Any:
        args, keywords = _interface.without_ones(model, example, fixed) if frees_sizes else example
        if frees_sizes:
            kwargs["dynamic_shapes"] = _interface.free_sizes(model, args, keywords, fixed)
        if args and isinstance(args[-1], dict) and not keywords:
            args = *args, {}  # torch takes a last dictionary for the keywords
        with onnx_target.onnxruntime_with_library(kwargs["opset_version"]):
            return torch.onnx.export(
                model, args, kwargs=keywords, dynamo=True, optimize=False, **{**defaults, **kwargs}
            )

    def convert() -> Any:
        model.eval()
        program = trace(set())
        fixed = _interface.fixed_sizes(program) if frees_sizes else set()
        return trace(fixed) if fixed else program

    def restore_modes() -> None:
        for module, mode in modes.items():
            module.training = mode

    program = with_cleanup(convert, restore_modes)
    _graph.expand_attention_masks(program.model)
    if optimizes:
        _graph.optimize(program.model)
    _activations.fuse(program.model)
    _graph.skip_head_transposes(program.model)
    _graph.remove_unused(program.model)
    _graph.name_nodes(program.model)
    if frees_sizes:
        _interface.name_sizes(program.model)
    if not kwargs.get("output_names"):
        _interface.name_outputs(program)
    program.save(path, **saving)
    return program


def library_path() -> str:
    """Returns the path of the shared library that runs the nodes of `export`.

    Pass it to `SessionOptions.register_custom_ops_library`, or its twin in another language. The
    file needs neither Python, torch nor OpenMP, so you can copy it to a server.

    Returns:
        An absolute path.

    Examples:
        >>> import os
        >>> os.path.basename(ps.onnx.library_path())
        'libpopsparse.onnxruntime.so'
    """
    path = Path(__file__).resolve().parents[1] / "libpopsparse.onnxruntime.so"
    if not path.is_file():
        raise FileNotFoundError(f"{path} has not been built: install popsparse_py with pip")
    return str(path)
