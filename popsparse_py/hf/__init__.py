"""For models of Hugging Face transformers: block-sparse attention, loading, and adapters."""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Any, Callable, Sequence

from torch import nn

from .._convert import find_modules
from .._utils import optional
from ..patterns import Pattern
from ..selection import TopK
from . import _building
from ._attention import forward, mask, registry

if TYPE_CHECKING:
    from ._cache import EvictingCache

__all__ = ["EvictingCache", "from_pretrained", "get_peft_model", "register"]

# transformers looks for these inside a name, and takes one with a slash for a kernel on the Hub.
_RESERVED = re.compile(r"eager|sdpa|flash|flex_attention|[/|]")


def register(
    name: str,
    pattern: Pattern | Sequence[Pattern] | Callable[[int], Pattern | Sequence[Pattern]],
    *,
    select: TopK | Callable[[int], TopK | None] | None = None,
    dense_tail: int = 0,
) -> None:
    """Make `attn_implementation=name` attend where both the model's mask and `pattern` allow.

    Positions and blocks count from the first token of each sample or packed document. Cross
    attention is left whole. Registering a name again changes every model that uses it.

    Args:
        pattern: one pattern, or one for each query head; or a function of the layer's index that
            returns either.
        select: a rule that chooses among the pattern's keys; or a function of the layer's index
            that returns one, or None.
        dense_tail: so many of each call's last queries see all that the model's own mask keeps.
            With 1 or more, decoding is dense.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not name or _RESERVED.search(name):
        raise ValueError(
            "name must not be empty or contain eager, sdpa, flash, flex_attention, / or |, "
            f"which mean something to transformers, got {name!r}"
        )
    settings = registry.Settings(name, pattern, select, dense_tail)
    transformers = _transformers()
    with optional.may_import():  # transformers imports each of its names on first use
        attentions, masks = transformers.AttentionInterface, transformers.AttentionMaskInterface
    registry.REGISTERED[name] = settings
    attentions.register(name, functools.partial(forward.forward, settings))
    masks.register(name, functools.partial(mask.create, name))
    _building.watch_new_models()


def from_pretrained(
    model_class: Any, path: str | os.PathLike[str], *, strict: bool = True, **kwargs: Any
) -> Any:
    """`model_class.from_pretrained(path, **kwargs)`, also if sparse or int8 layers were saved.

    Their dense weights are never allocated. If the folder has such a layer and does not match the
    class, a `ValueError` names what differs.

    Args:
        strict: with False, the folder may lack dense tensors, which start at random, and have
            tensors left over. That gives a model a new head.
    """
    _transformers()
    is_class = isinstance(model_class, type)
    if not is_class or not (
        issubclass(model_class, nn.Module) or hasattr(model_class, "from_config")
    ):
        found = model_class.__name__ if is_class else f"a {type(model_class).__name__}"
        raise TypeError(f"model_class must be a model's class or an Auto class, got {found}")
    return optional.load(f"{__name__}._from_pretrained").from_pretrained(
        model_class, path, strict, kwargs
    )


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """`peft.get_peft_model`, with LoRA on block-sparse layers too, float or int8.

    It passes gradients through the model's int8 layers, as if they did not round their inputs.
    """
    find_modules.check_model(model)
    peft = optional.require("peft", "peft")
    if not isinstance(config, peft.PeftConfig):
        raise TypeError(f"config must be a config of peft, got {type(config).__name__}")
    return optional.load(f"{__name__}._adapters").get_peft_model(model, config, *args, **kwargs)


def __getattr__(name: str) -> Any:
    if name != "EvictingCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        _transformers()  # which has its base class
    except ImportError:  # `import *` and `help` must work without it
        return _cache_without_transformers
    return optional.load(f"{__name__}._cache").EvictingCache


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _cache_without_transformers(model: Any) -> Any:
    """`EvictingCache` needs transformers 5.4 or later, which the `hf` extra installs."""
    _transformers()
    return __getattr__("EvictingCache")(model)


def _transformers() -> Any:
    transformers = optional.require("transformers", "hf")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # another mask hook
        raise ImportError(
            f"popsparse_py.hf needs transformers 5.4 or later, got {transformers.__version__}"
        )
    return transformers
