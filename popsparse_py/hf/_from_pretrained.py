"""`from_pretrained`, as one of transformers' quantizers. Importing this needs transformers.

transformers builds a model on `meta`, and lets a quantizer change it before any tensor is loaded.
Ours gives each layer that was saved sparse the saved shapes. transformers then finds, casts, places
and ties every tensor as it always does, and those layers are replaced with sparse ones afterwards.
"""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._convert import find_modules, hf_checkpoint, load_sparse, replace
from ..layout import Layout

_METHOD = "popsparse_py"
# Keywords that would quantize or split a layer's blocks as if they were a matrix.
_FOR_DENSE = "quantization_config", "tp_plan", "tp_size", "device_mesh", "distributed_config"


def from_pretrained(model_class: Any, path: Any, strict: bool, options: dict[str, Any]) -> Any:
    request = _Request(strict, options)
    # We check the shapes ourselves, since transformers' error does not name the tensor.
    ours = {"quantization_config": request, "ignore_mismatched_sizes": True}
    try:
        model, info = model_class.from_pretrained(
            path, **{**options, **ours, "output_loading_info": True}
        )
    except ValueError:
        # A dense folder: our quantizer refused it, or transformers found another one in it.
        if request.is_sparse:
            raise
    else:
        model.hf_quantizer.finish(model, info)
        _remove_quantizer(model)
        return (model, info) if options.get("output_loading_info") else model
    return model_class.from_pretrained(path, **options)


def _remove_quantizer(model: Any) -> None:
    """Removes every trace of the request. Parts such as T5's encoder have copies of the config."""
    del model.hf_quantizer
    configs = [x for module in model.modules() for x in vars(module).values()]
    for config in configs:
        if isinstance(config, PreTrainedConfig):
            vars(config).pop("quantization_config", None)
            configs += vars(config).values()


class _Request(QuantizationConfigMixin):
    """Carries one call's arguments to the quantizer, and whether the folder is sparse back.

    It is not registered as a config, so transformers ignores its name in a `config.json`.
    """

    def __init__(self, strict: bool, options: Mapping[str, Any]) -> None:
        self.quant_method: Any = _METHOD
        self.strict, self.options, self.is_sparse = strict, options, False

    def __deepcopy__(self, memo: dict[int, Any]) -> _Request:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """Unlike its base, this does not set `is_quantized`, which would forbid casts and training."""

    is_trainable = True

    def __init__(self, quantization_config: _Request, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._request = quantization_config
        self._forms: dict[nn.Module, tuple[Layout, bool, torch.dtype]] = {}
        self._shapes: dict[str, torch.Size] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Refuses a `device_map` for which accelerate would hook the layers to be replaced."""
        devices = set(device_map.values()) if isinstance(device_map, dict) else set()
        if self._request.is_sparse and (len(devices) > 1 or "disk" in devices):
            raise ValueError(
                f"device_map must put a sparse model on one device, got {devices}: "
                "load it, and then call accelerate's dispatch_model"
            )

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        with torch.device("cpu"):  # transformers has made `meta` the default
            saved = self._sparse_state(model, kwargs["checkpoint_files"] or [])
            self.validate_environment(device_map=kwargs["device_map"])
            for layer, names in find_modules.names_of(model).items():
                prefixes = [name + "." for name in names if name + ".layout" in saved]
                form = load_sparse.saved_form(layer, prefixes, saved)
                if form is not None:
                    self._forms[layer] = (*form, replace.matrix_of(layer).dtype)
                    _take_shapes(layer, saved, prefixes[0], form[1])
        hf_checkpoint.untie(model, [x for x, form in self._forms.items() if form[1]])
        own = model.state_dict()
        self._shapes = {key: value.shape for key, value in own.items() if isinstance(value, Tensor)}
        # Fail before loading, which would allocate dense weights for the unmatched layers.
        left_over = [key for key in saved if key.endswith(".layout") and key not in own]
        if self._request.strict:
            _require_match(model, unexpected=left_over)

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        pass

    def finish(self, model: Any, info: Mapping[str, Any]) -> None:
        """Checks what was loaded, and puts the sparse layers in."""
        if hasattr(model, "peft_config"):  # `info` is then the adapter's
            raise ValueError(
                "path must hold a model alone, but has an adapter: load the model, and then the "
                "adapter with ps.hf.get_peft_model and load_adapter"
            )
        own = model.state_dict()
        # With a quantizer, transformers 5.4 takes tensors of any shape.
        resized = [key for key, shape in self._shapes.items() if own[key].shape != shape]
        if not self._request.options.get("ignore_mismatched_sizes"):
            resized += [key for key, _, _ in info["mismatched_keys"]]
        if self._request.strict:
            _require_match(model, info["missing_keys"], info["unexpected_keys"], resized)
        else:
            _require_match(model, resized=resized)
        replace.replace(model, {x: _sparse(x, *form) for x, form in self._forms.items()})

    def _sparse_state(self, model: Any, files: list[str]) -> dict[str, Tensor]:
        """The saved tensors under the model's keys. They are memory-mapped, not copied."""
        options, stored = self._request.options, {}
        for file in files:
            weights_only = options.get("weights_only", True)
            stored.update(modeling_utils.load_state_dict(file, weights_only=weights_only))
        own = model.state_dict(keep_vars=True)
        layouts = {key for key in stored if key.endswith(".layout")} - own.keys()
        if not layouts:
            raise ValueError("no sparse layer was saved")
        self._request.is_sparse = True
        for name in _FOR_DENSE:
            if options.get(name) is not None:
                raise ValueError(f"{name} is for dense models, but {min(layouts)} was saved")
        keys = hf_checkpoint.own_keys(model, stored, options.get("key_mapping"))
        saved = {name: stored[key] for key, (name, _, _) in keys.items()}
        for target, source in model.all_tied_weights_keys.items():
            if source in saved:
                saved.setdefault(target, saved[source])
        return load_sparse.with_tied_entries(saved, own)


def _take_shapes(layer: Any, saved: Mapping[str, Tensor], prefix: str, is_int8: bool) -> None:
    """Gives a dense layer on `meta` the tensors of the sparse one that was saved."""
    for name in ("weight",) if layer.bias is None else ("weight", "bias"):
        if prefix + name not in saved:
            raise ValueError(f"cannot load {prefix}layout: {prefix}{name} is missing")

    def empty(name: str, dtype: torch.dtype) -> Tensor:
        return torch.empty(saved[prefix + name].shape, dtype=dtype, device="meta")

    weight = empty("weight", torch.int8 if is_int8 else layer.weight.dtype)
    layer.weight = nn.Parameter(weight, not is_int8)
    layer.register_buffer("layout", empty("layout", torch.int32))
    if is_int8:
        layer.scale = nn.Parameter(empty("scale", torch.float32))


def _sparse(layer: Any, layout: Layout, is_int8: bool, dtype: torch.dtype) -> nn.Module:
    """The sparse layer for the tensors that were loaded into a dense one."""
    del layer.layout  # or it would carry over as a custom buffer, and likewise the scale
    if is_int8:
        # In a layer that a class keeps in float32, transformers casts even integers.
        weight = nn.Parameter(layer.weight.detach().to(torch.int8), False)
        scale = layer.scale
        del layer.scale
        return replace.quantized_like(layer, weight, scale, layout, dtype)
    sparse = replace.sparse_like(layer, layer.weight, layout)
    sparse.weight = layer.weight  # it may be tied
    return sparse


def _require_match(model: Any, missing: Any = (), unexpected: Any = (), resized: Any = ()) -> None:
    keys = {"are missing": missing, "are unexpected": unexpected, "have another shape": resized}
    faults = load_sparse.describe_keys(keys)
    if not faults:
        return
    message = f"{model.name_or_path} does not match {type(model).__name__}: {faults}"
    if missing or unexpected:
        message += (
            ". To give a model another head, pass strict=False. If this class wrote the folder, "
            "save with save_original_format=False"
        )
    raise ValueError(message)
