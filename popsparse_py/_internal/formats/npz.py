"""The archives of `scipy.sparse.save_npz`. scipy's reader unpickles nothing."""

from __future__ import annotations

import math
import zipfile
from typing import BinaryIO

from numpy.lib import format as npy

from ..._common import checks, imports
from ..._index import limits
from ..._index.arithmetic import Pair
from ..._index.index import Geometry
from ...tensor import BlockSparseTensor
from .. import scipy_elements
from ..elements import Entries


def read(file: BinaryIO, block: Pair) -> Entries:
    sparse = imports.require("scipy.sparse", "io")
    imports.load("encodings.cp437")  # zipfile would, unguarded, to read the names
    if not zipfile.is_zipfile(file):
        raise ValueError("it is truncated, or is not a zip archive")
    try:
        with zipfile.ZipFile(file) as archive:
            _check_header(archive, block)
        file.seek(0)
        return scipy_elements.entries_of(sparse.load_npz(file), block)
    except Exception as error:  # damage surfaces in zipfile, NumPy and scipy as almost any type
        raise ValueError(str(error) or type(error).__name__) from error


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    sparse = imports.require("scipy.sparse", "io")
    sparse.save_npz(file, sparse.csr_matrix(scipy_elements.matrix_of(tensor, "csr")))


def _check_header(archive: zipfile.ZipFile, block: Pair) -> None:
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
