"""`from_pretrained`: transformers' loader, with our quantizer for any folder and strict checks."""

from __future__ import annotations

import warnings
from typing import Any

from . import _quantizer, _saving


def from_pretrained(model_class: Any, path: Any, strict: bool, options: dict[str, Any]) -> Any:
    # To transformers, None for either would replace what config.json says.
    defaults = "attn_implementation", "quantization_config"
    options = {key: x for key, x in options.items() if key not in defaults or x is not None}
    if not isinstance(options.get("attn_implementation"), str):
        _saving.restore_folder(path, options)
    # We check the shapes ourselves, since transformers' error does not name the tensor.
    ours = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        with _quantizer.requested(strict, options) as request, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*already has a `quantization_config`")  # ours
            model, info = model_class.from_pretrained(
                path, **{**options, **ours, "quantization_config": _quantizer.Config()}
            )
    except ValueError:
        # A dense folder: our quantizer refused it, or transformers found another one in it.
        if request.is_sparse:
            raise
    else:
        takes_any_size = options.get("ignore_mismatched_sizes")
        resized = [] if takes_any_size else [key for key, _, _ in info["mismatched_keys"]]
        if strict:
            _quantizer.require_match(model, info["missing_keys"], info["unexpected_keys"], resized)
        else:
            _quantizer.require_match(model, resized=resized)
        return (model, info) if options.get("output_loading_info") else model
    return model_class.from_pretrained(path, **options)
