"""Each module here offers a `TARGET` on which the tests under tests/ops run."""

import importlib
import pkgutil

import torch

import popsparse_py as ps


class Target:
    backend = None
    device = "cpu"
    dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
    blocks = (1, 2, 4, 8, 12, 16, 32, 70, (1, 4), (4, 1), (32, 16), (3, 5))  # for random problems
    largest = 150  # side of a random problem
    examples = 60  # random problems for each property
    rounds_steps = False  # whether attention rounds its scores and weights to the operands' dtype

    @property
    def takes_tensor_offsets(self):
        return not hasattr(self, "poptorch")

    def missing(self):
        """Why this target cannot run here, if it cannot."""
        return None

    def run(self, fn, inputs, upstream=None, **constants):
        """`fn(*inputs, **constants)`, and the inputs' gradients if `upstream` is given.

        Tensors go in and come out on the CPU. `fn` returns one tensor.
        """
        leaves = [self._place(x).detach().requires_grad_(upstream is not None) for x in inputs]
        with ps.use_backend(self.backend):
            out = fn(*leaves, **{name: self._place(x) for name, x in constants.items()})
            grads = (
                () if upstream is None else torch.autograd.grad(out, leaves, self._place(upstream))
            )
        return out.detach().cpu(), [grad.cpu() for grad in grads]

    def _place(self, value):
        if isinstance(value, tuple):
            return tuple(map(self._place, value))
        return value.to(self.device) if isinstance(value, torch.Tensor) else value


def names():
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load(name):
    return importlib.import_module(f"{__name__}.{name}").TARGET
