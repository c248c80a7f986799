"""The stand-in as an importable package, for programs that run in a process of their own.

It adds what `popsparse check-ipu` and optimum-graphcore use. Pipeline stages are only recorded.
`STANDIN_IPU_VERSION` makes it claim to have hardware.
"""

import contextlib
import enum
import json
import os
import sys
import types
from pathlib import Path

import torch
from ipu.standin import poptorch as core
from ipu.standin import sdk, session
from ipu.standin.poptorch import Error, PoplarExecutor, custom_op, identity_loss, isRunningOnIpu
from torch.utils._pytree import tree_map

__all__ = ["Error", "PoplarExecutor", "custom_op", "identity_loss", "isRunningOnIpu"]
__version__ = "a stand-in, and not the SDK"

sdk.library()


def _submodule(name, **members):
    module = sys.modules[f"{__name__}.{name}"] = types.ModuleType(f"{__name__}.{name}")
    vars(module).update(members)
    return module


optim = _submodule("optim", **vars(core.optim), LAMB=None, Optimizer=torch.optim.Optimizer)
_impl = _submodule("_impl", rewrapModelIfNecessary=None, unwrapModelIfNecessary=None)
DataLoader = torch.utils.data.DataLoader
DataLoaderMode = enum.IntEnum("DataLoaderMode", "Sync Async AsyncRebatched", start=0)
MatMulSerializationMode = enum.Enum("MatMulSerializationMode", "OutputChannels ReducingDim")
OutputMode = enum.Enum("OutputMode", "Final All Sum Default")


def setLogLevel(level):
    pass


def ipuHardwareIsAvailable(num_ipus=1):
    return "STANDIN_IPU_VERSION" in os.environ


def ipuHardwareVersion():
    return int(os.environ["STANDIN_IPU_VERSION"])


class ShardedExecution:
    pass


class Options(core.Options):
    iterations, is_model = 1, False

    def useIpuModel(self, use_model):
        self.is_model = use_model
        return self

    def deviceIterations(self, count):
        self.iterations = count
        return self

    def showCompilationProgressBar(self, show=True):
        return self

    def setExecutionStrategy(self, strategy):
        return self


class _Executor(PoplarExecutor):
    def __init__(self, model, options, optimizer):
        self._options, self._first = options or Options(), None
        if not (self._options.is_model or ipuHardwareIsAvailable()):
            raise Error("Failed to acquire 1 IPU(s)")
        super().__init__(model, options, optimizer)

    def compile(self, *args):
        """The stand-in compiles by running, so it keeps that result for the first call."""
        self._first = self(*args)
        engine = self._options.popart.get("engineOptions", {})
        if engine.get("autoReport.outputGraphProfile") == "true":
            folder = Path(engine["autoReport.directory"], ("inference", "training")[self._training])
            folder.mkdir()
            tiles = [0, *(body.temporaries for body in session.footprints())]
            (folder / "profile.pop").write_text(json.dumps(tiles))

    def __call__(self, *args, **kwargs):
        result, self._first = self._first, None
        count = self._options.iterations
        if result is not None or count == 1:
            return super().__call__(*args, **kwargs) if result is None else result
        parts = [x.unflatten(0, (count, -1)) for x in args]
        if self._training or not all((x == x[0]).all() for x in parts):
            raise Error("the stand-in repeats only inference, and on equal inputs")
        result = super().__call__(*[x[0] for x in parts], **kwargs)
        return tree_map(lambda x: torch.cat([x] * count), result)


def inferenceModel(model, options=None):
    return _Executor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return _Executor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if "_block" in vars(layer_to_call):
        raise Error("module has already been assigned to a block.")
    layer_to_call._block = user_id, ipu_id
    return layer_to_call


def removeBlocks(module):
    for each in module.modules():
        vars(each).pop("_block", None)


def recomputationCheckpoint(tensor):
    return tensor


def Attribute(**attributes):
    return contextlib.nullcontext()
