import bz2
import errno
import gzip
import io
import lzma
import os
import pathlib
import random
import sys
import zipfile

import numpy as np
import pytest
import torch

import popsparse_py as ps

sparse = pytest.importorskip("scipy.sparse")
scipy_io = pytest.importorskip("scipy.io")

BANNER = "%%MatrixMarket matrix coordinate real general\n"
INTEGERS = BANNER.replace("real", "integer")
SKEW = INTEGERS.replace("general", "skew-symmetric")
MTX = BANNER + "3 4 3\n1 2 1.5\n3 1 -2e1\n3 4 7\n"
SMTX = "3, 4, 3\n0 1 1 3\n1 0 3\n"
MATRIX = [[0, 1.5, 0, 0], [0, 0, 0, 0], [-20, 0, 0, 7]]
ONES = [[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]]
ENDINGS = [".mtx", ".mtx.gz", ".mtx.bz2", ".npz", ".smtx", ".smtx.gz", ".smtx.xz"]


@pytest.fixture
def load(tmp_path):
    def load(name, content, *arguments, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ps.io.load(tmp_path / name, *arguments, **options)

    return load


def tensor_of(matrix, block=1):
    matrix = torch.as_tensor(matrix)
    return ps.BlockSparseTensor.from_dense(matrix, ps.Layout.from_dense_mask(matrix != 0, block))


def archive(**change):
    arrays = {"format": b"csr", "shape": (2, 2), "data": [1.0], "indices": [1], "indptr": [0, 1, 1]}
    buffer = io.BytesIO()
    np.savez(buffer, **{k: v for k, v in {**arrays, **change}.items() if v is not None})
    return buffer.getvalue()


@pytest.mark.parametrize(
    "kind, body, expected, dtype",
    [
        ("coordinate real general", "2 2 2\n1 2 1\n1 2 .5", [[0, 1.5], [0, 0]], torch.float64),
        ("coordinate double general", "1 2 2\n1 1 +1.5D+01\n1 2 -Inf", [[15, -np.inf]], None),
        ("coordinate integer general", f"1 1 1\n1 1 {2**60 + 1}", [[2**60 + 1]], torch.int64),
        ("coordinate float general", "1 1 1\n1 1 0.1", [[0.1]], torch.float64),
        ("coordinate  Int\tskew_symmetric", "2 2 1\n2 1 4", [[0, -4], [4, 0]], torch.int64),
        ("coordinate integer general", "1 2 2\n1 1 1e+16\n1 2 -7.0 % c", [[10**16, -7]], None),
        ("array integer general", "1 1\n9.007199254740993D15", [[2**53 + 1]], torch.int64),
        ("coordinate real general", "1.0 2e0 1\n\n1.0e+00 2.0e+00 2.5e+00", [[0, 2.5]], None),
        ("coordinate pattern general", "1 2 2\n1 2\n1 2", [[0, 1]], torch.float32),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", [[1, 1], [1, 0]], torch.float32),
        ("coordinate real symmetric", "2 2 2\n1 1 3\n2 1 4", [[3, 4], [4, 0]], None),
        ("coordinate real symmetric", "2 2 1\n1 2 4", [[0, 4], [4, 0]], None),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 4", [[0, -4], [4, 0]], None),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]], None),
        ("coordinate real symmetric", "2 2 0", [[0, 0], [0, 0]], torch.float64),
        ("coordinate integer general", "1 2 0", [[0, 0]], torch.int64),
        ("array real general", "2 2\n1\n0\n\n% next column\n3\n4\n", [[1, 3], [0, 4]], None),
        ("array integer symmetric", "2 2\n1\n2\n3", [[1, 2], [2, 3]], torch.int64),
        ("array real skew-symmetric", "2 2\n5", [[0, -5], [5, 0]], None),
        ("array real general", "0 3", [], None),
    ],
)
def test_matrix_market_kinds(load, kind, body, expected, dtype):
    tensor = load("a.mtx", f"%%MatrixMarket matrix {kind}\n{body}\n")
    assert tensor.to_dense().tolist() == expected
    assert dtype in (None, tensor.dtype)


AS_SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "no last newline": lambda text: text.rstrip(),
    "a space for the last newline": lambda text: text.rstrip() + " ",
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n") + "\n\n",
    "padding": lambda text: "  " + text.replace(" ", " \t ").replace("\n", " \n  "),
    "tabs": lambda text: text.replace(" ", "\t"),
    "comments": lambda text: "% title\n" + text.replace("\n", "\n% by Zoë\n# 1 2 3\n"),
    "comments after the numbers": lambda text: text.replace("3\n", "3 % three\n") + "%",
    "latin-1 comment": lambda text: text.replace("\n", "\n% Zoë\n").encode("latin-1"),
    "upper case": str.upper,
    "lower case": str.lower,
    "one percent sign": lambda text: text.replace("%%", "%"),
}


@pytest.mark.parametrize("change", AS_SAVED)
def test_text_as_people_save_it(load, change):
    assert load("a.mtx", AS_SAVED[change](MTX)).to_dense().tolist() == MATRIX
    assert load("a.smtx", AS_SAVED[change](SMTX)).to_dense().tolist() == ONES


@pytest.mark.parametrize("suffix, module", [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
def test_compression(tmp_path, load, suffix, module):
    assert load(f"a.mtx{suffix}", module.compress(MTX.encode())).to_dense().tolist() == MATRIX
    ps.io.save(tmp_path / f"a.smtx{suffix}", tensor_of(ONES))
    assert module.decompress((tmp_path / f"a.smtx{suffix}").read_bytes()).decode() == SMTX


def test_a_gzip_file_holds_no_name_or_time(tmp_path):
    ps.io.save(tmp_path / "a.smtx.gz", tensor_of(ONES))
    assert (tmp_path / "a.smtx.gz").read_bytes()[3:8] == bytes(5)  # the flags, and the time


def test_smtx_with_every_number_as_a_float(load):
    text = "3.0, 4.0, 3.0\n0.0 1.0 1.0 3e0\n1.000e+00 0.000e+00 3.000e+00\n"
    assert load("a.smtx", text).to_dense().tolist() == ONES


def test_errors_escape_a_name(load):
    for name in ("\x1b[2J\né.mtx", "\x1b[2J\né.csv"):
        with pytest.raises(ValueError, match=r"/\\x1b\[2J\\né\."):
            load(name, "")


def test_block_and_dtype(load):
    tensor = load("a.mtx.gz", gzip.compress(MTX.encode()), 2, dtype=torch.float16)
    assert tensor.layout == ps.Layout.from_dense_mask(ONES, 2) and tensor.dtype == torch.float16
    assert tensor.to_dense().tolist() == MATRIX


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_every_format_that_scipy_saves(tmp_path, kind):
    sparse.save_npz(tmp_path / "a.npz", sparse.coo_matrix(MATRIX).asformat(kind))
    assert ps.io.load(tmp_path / "a.npz", 2).to_dense().tolist() == MATRIX


def test_an_archive_from_a_big_endian_machine(load):
    content = archive(data=np.array([1.5], ">f4"), indices=np.array([1], ">i4"))
    assert load("a.npz", content).to_dense().tolist() == [[0, 1.5], [0, 0]]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64]
)
def test_round_trip_is_exact(tmp_path, ending, dtype):
    matrix = (torch.randn(9, 14, dtype=torch.float64) * 9 * (torch.rand(9, 14) < 0.3)).to(dtype)
    matrix = (matrix != 0).to(dtype) if "smtx" in ending else matrix
    tensor, path = tensor_of(matrix, 4), tmp_path / f"Matrice é 行列{ending.upper()}"
    if "smtx" not in ending:
        tensor.values[0] = 0  # stored zeros stay stored
    ps.io.save(str(path), tensor)
    assert list(tmp_path.iterdir()) == [path]
    back = ps.io.load(path, 4)
    assert back.layout == tensor.layout
    assert back.to_dense().tolist() == tensor.to_dense().tolist()


@pytest.mark.parametrize("name", ["a.smtx", "a.smtx.gz"])
@pytest.mark.parametrize("value", [2.5, -7, 0.0, float("nan"), 1 + 1j, 1 + 2**-40, False])
def test_smtx_refuses_values_other_than_one(tmp_path, name, value):
    values = torch.from_numpy(np.array([type(value)(1), value]))
    with pytest.raises(ValueError, match=r"only positions.*\.mtx or \.npz"):
        ps.io.save(tmp_path / name, ps.BlockSparseTensor.from_coo([0, 1], [0, 1], values, (2, 2)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [".mtx", ".npz"])
@pytest.mark.parametrize(
    "values",
    [[1e300, 5e-324, 1 + 2**-52, -np.inf], [2**63 - 1, -(2**63), 2**53 + 1], [1e300 - 1j / 3]],
)
def test_extreme_values_round_trip(tmp_path, ending, values):
    ps.io.save(tmp_path / f"a{ending}", tensor_of(np.array([values])))
    assert ps.io.load(tmp_path / f"a{ending}").to_dense().tolist() == [values]


@pytest.mark.skipif(not hasattr(torch, "uint64"), reason="needs torch 2.3")
@pytest.mark.parametrize("ending", [".mtx", ".npz"])
def test_uint64_does_not_wrap(tmp_path, ending):
    values = torch.tensor([[[2**63 + 1]]], dtype=torch.uint64)
    with pytest.raises(ValueError, match="fit in int64"):
        ps.io.save(tmp_path / f"a{ending}", ps.BlockSparseTensor(values, tensor_of([[1]]).layout))


@pytest.mark.parametrize(
    "field, lost, held, dtype, expected",
    [
        ("real", "1e300", "0.1", torch.float32, float(np.float32(0.1))),
        ("real", "7e4", "-inf", torch.float16, -np.inf),
        ("integer", "70000", "65510", torch.float16, 65504),
        ("real", "2.5", "-2", torch.int32, -2),
        ("real", "nan", "1e18", torch.int64, 10**18),
        ("integer", "300", "-128", torch.int8, -128),
        ("integer", "-1", "255", torch.uint8, 255),
        ("complex", "1 2", "3 0", torch.float64, 3),
        ("complex", "1 1e300", "1 2", torch.complex64, 1 + 2j),
    ],
)
def test_dtype_may_round_but_not_lose_a_value(load, field, lost, held, dtype, expected):
    start = BANNER.replace("real", field) + "1 1 1\n1 1 "
    assert load("a.mtx", start + held, dtype=dtype).to_dense().item() == expected
    with pytest.raises(ValueError, match=f"a.mtx.*{dtype} cannot hold"):
        load("a.mtx", start + lost, dtype=dtype)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("shape", [(3, 4), (0, 4)])
def test_no_entries_round_trip(tmp_path, ending, shape):
    ps.io.save(tmp_path / f"a{ending}", tensor_of(torch.zeros(shape)))
    assert torch.equal(ps.io.load(tmp_path / f"a{ending}").to_dense().float(), torch.zeros(shape))


@pytest.mark.parametrize("ending", [".mtx", ".smtx"])
def test_a_file_of_several_megabytes(tmp_path, ending):
    rows, cols = torch.randint(10**5, (2, 10**5))
    tensor = ps.BlockSparseTensor.from_coo(rows, cols, torch.ones(10**5) > 0, (10**5, 10**5))
    path = tmp_path / f"a{ending}"
    ps.io.save(path, tensor)
    assert ps.io.load(path).layout == tensor.layout
    text = path.read_text()
    path.write_text(text + "stray\n")
    with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1} should be"):
        ps.io.load(path)


def test_other_programs_read_what_is_saved(tmp_path):
    for ending in (".mtx.gz", ".npz", ".smtx"):
        ps.io.save(tmp_path / f"a{ending}", tensor_of(ONES if ending == ".smtx" else MATRIX, 2))
    assert scipy_io.mmread(str(tmp_path / "a.mtx.gz")).toarray().tolist() == MATRIX
    assert sparse.load_npz(tmp_path / "a.npz").toarray().tolist() == MATRIX
    assert (tmp_path / "a.smtx").read_text() == SMTX


DAMAGED = [
    (".mtx", "", "ends before a banner"),
    (".mtx", BANNER + "% only this\n", "ends before the numbers of rows"),
    (".mtx", "<!DOCTYPE html>\n", "line 1 should be a banner"),
    (".mtx", MTX.encode("utf-16"), "line 1 should be a banner"),
    (".mtx", MTX.replace("real", "quaternion"), "line 1 should be a banner"),
    (".mtx", MTX.replace("3 4 3", "-3 4 3"), "line 2 should be the numbers of rows"),
    (".mtx", MTX[:-6], "ends after 2 of the 3 entries"),
    (".mtx", MTX[:-2], "line 5 should be .* a real value, got '3 4 '"),
    (".mtx", MTX + "1 1 1\n", "more entries than the 3"),
    (".mtx", MTX.replace("1.5", "1,5"), "line 3 .* '1 2 1,5'"),
    (".mtx", MTX.replace("1.5", "1.5 2"), "line 3"),
    (".mtx", MTX.replace("real", "integer"), "line 3 .* an integer value"),
    (".mtx", MTX.replace("1.5", "1.#INF"), "line 3 .* '1 2 1.#INF'"),
    (".mtx", MTX.replace("1.5", "15%"), "line 3"),
    (".mtx", MTX.replace("1 2 1.5", "1.5 2 1"), "line 3 should be a row from 1"),
    (".mtx", INTEGERS + "1 1 1\n1 1 1e+19", "range|too large"),
    (".mtx", INTEGERS + "1 1 1\n1 1 1e999999999", "an integer value"),
    (".mtx", INTEGERS + "1 1 1\n1 1 1e-400", "an integer value"),
    (".mtx.bz2", MTX, "Invalid data"),
    (".mtx.xz", MTX, "not supported"),
    (".npz", archive(shape=(2, 10**12), indptr=None), "side of shape .* limit"),
    (".mtx", MTX.replace("1 2 1.5", "0 2 1.5"), "line 3 should be a row from 1"),
    (".mtx", MTX.replace("1 2 1.5", f"{2**32 + 1} 2 1.5"), "line 3"),
    (".mtx", MTX.replace("1 2 1.5", "% c\n4 2 1.5"), "Line 4: Row index|row index exceeds"),
    (".mtx", MTX.replace("general", "symmetric"), "must be square, got 3 x 4"),
    (".mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1", r"both \(1, 2\)"),
    (".mtx", INTEGERS + f"1 1 1\n1 1 {2**70}", "range|too large"),
    (".mtx", MTX.replace("3 4 3", f"3 4 {10**15}"), "number of entries .* limit"),
    (".mtx", MTX.replace("3 4 3", f"3 4 {8 * 10**9}"), "ends after 3 of the 8,000,000,000"),
    (".mtx", MTX.replace("3 4 3", f"{10**12} 4 3"), "side of shape .* limit"),
    (".mtx", MTX.replace("3 4 3", f"{10**9} 4 3"), "block rows .* limit"),
    (".mtx", BANNER.replace("coordinate", "array") + "90000 90000\n1\n", "ends after 1 of"),
    (".mtx", MTX + "1" * 2**22, "line 6 should be a row"),
    (".mtx", MTX.replace("1.5", "inf").replace("-2e1", "-2e400"), "line 4 .* range of float64"),
    (".mtx", INTEGERS + f"1 1 2\n1 1 {2**62}\n1 1 {2**62}", "int64 cannot hold"),
    (".mtx", SKEW + f"2 2 1\n2 1 {-(2**63)}", "cannot be negated|range"),
    (".mtx", SKEW.replace("integer", "unsigned-integer") + "2 2 1\n2 1 1", "be negated"),
    (".mtx.gz", MTX, "Not a gzipped file"),
    (".mtx.gz", gzip.compress(MTX.encode())[:-12], "ended before"),
    (".smtx", "", "ends before the numbers of rows"),
    (".smtx", SMTX[:12], "2 row offsets where its header promises 4"),
    (".smtx", SMTX[:-3], "2 columns where its header promises 3"),
    (".smtx", SMTX + "1 1 1\n", "line 4 should be empty"),
    (".smtx", SMTX.replace("0 1 1 3", "0 2 1 3"), "must be sorted, got 1 after 2"),
    (".smtx", SMTX.replace("0 1 1 3", "1 2 2 4"), "from 0 to the 3 entries"),
    (".smtx", SMTX.replace("1 0 3", "1 0 4"), r"columns must lie in \[0, 4\), got 4"),
    (".smtx", SMTX.replace("1 0 3", "1 0.5 3"), "line 3 .* integers"),
    (".smtx", SMTX.replace("1 0 3", f"1 {2**70} 3"), "line 3 .* integers"),
    (".smtx", SMTX.replace("3, 4, 3", f"{10**12}, 4, 3"), "limit"),
    (".smtx", SMTX.replace("3, 4, 3", f"3, 4, {10**30}"), "limit"),
    (".npz", archive()[:-30], "truncated"),
    (".npz", archive(format=None), "not written by scipy.sparse.save_npz"),
    (".npz", archive(indptr=None), "indptr"),
    (".npz", archive(indices=[10**8]), "indices must lie"),
    (".npz", archive(indptr=[0, 10**8, 1]), "must be sorted"),
    (".npz", archive(shape=(2, 10**12)), "limit"),
    (".npz", archive(format=b"dia", shape=(10**12, 2), data=[[1.0, 1]], offsets=[0]), "limit"),
]


@pytest.mark.parametrize("ending, content, cause", DAMAGED, ids=range(len(DAMAGED)))
def test_damage_names_the_file_and_the_cause(load, ending, content, cause):
    with pytest.raises(ValueError, match=f"cannot read .*broken{ending}': .*({cause})"):
        load(f"broken{ending}", content)


def test_an_archive_that_claims_an_absurd_array(load):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(header, claim)
    content = io.BytesIO(archive(data=None))
    with zipfile.ZipFile(content, "a") as zipped:
        zipped.writestr("data.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"a\.npz': the number of entries .* limit"):
        load("a.npz", content.getvalue())


@pytest.mark.parametrize("ending", ENDINGS)
def test_any_damage_loads_or_is_a_value_error(tmp_path, load, ending):
    ps.io.save(tmp_path / f"whole{ending}", tensor_of(ONES if "smtx" in ending else MATRIX))
    whole, chance, refused = (tmp_path / f"whole{ending}").read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(len(whole))
        rest = chance.choice(
            [b"", whole[at + 1 :], bytes([chance.randrange(256)]) + whole[at + 1 :]]
        )
        try:
            load(f"broken{ending}", whole[:at] + rest)
        except ValueError as error:
            assert f"broken{ending}" in str(error)
            refused += 1
    assert refused > 50


def test_nothing_is_unpickled(tmp_path, load):
    class Marks:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "unpickled",)

    with pytest.raises(ValueError, match="allow_pickle"):
        load("a.npz", archive(data=np.array([Marks()], object)))
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, ending, failure):
    def fail(_):
        raise failure

    path = tmp_path / f"a{ending}"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        ps.io.save(path, tensor_of(ONES))
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_saving_follows_links_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real.smtx", tmp_path / "link.smtx"
    real.touch(0o600)
    link.symlink_to(real)
    ps.io.save(link, tensor_of(ONES))
    assert link.is_symlink() and real.read_text() == SMTX and real.stat().st_mode & 0o777 == 0o600


def test_a_file_that_may_not_be_written_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "a.smtx").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write to anything
    with pytest.raises(PermissionError, match=r"a\.smtx"):
        ps.io.save(tmp_path / "a.smtx", tensor_of(ONES))
    assert (tmp_path / "a.smtx").read_text() == "old"


def test_misuse(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.mtx"):
        ps.io.load(tmp_path / "absent.mtx")
    with pytest.raises(FileNotFoundError, match=r"absent/a\.mtx"):
        ps.io.save(tmp_path / "absent" / "a.mtx", tensor_of(MATRIX))
    with pytest.raises(ValueError, match=r"must end in one of \.mtx.*a\.csv"):
        ps.io.save(tmp_path / "a.csv", tensor_of(MATRIX))
    with pytest.raises(ValueError, match="one matrix"):
        ps.io.save(tmp_path / "a.smtx", tensor_of([MATRIX, MATRIX]))
    with pytest.raises(TypeError, match="path must be"):
        ps.io.load(3)
    with pytest.raises(TypeError, match="dtype must be"):
        ps.io.load("a.mtx", dtype="float32")
    assert not list(tmp_path.iterdir())


def test_only_smtx_works_without_scipy(load, monkeypatch):
    for module in ("scipy.io", "scipy.sparse"):
        monkeypatch.setitem(sys.modules, module, None)
    assert load("a.smtx", SMTX).to_dense().tolist() == ONES
    for name in ("a.mtx", "a.npz"):
        with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[io\]"):
            load(name, MTX)
