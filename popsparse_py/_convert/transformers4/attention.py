"""Self-attention of BERT, RoBERTa and GPT-2 with a pattern. Importing this imports transformers.

A layer gets one of these classes by assignment, as optimum-graphcore gives it its own. So its
parameters, hooks and names stay as they are. Pickles name these classes.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.roberta import modeling_roberta

from ..._compat import tracing
from ..._ops.attention.api import attention
from ..._ops.attention.pattern_queries import is_diagonal, looks_back
from ...patterns import Pattern, causal, full
from .. import find_modules
from . import saved_config, saved_patterns

# mypy would check the overrides against transformers 5.
_Bert: Any = modeling_bert.BertSelfAttention
_Roberta: Any = modeling_roberta.RobertaSelfAttention
_Gpt2: Any = modeling_gpt2.GPT2Attention


class _KeepsItsClass(nn.Module):
    """Ignores the classes that optimum-graphcore's `parallelize` and `deparallelize` assign."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "__class__" or issubclass(value, _KeepsItsClass):
            super().__setattr__(name, value)


class UnfusedBertAttention(_KeepsItsClass, _Bert):
    """BERT's own. optimum-graphcore's would join sparse weights as if they were matrices."""


class _WithPattern(_KeepsItsClass):
    patterns: tuple[Pattern, ...]  # one, or one for each head

    def extra_repr(self) -> str:
        return f"pattern={_unpacked(self.patterns)}"

    def _attend(
        self,
        operands: Sequence[Tensor],
        patterns: Sequence[Pattern],
        additive_mask: Tensor | None,
        head_mask: Tensor | None,
        dropout: nn.Dropout,
        scale: float | None = None,
    ) -> Tensor:
        """`additive_mask` is 0 or the least float: `[B, 1, 1, Lk]`, or `[B, 1, Lq, Lk]`."""
        q, k, v = operands
        key_mask, bias = None, additive_mask
        if additive_mask is not None and additive_mask.shape[1:3] == (1, 1):
            key_mask, bias = additive_mask.flatten(1) >= 0, None
        out = attention(
            q,
            k,
            v,
            _unpacked(patterns),
            key_mask=key_mask,
            bias=bias,
            scale=scale,
            dropout_p=dropout.p if dropout.training else 0.0,
            q_offset=k.shape[2] - q.shape[2],
        )
        if key_mask is not None:
            out = _check_padding(out, key_mask, self.patterns)
        return out if head_mask is None else out * head_mask

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + saved_patterns.KEY] = saved_patterns.encode(self.patterns)

    def _load_from_state_dict(self, saved: Any, prefix: str, *rest: Any) -> None:
        """Takes a dense model's state too. A compiled model could not follow another pattern."""
        key = prefix + saved_patterns.KEY
        found = saved_patterns.decode(key, saved.pop(key)) if key in saved else None
        if found not in (None, self.patterns):
            rest[-1].append(
                f"{key} is {_unpacked(found)}, but the model has {_unpacked(self.patterns)}: "
                "call ps.ipu.set_attention with the saved pattern first"
            )
        super()._load_from_state_dict(saved, prefix, *rest)


class _BertLike(_WithPattern):
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_value: tuple[Tensor, Tensor] | None = None,
        output_attentions: bool = False,
    ) -> tuple[Any, ...]:
        _refuse_weights(output_attentions)
        projections = self.query, self.key, self.value
        q, k, v = (self.transpose_for_scores(layer(hidden_states)) for layer in projections)
        if past_key_value is not None:
            k, v = (torch.cat(pair, dim=2) for pair in zip(past_key_value, (k, v)))
        out = self._attend((q, k, v), self.patterns, attention_mask, head_mask, self.dropout)
        out = out.transpose(1, 2).flatten(2)
        return (out, (k, v)) if self.is_decoder else (out,)


class SparseBertAttention(_BertLike, _Bert):
    pass


class SparseRobertaAttention(_BertLike, _Roberta):
    pass


class SparseGpt2Attention(_WithPattern, _Gpt2):
    def forward(self, *args: Any, output_attentions: bool = False, **kwargs: Any) -> Any:
        _refuse_weights(output_attentions)
        return _Gpt2.forward(self, *args, **kwargs)

    def _attn(
        self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, head_mask: Tensor | None
    ) -> tuple[Tensor, None]:
        scale = v.shape[3] ** -0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= self.layer_idx + 1
        patterns = [causal() & pattern for pattern in self.patterns]
        return self._attend((q, k, v), patterns, mask, head_mask, self.attn_dropout, scale), None

    _upcast_and_reordered_attn = _attn  # our softmax is in float32 anyway


_CLASSES = {
    _Bert: SparseBertAttention,
    _Roberta: SparseRobertaAttention,
    _Gpt2: SparseGpt2Attention,
}


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The self-attention layers, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, tuple(_CLASSES)) and "crossattention" not in name.split(".")
    }


def install(model: nn.Module, patterns: dict[str, tuple[Pattern, ...]]) -> None:
    """Gives the layers that `patterns` names their patterns. An error changes none of them."""
    layers = layers_of(model)
    for name, given in patterns.items():
        _check_layer(name, layers[name], given)
    for name, given in patterns.items():
        layer = layers[name]
        layer.__class__ = next(ours for stock, ours in _CLASSES.items() if isinstance(layer, stock))
        layer.patterns = given
    owners = find_modules.pretrained_models(model)
    saved_config.update_guards(owners, list(filter(_hides_keys, owners)))


def _hides_keys(model: nn.Module) -> bool:
    layers = [layer for layer in model.modules() if isinstance(layer, _WithPattern)]
    return any(pattern != full() for layer in layers for pattern in layer.patterns)


def keep_unfused(layer: Any) -> None:
    """For a layer whose projections are sparse."""
    if isinstance(layer, _Bert) and not isinstance(layer, _KeepsItsClass) and _is_known(layer):
        layer.__class__ = UnfusedBertAttention


def _is_known(layer: nn.Module) -> bool:
    """Whether it computes what its class in transformers does."""
    is_stock = type(layer) in _CLASSES or type(layer).__module__.startswith("optimum.graphcore.")
    return (is_stock or isinstance(layer, _KeepsItsClass)) and "forward" not in vars(layer)


def _check_layer(name: str, layer: Any, patterns: Sequence[Pattern]) -> None:
    if not _is_known(layer):
        raise TypeError(f"{name!r}, a {type(layer).__name__}, may have a forward of its own")
    positions = getattr(layer, "position_embedding_type", None)
    if positions in ("relative_key", "relative_key_query"):
        raise ValueError(
            f"{name!r} has position_embedding_type {positions!r}, which is unsupported"
        )
    heads = layer.num_heads if isinstance(layer, _Gpt2) else layer.num_attention_heads
    if len(patterns) not in (1, heads):
        raise ValueError(f"{name!r} has {heads} heads, but got {len(patterns)} patterns")
    if not (isinstance(layer, _Gpt2) or layer.is_decoder) and all(map(looks_back, patterns)):
        raise ValueError(
            f"{name!r} attends in both directions, but the pattern {_unpacked(patterns)} is "
            "causal: use one such as band(before, after)"
        )


def _unpacked(patterns: Any) -> Any:
    return patterns[0] if len(patterns) == 1 else list(patterns)


def _refuse_weights(output_attentions: bool) -> None:
    if output_attentions:
        raise ValueError("output_attentions must be False: sparse attention stores no weights")


def _check_padding(out: Tensor, key_mask: Tensor, patterns: Sequence[Pattern]) -> Tensor:
    """A pattern counts padding as positions, so refuses padding that would move its keys.

    A compiled program cannot raise, so there the result for that sequence is NaN.
    """
    if all(pattern in (full(), causal()) for pattern in patterns) or key_mask.shape[1] == 1:
        return out
    real = key_mask.float()
    gaps = (real[:, 1:] - real[:, :-1]).relu().sum(1)  # those that a real token follows
    if all(map(is_diagonal, patterns)):  # one before the first real token moves them all alike
        gaps = gaps - (1 - real[:, 0])
    tracing.require(
        gaps <= 0,
        f"the pattern {_unpacked(patterns)} would count the padding in attention_mask as tokens: "
        "pad on the right only",
    )
    if not tracing.running_on_ipu():
        return out
    marks = out.new_zeros(gaps.shape).masked_fill(gaps > 0, float("nan"))
    return out + marks.view(-1, 1, 1, 1)
