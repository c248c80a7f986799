"""Loads sparse folders, as one of transformers' quantizers. Importing this needs transformers.

transformers builds a model on `meta`, and lets a quantizer change it before any tensor is loaded.
Ours gives each layer that was saved sparse the saved shapes. transformers then finds, casts, places
and ties every tensor as it always does, and those layers are replaced with sparse ones afterwards.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._convert import find_modules, hf_checkpoint, hf_config, load_sparse, replace, tables
from .._convert.hf_checkpoint import MARKERS
from ..layout import Layout
from ..nn import _copying
from . import _saving, _unmarked

# Keywords that would quantize or split a layer's blocks as if they were a matrix.
_FOR_DENSE = "quantization_config", "tp_plan", "tp_size", "device_mesh", "distributed_config"


@functools.lru_cache(None)
def register() -> None:
    register_quantization_config(hf_config.QUANT_METHOD)(Config)
    register_quantizer(hf_config.QUANT_METHOD)(_Quantizer)
    _unmarked.register()


class Config(QuantizationConfigMixin):
    """It has no settings, since the saved tensors tell what each layer is."""

    def __init__(self, **saved: Any) -> None:
        self.quant_method: Any = hf_config.QUANT_METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": hf_config.QUANT_METHOD}


@dataclasses.dataclass
class _Request:
    """The keywords of a call, which transformers keeps from a quantizer, and what that found."""

    strict: bool
    options: Mapping[str, Any]
    is_sparse: bool = False


_REQUEST: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("request", default=None)


@contextlib.contextmanager
def requested(strict: bool, options: Mapping[str, Any]) -> Iterator[_Request]:
    """Here the quantizer knows these keywords, and raises `ValueError` for a dense folder."""
    request = _Request(strict, options)
    token = _REQUEST.set(request)
    try:
        yield request
    finally:
        _REQUEST.reset(token)


class _Quantizer(HfQuantizer):
    """Unlike its base, this does not set `is_quantized`, which would forbid casts and training."""

    is_trainable = True

    def __init__(self, quantization_config: Config, **kwargs: Any) -> None:
        # If `pre_quantized`, transformers 5.4 would not cast the floats whose keys it renames.
        super().__init__(quantization_config, pre_quantized=False)
        request = _REQUEST.get()
        self._refuses_dense, self._request = request is not None, request or _Request(False, {})
        self._weights_only, self._is_marked = True, False
        self._builders: dict[nn.Module, Callable[[], nn.Module]] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._markers: dict[str, str] = {}  # the model's key for each of the saved `MARKERS`

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Refuses a `device_map` for which accelerate would hook the layers to be replaced."""
        self._weights_only = kwargs.get("weights_only", self._weights_only)
        devices = set(device_map.values()) if isinstance(device_map, dict) else set()
        if self._request.is_sparse and (len(devices) > 1 or "disk" in devices):
            raise ValueError(
                f"device_map must put a sparse model on one device, got {devices}: "
                "load it, and then call accelerate's dispatch_model"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """Called before the weights' files are looked for, and the model is built."""
        for part in hf_config.configs_in(config):
            self._is_marked |= hf_config.remove_guard(part)
        _saving.restore_config(config)
        return config

    update_tp_plan = update_attn_implementation  # what transformers 5.4 calls at that point

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        with torch.device("cpu"):  # transformers has made `meta` the default
            saved = self._saved_state(model, kwargs["checkpoint_files"] or [])
            self.validate_environment(device_map=kwargs["device_map"])
            heads = self._prepare_layers(model, saved)
        hf_checkpoint.untie(model, heads)
        self._check_tied_tables(model)
        for name, layer in model.named_modules():
            if replace.is_dense(layer) or tables.is_table(layer):
                _require_marker(layer, saved, name + ".")
        own = model.state_dict()
        self._shapes = {key: value.shape for key, value in own.items() if isinstance(value, Tensor)}
        if self._request.strict:  # before loading allocates dense weights for the unmatched layers
            require_match(model, unexpected=set(self._markers.values()) - own.keys())

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        """Checks what was loaded, and puts the sparse layers in."""
        del model.hf_quantizer
        for config in hf_config.configs_in(model):
            hf_config.unmark(config)
        self._check_all_were_loaded(model)
        # With a quantizer, transformers 5.4 takes tensors of any shape.
        own = model.state_dict()
        require_match(
            model, resized=[x for x, shape in self._shapes.items() if own[x].shape != shape]
        )
        replace.replace(model, {layer: build() for layer, build in self._builders.items()})

    def _saved_state(self, model: Any, files: list[str]) -> dict[str, Tensor]:
        """The tensors of a sparse folder under the model's keys. They are mapped, not copied."""
        if self._is_marked and not files:
            raise ValueError(
                "a sparse model loads from a folder: give a state_dict to ps.load_sparse"
            )
        stored, own = {}, model.state_dict(keep_vars=True)
        for file in files:
            stored.update(modeling_utils.load_state_dict(file, weights_only=self._weights_only))
        markers = [key for key in stored if key.endswith(MARKERS) and key not in own]
        if not markers and not self._is_marked:
            if self._refuses_dense:
                raise ValueError("no sparse layer was saved")
            return {}
        self._request.is_sparse = True
        options = {**vars(model.config), "quantization_config": None, **self._request.options}
        for name in _FOR_DENSE:
            if options.get(name) is not None:
                raise ValueError(f"{name} is for dense models: call ps.densify, and save again")
        keys = hf_checkpoint.own_keys(model, stored, self._request.options.get("key_mapping"))
        self._markers = {key: keys[key][0] for key in markers}
        saved = {name: stored[key] for key, (name, _, _) in keys.items()}
        for target, source in model.all_tied_weights_keys.items():
            if source in saved:
                saved.setdefault(target, saved[source])
        return load_sparse.with_tied_entries(saved, own)

    def _prepare_layers(self, model: Any, saved: Mapping[str, Tensor]) -> list[nn.Module]:
        """Gives dense layers the saved shapes. Returns the int8 linear ones, to be untied."""
        int8 = []
        layer: Any
        for layer, names in find_modules.names_of(model).items():
            prefixes = [name + "." for name in names]
            form = load_sparse.saved_form(layer, prefixes, saved)
            if form is not None:
                dtype = replace.matrix_of(layer).dtype
                self._builders[layer] = functools.partial(_sparse, layer, *form, dtype)
                _take_shapes(
                    layer, saved, next(x for x in prefixes if x + "layout" in saved), form[1]
                )
                int8 += [layer] if form[1] else []
            elif tables.was_saved_in_int8(layer, prefixes, saved):
                self._builders[layer] = functools.partial(_int8_table, layer)
                empty = tables.empty_like(layer)
                layer.absmax, layer.weight = empty.absmax, empty.weight
        return int8

    def _check_tied_tables(self, model: Any) -> None:
        for pair in model.all_tied_weights_keys.items():
            layers = [model.get_submodule(key.rpartition(".")[0]) for key in pair]
            is_int8 = [tables.is_table(x) and x in self._builders for x in layers]
            if is_int8[0] != is_int8[1]:
                raise ValueError(
                    f"{type(model).__name__} ties {pair[0]} to {pair[1]}, but one is saved as an "
                    "int8 table and the other is not: load the class that saved the folder, call "
                    "ps.densify, and save it again"
                )

    def _check_all_were_loaded(self, model: Any) -> None:
        """Raises if a `key_mapping` that we were not told of has sent a layer's tensors astray."""
        if not self._markers:
            return
        used = hf_checkpoint.own_keys(model, self._markers, rules=model._weight_conversions)
        faulty = [key for key, name in self._markers.items() if used[key][0] != name]
        for name, layer in model.named_modules():
            tensors = layer.named_parameters(name, False) if layer in self._builders else ()
            faulty += [key for key, x in tensors if not getattr(x, "_is_hf_initialized", False)]
        if faulty:
            raise ValueError(
                f"cannot load {faulty[0]} into its sparse or int8 layer. If you gave a "
                "key_mapping, give it to ps.hf.from_pretrained instead"
            )


def _require_marker(layer: Any, saved: Mapping[str, Tensor], prefix: str) -> None:
    """`ignore_mismatched_sizes` would make a layer random whose blocks have lost their layout."""
    weight = saved.get(prefix + "weight")
    if weight is not None and weight.dim() == 3 != _copying.current_weight(layer).dim():
        marker = "absmax" if tables.is_table(layer) else "layout"
        raise ValueError(f"cannot load {prefix}weight: {prefix}{marker} is missing")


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


def _integers(layer: Any) -> nn.Parameter:
    """In a layer that a class keeps in float32, transformers casts even integers."""
    if layer.weight.dtype is torch.int8:
        return layer.weight  # it may be tied
    return nn.Parameter(layer.weight.detach().to(torch.int8), False)


def _sparse(layer: Any, layout: Layout, is_int8: bool, dtype: torch.dtype) -> nn.Module:
    """The sparse layer for the tensors that were loaded into a dense one."""
    del layer.layout  # or it would carry over as a custom buffer, and likewise the scale
    if is_int8:
        scale = layer.scale
        del layer.scale
        return replace.quantized_like(layer, _integers(layer), scale, layout, dtype)
    sparse = replace.sparse_like(layer, layer.weight, layout)
    sparse.weight = layer.weight  # it may be tied
    return sparse


def _int8_table(table: Any) -> nn.Module:
    absmax = table.absmax.detach()
    del table.absmax
    return tables.quantized_like(table, _integers(table), absmax, True)


def require_match(model: Any, missing: Any = (), unexpected: Any = (), resized: Any = ()) -> None:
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
