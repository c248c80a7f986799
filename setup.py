"""Builds the CPU kernels: one source, compiled once for each instruction set.

POPSPARSE_DEVELOP=1 makes warnings errors, and adds the `wide` kernels that the tests use.
POPSPARSE_SANITIZE=1 builds with AddressSanitizer and UndefinedBehaviorSanitizer.
"""

from __future__ import annotations

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

DEVELOP = os.environ.get("POPSPARSE_DEVELOP") == "1"
SANITIZE = (
    ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv", "-O1", "-g1"]
    if os.environ.get("POPSPARSE_SANITIZE") == "1"
    else []
)
KERNELS = "custom_ops/cpu/kernels.cpp"
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-Wall", "-Wextra"]
# The kernels rely on fused multiply-adds, and pass vectors only between their own functions.
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-trapping-math", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def instruction_sets() -> dict[str, tuple[int, list[str]]]:
    """Name: the vector width in bytes, and the compiler's flags."""
    machine = platform.machine().lower()
    sets: dict[str, tuple[int, list[str]]] = {}
    sets["neon" if machine in ("aarch64", "arm64") else "baseline"] = 16, []
    if DEVELOP:
        sets["wide"] = 64, ["-O1"]
    if machine in ("x86_64", "amd64"):
        sets.update(avx2=(32, AVX2), avx512=(64, AVX512))
    return sets


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        def compile_kernels(name: str) -> str:
            width, flags = instruction_sets()[name]
            (built,) = self.compiler.compile(
                [KERNELS],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("POPSPARSE_ISA", name), ("POPSPARSE_VECTOR_BYTES", str(width))],
                extra_postargs=[*ext.extra_compile_args, *KERNEL_FLAGS, *flags],
            )
            return built

        # The baseline comes first, so the linker takes any shared inline function from it.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(compile_kernels, instruction_sets()))
        super().build_extension(ext)


class ShipIpuSources(build_py):
    """The IPU ops are compiled on the user's machine, against their SDK."""

    def run(self) -> None:
        super().run()
        for folder in ("custom_ops/core", "custom_ops/ipu"):
            self.copy_tree(folder, str(Path(self.build_lib, "popsparse_py", folder)))


native = Extension(
    "popsparse_py._native",
    [
        "custom_ops/cpu/module.cpp",
        "custom_ops/cpu/runtime.cpp",
        "custom_ops/core/sub_block_mask.cpp",
    ],
    depends=[KERNELS, "setup.py", *glob("custom_ops/c*/**/*.hpp", recursive=True)],
    extra_compile_args=[
        *FLAGS,
        *SANITIZE,
        f"-isystem{pybind11.get_include()}",
        *(["-Werror", "-DPOPSPARSE_WIDE"] if DEVELOP else []),
    ],
    extra_link_args=["-fopenmp", *SANITIZE],
    language="c++",
)

setup(ext_modules=[native], cmdclass={"build_ext": BuildKernels, "build_py": ShipIpuSources})
