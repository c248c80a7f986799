"""Finds modules in a model: by name, by weight tying, and by their role in transformers or peft."""

from __future__ import annotations

import collections
import contextlib
import gc
import re
import sys
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterable, Mapping, TypeVar, Union

from torch import Tensor, nn

Include = Union[str, Iterable[str], Callable[[str, nn.Module], bool], None]

_Layer = TypeVar("_Layer", bound=nn.Module)
# A weight's full name: plain, under `torch.nn.utils.prune`, or under a parametrization.
_WEIGHT = re.compile(r"(?:(.*?)\.)??(?:weight|weight_orig|parametrizations\.weight\.original)")


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, without importing its library: until then it has no instances."""
    return getattr(sys.modules.get(module), name, ())


def conv1d_class() -> Any:
    """transformers' linear layer, whose weight is `[in, out]`."""
    return _loaded_class("transformers.pytorch_utils", "Conv1D")


def is_conv1d(module: nn.Module) -> bool:
    return isinstance(module, conv1d_class())


def is_pretrained(module: nn.Module) -> bool:
    """Whether `module` is a transformers model."""
    return isinstance(module, _loaded_class("transformers.modeling_utils", "PreTrainedModel"))


def is_config(value: Any) -> bool:
    """Whether `value` is a config of transformers, whose version 4 has only this name for them."""
    return isinstance(value, _loaded_class("transformers.configuration_utils", "PretrainedConfig"))


def live_models() -> list[Any]:
    """Every transformers model in the process. This is slow."""
    kind = _loaded_class("transformers.modeling_utils", "PreTrainedModel")
    # Not `isinstance`, which would wake lazy proxies.
    return [x for x in gc.get_objects() if issubclass(type(x), kind) and "config" in vars(x)]


def pretrained_models(module: nn.Module) -> list[Any]:
    """The transformers models in `module`, and those that it is a part of, with all theirs."""
    roots = [module]
    # transformers flags each module that it builds. Both tests only save the slow search.
    if any("_is_hf_initialized" in vars(x) for x in module.modules()) and _may_have_parent(module):
        roots += [x for x in live_models() if any(part is module for part in x.modules())]
    return list(dict.fromkeys(x for root in roots for x in root.modules() if is_pretrained(x)))


def _may_have_parent(module: nn.Module) -> bool:
    """Whether it is in a dictionary like that of a module's children."""
    holders = (x for x in gc.get_referrers(module) if isinstance(x, dict))
    return any(all(isinstance(x, (nn.Module, type(None))) for x in y.values()) for y in holders)


def heads(model: nn.Module) -> set[nn.Module]:
    """The modules of the task heads (`lm_head`, `classifier`...) of each transformers model here.

    As in transformers, the head is whatever a model adds to its `base_model`.
    """
    found: set[Any] = set()
    owner: Any
    for owner in filter(is_pretrained, model.modules()):
        bodies = [x for x in owner.modules() if x is not owner and is_pretrained(x)]
        if owner.base_model is not owner:
            inside = {x for body in (owner.base_model, *bodies) for x in body.modules()}
            found.update(x for x in owner.modules() if x not in inside and x is not owner)
        elif bodies:  # T5 and CLIP have no `base_model`: their heads sit beside their stacks
            found.update(x for x in owner.children() if isinstance(x, nn.Linear))
        # Perceiver and RT-DETR have their classifiers inside the base model.
        labels = getattr(owner.config, "num_labels", -1)
        found.update([x for x in owner.modules() if getattr(x, "out_features", 0) == labels][-1:])
        with contextlib.suppress(AttributeError, NotImplementedError):  # a model with no tokens
            found.update(owner.get_output_embeddings().modules())
    return found


def has_adapters(model: nn.Module) -> bool:
    """Whether peft has adapted any part of `model`."""
    wrapper = _loaded_class("peft.peft_model", "PeftModel")
    layer = _loaded_class("peft.tuners.tuners_utils", "BaseTunerLayer")
    return any(isinstance(module, (wrapper, layer)) for module in model.modules())


def is_adapter_copy(name: str) -> bool:
    """Whether the module of this name is in one of peft's trainable copies, such as a head's."""
    return "modules_to_save" in name.split(".")


def names_of(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every module of the model, with all the names under which it is used."""
    names = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def ties(model: nn.Module) -> dict[nn.Module, str]:
    """Maps each module with a tied weight to another name of that weight."""
    holders: dict[Tensor, list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules():
        for full_name, parameter in module.named_parameters(name, recurse=False):
            holders[parameter].append(full_name)
    modules = dict(model.named_modules())
    tied = {}
    for shared in holders.values():
        for n, full_name in enumerate(shared if len(shared) > 1 else []):
            weight = _WEIGHT.fullmatch(full_name)
            if weight:
                tied[modules[weight[1] or ""]] = shared[0 if n else 1]
    return tied


def select(layers: Mapping[_Layer, list[str]], include: Include, kind: str) -> dict[str, _Layer]:
    """The included layers, each under its first name. `kind` describes them in an error."""
    if callable(include):
        chosen = {layer for layer, names in layers.items() if any(include(n, layer) for n in names)}
    else:
        is_list = isinstance(include, Iterable) and not isinstance(include, str)
        globs: Any = include if is_list else [include]
        matches = (layer for glob in globs for layer in _matches(layers, glob, kind))
        chosen = set(layers if include is None else matches)
    return {names[0]: layer for layer, names in layers.items() if layer in chosen}


def _matches(layers: Mapping[_Layer, list[str]], glob: Any, kind: str) -> list[_Layer]:
    if not isinstance(glob, str):
        raise TypeError(
            "include must be a glob, a list of globs or a function of (name, module), "
            f"got {type(glob).__name__}"
        )
    found = [layer for layer, names in layers.items() if any(fnmatchcase(n, glob) for n in names)]
    if not found:
        examples = [names[0] for names in layers.values()][:6]
        raise ValueError(
            f"include has the glob {glob!r}, which matches the whole name of no {kind}; "
            f"the model has {len(layers)}, starting with {examples}"
        )
    return found
