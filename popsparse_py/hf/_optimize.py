"""`optimize`: applies to a transformers model whatever makes inference fastest on this CPU."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _backends
from .._convert import find_modules, quantize, replace
from .._utils import checks
from ..patterns import full
from ..selection import TopK
from . import _introspection, _layer_roles, _saving
from ._attention import registry
from ._attention.budget import AUTO

Model = TypeVar("Model", bound=nn.Module)

_NAME = "ps.hf.optimize"
_HALF = torch.bfloat16, torch.float16
_FLOAT_INPUTS = "_embeds", "hidden_state", "hidden_states", "_features", "_values"


def optimize(
    model: Model, *, keys: int | str | None = "auto", int8: bool = True, compile: bool = False
) -> Model:
    """Makes a transformers model fast for inference on this CPU, in place. It needs no data.

    The model gets our attention, int8 linear layers, fused RMSNorms, RoPE and gated MLPs, and a KV
    cache that grows in place. It is frozen and put in evaluation mode. A text model is cast to
    bfloat16 if the processor has instructions for that. Otherwise a half-precision model is cast to
    float32, unless all its products are int8. `forward`, `generate` and `save_pretrained` work as
    before, and a second call with the same arguments changes nothing.

    Args:
        model: A transformers model on the CPU. Any pattern and `TopK` from `register` stay.
        keys: The top-k budget of each query, or None for exact attention. With `"auto"`, the budget
            follows the position, and attention is exact where selection would not pay: in the
            first 2048 tokens, under a window or a pattern, and in bidirectional layers.
        int8: Whether to quantize the linear layers, as `ps.quantize(model, dense=True)` does.
        compile: Whether to compile what surrounds attention in each layer and is not fused yet,
            such as LayerNorm and GELU. All layers share the graphs, which the first call builds.

    Returns:
        `model`.

    Raises:
        ValueError: If the model's attention does not use transformers' `AttentionInterface`, or if
            it is not on the CPU or has peft adapters. The model is then unchanged.

    Examples:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> config = LlamaConfig(
        ...     vocab_size=9, hidden_size=64, intermediate_size=64, num_hidden_layers=1
        ... )
        >>> model = ps.hf.optimize(AutoModelForCausalLM.from_config(config))
        >>> model.generate(torch.tensor([[1, 5, 6]]), min_new_tokens=2, max_new_tokens=2).shape
        torch.Size([1, 5])
    """
    from ._fusion import fuse
    from ._kv_cache import grow_in_place

    _check(model, int8, compile)
    select = keys if keys is None or keys == AUTO else TopK(checks.integer("keys", keys, 1))
    parts: list[Any] = [x for x in model.modules() if find_modules.is_pretrained(x)]
    settings = {
        x: _settings(x.config, select) for x in parts if _layer_roles.takes_our_attention(x)
    }
    if int8:
        replace.replace(model, quantize.plan(model, None, True)[1])  # the last step that can fail
    for part, own in settings.items():  # outer models first, since they pass it on
        part.set_attn_implementation(_saving.install(own, with_name=False))
    model.eval().requires_grad_(False)
    _choose_dtype(model, parts)
    _release_checkpoint(model)
    fuse(model)
    if not hasattr(model, "popsparse_is_optimized"):
        model.register_forward_pre_hook(grow_in_place, with_kwargs=True)
        for part in parts:  # `generate` calls an encoder directly
            part.register_forward_pre_hook(cast_inputs, with_kwargs=True)
        vars(model)["popsparse_is_optimized"] = True
    if compile:
        _compile(model)
    return model


def _check(model: Any, int8: Any, compile: Any) -> None:
    if isinstance(model, nn.Module) and find_modules.has_adapters(model):
        raise ValueError("model must have no peft adapters: call merge_and_unload first")
    if not find_modules.is_pretrained(model):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    for name, value in ("int8", int8), ("compile", compile):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    devices = {x.device.type for x in model.parameters()} - {"cpu"}
    if devices:
        raise ValueError(
            f"optimize is for the CPU, but the model has parameters on {min(devices)!r}"
        )
    if not _layer_roles.takes_our_attention(model):
        raise ValueError(
            f"cannot optimize {type(model).__name__}, since its attention does not use "
            "transformers' AttentionInterface. ps.quantize(model, dense=True) still works"
        )


def _settings(config: Any, select: Any) -> registry.Settings:
    """A model's new attention, with whatever the user has registered for it."""
    old = registry.of_config(config) or registry.Settings(_NAME, full(), None, 0)
    base, is_ours, _ = old.name.partition(_NAME)
    if old.selects and not is_ours:
        return old
    label = "exact" if select is None else getattr(select, "keys", select)
    return old.with_select(f"{base if is_ours else base + ' '}{_NAME} {label}", select)


def _choose_dtype(model: Any, parts: list[Any]) -> None:
    modules = list(model.modules())
    if _backends.load("cpu").has_fast_bfloat16():
        # Other models take floats, which their callers would have to cast.
        is_text = not any(isinstance(x, (nn.Conv2d, nn.Conv3d)) for x in modules) and all(
            x.main_input_name == "input_ids" and not x.config.sub_configs for x in parts
        )
        needs_float32 = any(x._keep_in_fp32_modules_strict for x in parts)
        if model.dtype is torch.bfloat16 or (is_text and not needs_float32):
            return _cast(model, parts, torch.bfloat16)
    layers = (x for x in modules if not isinstance(x, nn.Embedding))
    weights = (x for layer in layers for x in layer.parameters(recurse=False))
    if any(x.dim() > 1 and x.dtype in _HALF for x in weights):  # torch emulates their products
        _cast(model, parts, torch.float32)


def _cast(model: Any, parts: list[Any], dtype: torch.dtype) -> None:
    """Unlike `to`, this spares the rotary frequencies, whose rounding grows with the position."""
    if model.dtype is dtype:
        return
    for module in model.modules():
        if replace.is_int8(module):
            module.to(dtype)
            continue
        tables = (x for name, x in module.named_buffers(recurse=False) if "freq" not in name)
        for x in (*module.parameters(recurse=False), *tables):
            if x.is_floating_point():
                x.data = x.data.to(dtype)
    for part in parts:
        part.config.dtype = dtype


def _release_checkpoint(model: Any) -> None:
    """Copies the last weights out of a memory-mapped file, whose other pages they keep resident."""
    tensors = [*model.parameters(), *model.buffers()]
    mapped = [x for x in tensors if x.is_floating_point() and not x.untyped_storage().resizable()]
    if 2 * sum(x.nbytes for x in mapped) < sum(x.nbytes for x in tensors):
        for x in mapped:
            x.data = x.data.clone()


def cast_inputs(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook, for callers that use the earlier dtype. Pickled models name it."""
    for name, x in kwargs.items():
        if isinstance(x, Tensor) and x.is_floating_point() and name.endswith(_FLOAT_INPUTS):
            kwargs[name] = x.to(model.dtype)


def _compile(module: nn.Module, in_layer: bool = False) -> None:
    """Leaves attention out, since each layer's index into the KV cache would need its own graph."""
    from ._fusion import Fused

    has_attention = any(map(_introspection.uses_interface, module.modules()))
    if has_attention:
        for child in module.children():
            _compile(child, in_layer or isinstance(module, nn.ModuleList))
    elif in_layer and len(list(module.children())) > 1 and not isinstance(module, Fused):
        module.compile(dynamic=True)
