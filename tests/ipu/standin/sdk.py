"""Builds the C++ half of the stand-in into a folder that looks like an SDK, once for all runs."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path
from unittest import mock

import filelock

import popsparse_py as ps

ROOT = Path(__file__).resolve().parents[3]
SOURCES = Path(__file__).with_name("cpp")
# Ours, and the SDK's headers that it stands in for.
HEADERS = {
    "poplar.hpp": "poplar/DebugContext poplar/Graph poplar/OptionFlags poplar/Program "
    "poplar/Target poplar/Tensor poplar/Type",
    "poplibs.hpp": "poplin/Convolution poplin/MatMul popops/Cast popops/DynamicSlice "
    "popops/ElementWise popops/Encoding popops/Expr popops/Reduce poputil/TileMapping",
    "popart.hpp": "popart/ir popart/op popart/opmanager popart/opserialiser popart/popx/devicex "
    "popart/popx/irlowering popart/popx/opx popart/popx/opxmanager popart/shapeinference",
}
DEFINITIONS = "-DONNX_NAMESPACE", "-Doptional_CONFIG_SELECT_OPTIONAL", "-Dany_CONFIG_SELECT_ANY"


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _compile(target, sources, *flags):
    """Whichever process comes first builds it."""
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            command = ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", *DEFINITIONS]
            subprocess.run([*command, *sources, *flags, "-o", f"{target}.part"], check=True)
            os.replace(f"{target}.part", target)
    return target


@functools.lru_cache(maxsize=None)
def folder():
    version = _digest([Path(__file__), *sorted(SOURCES.iterdir())])
    sdk = ROOT / "build" / "ipu-standin" / version
    (sdk / "lib").mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(sdk / "lock"):
        if not (sdk / "lib" / "libpopart.so").exists():
            _lay_out(sdk)
            flags = "-O1", "-shared", "-fPIC", "-Wl,-soname,libpopart.so"
            sources = sorted(SOURCES.glob("*.cpp"))
            _compile(sdk / "lib" / "libpopart.so", sources, *flags, f'-DSTANDIN_HASH="{version}"')
    return sdk


def _lay_out(sdk):
    for ours, theirs in HEADERS.items():
        for name in theirs.split():
            header = sdk / "include" / f"{name}.hpp"
            header.parent.mkdir(parents=True, exist_ok=True)
            header.write_text(f"#include <{ours}>\n")
    for name in ("poplar", "poplin", "popops", "poputil"):  # linker scripts
        (sdk / "lib" / f"lib{name}.so").write_text("INPUT(-lpopart)\n")


def environment():
    """What the SDK's `enable` script sets, and a cache for the ops beside the stand-in."""
    return {
        "CPATH": f"{folder() / 'include'}:{SOURCES}",
        "LIBRARY_PATH": str(folder() / "lib"),
        "LD_LIBRARY_PATH": str(folder() / "lib"),
        "POPSPARSE_CACHE_DIR": str(folder() / "cache"),
    }


@functools.lru_cache(maxsize=None)
def library():
    """Once this is loaded, the process finds it under the name of PopART's."""
    return ctypes.CDLL(str(folder() / "lib" / "libpopart.so"))


@contextlib.contextmanager
def enabled():
    library()
    with mock.patch.dict(os.environ, environment()):
        yield


def build_with_ops(source, *flags):
    """Compiles a test's C++ file as a user would, against the op library and its header."""
    with enabled():
        ops = ps.ipu.load()
        target = ops.with_name(f"{source.stem}-{_digest([source])}")
        return _compile(target, [source], f"-I{ps.ipu.include_dir()}", ops, "-lpoplar", *flags)
