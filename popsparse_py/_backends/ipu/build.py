"""Compiles the op library against the enabled SDK, into the user's cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_LIBRARY = "libpopsparse_py_ipu.so"
_ENABLE = "enable the Poplar SDK with `source <sdk>/enable` before starting Python"

# cppimport's public functions import what they build, and this library is no Python module.
_CPPIMPORT = """
import os, sys
from cppimport.importer import build_safely, setup_module_data

source_hash, library, main, *sources = sys.argv[1:]
data = dict(setup_module_data("library", main), sources=sources, source_hash=source_hash)
build_safely(main, data)
os.replace(data["ext_path"], library)
"""


def include_dir() -> Path:
    """Finds the C++ header, for Poplar programs that link the library of `load()`.

    Returns:
        The folder that holds `popsparse_py.hpp`.

    Examples:
        >>> (ps.ipu.include_dir() / "popsparse_py.hpp").is_file()
        True
    """
    package = Path(__file__).resolve().parents[2]
    # A wheel holds the sources inside the package, and a checkout beside it.
    root = package if (package / "custom_ops").is_dir() else package.parent
    return root / "custom_ops" / "ipu"


@functools.lru_cache(maxsize=None)
def load() -> Path:
    """Registers the IPU ops with PopART, once for each process.

    Their library is built on first use for these sources, this compiler (`$CXX`, or `g++`) and this
    Poplar SDK, and is kept in `$POPSPARSE_CACHE_DIR`.

    Returns:
        The library's path.

    Raises:
        RuntimeError: There is no SDK or no compiler, or the build failed.
        ImportError: cppimport is not installed.

    Examples:
        >>> import poptorch  # from the Poplar SDK
        >>> ps.ipu.load().name
        'libpopsparse_py_ipu.so'
    """
    sdk, compiler = _sdk_version(), _compiler()
    source_hash = _source_hash()
    identity = source_hash, compiler, _compiler_version(compiler), sdk
    library = _cache_dir() / hashlib.sha256(repr(identity).encode()).hexdigest()[:32] / _LIBRARY
    if not library.exists():
        _build(library, compiler, source_hash)
    ctypes.CDLL(str(library))
    return library


def describe() -> dict[str, str]:
    """What decides the build of `load`, for a bug report."""
    compiler = _compiler_version(_compiler()).decode(errors="replace").partition("\n")[0]
    sdk = b" ".join(_sdk_version()).decode(errors="replace")
    return {"popart": sdk, "compiler": compiler, "op sources": _source_hash()[:12]}


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"


def _cache_dir() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("POPSPARSE_CACHE_DIR") or user_cache / "popsparse_py").resolve()


def _sources() -> list[Path]:
    """Returns paths relative to the parent of `include_dir()`."""
    root = include_dir().parent
    found = [path for folder in ("core", "ipu") for path in (root / folder).glob("*.[ch]pp")]
    return sorted(path.relative_to(root) for path in found)


def _source_hash() -> str:
    contents = [(str(path), (include_dir().parent / path).read_bytes()) for path in _sources()]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


def _sdk_version() -> list[bytes]:
    try:
        popart = ctypes.CDLL("libpopart.so")
    except OSError as error:
        raise RuntimeError(
            f"the IPU ops need PopART, which could not be loaded ({error}): {_ENABLE}"
        ) from None
    # popart::core::versionString() and packageHash()
    functions = popart["_ZN6popart4core13versionStringEv"], popart["_ZN6popart4core11packageHashEv"]
    for function in functions:
        function.restype = ctypes.c_char_p
    return [function() for function in functions]


def _compiler_version(compiler: str) -> bytes:
    try:
        return subprocess.check_output([*shlex.split(compiler), "--version"])
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"the IPU ops need a C++17 compiler, and {compiler!r} did not run ({error}): install "
            'g++, set CXX, or run the model under use_backend("portable")'
        ) from None


def _build(library: Path, compiler: str, source_hash: str) -> None:
    if find_spec("cppimport") is None:
        raise ImportError("building the IPU ops needs cppimport: pip install 'popsparse_py[ipu]'")
    import filelock  # a requirement of cppimport

    library.parent.mkdir(parents=True, exist_ok=True)
    # The lock spares the other processes a build. The library appears by an atomic rename.
    with filelock.FileLock(library.with_name("lock")):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                _compile(Path(folder), library, compiler, source_hash)


def _compile(folder: Path, library: Path, compiler: str, source_hash: str) -> None:
    # cppimport writes beside the sources, and the package may be read-only.
    for path in _sources():
        (folder / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(include_dir().parent / path, folder / path)
    main = folder / "ipu" / "library.cpp"
    others = sorted(set(folder.glob("*/*.cpp")) - {main})
    # Left alone, setuptools would use the tools that Python itself was built with.
    linker = f"{compiler} -shared"
    tools = {"CC": compiler, "CXX": compiler, "LDSHARED": linker, "LDCXXSHARED": linker}
    # In a process of its own, setuptools neither reads the user's setup.cfg nor exits their script.
    result = subprocess.run(
        [sys.executable, "-c", _CPPIMPORT, source_hash, library, main, *others],
        cwd=folder,
        env={**os.environ, **tools},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise RuntimeError(
            f"the IPU ops did not build. If a header or library is missing, {_ENABLE}.\n"
            f"{result.stdout}"
        )
