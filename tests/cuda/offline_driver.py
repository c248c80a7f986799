"""Stands in for Triton's CUDA driver, so that launches compile for a chosen chip and run nothing.

Triton then specialises each kernel exactly as it would on that chip, and passes it to
`triton.compile` with the chip's `GPUTarget`.
"""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

# The bytes of shared memory that one thread block may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability
        self.utils = self
        self.launched = []

    def __enter__(self):
        triton.runtime.driver.set_active(self)
        triton.knobs.runtime.jit_post_compile_hook = self._compiled
        self._kernels = []
        return self

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton caches by device

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name, binary, shared, device):
        return binary, binary, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launched.append((source, metadata))
