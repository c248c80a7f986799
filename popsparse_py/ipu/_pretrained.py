"""Pretrained models under transformers 4.29, the version that optimum-graphcore takes."""

from __future__ import annotations

import copy
import importlib
import json
import os
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, Union

import torch
from torch import Tensor

from .._convert import find_modules, hf_config, replace
from .._convert.transformers4 import pipelining, saved_config, saved_patterns
from .._ops.attention.pattern_queries import looks_back
from ..nn import _int8
from ..patterns import Pattern, full

Patterns = Union[Pattern, Sequence[Pattern]]

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_GPT2_CONV1D = "c_attn", "c_fc", "c_proj", "q_attn"  # whose weights are `[in, out]`


def set_attention(
    model: replace.Model, pattern: Patterns | Callable[[int], Patterns]
) -> replace.Model:
    """Gives a BERT, RoBERTa or GPT-2 of transformers 4.29 block-sparse self-attention, in place.

    A query attends where both `pattern` and the model's own mask allow, so `full()` changes no
    result. The model runs on the CPU and under PopTorch. Call this before wrapping it, and before
    or after optimum-graphcore's `to_pipelined` and `parallelize`.

    Args:
        model: The model, or a module that holds it. It is unchanged if this raises.
        pattern: One pattern, or one for each head. Or a function that returns either from the
            layer's index. `sliding_window` is causal, so an encoder takes `band`.

    Returns:
        `model`.

    Raises:
        ImportError: Under another version of transformers. From 5.4, use `ps.hf.register`.
        ValueError: If the model has no such layer, or has relative position embeddings. Or if it
            is an encoder, and the pattern is causal.

    Examples:
        >>> import poptorch  # from the Poplar SDK
        >>> from transformers import BertConfig, BertModel
        >>> config = BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8)
        >>> model = ps.ipu.set_attention(BertModel(config), P.band(2, 2) | P.global_tokens(1))
        >>> run = poptorch.inferenceModel(model.eval(), poptorch.Options().useIpuModel(True))
        >>> run(torch.arange(16)[None]).last_hidden_state.shape
        torch.Size([1, 16, 24])
    """
    find_modules.check_model(model)
    _require_transformers()
    from .._convert.transformers4 import attention

    layers = attention.layers_of(model)
    if not layers:
        raise ValueError(f"model must hold a BERT, RoBERTa or GPT-2, got {type(model).__name__}")
    patterns = {
        name: _checked(pattern(index) if callable(pattern) else pattern)
        for index, name in enumerate(layers)
    }
    attention.install(model, patterns)
    pipelining.prepare(model)
    return model


def from_pretrained(
    model_class: Any,
    path: str | os.PathLike[str],
    *,
    pattern: Patterns | Callable[[int], Patterns] | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a folder under transformers 4.29, with its sparse layers and its attention.

    `save_pretrained` may have written it under this version of transformers, or under version 5.

    Args:
        model_class: A model class of transformers, or an `Auto` class. A new head starts at random.
        path: A local folder, with the weights in one file.
        pattern: As for `set_attention`, in place of the saved attention.
        **kwargs: Passed to `model_class.from_pretrained`.

    Returns:
        The model, in eval mode.

    Raises:
        ImportError: Under another version of transformers. From 5.4, use `ps.hf.from_pretrained`.
        ValueError: If a layer is int8. Or if there is no `pattern`, and the saved attention has a
            function, a `TopK` or a dense tail.

    Examples:
        >>> import poptorch  # from the Poplar SDK
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=32, n_layer=1, n_head=2))
        >>> report = ps.sparsify(model, block=8, density=0.5)
        >>> model.save_pretrained("sparse-gpt2")
        >>> ps.ipu.from_pretrained(GPT2Model, "sparse-gpt2").h[0].mlp.c_fc.layout.density
        0.5
    """
    transformers = _require_transformers()
    file = next((Path(path, name) for name in _WEIGHT_FILES if Path(path, name).is_file()), None)
    if file is None:
        raise FileNotFoundError(
            f"path must be a folder with {' or '.join(_WEIGHT_FILES)}, got {os.fspath(path)!r}"
        )
    config = copy.deepcopy(kwargs.pop("config", None))
    if not isinstance(config, transformers.PretrainedConfig):
        load = transformers.AutoConfig.from_pretrained
        config, kwargs = load(config or path, return_unused_kwargs=True, **kwargs)
    for part in hf_config.configs_in(config):
        hf_config.unmark(part)  # this transformers would take the mark for bitsandbytes'
        saved_config.remove_guard(part)
    registered = _take_registered_attention(config)
    if pattern is None and registered is not None:
        pattern = _registered_patterns(registered, config)
    dense = transformers.modeling_utils.load_state_dict(str(file))
    pipelining.refuse_int8(dense)
    ours = _take_sparse_entries(dense, config.model_type == "gpt2")
    model = model_class.from_pretrained(path, config=config, state_dict=dense, **kwargs)

    ours = _under_own_names(model, ours)
    if pattern is not None:
        ours = {key: x for key, x in ours.items() if not key.endswith(saved_patterns.KEY)}
    pipelining.match_state(model, ours)
    model.load_state_dict(ours, strict=False)
    return model if pattern is None else set_attention(model, pattern)


def _require_transformers() -> Any:
    needs = f"this needs transformers {pipelining.VERSION}, as optimum-graphcore installs it"
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(needs, name=error.name) from error
    if not pipelining.is_supported():
        raise ImportError(f"{needs}, got {transformers.__version__}: from 5.4, use ps.hf")
    return transformers


def _checked(given: Any) -> tuple[Pattern, ...]:
    patterns = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not patterns or not all(isinstance(item, Pattern) for item in patterns):
        raise TypeError(f"pattern must be or return a Pattern or a list of them, got {given!r}")
    return patterns


def _take_sparse_entries(state: dict[str, Tensor], is_gpt2: bool) -> dict[str, Tensor]:
    """Removes what transformers would not load, and leaves zeros for each sparse weight."""
    taken = {key: state.pop(key) for key in list(state) if key.endswith(saved_patterns.KEY)}
    for name in [key.rpartition(".")[0] for key in state if key.endswith(".layout")]:
        entry, weight = state.pop(f"{name}.layout"), state.get(f"{name}.weight")
        if weight is None:
            raise ValueError(f"the folder has {name}.layout, but no {name}.weight")
        taken.update({f"{name}.layout": entry, f"{name}.weight": weight})
        shape = _int8.decode(entry, False).shape
        is_transposed = is_gpt2 and name.endswith(_GPT2_CONV1D)
        state[f"{name}.weight"] = torch.zeros(()).expand(shape[::-1] if is_transposed else shape)
    return taken


def _under_own_names(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model with a head keeps its body under a prefix, and the saved one may have had none."""
    names, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    renamed = {}
    for key, value in state.items():
        for own in (key, key[len(prefix) :] if key.startswith(prefix) else prefix + key):
            if own.rpartition(".")[0] in names:
                renamed[own] = value
                break
    return renamed


def _take_registered_attention(config: Any) -> Any:
    """The record of `ps.hf.register`, or only a name if it held a function, or None.

    It is removed from `config`, where it would outlast a change of pattern.
    """
    record = vars(config).pop("popsparse_py", None)
    names = vars(config).pop("attn_implementation", None)
    if record is None and isinstance(names, dict):  # earlier releases keep it here
        return names.get("popsparse_py", names.get(""))
    return record


def _registered_patterns(record: Any, config: Any) -> list[Pattern]:
    """The patterns that do what those of `ps.hf.register` did."""
    is_known = isinstance(record, dict) and record.get("version") == 1 and "pattern" in record
    if not is_known or record.get("select") or record.get("dense_tail"):
        raise ValueError(
            "the saved attention has a function, a TopK or a dense tail, which transformers "
            f"{pipelining.VERSION} cannot take: pass a pattern, such as full()"
        )
    patterns = saved_patterns.from_json(json.dumps(record["pattern"]))
    is_encoder = config.model_type != "gpt2" and not config.is_decoder
    return [full()] if is_encoder and any(map(looks_back, patterns)) else list(patterns)
