"""The archives of `scipy.sparse.save_npz`. scipy's reader unpickles nothing."""

from __future__ import annotations

import math
import zipfile
from typing import BinaryIO, Callable

from numpy.lib import format as npy

from .._layout import limits
from .._layout.index import Geometry
from .._utils import checks, optional
from ..interop import _coo, _scipy
from ..tensor import BlockSparseTensor


def read(file: BinaryIO, block: checks.Pair) -> _coo.Blocks:
    sparse = optional.require("scipy.sparse", "io")
    if not zipfile.is_zipfile(file):
        raise ValueError("it is truncated, or is not a zip archive")
    try:
        with zipfile.ZipFile(file) as archive:
            _check_header(archive, block)
        file.seek(0)
        return _scipy.blocks_of(sparse.load_npz(file), block)
    except Exception as error:  # damage surfaces in zipfile, NumPy and scipy as almost any type
        raise ValueError(str(error) or type(error).__name__) from error


def writer(tensor: BlockSparseTensor) -> Callable[[BinaryIO], None]:
    sparse = optional.require("scipy.sparse", "io")
    matrix = sparse.csr_matrix(_scipy.to_scipy(tensor))
    _scipy.without_wide_unsigned(matrix.data)  # refuses what `read` would
    return lambda file: sparse.save_npz(file, matrix)


def _check_header(archive: zipfile.ZipFile, block: checks.Pair) -> None:
    """Checks the sizes before scipy unpacks the arrays, which can be 1000 times the file."""
    if not {"format.npy", "shape.npy"} <= set(archive.namelist()):
        raise ValueError("it was not written by scipy.sparse.save_npz")
    with archive.open("shape.npy") as member:
        shape = checks.pair("shape", npy.read_array(member).tolist(), 0)
    Geometry(shape, block).check()
    if "data.npy" in archive.namelist():  # or scipy says that it is missing
        with archive.open("data.npy") as member:
            is_first_version = npy.read_magic(member) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            limits.check_entries(math.prod(read(member)[0]))
