"""One of the two processes of test_distributed.py: runs every scenario and saves the results."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import popsparse_py as ps
from popsparse_py.pruning._ranks import end_group


def build(seed=0, density=0.5):
    torch.manual_seed(seed)
    attention = ps.nn.BlockSparseAttention(16, 2, ps.patterns.sliding_window(3))
    model = nn.Sequential(attention, nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).double()
    ps.sparsify(model, 4, density)
    return model


def train(schedule, samples, wrap, wrap_again=True):
    """Layouts change in the first 4 steps of 7. Returns the state, and how often they did."""
    model = build()
    wrapper = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    pruner = schedule and schedule(wrapper, optimizer)
    changes = 0
    for batch in torch.randn(7, 2, 5, 16, dtype=torch.float64)[:, samples]:
        optimizer.zero_grad()
        (wrapper(batch) - batch).square().mean().backward()
        optimizer.step()
        if pruner and pruner.step():
            changes += 1
            wrapper = wrap(model) if wrap_again else wrapper
    return model.state_dict(), changes


SCHEDULES = {
    "fixed": None,
    "gradual": lambda *given: ps.pruning.GradualPruner(*given, 0.2, end=4, every=2),
    "gradient": lambda *given: ps.pruning.GradualPruner(
        *given, 0.2, end=4, every=2, score="gradient", budget="model"
    ),
    "rigl": lambda *given: ps.pruning.RigL(*given, 1.0, end=6, every=2),
}


def error_of(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def change_one_rank(rank):
    model = build()
    wrapper = DistributedDataParallel(model)
    model.load_state_dict(build(seed=rank).state_dict())
    with torch.no_grad():
        wrapper(torch.ones(1, 2, 16).double())


def prune_differently(rank):
    model = build()
    model[3].weight.data[rank] = 100
    model[3].weight.data[1 - rank] = 0
    ps.pruning.prune(model, None, 0.25)
    DistributedDataParallel(model, broadcast_buffers=False)


def score_differently(rank):
    """Each rank values another block, and block 1 comes second on both."""
    model = build()
    scores = torch.zeros(model[3].layout.num_blocks)
    scores[[2 * rank, 1]] = torch.tensor([3.0, 2.0])
    wanted = model[3].weight[1:2].clone()
    wrapper = DistributedDataParallel(model)
    one_block = 1e-6
    ps.pruning.GradualPruner(
        wrapper, None, one_block, end=1, include="*3", score=lambda _: scores
    ).step()
    return model[3].weight.detach(), wanted.detach()


def scenarios(rank):
    own, wrap = slice(rank, rank + 1), DistributedDataParallel
    return {
        **{name: train(schedule, own, wrap) for name, schedule in SCHEDULES.items()},
        "alone": {name: train(s, slice(None), lambda x: x) for name, s in SCHEDULES.items()},
        "scored differently": score_differently(rank),
        "stale gradual": error_of(lambda: train(SCHEDULES["gradual"], own, wrap, False)),
        "stale rigl": error_of(lambda: train(SCHEDULES["rigl"], own, wrap, False)),
        "other blocks": error_of(lambda: wrap(build(seed=rank))),
        "other density": error_of(lambda: wrap(build(density=0.5 / (rank + 1)))),
        "pruned differently": error_of(lambda: prune_differently(rank)),
        "changed on rank 1": error_of(lambda: change_one_rank(rank)),
        "converted late": error_of(lambda: ps.sparsify(wrap(ps.densify(build())), 4, 0.5)),
    }


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(minutes=2), 2, rank
    )
    torch.save(scenarios(rank), folder / f"{rank}.pt")
    distributed.barrier()
    end_group()
