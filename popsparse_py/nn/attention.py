"""Multi-head attention over a pattern, with its projections."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from .._compat import modules
from .._ops.attention.api import attention
from .._utils import checks
from ..layout import Layout
from ..patterns import Pattern
from ..selection import TopK
from . import _copying

__all__ = ["BlockSparseAttention"]


class BlockSparseAttention(nn.Module):
    """Batch-first multi-head self and cross attention, restricted to a pattern.

    Args:
        embed_dim: The number of features of the queries and of the output.
        num_heads: The number of query heads. It divides `embed_dim`.
        pattern: One pattern, or a list with one for each head. A `Layout` serves too, for its own
            lengths only. It is not part of the `state_dict`.
        num_kv_heads: The number of key and value heads, for grouped-query attention (GQA). It
            divides `num_heads`.
        dropout: The dropout rate of the attention probabilities, in training mode.
        bias: Whether the four projections have a bias.
        kdim: The number of features of `key`, if not `embed_dim`.
        vdim: The number of features of `value`, if not `embed_dim`.
        device: The device of the parameters.
        dtype: The floating-point type of the parameters.
        select: A `TopK` that selects blocks among the pattern's keys at each call.

    Attributes:
        q_proj: An `nn.Linear`, which `ps.sparsify` can convert, as are `k_proj`, `v_proj` and
            `out_proj`.

    Examples:
        >>> layer = ps.nn.BlockSparseAttention(64, 8, P.sliding_window(16), num_kv_heads=2)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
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
        """Copies the parameters, dropout and mode of an `nn.MultiheadAttention`.

        The copy is called differently: it returns no attention weights, and True in its `key_mask`
        means keep, the opposite of `key_padding_mask`.

        Args:
            module: The layer to copy.
            pattern: As in the constructor.
            select: As in the constructor.

        Returns:
            A layer with its own parameters.

        Raises:
            ValueError: If `module` is not `batch_first`, or has `add_bias_kv`, `add_zero_attn` or
                hooks.
            TypeError: If `module` has a `forward` of its own.

        Examples:
            >>> stock = torch.nn.MultiheadAttention(64, 4, batch_first=True)
            >>> layer = ps.nn.BlockSparseAttention.from_dense(stock, P.full())
            >>> x = torch.randn(2, 24, 64)
            >>> torch.allclose(layer(x), stock(x, x, x)[0], atol=1e-5)
            True
        """
        if not isinstance(module, nn.MultiheadAttention):
            raise TypeError(f"module must be an nn.MultiheadAttention, got {type(module).__name__}")
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError(
                "module must be built without add_bias_kv and add_zero_attn: "
                "their extra keys have no position in a pattern"
            )
        if not module.batch_first:
            raise ValueError(
                "module must be batch_first, as BlockSparseAttention is: set module.batch_first = "
                "True, and pass inputs as [batch, length, features]"
            )
        _copying.require_stock_forward(module)
        if modules.has_hooks(module):
            raise ValueError(
                "module has hooks, but BlockSparseAttention has other arguments and results: "
                "remove them, and register hooks on the copy"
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
        modules.recompute_parameters(module)
        for n, projection in enumerate((layer.q_proj, layer.k_proj, layer.v_proj)):
            projection.register_parameter("bias", _third_of(module, "in_proj_bias", n))
            own = _copying.copy_of(module, f"{'qkv'[n]}_proj_weight")
            weight = _third_of(module, "in_proj_weight", n) if own is None else own
            projection.register_parameter("weight", weight)
        for name in "weight", "bias":
            layer.out_proj.register_parameter(name, _copying.copy_of(module.out_proj, name))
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
        """Attends from `query` to `key` and `value`, each `[batch, length, features]`.

        No argument is keyword-only, since PopTorch passes them all by position.

        Args:
            query: The queries, with `embed_dim` features.
            key: The keys. The default is `query`.
            value: The values. The default is `key`.
            key_mask: Bool `[batch, keys]`, in which True means keep.
            segment_ids: As in `ps.attention`.
            bias: As in `ps.attention`.
            q_offset: The position of the first query. Needed if queries and keys differ in length,
                except under `full()`.
            k_offset: The position of the first key.
            scale: As in `ps.attention`.
            softcap: As in `ps.attention`.
            relative_bias: As in `ps.attention`.
            sinks: As in `ps.attention`.

        Returns:
            A tensor shaped like `query`.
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


def _third_of(module: nn.Module, name: str, n: int) -> nn.Parameter | None:
    """A copy of the queries', keys' or values' part of a fused parameter."""
    fused = getattr(module, name)
    if fused is None:
        return None
    return nn.Parameter(fused.detach().chunk(3)[n].clone(), _copying.trains(module, name))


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
