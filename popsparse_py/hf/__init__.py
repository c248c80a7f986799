"""For models of Hugging Face transformers: block-sparse attention, loading, and adapters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Sequence

from .._compat.moved import publish
from ..patterns import Pattern
from ..selection import TopK
from . import _saving
from ._attention import registry
from ._loaders import from_pretrained, get_peft_model
from ._optimize import optimize
from ._requirements import require_transformers

if TYPE_CHECKING:
    from ._cache import EvictingCache

__all__ = ["EvictingCache", "from_pretrained", "get_peft_model", "optimize", "register"]

publish(__name__, from_pretrained, get_peft_model, optimize)


def register(
    name: str,
    pattern: Pattern | Sequence[Pattern] | Callable[[int], Pattern | Sequence[Pattern]],
    *,
    select: TopK | Callable[[int], TopK | None] | None = None,
    dense_tail: int = 0,
) -> None:
    """Makes `attn_implementation=name` attend where both the model's own mask and `pattern` allow.

    Positions count the real tokens of each sequence or packed document. Cross attention is left
    whole, and so are bidirectional layers under a causal pattern. `save_pretrained` stores these
    settings unless they hold a function, and `from_pretrained` restores them.

    Args:
        name: The value for `attn_implementation`. Registering it again changes every model that
            uses it. It may not contain `eager`, `sdpa`, `flash`, `flex_attention`, `/` or `|`.
        pattern: One pattern, or one for each query head. Or a function that returns either from
            the layer's index: its `layer_idx`, or else its place in its list of layers.
        select: A `TopK` that selects among the pattern's keys. Or a function of the layer's index
            that returns one, or None.
        dense_tail: How many of the last real queries of each sequence or document attend to all
            that the model's own mask keeps. With 1 or more, decoding is dense.

    Examples:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> ps.hf.register("window", P.sliding_window(4))
        >>> config = LlamaConfig(
        ...     vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1
        ... )
        >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="window")
        >>> logits = model(torch.tensor([[1, 5, 6, 7, 8], [2, 5, 6, 7, 8]])).logits
        >>> torch.allclose(logits[0, -1], logits[1, -1])  # the first token is out of the window
        True
    """
    settings = registry.Settings(name, pattern, select, dense_tail)
    require_transformers()
    _saving.install(settings)


def __getattr__(name: str) -> Any:
    if name != "EvictingCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        require_transformers()  # which has its base class
    except ImportError:  # `import *` and `help` must work without it
        return _cache_without_transformers
    from ._cache import EvictingCache

    publish(__name__, EvictingCache)
    return EvictingCache


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _cache_without_transformers(model: Any) -> Any:
    """`EvictingCache` needs transformers 5.4 or later, which the `hf` extra installs."""
    require_transformers()
    return __getattr__("EvictingCache")(model)
