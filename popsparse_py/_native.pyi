import numpy as np
from torch import Tensor

def create_mask_tiles(
    sparsity: np.ndarray, height: int, width: int, mask: int, groups: int, /
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
def instruction_sets() -> list[str]: ...

class Layout:
    def __init__(
        self, rows: int, cols: int, height: int, width: int, groups: int, /, *arrays: np.ndarray
    ) -> None: ...
    def with_columns(
        self, offsets: np.ndarray, rows: np.ndarray, order: np.ndarray, /
    ) -> Layout: ...
    def with_transposed_tiles(self, tiles: np.ndarray, /) -> Layout: ...

class Kernels:
    def __init__(self, instruction_set: str, /) -> None: ...
    def matmul(
        self,
        layout: Layout,
        values: Tensor,
        dense: Tensor,
        out: Tensor,
        by_columns: bool,
        dense_first: bool,
        /,
    ) -> None: ...
    def sampled(self, layout: Layout, a: Tensor, b: Tensor, out: Tensor, /) -> None: ...
    def softmax(
        self, layout: Layout, values: Tensor, grad: Tensor | None, out: Tensor, /
    ) -> None: ...
    def attention(
        self,
        layout: Layout,
        tensors: tuple[Tensor | None, ...],
        scale: float,
        dropout: float,
        seed: int,
        /,
    ) -> None: ...
    def peak_loop(self, steps: int, /) -> float: ...
