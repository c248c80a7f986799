"""The archives of `scipy.sparse.save_npz`. scipy's reader unpickles nothing."""

from __future__ import annotations

import zipfile
from typing import BinaryIO

from .._internal import Pair, imports, scipy_elements
from .._internal.elements import Entries
from ..interop import to_scipy
from ..tensor import BlockSparseTensor


def read(file: BinaryIO, block: Pair) -> Entries:
    sparse = imports.require("scipy.sparse", "io")
    if not zipfile.is_zipfile(file):
        raise ValueError("it is truncated, or is not a zip archive")
    try:
        with zipfile.ZipFile(file) as archive:
            if "format.npy" not in archive.namelist():
                raise ValueError("it was not written by scipy.sparse.save_npz")
        file.seek(0)
        return scipy_elements.entries_of(sparse.load_npz(file), block)
    except Exception as error:  # damage surfaces in zipfile, NumPy and scipy as almost any type
        raise ValueError(str(error) or type(error).__name__) from error


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    sparse = imports.require("scipy.sparse", "io")
    sparse.save_npz(file, sparse.csr_matrix(to_scipy(tensor)))
