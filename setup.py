"""Builds the CPU kernels: the same sources, compiled once for each instruction set.

Two libraries link those same objects: the Python module, and the operators for onnxruntime.

POPSPARSE_DEVELOP=1 makes warnings errors, and adds the `wide` kernels that the tests use.
POPSPARSE_SANITIZE=1 builds with AddressSanitizer and UndefinedBehaviorSanitizer. That is slow, so
on x86-64 it builds only `avx2` and `wide`, which has the shapes of the AVX-512 sets.
"""

from __future__ import annotations

import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import NamedTuple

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
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra", *SANITIZE]
FLAGS += ["-Werror"] if DEVELOP else []
# It is no Python module, so its name has no ABI tag, and a dot that keeps it from being imported.
OPERATORS_FILE = "libpopsparse.onnxruntime.so"
# The kernels pass vectors only between their own functions.
KERNEL_FLAGS = ["-fno-trapping-math", "-Wno-psabi"]
# The float kernels rely on fused multiply-adds. The int8 ones round alike everywhere without them.
CONTRACTION = {"kernels": "fast", "bfloat16": "fast", "int8": "off"}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# A compiler can be newer than its assembler: RHEL 9's takes -mavxvnni, but cannot assemble it.
NEW_INSTRUCTIONS = {
    "-mavxvnni": "{vex} vpdpbusd %ymm0, %ymm0, %ymm0",
    "-mavx512vnni": "vpdpbusd %zmm0, %zmm0, %zmm0",
    "-mavx512bf16": "vdpbf16ps %zmm0, %zmm0, %zmm0",
}


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    flags: list[str]
    sources: tuple[str, ...] = ("kernels", "int8")
    is_optional: bool = False  # left out if the compiler does not know its flags


def instruction_sets() -> list[InstructionSet]:
    """The baseline comes first, so the linker takes any shared inline function from it."""
    machine = platform.machine().lower()
    is_arm = machine in ("aarch64", "arm64")
    sets = [InstructionSet("neon" if is_arm else "baseline", 16, [])]
    if DEVELOP:
        sets.append(InstructionSet("wide", 64, ["-O1"], ("kernels", "int8", "bfloat16")))
    if is_arm:
        sets += [
            InstructionSet("neondot", 16, ["-march=armv8.2-a+dotprod"], ("int8",), True),
            InstructionSet("neonbf16", 16, ["-march=armv8.2-a+bf16"], ("bfloat16",), True),
        ]
    if machine in ("x86_64", "amd64"):
        sets += [
            InstructionSet("avx2", 32, AVX2),
            InstructionSet("avxvnni", 32, [*AVX2, "-mavxvnni"], ("int8",), True),
            InstructionSet("avx512", 64, AVX512),
            InstructionSet("avx512vnni", 64, [*AVX512, "-mavx512vnni"], ("int8",), True),
            InstructionSet("avx512bf16", 64, [*AVX512, "-mavx512bf16"], ("bfloat16",), True),
        ]
        if SANITIZE:
            return [target for target in sets if target.name in ("avx2", "wide")]
    return sets


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        kernels = self.build_kernels()
        for ext in self.extensions:
            ext.extra_objects = kernels
        super().build_extensions()

    def get_ext_filename(self, fullname: str) -> str:
        *packages, name = fullname.split(".")
        if name == operators.name.rpartition(".")[2]:
            return str(Path(*packages, OPERATORS_FILE))
        return super().get_ext_filename(fullname)

    def build_kernels(self) -> list[str]:
        def compile_kernels(target: InstructionSet, source: str) -> str:
            (built,) = self.compiler.compile(
                [f"custom_ops/cpu/{source}.cpp"],
                output_dir=str(Path(self.build_temp, target.name)),
                macros=[
                    ("POPSPARSE_ISA", target.name),
                    ("POPSPARSE_VECTOR_BYTES", str(target.vector_bytes)),
                ],
                extra_postargs=[
                    *FLAGS,
                    *KERNEL_FLAGS,
                    f"-ffp-contract={CONTRACTION[source]}",
                    *target.flags,
                ],
            )
            return built

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(compile_kernels, target, source)
                for target in instruction_sets()
                if not target.is_optional or self.knows(target.flags)
                for source in target.sources
            ]
        return [job.result() for job in jobs]

    def knows(self, flags: list[str]) -> bool:
        """Whether the compiler takes these flags, and the assembler their instructions."""
        source = "".join(f'asm("{NEW_INSTRUCTIONS.get(flag, "")}");' for flag in flags)
        command = [*self.compiler.compiler_so, *flags, "-c", "-xc++", "-", "-o", os.devnull]
        return subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0


class ShipIpuSources(build_py):
    """The IPU ops are compiled on the user's machine, against their SDK."""

    def run(self) -> None:
        super().run()
        for folder in ("custom_ops/core", "custom_ops/ipu"):
            self.copy_tree(folder, str(Path(self.build_lib, "popsparse_py", folder)))


DEPENDS = ["setup.py", *glob("custom_ops/c*/**/*.?pp", recursive=True)]
native = Extension(
    "popsparse_py._native",
    [
        "custom_ops/cpu/module.cpp",
        "custom_ops/cpu/runtime.cpp",
        "custom_ops/core/sub_block_mask.cpp",
    ],
    depends=DEPENDS,
    extra_compile_args=[*FLAGS, "-isystem", pybind11.get_include()],
    libraries=["dl", "pthread"],
    extra_link_args=SANITIZE,
    language="c++",
)
operators = Extension(
    "popsparse_py._onnxruntime_operators",
    ["custom_ops/onnxruntime/library.cpp", "custom_ops/onnxruntime/session_pool.cpp"],
    depends=[*DEPENDS, *glob("custom_ops/onnxruntime/*.hpp")],
    extra_compile_args=FLAGS,
    extra_link_args=SANITIZE,
    language="c++",
)

setup(
    ext_modules=[native, operators],
    cmdclass={"build_ext": BuildKernels, "build_py": ShipIpuSources},
)
