"""Building and loading. To be quick, most of these build only the main file of the library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ipu.standin import sdk

import popsparse_py as ps
from popsparse_py import _cli
from popsparse_py._backends.ipu import build as _build

BUILD_IPU = [sys.executable, "-m", "popsparse_py", "build-ipu"]
load_afresh = _build.load.__wrapped__


def copy_main_file(root):
    folder = root / "custom_ops" / "ipu"
    folder.mkdir(parents=True)
    shutil.copy(ps.ipu.include_dir() / "library.cpp", folder)
    return folder


def logging_compiler(path):
    path.write_text('#!/bin/sh\necho "$@" >> "$0.log"\nexec g++ "$@"\n')
    path.chmod(0o755)
    return str(path)


def links(compiler):
    return Path(f"{compiler}.log").read_text().count("-shared")


@pytest.fixture
def sources(standin, tmp_path, monkeypatch):
    folder = copy_main_file(tmp_path / "package")
    monkeypatch.setattr(_build, "include_dir", lambda: folder)
    with sdk.enabled():
        os.environ["POPSPARSE_CACHE_DIR"] = str(tmp_path / "the cache")
        yield folder


def test_the_command_prints_the_library(standin, capsys):
    with sdk.enabled():
        assert _cli.main(["build-ipu"]) == 0
        assert capsys.readouterr().out == f"{ps.ipu.load()}\n"
    assert ps.ipu.load().is_file()


def test_the_cache_is_keyed_by_sources_compiler_and_sdk(sources, tmp_path, monkeypatch):
    compiler = os.environ["CXX"] = logging_compiler(tmp_path / "compiler")
    libraries = [load_afresh()]
    assert load_afresh() == libraries[0] and links(compiler) == 1
    (sources / "added.hpp").write_text("// A header counts too.\n")
    libraries.append(load_afresh())
    monkeypatch.setattr(_build, "_compiler_version", lambda compiler: b"upgraded in place")
    libraries.append(load_afresh())
    assert _build._sdk_version() == [b"stand-in", sdk.folder().name.encode()]
    monkeypatch.setattr(_build, "_sdk_version", lambda: [b"3.3.0", b"another"])
    libraries.append(load_afresh())
    assert len(set(libraries)) == links(compiler) == 4


def test_processes_that_start_at_once_share_one_build_of_a_read_only_install(standin, tmp_path):
    package = tmp_path / "site-packages" / "popsparse_py"
    shutil.copytree(Path(ps.__file__).parent, package, ignore=shutil.ignore_patterns("custom_ops"))
    folder = copy_main_file(package)
    folder.chmod(0o555)
    compiler = logging_compiler(tmp_path / "compiler")
    environment = {**os.environ, **sdk.environment(), "CXX": compiler}
    environment.update(XDG_CACHE_HOME=str(tmp_path / "home"), POPSPARSE_CACHE_DIR="")
    processes = [
        subprocess.Popen(
            BUILD_IPU, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True
        )
        for _ in range(3)
    ]
    (printed,) = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert Path(printed.strip()).parents[1] == tmp_path / "home" / "popsparse_py"
    assert links(compiler) == 1
    assert [path.name for path in folder.iterdir()] == ["library.cpp"]
    folder.chmod(0o755)


def test_a_failed_build_shows_the_compiler_and_leaves_no_library(sources, tmp_path):
    (sources / "needy.cpp").write_text("#include <popart/absent.hpp>\n")
    with pytest.raises(RuntimeError, match=r"(?s)source <sdk>/enable.*popart/absent\.hpp"):
        load_afresh()
    assert [path.name for path in (tmp_path / "the cache").glob("*/*")] in ([], ["lock"])


def test_a_missing_compiler_is_named(sources, tmp_path):
    os.environ["CXX"] = str(tmp_path / "absent")
    with pytest.raises(RuntimeError, match=r"C\+\+17 compiler.*absent.*portable"):
        load_afresh()


def test_missing_cppimport_names_the_extra(sources, monkeypatch):
    monkeypatch.setitem(sys.modules, "cppimport", None)
    with pytest.raises(ImportError, match=r"popsparse_py\[ipu\]"):
        load_afresh()


def test_a_missing_sdk_is_explained(standin):
    result = subprocess.run(BUILD_IPU, cwd=sdk.ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "libpopart.so" in result.stderr and "source <sdk>/enable" in result.stderr
