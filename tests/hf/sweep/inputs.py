"""Small inputs for a model, chosen by the names of its arguments."""

import inspect

import torch

from .samples import MAKERS, patches
from .special_inputs import INPUTS

PADDING = 5
_TEXT = "input_ids", "attention_mask", "decoder_input_ids", "bbox"


def inputs_for(model):
    """Keyword arguments, the same at every call. A model with placeholders gets only text."""
    config = model.config
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        special = INPUTS[config.model_type](config) if config.model_type in INPUTS else {}
        wanted = _wanted(model)
        makers = {**MAKERS, "pixel_values": patches} if "grid_thw" in wanted else MAKERS
        usual = {name: makers[name](config) for name in wanted if name not in special}
    return {**usual, **special}


def left_padded(inputs, filler=3):
    """With the last sample's first tokens masked and replaced, or None if there is no text."""
    if "attention_mask" not in inputs or inputs.get("input_ids") is None:
        return None
    ids, mask = inputs["input_ids"].clone(), inputs["attention_mask"].clone()
    ids[-1, :PADDING], mask[-1, :PADDING] = filler, 0
    return {**inputs, "input_ids": ids, "attention_mask": mask}


def _wanted(model):
    arguments = inspect.signature(model.forward).parameters
    names = [name for name in arguments if name in MAKERS]
    first = next(iter(arguments))
    is_dual_encoder = "return_loss" in arguments
    if first == "input_ids" and not is_dual_encoder:
        return [x for x in names if x in _TEXT]
    return [x for x in names if x != "attention_mask" or "input_ids" in names]
