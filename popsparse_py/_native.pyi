from typing import Any

import numpy as np
from torch import Tensor

def create_mask_tiles(
    sparsity: np.ndarray, height: int, width: int, mask: int, groups: int, /
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
def instruction_sets() -> list[str]: ...

class Layout:
    def __init__(
        self,
        rows: int,
        cols: int,
        height: int,
        width: int,
        groups: int,
        samples: int,
        /,
        *arrays: np.ndarray,
    ) -> None: ...
    def with_columns(
        self, offsets: np.ndarray, rows: np.ndarray, order: np.ndarray, /
    ) -> Layout: ...
    def for_attention(self, transposed_tiles: np.ndarray, scattered: bool, /) -> Layout: ...

class Kernels:
    def __init__(self, instruction_set: str, /) -> None: ...
    def matmul(
        self, layout: Layout, values: Tensor, dense: Tensor, by_columns: bool, dense_first: bool, /
    ) -> Tensor: ...
    def sampled(self, layout: Layout, a: Tensor, b: Tensor, /) -> Tensor: ...
    def softmax(self, layout: Layout, values: Tensor, grad: Tensor | None, /) -> Tensor: ...
    def attention(
        self, layout: Layout, q: Tensor, k: Tensor, v: Tensor, options: Any, /
    ) -> tuple[Any, ...]: ...
    def attention_backward(
        self, layout: Layout, q: Tensor, k: Tensor, v: Tensor, options: Any, /, *rest: Any
    ) -> dict[str, Tensor]: ...
    def peak_loop(self, steps: int, /) -> float: ...
