"""Real PopTorch, on the IPU Model."""

import contextlib
import importlib

from ipu.target import PopTorchTarget


class IpuModel(PopTorchTarget):
    examples = 5  # each is a compilation

    def missing(self):
        try:
            importlib.import_module("poptorch")
        except ImportError as error:
            return f"needs PopTorch and an enabled Poplar SDK ({error})"
        return None

    def poptorch(self):
        return contextlib.nullcontext(importlib.import_module("poptorch"))


TARGET = IpuModel()
