"""The public loaders. They import transformers and peft only when called."""

from __future__ import annotations

import os
from typing import Any

from torch import nn

from .._convert import find_modules
from .._utils import optional
from . import _saving
from ._requirements import require_transformers


def from_pretrained(
    model_class: Any, path: str | os.PathLike[str], *, strict: bool = True, **kwargs: Any
) -> Any:
    """Loads a folder that `save_pretrained` wrote, with its sparse layers and its attention.

    Each layer becomes float or int8, as it was saved, and its dense weight is never allocated.
    A folder with no sparse layer loads as with `model_class.from_pretrained`.

    Args:
        model_class: A model class of transformers, or an `Auto` class.
        path: A folder or a repository on the Hub.
        strict: With False, a sparse folder may lack dense tensors, which start at random, and may
            have unused ones. That gives a model a new head.
        **kwargs: Passed to `model_class.from_pretrained`.

    Returns:
        The model, in eval mode.

    Raises:
        ValueError: If a sparse folder does not match the class, is damaged or holds an adapter, or
            is loaded with a `quantization_config`, tensor parallelism or several devices.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=32, n_layer=1, n_head=2))
        >>> report = ps.sparsify(model, block=8, density=0.5)
        >>> model.save_pretrained("sparse-gpt2")
        >>> ps.hf.from_pretrained(GPT2Model, "sparse-gpt2").h[0].mlp.c_fc.layout.density
        0.5
    """
    require_transformers()
    is_class = isinstance(model_class, type)
    if not is_class or not (
        issubclass(model_class, nn.Module) or hasattr(model_class, "from_config")
    ):
        found = model_class.__name__ if is_class else f"a {type(model_class).__name__}"
        raise TypeError(f"model_class must be a model's class or an Auto class, got {found}")
    from . import _from_pretrained

    return _from_pretrained.from_pretrained(
        model_class, path, strict, _saving.restore(path, kwargs)
    )


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds an adapter as `peft.get_peft_model` does, also on block-sparse and int8 layers.

    The targets and the adapter's tensors are those of the dense model, and so are those of later
    adapters. Gradients pass straight through the rounding of int8 layers.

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
