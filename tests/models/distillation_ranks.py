"""One of the two processes of test_distillation_torchrun.py."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import popsparse_py as ps
from popsparse_py.pruning import _distill_loss

RANK = int(os.environ["RANK"])


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4)).double()


def run(model, batches, stop_at=None, **options):
    """The result, and the first feature of each sample that this rank trained on."""
    inner, seen = getattr(model, "module", model), []

    def record(module, args):
        if module is inner and torch.is_grad_enabled():
            if len(seen) == stop_at:
                raise KeyboardInterrupt
            seen.append(args[0][:, 0].tolist())

    inner.register_forward_pre_hook(record)
    ps.pruning.distill(model, batches, 0.4, block=4, steps=8, lr=0.01, progress=False, **options)
    return {"state": dict(inner.state_dict()), "seen": seen}


def error_of(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def main(folder):
    warnings.simplefilter("ignore")
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)).double()
    results = {"no group yet": run(build(RANK), x.split(4))}
    wrapper = DistributedDataParallel(build())
    results["wrapped"] = run(wrapper, x.split(4))
    results["stale"] = error_of(lambda: wrapper(x))
    results["own shares"] = run(build(), DataLoader(x, 4, sampler=DistributedSampler(x)))
    with contextlib.suppress(KeyboardInterrupt):
        run(build(), x.split(4), stop_at=3, checkpoint=folder / "run")
    results["resumed"] = run(build(), x.split(4), checkpoint=folder / "run")
    results["other"] = error_of(lambda: run(build(1), x.split(4), checkpoint=folder / "run"))

    # With no noise and a loss that is a plain mean, two halves give the whole batch's gradient.
    _distill_loss._with_noise = lambda target: target * 1.1
    _distill_loss._relative_error = lambda found, target: (found - target).square().mean()
    results["halves"] = run(build(), x.split(4), held_out=[x])
    if RANK == 0:
        results["alone"] = run(build(), x.split(8), held_out=[x], distributed=False)
    torch.save(results, folder / f"{RANK}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
