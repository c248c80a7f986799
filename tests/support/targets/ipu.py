"""The real op sources, on the stand-in for the SDK."""

from importlib.util import find_spec

from ipu.standin import poptorch
from ipu.target import PopTorchTarget


class StandIn(PopTorchTarget):
    examples = 40

    def missing(self):
        if find_spec("poptorch") is not None:
            return "the stand-in cannot share a process with the real PopTorch, which is installed"
        return None

    def poptorch(self):
        return poptorch.installed()


TARGET = StandIn()
