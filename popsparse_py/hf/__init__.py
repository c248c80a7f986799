"""For models of Hugging Face transformers: block-sparse attention, loading, and adapters.

transformers and peft are imported only when one of these is used.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, Callable, Sequence

from torch import nn

from .._compat.moved import publish
from .._convert import find_modules
from .._utils import optional
from ..patterns import Pattern
from ..selection import TopK
from . import _saving
from ._attention import registry
from ._optimize import optimize

if TYPE_CHECKING:
    from ._cache import EvictingCache

__all__ = ["EvictingCache", "enable", "from_pretrained", "get_peft_model", "optimize", "register"]

publish(__name__, optimize)


def enable() -> None:
    """Lets the usual loaders open folders with sparse layers, int8 layers or a saved attention.

    From then on, transformers' own `from_pretrained` loads them, and so does whatever calls it:
    `pipeline`, sentence-transformers and peft. peft's own functions then also adapt sparse layers,
    as `get_peft_model` does. Other folders and models load as before. It may be called again.

    A sparse folder whose `config.json` does not name this package, as in earlier releases, then
    raises whatever the keywords. `from_pretrained` of this module opens it.

    Examples:
        >>> from transformers import AutoModel, GPT2Config
        >>> model = AutoModel.from_config(GPT2Config(n_embd=32, n_layer=1, n_head=2))
        >>> report = ps.sparsify(model, block=8, density=0.5)
        >>> model.save_pretrained("sparse-gpt2")
        >>> ps.hf.enable()
        >>> AutoModel.from_pretrained("sparse-gpt2").h[0].mlp.c_fc.layout.density
        0.5
    """
    _require_transformers()
    from . import _quantizer

    _quantizer.register()
    with contextlib.suppress(ImportError):  # peft is optional
        from . import _adapters

        _adapters.register()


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
    settings unless they hold a function, and loading restores them after `enable`.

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
    _require_transformers()
    _saving.install(settings)


def from_pretrained(
    model_class: Any, path: str | os.PathLike[str], *, strict: bool = True, **kwargs: Any
) -> Any:
    """Calls `enable`, and loads a folder that `save_pretrained` wrote, with stricter checks.

    Unlike transformers' own loader, it also opens a sparse folder whose `config.json` does not name
    this package, as in earlier releases. A dense folder loads as it does with that loader.

    Args:
        model_class: A model class of transformers, or an `Auto` class.
        path: A folder or a repository on the Hub.
        strict: With False, a sparse folder may lack dense tensors, which start at random, and may
            have unused ones. That gives a model a new head.
        **kwargs: Passed to `model_class.from_pretrained`.

    Returns:
        The model, in eval mode.

    Raises:
        ValueError: If a sparse folder does not match the class or is damaged, or is loaded with a
            `quantization_config`, tensor parallelism or several devices.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=32, n_layer=1, n_head=2))
        >>> report = ps.sparsify(model, block=8, density=0.5)
        >>> model.save_pretrained("sparse-gpt2")
        >>> ps.hf.from_pretrained(GPT2Model, "sparse-gpt2").h[0].mlp.c_fc.layout.density
        0.5
    """
    _require_transformers()
    is_class = isinstance(model_class, type)
    if not is_class or not (
        issubclass(model_class, nn.Module) or hasattr(model_class, "from_config")
    ):
        found = model_class.__name__ if is_class else f"a {type(model_class).__name__}"
        raise TypeError(f"model_class must be a model's class or an Auto class, got {found}")
    from . import _from_pretrained

    enable()
    return _from_pretrained.from_pretrained(model_class, path, strict, kwargs)


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds an adapter as `peft.get_peft_model` does, also on block-sparse and int8 layers.

    The targets and the adapter's tensors are those of the dense model, and so are those of later
    adapters. Gradients pass straight through the rounding of int8 layers. After `enable`, peft's
    own function does the same, except for prompt learning.

    Args:
        model: The model, which is changed in place.
        config: A config of peft. With sparse layers it must be for plain LoRA or prompt learning.
        *args: Passed to `peft.get_peft_model`.
        **kwargs: Passed to `peft.get_peft_model`.

    Returns:
        peft's model.

    Raises:
        ValueError: If the model has sparse layers and the method needs their dense weights, as DoRA
            and PiSSA do.

    Examples:
        >>> from peft import LoraConfig
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = ps.sparsify(model, block=8, density=0.25)
        >>> adapted = ps.hf.get_peft_model(model, LoraConfig(r=2, target_modules=["0"]))
        >>> [tuple(x.shape) for x in adapted.parameters() if x.requires_grad]
        [(2, 64), (32, 2)]
    """
    find_modules.check_model(model)
    peft = optional.require("peft", "peft")
    if not isinstance(config, peft.PeftConfig):
        raise TypeError(f"config must be a config of peft, got {type(config).__name__}")
    from . import _adapters

    return _adapters.get_peft_model(model, config, *args, **kwargs)


def _require_transformers() -> None:
    version = optional.require("transformers", "hf").__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 4):  # which has another mask hook
        raise ImportError(f"popsparse_py.hf needs transformers 5.4 or later, got {version}")


def __getattr__(name: str) -> Any:
    if name != "EvictingCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        _require_transformers()  # which has its base class
    except ImportError:  # `import *` and `help` must work without it
        return _cache_without_transformers
    from ._cache import EvictingCache

    publish(__name__, EvictingCache)
    return EvictingCache


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _cache_without_transformers(model: Any) -> Any:
    """`EvictingCache` needs transformers 5.4 or later, which the `hf` extra installs."""
    _require_transformers()
    return __getattr__("EvictingCache")(model)
