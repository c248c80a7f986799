"""Argument checks shared by the public functions."""

from __future__ import annotations

import numbers
import operator
from typing import Any, Sequence, Tuple, Union

import numpy as np
import torch

Pair = Tuple[int, int]
Block = Union[int, Sequence[int]]

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:  # operator.index would make torch.compile specialize on a symbolic integer
        number = value if type(value) is int else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    return number


def real(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -float("inf") < float(value) < float("inf"):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def share(name: str, value: Any) -> float:
    number = real(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must lie in [0, 1], got {value}")
    return number


def pair(name: str, value: Any, low: int) -> Pair:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a pair of integers, got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of integers, got {tuple(value)}")
    return integer(name, value[0], low), integer(name, value[1], low)


def block(value: Any, name: str = "block") -> Pair:
    """A size given as one integer or as (height, width)."""
    return pair(name, value if isinstance(value, (tuple, list)) else (value, value), 1)


def tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")


def floating(name: str, value: torch.Tensor) -> None:
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")


def integers(name: str, value: torch.Tensor) -> None:
    if value.dtype not in INTEGER_DTYPES:
        not_wide_unsigned(name, value)
        raise TypeError(f"{name} must hold integers, got {value.dtype}")


def not_wide_unsigned(name: str, value: torch.Tensor) -> None:
    if str(value.dtype) in ("torch.uint16", "torch.uint32", "torch.uint64"):  # new in torch 2.3
        raise TypeError(
            f"{name} is {value.dtype}, which few of torch's ops take: convert it with .long()"
        )


def same_device(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device}, but must be on {other.device} like {other_name}"
        )


def alike(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} is {value.dtype}, but must be {other.dtype} like {other_name}")
    same_device(name, value, other_name, other)


def readable(name: str, value: Any) -> None:
    tensor(name, value)
    if value.is_meta:
        raise ValueError(f"{name} must hold values, but is on 'meta': make it with device='cpu'")


def without_repeats(value: torch.Tensor) -> torch.Tensor:
    """A view in which each dimension that `expand` made has length 1."""
    if 0 not in value.stride():
        return value
    return value[tuple(slice(None) if step else slice(1) for step in value.stride())]


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """The same as `without_repeats`, for NumPy."""
    if 0 not in array.strides or not array.size:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _array(name: str, value: Any) -> np.ndarray:
    """Converts to NumPy. A broadcast tensor stays broadcast, even if it is moved or cast."""
    if isinstance(value, torch.Tensor):
        readable(name, value)
        distinct = without_repeats(value.detach()).cpu()
        array = (distinct.float() if value.dtype is torch.bfloat16 else distinct).numpy()
        return array if array.shape == value.shape else np.broadcast_to(array, value.shape)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a tensor or a rectangular array: {error}") from None


def numeric_array(name: str, value: Any, ranks: Sequence[int]) -> np.ndarray:
    """A mask in its own dtype. No element is read, so that its size can be checked first."""
    array = _array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold booleans or 0 and 1, got {array.dtype}")
    if array.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have {wanted} dimensions, got shape {array.shape}")
    return array


def booleans(name: str, array: np.ndarray) -> np.ndarray:
    """A mask as bool. Anything but 0 and 1 is refused: it may be an additive mask."""
    if array.dtype.kind == "b":
        return array
    distinct = unbroadcast(array)
    kept = distinct == 1
    if np.count_nonzero(kept) != np.count_nonzero(distinct):
        stray = distinct[~kept & (distinct != 0)][0]
        raise ValueError(f"{name} must hold only 0 (drop) and 1 (keep), got {stray}")
    return np.broadcast_to(kept, array.shape)


def indices(name: str, value: Any, size: int) -> np.ndarray:
    """`[n]` indices in `[0, size)`, in their own integer type."""
    array = _array(name, value)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    distinct = unbroadcast(array)
    if array.size and (distinct.min() < 0 or distinct.max() >= size):
        stray = distinct[(distinct < 0) | (distinct >= size)][0]
        raise ValueError(f"{name} must lie in [0, {size}), got {stray}")
    return array


def index_array(name: str, value: Any, size: int) -> np.ndarray:
    """As `indices`, in int64."""
    return indices(name, value, size).astype(np.int64, copy=False)
