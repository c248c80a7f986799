"""What a backend provides. Operands arrive checked, in one dtype and on one device.

`values` is `[batch, blocks, height, width]` and a dense operand `[batch, groups, rows, columns]`,
with the same batch. Strides are arbitrary, zero included, and any size may be zero. Slots of
`values` outside the mask may hold anything on input, and are zero on output.
"""

from __future__ import annotations

from typing import Collection, NamedTuple, Protocol

import torch
from torch import Tensor

from .._layout.arithmetic import Pair
from .._layout.index import BlockIndex

INT8_LARGEST = 127  # in magnitude, of a rounded weight or input
INT8_LONGEST_SUM = 2**17  # int32 holds the sum of so many of their products


class AttentionOptions(NamedTuple):
    """The checked arguments of attention, other than `q`, `k`, `v` and the layout.

    `B` is the batch, `H` the query heads, `Lq` the queries and `Lk` the keys. The fields are also
    arguments of custom ops, so each is a tensor or a number.
    """

    # These turn products into scores, in this order. "acc" means `acc_dtype(q.dtype)`.
    scale: float = 1.0
    scale_tensor: Tensor | None = None  # acc, 0-d; it takes the place of `scale`
    softcap: float = 0.0  # 0 for none
    relative_bias: Tensor | None = None  # acc [H or 1, 2R + 1]
    relative_bias_requires_grad: bool = False
    distance: int = 0  # for `relative_bias`: the first key's position minus the first query's
    distances: Tensor | None = None  # int64 [B], which add to `distance`
    bias: Tensor | None = None  # any float dtype, [B or 1, H or 1, Lq or 1, Lk or 1]
    bias_requires_grad: bool = False
    key_mask: Tensor | None = None  # bool [B, Lk]; False masks
    q_segments: Tensor | None = None  # integer [B, Lq]; given together with k_segments
    k_segments: Tensor | None = None  # integer [B, Lk], of the same dtype
    block_indices: Tensor | None = None  # int32 or int64 [B or 1, 1 or Hkv or H, rows, K > 0]
    q_block_size: int = 1  # the queries that share a row of `block_indices`
    kv_block_size: int = 1  # the keys in each selected block
    # These act on the weights.
    sinks: Tensor | None = None  # acc [H]
    dropout_p: float = 0.0
    seed: Tensor | None = None  # int64 [1], with dropout, unless PopART draws the mask
    returns_lse: bool = False
    out_by_token: bool = False  # lets `out` lie in memory as [B, Lq, H, Dv], which saves a copy


class AttentionOutput(NamedTuple):
    """What attention's forward pass gives."""

    out: Tensor  # [B, H, Lq, Dv]
    softmax_stats: Tensor | None  # acc [B, H, Lq, 2], for a fused backward pass
    lse: Tensor | None  # acc [B, H, Lq], with `returns_lse`


class AttentionGradOutput(NamedTuple):
    """The gradients of `out` and `lse`."""

    out: Tensor
    lse: Tensor | None


class TopKConfig(NamedTuple):
    """How to choose blocks of keys: `TopK`'s arguments."""

    height: int
    width: int
    blocks: int  # at most, for each row
    first: int
    local: int
    bounds: bool  # whether the score is Quest's bound, or else the mean
    shared: bool
    by_kept_keys: bool  # whether a block that the layout masks in part is scored by the rest alone

    def safe_blocks(self) -> int:
        """The budget that holds a row's first and local keys wherever they start, without gaps."""
        runs = [count + self.height - 1 for count in (self.first, self.local) if count]
        return sum(-(-(run - 1) // self.width) + 1 for run in runs)

    def advice(self) -> str:
        """For an error about a budget that is too small for the first and local keys."""
        enough = self.safe_blocks()
        if self.blocks >= enough:
            return "A mask with gaps, or documents that meet in a row, spread them over more blocks"
        return (
            "Padding, a window or an offset can make them straddle more blocks: "
            f"keys={enough * self.width} allows for that, though a mask with gaps may need more"
        )


class BlockSummaries(NamedTuple):
    """The pooled keys of each whole block, without the masked keys.

    Block selection pools a block again if its count differs from what the key mask leaves of it.
    """

    values: Tensor  # acc [B or 1, Hkv, blocks, D]; for bounds 2D, the maxima and then the minima
    counts: Tensor  # int64 [B or 1, blocks]: how many keys went into each


class Backend(Protocol):
    """SpMM, SDDMM and softmax, of which unfused attention is composed."""

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        """`S @ dense`, or `dense @ S`; with `transpose`, the transpose of `S` takes its place."""

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        """The values of `a @ b` at the kept elements."""

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        """Over each row's kept elements. `-inf` counts as masked; an empty row gives zeros."""

    def supports_fused_attention(
        self, q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> bool:
        """Whether it has an `attention` method that covers this call. If not, it runs unfused."""

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        """The block size at which to lower a pattern for attention on these operands."""


class Int8Backend(Protocol):
    """What `cpu` and `portable` have for int8 layers. Both give the same bits."""

    def quantized_linear(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None, index: BlockIndex, input: Tensor
    ) -> Tensor:
        """`[rows, inputs]` to `[rows, outputs]`, in the input's dtype, with no derivative.

        `weight` is int8 `[blocks, height, width]`, and must be zero outside the mask. `scale` is
        float32 `[outputs]`, and `bias` has any float dtype. In float32, from left to right:

            row = rotate(row, index.rotation)
            s = max(amax(abs(row)) / 127, tiny), or NaN unless the whole row is finite
            out = exact_sum(round(row * (1 / s)) * weight) * scale * s + bias
        """


class NativeBackend(Backend, Protocol):
    """Native code, which autograd cannot follow. Results are new, contiguous and not views."""

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        """The gradient of softmax's input, from its output and the gradient of that."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> AttentionOutput:
        """`index` has one group or one for each query head, for each of `index.samples`.

        `k` and `v` have the batch of `q`, or a batch of 1.
        """

    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        results: AttentionOutput,
        grad_output: AttentionGradOutput,
        wanted: Collection[str],
    ) -> dict[str, Tensor]:
        """The gradients of `q`, `k`, `v` and the options, by name: at least those `wanted`."""


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32
