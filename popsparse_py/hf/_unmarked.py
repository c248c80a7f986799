"""Refuses sparse weights that our quantizer does not load. Importing this needs transformers.

transformers calls no quantizer unless the config names it, which that of an earlier release does
not. `ignore_mismatched_sizes` would then make each sparse layer random. But every checkpoint passes
through the conversions that are registered as "legacy", so one of ours checks it there.
"""

from __future__ import annotations

from typing import Any

from transformers import conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from .._convert import hf_config
from .._convert.hf_checkpoint import MARKERS, SHAPE_CHECK


def register() -> None:
    rules = conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    conversion_mapping.register_checkpoint_conversion_mapping(
        "legacy", [*rules, _ShapeCheck()], overwrite=True
    )


class _Unchanged(ConversionOps):
    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return {kwargs["full_layer_name"]: input_dict[SHAPE_CHECK]}


class _ShapeCheck(WeightConverter):
    """Takes the weight of each layer that has one of the `MARKERS`, so none of a dense folder."""

    def __init__(self) -> None:
        super().__init__(SHAPE_CHECK, SHAPE_CHECK, operations=[_Unchanged()])
        self._weights: set[str] = set()

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        """The keys come sorted, so a marker comes before its weight."""
        if source_key.endswith(MARKERS):
            self._weights.add(source_key.rpartition(".")[0] + ".weight")
        return source_key, SHAPE_CHECK if source_key in self._weights else None

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> Any:
        tensors = super().convert(layer_name, *args, **kwargs)
        model, quantizer = kwargs["model"], kwargs.get("hf_quantizer")
        if quantizer and quantizer.quantization_config.quant_method == hf_config.QUANT_METHOD:
            return tensors
        (saved,) = tensors[layer_name]
        if saved.dim() == 3 and saved.shape != model.get_parameter_or_buffer(layer_name).shape:
            raise ValueError(
                f"{layer_name} was saved block-sparse or in int8, but the config does not say so: "
                "load the folder with popsparse_py.hf.from_pretrained. If you then save it again, "
                "every loader opens it"
            )
        return tensors

    def __deepcopy__(self, memo: dict[int, Any]) -> _ShapeCheck:
        return _ShapeCheck()

    # transformers 5.4 leaves every conversion in the model. This one must not affect its saving,
    # nor make the pickle of a dense model need this package.

    def reverse_transform(self) -> Any:
        return WeightRenaming(SHAPE_CHECK, SHAPE_CHECK)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return WeightRenaming, (SHAPE_CHECK, SHAPE_CHECK)
