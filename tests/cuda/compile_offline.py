"""Compiles the kernels for a chip that is not there, and prints a JSON report of each.

    python tests/cuda/compile_offline.py CAPABILITY [--all]

The back end's own launches are run against a stand-in for Triton's driver. So Triton specialises
each kernel, and passes it to `triton.compile` with a `GPUTarget`, just as it would on that chip.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.cuda import tuning
from popsparse_py._backends.cuda.kernels import TritonKernels
from popsparse_py._backends.interface import AttentionOptions, Upstream

from support import machine_code

# The bytes of shared memory that one thread block may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "tf32": torch.float, "fp32": torch.float}
KERNELS = TritonKernels()


def dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, option, file.name], text=True)


class OfflineDriver:
    """Records what would have been launched."""

    def __init__(self, capability):
        self.capability, self.utils, self.launched = capability, self, []

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[self.capability]}

    def load_binary(self, name, binary, shared, device):
        usage = dump(binary, "-res-usage")
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return name, name, registers, stack // 4, 1024

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launched.append((source, metadata, arguments[-1]))

    def reports(self):
        while self.launched:
            source, metadata, tiling = self.launched.pop(0)
            names = "num_warps", "num_stages", "enable_fp_fusion"
            options = {name: getattr(metadata, name) for name in names}
            compiled = triton.compile(source, self.get_current_target(), options)
            _, _, registers, spills, _ = self.load_binary("", compiled.asm["cubin"], 0, 0)
            ptx = compiled.asm["ptx"]
            sass = dump(compiled.asm["cubin"], "-sass") if "wgmma" in ptx else None
            yield {
                "kernel": metadata.name,
                "window": [tiling.rows.value, tiling.step.value],
                "shared": metadata.shared,
                "registers": registers,
                "spills": spills,
                "races": machine_code.races(sass) if sass else [],
                "instructions": sorted(set(re.findall(r"\b(wgmma|mma|cp\.async|atom)\.", ptx))),
            }


def attention(empty, block, depth, length=16384, everything=False):
    q, k = empty(4, 16, length, depth), empty(4, 4 if everything else 16, length, depth)
    index = ps.Layout.from_pattern(P.sliding_window(512), (length, length), block)._index
    options = AttentionOptions(0.1)
    if everything:
        ids, bias, seed = empty(4, length).long(), empty(1, 16, length, length), empty(1).long()
        options = options._replace(key_mask=ids.bool(), q_segments=ids, k_segments=ids)
        options = options._replace(bias=bias, dropout_p=0.1, seed=seed)
    results = KERNELS.attention(q, k, k, index, options)
    upstream = Upstream(results.out, None)
    KERNELS.attention_backward(q, k, k, index, options, results, upstream, "qkv")


def decoding(empty):
    q, k = empty(1, 32, 1, 128), empty(1, 8, 1001, 128)
    block = tuning.pattern_block(1, 1001)
    index = ps.Layout.from_pattern(P.causal(), (1, 1001), block, row_offset=1000)._index
    KERNELS.attention(q, k, k, index, AttentionOptions(0.1))


def steps(empty, block, pattern, columns=4096, every_way=False):
    index = ps.Layout.from_pattern(pattern, (1536, 1536), block)._index
    values, dense = empty(1, index.num_blocks, *index.block), empty(1, 1, 1536, columns)
    KERNELS.matmul(values, index, dense, False, False)
    if every_way:
        KERNELS.matmul(values, index, dense, True, False)
        for transpose in (False, True):
            KERNELS.matmul(values, index, empty(1, 1, columns, 1536), transpose, True)
    KERNELS.sampled(dense, dense.mT, index)
    KERNELS.softmax(values, index)
    KERNELS.softmax_grad(values, values, index)


def masked_product(empty):
    index = ps.Layout.from_pattern(P.causal(), (1536, 1536), 64)._index
    KERNELS.matmul(empty(1, index.num_blocks, 64, 64), index, empty(1, 1, 1536, 4096), False, False)


BENCHMARKED = [
    ("bf16", partial(attention, block=128, depth=64)),
    ("bf16", partial(attention, block=128, depth=128)),
    ("bf16", partial(steps, block=64, pattern=P.full())),
]


def some_cases():
    yield from BENCHMARKED
    yield "fp16", partial(attention, block=16, depth=32, everything=True)
    yield "bf16", masked_product
    yield "tf32", partial(steps, block=16, pattern=P.causal(), columns=16)


def all_cases():
    yield from some_cases()
    for dtype in DTYPES:
        yield dtype, decoding
        for block in (16, 32, 64, 128, (48, 96)):
            yield dtype, partial(steps, block=block, pattern=P.causal(), every_way=True)
        yield dtype, partial(steps, block=64, pattern=P.full(), columns=1)
        for block, depth in [(16, 128), (32, 16), (64, 80), (128, 64), (128, 128), (128, 256)]:
            yield dtype, partial(attention, block=block, depth=depth)
    for dtype, depth in itertools.product(["bf16", "fp32"], [64, 128]):
        yield dtype, partial(attention, block=128, depth=depth, length=2048, everything=True)
    yield "bf16", partial(attention, block=64, depth=40, length=1001, everything=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_MEMORY)
    parser.add_argument("--all", action="store_true", help="every dtype, block size and depth")
    arguments = parser.parse_args()
    driver = OfflineDriver(arguments.capability)
    triton.runtime.driver.set_active(driver)
    for dtype, case in all_cases() if arguments.all else some_cases():
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        case(partial(torch.empty, dtype=DTYPES[dtype], device="meta"))
        facts = {name: str(value) for name, value in getattr(case, "keywords", {}).items()}
        facts.update(dtype=dtype, benchmarked=(dtype, case) in BENCHMARKED)
        for report in driver.reports():
            print(json.dumps({**report, **facts}), flush=True)


if __name__ == "__main__":
    main()
