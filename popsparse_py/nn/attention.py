"""`BlockSparseAttention`: multi-head attention with its projections."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from .._ops.attention.api import attention
from .._utils import checks
from ..layout import Layout
from ..patterns import Pattern
from ..selection import TopK
from . import _checkpoint

__all__ = ["BlockSparseAttention"]


class BlockSparseAttention(nn.Module):
    """Batch-first self and cross attention, over the elements that `pattern` keeps.

    Args:
        pattern: one pattern, or one for each head. A layout serves too, for its own lengths only.
        num_kv_heads: fewer key and value heads, each shared by a group of query heads.
        dropout: on the attention probabilities, in training.
        bias: whether the four projections have one.
        kdim, vdim: the features of `key` and `value`, if they are not `embed_dim`.
        select: a rule that chooses, at each call, which of the pattern's keys a query sees.
    """

    select: TopK | None = None  # for a layer that was pickled without one

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        pattern: Pattern | Sequence[Pattern] | Layout,
        *,
        num_kv_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        select: TopK | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = checks.integer("embed_dim", embed_dim, 1)
        self.num_heads = _divisor("num_heads", num_heads, "embed_dim", self.embed_dim)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.num_kv_heads = _divisor("num_kv_heads", num_kv_heads, "num_heads", self.num_heads)
        self.head_dim = self.embed_dim // self.num_heads
        self.kdim = self.embed_dim if kdim is None else checks.integer("kdim", kdim, 1)
        self.vdim = self.embed_dim if vdim is None else checks.integer("vdim", vdim, 1)
        self.dropout = checks.share("dropout", dropout)
        self.pattern = _check_pattern(pattern, self.num_heads)
        if select is not None and not isinstance(select, TopK):
            raise TypeError(f"select must be a TopK, got {type(select).__name__}")
        self.select = select

        kv_dim = self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(self.embed_dim, self.embed_dim, bias, device, dtype)
        self.k_proj = nn.Linear(self.kdim, kv_dim, bias, device, dtype)
        self.v_proj = nn.Linear(self.vdim, kv_dim, bias, device, dtype)
        self.out_proj = nn.Linear(self.embed_dim, self.embed_dim, bias, device, dtype)

    @classmethod
    def from_dense(
        cls,
        module: nn.MultiheadAttention,
        pattern: Pattern | Sequence[Pattern] | Layout,
        *,
        select: TopK | None = None,
    ) -> BlockSparseAttention:
        """A copy of `module` that attends by `pattern`. It is batch-first, whatever `module` is."""
        if not isinstance(module, nn.MultiheadAttention):
            raise TypeError(f"module must be an nn.MultiheadAttention, got {type(module).__name__}")
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError(
                "module must be built without add_bias_kv and add_zero_attn: "
                "their extra keys have no position in a pattern"
            )
        layer = cls(
            module.embed_dim,
            module.num_heads,
            pattern,
            dropout=module.dropout,
            kdim=module.kdim,
            vdim=module.vdim,
            device="meta",
            select=select,
        )
        weights: Sequence[Tensor] = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        if module.in_proj_weight is not None:
            weights = module.in_proj_weight.chunk(3)
        biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        for projection, weight, bias in zip(
            (layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj),
            (*weights, module.out_proj.weight),
            (*biases, module.out_proj.bias),
        ):
            projection.register_parameter("weight", _checkpoint.copy_of(weight))
            projection.register_parameter("bias", _checkpoint.copy_of(bias))
        return layer.train(module.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_mask: Tensor | None = None,
        segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
        bias: Tensor | None = None,
        q_offset: int | Tensor | None = None,
        k_offset: int | Tensor = 0,
        scale: float | Tensor | None = None,
        softcap: float | None = None,
        relative_bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`[B, Lq, embed_dim]`. `key` defaults to `query`, and `value` to `key`.

        The other arguments are those of `attention`: in `key_mask`, True means keep. None is
        keyword-only, since PopTorch passes them all by position.
        """
        key = query if key is None else key
        value = key if value is None else value
        _check_tokens("query", query, self.embed_dim)
        _check_tokens("key", key, self.kdim)
        _check_tokens("value", value, self.vdim)
        out = attention(
            self._split_heads(self.q_proj(query), self.num_heads),
            self._split_heads(self.k_proj(key), self.num_kv_heads),
            self._split_heads(self.v_proj(value), self.num_kv_heads),
            self.pattern,
            key_mask=key_mask,
            segment_ids=segment_ids,
            bias=bias,
            dropout_p=self.dropout if self.training else 0.0,
            q_offset=q_offset,
            k_offset=k_offset,
            scale=scale,
            softcap=softcap,
            relative_bias=relative_bias,
            sinks=sinks,
            select=self.select,
        )
        return self.out_proj(out.transpose(1, 2).reshape(query.shape))

    def extra_repr(self) -> str:
        return (
            f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, pattern={self.pattern}, "
            f"num_kv_heads={self.num_kv_heads}, dropout={self.dropout}"
        ) + ("" if self.select is None else f", select={self.select}")

    def _split_heads(self, tokens: Tensor, heads: int) -> Tensor:
        batch, length, _ = tokens.shape
        return tokens.reshape(batch, length, heads, self.head_dim).transpose(1, 2)


def _divisor(name: str, value: Any, whole_name: str, whole: int) -> int:
    number = checks.integer(name, value, 1)
    if whole % number:
        raise ValueError(f"{name} must divide {whole_name}, {whole}, got {number}")
    return number


def _check_pattern(pattern: Any, heads: int) -> Pattern | Sequence[Pattern] | Layout:
    if isinstance(pattern, (Pattern, Layout)):
        return pattern
    if not isinstance(pattern, (list, tuple)) or not all(isinstance(p, Pattern) for p in pattern):
        raise TypeError(
            f"pattern must be a Pattern, a list of them or a Layout, got {type(pattern).__name__}"
        )
    if len(pattern) != heads:
        raise ValueError(f"pattern must list one for each of {heads} heads, got {len(pattern)}")
    return tuple(pattern)


def _check_tokens(name: str, tokens: Tensor, features: int) -> None:
    checks.tensor(name, tokens)
    if tokens.dim() != 3 or tokens.shape[2] != features:
        raise ValueError(
            f"{name} must be [batch, length, {features}], got shape {tuple(tokens.shape)}"
        )
