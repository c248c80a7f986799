"""Finds the architectures, and a model class for each of their model types."""

import functools
import importlib
from pathlib import Path
from typing import NamedTuple

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from .tables import by_type

MODELS = Path(transformers.__file__).parent / "models"

# Where the base model cannot run alone, would leave attention layers out, or would hide them
# behind a random backbone that gives every token the same features.
CLASSES = {
    "pp_ocrv5_mobile_rec": "PPOCRV5MobileRecEncoderWithSVTR",
    "pp_ocrv5_server_rec": "PPOCRV5ServerRecForTextRecognition",
    "pp_ocrv6_small_rec": "PPOCRV6SmallRecForTextRecognition",
    "pop2piano": "Pop2PianoForConditionalGeneration",
    "lw_detr_vit": "LwDetrViTBackbone",
    "rf_detr_dinov2": "RfDetrDinov2Backbone",
}

LEFT_OUT = by_type(
    {
        """align_vision_model apertus1p5_vision_tokenizer chameleon_vqgan emu3_vqgan janus_vqgan
        glm_image_vqmodel inkling_audio inkling_vision muse_spark_audio qwen2_5_omni_bigvgan
        """: "a convolutional or linear tower, with no layer that uses AttentionInterface",
        """blt_local_encoder blt_local_decoder blt_global_transformer deepseek_ocr2_encoder
        unlimited_ocr_vision_encoder sam3_detr_encoder sam3_detr_decoder sam3_mask_decoder
        sam3_lite_text_detr_encoder sam3_lite_text_detr_decoder sam3_lite_text_mask_decoder
        dia_decoder t5gemma2_decoder""": "an inner part, which runs in its parent's entry",
        "qwen2_5_omni qwen3_omni_moe qwen2_5_omni_token2wav": "it only generates with its parts",
        "weathernext2": "it needs the mesh of a trained checkpoint",
        "esmfold2": "it needs the atoms and bonds of a molecule",
        "qwen2_5_omni_dit": "transformers cannot run it with eager attention",
        "edgetam_video sam2_video sam3_tracker_video": "it needs a video inference state",
    }
)


class Entry(NamedTuple):
    architecture: str  # its folder in transformers, which a composite shares with its towers
    model_class: type


@functools.lru_cache(None)
def modeling_files():
    files = sorted(MODELS.glob("*/modeling_*.py"))
    return [file for file in files if "ALL_ATTENTION_FUNCTIONS" in file.read_text("utf-8")]


@functools.lru_cache(None)
def entries():
    """By model type."""
    found = {}
    for file in modeling_files():
        architecture = file.parent.name
        module = importlib.import_module(f"transformers.models.{architecture}.{file.stem}")
        for model_type, classes in _classes_by_type(module).items():
            # MaskFormer's decoder calls itself detr too.
            found.setdefault(model_type, Entry(architecture, _base_model(model_type, classes)))
    return found


def _classes_by_type(module):
    classes = {}
    for name, kind in vars(module).items():
        if (
            isinstance(kind, type)
            and issubclass(kind, transformers.PreTrainedModel)
            and "PreTrained" not in name
            and kind.__module__ == module.__name__
            and getattr(kind.config_class, "model_type", "")
            and kind.config_class.__module__.startswith(f"{module.__package__}.")
        ):
            classes.setdefault(kind.config_class.model_type, {})[name] = kind
    return classes


def _base_model(model_type, classes):
    for name in (CLASSES.get(model_type), MODEL_MAPPING_NAMES.get(model_type)):
        if name in classes:
            return classes[name]
    return classes[min(classes, key=lambda name: (not name.endswith("Model"), len(name)))]
