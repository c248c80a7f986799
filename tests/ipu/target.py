"""Runs the operation tests through PopTorch, whether the real one or the stand-in."""

import contextlib

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import popsparse_py as ps

from support.targets import Target


class _Probe(torch.nn.Module):
    """PopTorch shows no gradients. So each input has a zero parameter added to it, which after one
    step of SGD at rate 1 is exactly minus that input's gradient."""

    def __init__(self, poptorch, fn, inputs, constants, trains):
        super().__init__()
        self.fn, self.identity_loss = fn, poptorch.identity_loss
        self.leaves, self.structure = tree_flatten((list(inputs), constants))
        self.shifts = torch.nn.ParameterDict(
            {
                str(n): torch.nn.Parameter(torch.zeros(x.shape, dtype=x.dtype))
                for n, x in enumerate(inputs)
                if trains and x.numel()
            }
        )

    def tensors(self):
        """PopTorch takes no empty input, so those are made in `forward`."""
        return tuple(x.detach().contiguous() for x in self.leaves if _is_input(x))

    def forward(self, anchor, tensors):
        given = iter(tensors)

        def place(x):
            if _is_input(x):
                return next(given)
            return anchor.new_zeros(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x

        inputs, constants = tree_unflatten([place(x) for x in self.leaves], self.structure)
        for n, shift in self.shifts.items():
            x, on_host = inputs[int(n)], self.leaves[int(n)]
            inputs[int(n)] = x + shift
            if x.dtype == torch.float16 and on_host.isinf().any():  # the sum is NaN there
                infinite = on_host.isinf().to(x.device, memory_format=torch.contiguous_format)
                inputs[int(n)] = torch.where(infinite, x, inputs[int(n)])
        out = self.fn(*inputs, **constants)
        if not self.shifts:
            return out
        return out, self.identity_loss(out * anchor, reduction="sum")


def _is_input(x):
    return isinstance(x, torch.Tensor) and x.numel() > 0


class PopTorchTarget(Target):
    """`fn` may be a module, whose parameters and buffers then move to the device. Any other tensor
    that it uses must come through `inputs` or `constants`, as PopTorch refuses CPU tensors."""

    backend = "ipu"
    dtypes = (torch.float32, torch.float16)
    largest = 40
    rounds_steps = True

    def poptorch(self):
        """A context manager that gives the module."""
        raise NotImplementedError

    @contextlib.contextmanager
    def compiled(self, model, optimizer=None):
        """`model` on the IPU Model, with PopART's checks on. An optimizer makes it train."""
        with self.poptorch() as poptorch:
            options = poptorch.Options().useIpuModel(True).randomSeed(torch.initial_seed())
            options._Popart.set("opxAliasChecking", True)
            options._Popart.set("opxModifyChecking", True)
            if optimizer is None:
                executor = poptorch.inferenceModel(model, options)
            else:
                executor = poptorch.trainingModel(model, options, optimizer)
            yield executor
            if optimizer is not None:
                executor.copyWeightsToHost()
            executor.destroy()

    def run(self, fn, inputs, upstream=None, **constants):
        trains = upstream is not None and upstream.numel() > 0
        with self.poptorch() as poptorch:
            probe = _Probe(poptorch, fn, inputs, constants, trains)
        optimizer = poptorch.optim.SGD(probe.shifts.parameters(), lr=1.0) if probe.shifts else None
        # The back end is named only if it is not the one that must be chosen unasked.
        choice = contextlib.nullcontext() if self.backend == "ipu" else ps.use_backend(self.backend)
        with choice, self.compiled(probe, optimizer) as model:
            result = model(upstream if probe.shifts else torch.ones(1), probe.tensors())
        grads = [
            -probe.shifts[str(n)].detach() if str(n) in probe.shifts else torch.zeros_like(x)
            for n, x in enumerate(inputs if upstream is not None else ())
        ]
        return result[0] if probe.shifts else result, grads
