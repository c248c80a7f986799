"""What `import poptorch` gives under the stand-in."""

import contextlib
import sys
import types

import torch

from . import sdk, session, tracing
from .executor import PoplarExecutor
from .session import Error
from .tracing import Traced

optim = types.SimpleNamespace(SGD=torch.optim.SGD, AdamW=torch.optim.AdamW)


@contextlib.contextmanager
def installed():
    """Only for a while, since the package's other tests expect to find no SDK."""
    sys.modules["poptorch"] = sys.modules[__name__]
    try:
        with sdk.enabled():
            yield sys.modules[__name__]
    finally:
        del sys.modules["poptorch"]


def isRunningOnIpu():
    return tracing.current is not None


class Options:
    def __init__(self):
        self.seed = None
        self.popart = {}  # its checks are always on
        self._Popart = types.SimpleNamespace(set=self.popart.__setitem__)

    def useIpuModel(self, use):
        return self

    def deviceIterations(self, count):
        if count != 1:
            raise Error("the stand-in runs one iteration at a time")
        return self

    def randomSeed(self, seed):
        self.seed = seed
        return self


def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
    if not isRunningOnIpu():
        return [torch.zeros_like(example) for example in example_outputs]
    if not all(isinstance(x, Traced) for x in [*inputs, *example_outputs]):
        raise Error(f"{name} was given a CPU tensor")
    if all(x.constant for x in inputs):  # source/type_and_constant_canonicalization
        raise Error(f"PopTorch would fold {name} of constants on the CPU, where it gives zeros")
    identity = domain, name, domain_version, attributes or {}
    outputs = tracing.current.add(
        lambda *x: tracing.CustomOp.apply(session.create(*identity), *x), inputs
    )
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in example_outputs]:
        raise Error(f"the example output of {name} disagrees with setup")
    return list(outputs)


def identity_loss(x, reduction):
    loss = {"sum": torch.sum, "mean": torch.mean}[reduction](x)
    if isRunningOnIpu():
        tracing.current.losses.append(loss)
    return loss


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))
