"""Compiles the kernels for a chip that is not there, and prints a JSON report of each.

    PYTHONPATH=tests python tests/cuda/compile_offline.py CAPABILITY [--all] [WORD ...]

The backend's own launches are run against a stand-in for Triton's driver. So each kernel is
specialised, compiled and chosen just as it would be on that chip.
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
from popsparse_py._backends.cuda import attention as cuda_attention
from popsparse_py._backends.cuda import launch, matmul_softmax, tuning
from popsparse_py._backends.cuda.kernels import kv_iteration, memory
from popsparse_py._backends.interface import AttentionGradOutput, AttentionOptions

from support import machine_code

# The bytes of shared memory that one thread block may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "tf32": torch.float, "fp32": torch.float}


def dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, option, file.name], text=True)


class OfflineDriver:
    def __init__(self, capability):
        self.capability, self.utils = capability, self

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

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def report(config, compiled, tiling):
    ptx = compiled.asm["ptx"]
    across = re.findall(r"nvidia_mma<.*warpsPerCTA = \[\d+, (\d+)\]", compiled.asm["ttgir"])
    windows = memory.load, memory.store, kv_iteration.load_rows, kv_iteration.store_rows
    return {
        "kernel": compiled.name,
        "planned": [config.tiling.rows, config.tiling.step],
        "window": [tiling.rows, tiling.step],
        "warps": compiled.metadata.num_warps,
        "warps_across": max(map(int, across), default=0),
        "shared": compiled.metadata.shared,
        "registers": compiled.n_regs,
        "spills": compiled.n_spills,
        "races": machine_code.races(dump(compiled.asm["cubin"], "-sass")) if "wgmma" in ptx else [],
        "widths": machine_code.access_widths(ptx, [function.fn for function in windows]),
        "instructions": sorted(set(re.findall(r"\b(wgmma|mma|cp\.async|atom|red)\.", ptx))),
    }


def every_option(empty, length):
    ids, wide = empty(4, length).long(), empty(16, 257).float()
    return AttentionOptions(
        scale_tensor=wide[0, 0],
        softcap=30.0,
        relative_bias=wide,
        distances=ids[:, 0],
        bias=empty(1, 16, 1, length),
        key_mask=ids.bool(),
        q_segments=ids,
        k_segments=ids,
        sinks=wide[:, 0],
        dropout_p=0.1,
        seed=ids[0, :1],
        returns_lse=True,
    )


def both_passes(q, k, index, options, wanted=("q", "k", "v")):
    results = cuda_attention.attend(q, k, k, index, options)
    upstream = AttentionGradOutput(results.out, results.lse)
    cuda_attention.differentiate(q, k, k, index, options, results, upstream, wanted)


def attention(empty, head_dim, block=None, length=16384, everything=False, documents=False):
    block = block or tuning.pattern_block(tuning.chip(None), length)
    # As models have them: by token, and then by head.
    q, k = (empty(4, length, n, head_dim).transpose(1, 2) for n in (16, 4 if everything else 16))
    index = ps.Layout.from_pattern(P.sliding_window(512), (length, length), block)._index
    if everything:
        both_passes(q, k, index, every_option(empty, length), ("k", "relative_bias"))
    else:
        ids = empty(4, length).int() if documents else None
        both_passes(q, k, index, AttentionOptions(0.1, q_segments=ids, k_segments=ids))


def decoding(empty, queries=1, head_dim=128, everything=False):
    q, k = empty(4, 16, queries, head_dim), empty(4, 4, 1001, head_dim)
    block = tuning.pattern_block(tuning.chip(None), queries)
    index = ps.Layout.from_pattern(P.causal(), (queries, 1001), block, row_offset=1000)._index
    options = every_option(empty, 1001) if everything else AttentionOptions(0.1)
    cuda_attention.attend(q, k, k, index, options)


def selection(empty, block, team, head_dim=128, queries=2048, everything=False):
    q, k = empty(4, 16, queries, head_dim), empty(4, 16 // team, 2048, head_dim)
    index = ps.Layout.from_pattern(P.causal(), (queries, 2048), 256)._index
    indices = empty(4, 16 // team, -(-queries // block[0]), 8).long()
    options = every_option(empty, 2048) if everything else AttentionOptions(0.1)
    options = options._replace(block_indices=indices, q_block_size=block[0], kv_block_size=block[1])
    both_passes(q, k, index, options)


def steps(empty, block, pattern, columns=4096, every_way=False):
    index = ps.Layout.from_pattern(pattern, (1536, 1536), block)._index
    values, dense = empty(1, index.num_blocks, *index.block), empty(1, 1, 1536, columns)
    matmul_softmax.spmm(values, index, dense, False, False)
    if every_way:
        matmul_softmax.spmm(values, index, dense, True, False)
        for transpose in (False, True):
            matmul_softmax.spmm(values, index, empty(1, 1, columns, 1536), transpose, True)
    matmul_softmax.sddmm(dense, dense.mT, index)
    matmul_softmax.softmax(values, index)
    matmul_softmax.softmax_grad(values, values, index)


# These must keep their configs' tiles, and be pipelined.
BENCHMARKED = [
    ("bf16", partial(steps, block=64, pattern=P.causal())),
    ("bf16", partial(decoding)),
    ("bf16", partial(attention, head_dim=64)),
    ("bf16", partial(attention, head_dim=128)),
    ("bf16", partial(selection, block=(1, 64), team=16)),
    ("bf16", partial(attention, head_dim=64, documents=True)),
    ("bf16", partial(attention, head_dim=128, documents=True)),
    ("bf16", partial(selection, block=(128, 128), team=1)),
]
SMALL = [
    ("fp16", partial(attention, block=16, head_dim=40, length=1001, everything=True)),
    ("tf32", partial(steps, block=16, pattern=P.causal(), columns=16)),
]


def some_cases(capability):
    """Every kernel for an H100, and the main ones for the others."""
    return BENCHMARKED[:2] + BENCHMARKED[3:5] + SMALL if capability == 90 else BENCHMARKED[:3]


def all_cases():
    yield from BENCHMARKED + SMALL
    for dtype in DTYPES:
        yield dtype, partial(decoding, head_dim=64)
        yield dtype, partial(selection, block=(1, 16), team=1, head_dim=64)
        for block in (16, 32, 64, 128, (48, 96)):
            yield dtype, partial(steps, block=block, pattern=P.causal(), every_way=True)
        yield dtype, partial(steps, block=64, pattern=P.full(), columns=1)
        for block, head_dim in [(16, 128), (32, 16), (64, 80), (128, 64), (128, 128), (128, 256)]:
            yield dtype, partial(attention, block=block, head_dim=head_dim)
    for dtype, head_dim in itertools.product(["bf16", "fp32"], [64, 128]):
        yield dtype, partial(attention, block=128, head_dim=head_dim, length=2048, everything=True)
    yield "bf16", partial(attention, block=64, head_dim=40, length=1001, everything=True)
    yield "bf16", partial(decoding, queries=7, everything=True)
    yield "bf16", partial(decoding, head_dim=256)
    yield "bf16", partial(selection, block=(1, 1), team=16)
    yield "bf16", partial(selection, block=(1, 16), team=4, queries=1)
    yield "bf16", partial(selection, block=(64, 64), team=4, head_dim=64)
    yield "bf16", partial(selection, block=(5, 45), team=2, head_dim=64, everything=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_MEMORY)
    parser.add_argument("words", nargs="*", help="compile only the cases that have all of these")
    parser.add_argument(
        "--all", action="store_true", help="every dtype, block size and head dimension"
    )
    arguments = parser.parse_intermixed_args()
    triton.runtime.driver.set_active(OfflineDriver(arguments.capability))
    tuning.chip = lambda device: tuning.Chip(divmod(arguments.capability, 10), 108)
    for dtype, case in all_cases() if arguments.all else some_cases(arguments.capability):
        settings = (f"{name}={value}" for name, value in case.keywords.items())
        name = " ".join([dtype, case.func.__name__, *settings])
        if not all(word in name for word in arguments.words):
            continue
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        launch._chosen.clear()
        case(partial(torch.empty, dtype=DTYPES[dtype], device="meta"))
        facts = {"case": name, "dtype": dtype, "benchmarked": (dtype, case) in BENCHMARKED}
        for (_, config, *_), chosen in launch._chosen.items():
            print(json.dumps({**facts, **report(config, *chosen)}), flush=True)


if __name__ == "__main__":
    main()
