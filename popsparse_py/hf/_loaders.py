"""The public loaders. They import transformers and peft only when called."""

from __future__ import annotations

import os
from typing import Any

from torch import nn

from .._convert import find_modules
from .._utils import optional
from ._requirements import require_transformers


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
    require_transformers()
    is_class = isinstance(model_class, type)
    if not is_class or not (
        issubclass(model_class, nn.Module) or hasattr(model_class, "from_config")
    ):
        found = model_class.__name__ if is_class else f"a {type(model_class).__name__}"
        raise TypeError(f"model_class must be a model's class or an Auto class, got {found}")
    from . import _from_pretrained

    return _from_pretrained.from_pretrained(model_class, path, strict, kwargs)


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """`peft.get_peft_model`, with LoRA on block-sparse layers too, float or int8.

    It passes gradients through the model's int8 layers, as if they did not round their inputs.
    """
    find_modules.check_model(model)
    peft = optional.require("peft", "peft")
    if not isinstance(config, peft.PeftConfig):
        raise TypeError(f"config must be a config of peft, got {type(config).__name__}")
    from . import _adapters

    return _adapters.get_peft_model(model, config, *args, **kwargs)
