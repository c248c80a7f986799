"""For models of Hugging Face transformers: block-sparse attention, loading, and adapters."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ..patterns import Pattern
from ..selection import TopK
from . import _building
from ._attention import forward, mask, registry
from ._loaders import from_pretrained, get_peft_model
from ._requirements import require_transformers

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
    transformers = require_transformers()
    attentions, masks = transformers.AttentionInterface, transformers.AttentionMaskInterface
    registry.REGISTERED[name] = settings
    attentions.register(name, functools.partial(forward.forward, settings))
    masks.register(name, functools.partial(mask.create, name))
    _building.watch_new_models()


def __getattr__(name: str) -> Any:
    if name != "EvictingCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        require_transformers()  # which has its base class
    except ImportError:  # `import *` and `help` must work without it
        return _cache_without_transformers
    from ._cache import EvictingCache

    return EvictingCache


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _cache_without_transformers(model: Any) -> Any:
    """`EvictingCache` needs transformers 5.4 or later, which the `hf` extra installs."""
    require_transformers()
    return __getattr__("EvictingCache")(model)
