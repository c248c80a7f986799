"""One of three gloo processes. It saves what each scenario gave, for the tests beside it."""

import datetime
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py.pruning._ranks import end_group

WINDOW = P.sliding_window(9)
PATTERNS = {
    "window": WINDOW,
    "global tokens": P.band(5, 5) | P.global_tokens([1, 150]),
    "first tokens": (WINDOW | P.global_tokens(2)) & P.causal(),
    "causal": P.causal(),
    "one for each head": [WINDOW, P.strided(50), P.band(0, 3), P.documents([3, 4])],
    "function": P.from_function(lambda i, j: (j == i // 2) | (j == 0)),
    "nothing": ~P.full(),
}
# The last pieces are short, so that they see far keys in several spans.
PIECES = {"2 ranks": [250, 13], "3 ranks": [140, 117, 6], "an empty piece": [259, 0, 4]}
LEARNT = ("scale", "relative_bias", "sinks")


def problem(length, with_options):
    """Tensors that need gradients, and the other arguments. They are alike on every rank."""
    torch.manual_seed(0)
    shapes = {"q": (2, 4, length, 8), "k": (2, 2, length, 8), "v": (2, 2, length, 5)}
    others = {}
    if with_options:
        shapes.update(scale=(), relative_bias=(4, 41), sinks=(4,))
        others = {
            "key_mask": torch.rand(2, length) < 0.8,
            "segment_ids": torch.randint(2, (2, length)),
            "softcap": 3.0,
            "return_lse": True,
        }
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}, others


def run(attend, tensors, others, piece=slice(None)):
    """The results and the gradients of one piece, by name."""
    length = tensors["q"].shape[2]
    leaves = {n: x if n in LEARNT else x[:, :, piece] for n, x in tensors.items()}
    leaves = {n: x.clone().requires_grad_() for n, x in leaves.items()}
    others = {n: x[:, piece] if torch.is_tensor(x) else x for n, x in others.items()}
    result = attend(**leaves, **others)
    results = dict(zip(["out", "lse"], result)) if isinstance(result, tuple) else {"out": result}
    weights = torch.arange(length).cos()[piece]
    loss = sum((x.transpose(2, -1).nan_to_num(0, 0, 0) * weights).sum() for x in results.values())
    grads = torch.autograd.grad(loss, list(leaves.values()))
    return {**{n: x.detach() for n, x in results.items()}, **dict(zip(leaves, grads))}


def piece_of(lengths, rank):
    return slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))


def results_of_pieces(group, lengths):
    piece = piece_of(lengths, distributed.get_rank(group))
    return {
        (name, with_options): run(
            lambda pattern=pattern, **x: ps.distributed.attention(
                **x, pattern=pattern, group=group
            ),
            *problem(sum(lengths), with_options),
            piece,
        )
        for name, pattern in PATTERNS.items()
        for with_options in (False, True)
    }


def floats_received(pattern, length, dtype=torch.float32):
    """In a forward and a backward pass, in which each key and each value is one float."""
    x = torch.randn(1, 1, length, 1).to(dtype).requires_grad_()
    with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single):
        ps.distributed.attention(x, x, x, pattern).sum().backward()
        calls = distributed.all_to_all_single.call_args_list
    requests, forward, backward = (call.args[0].numel() for call in calls)
    return requests // 8, forward // x.element_size(), backward // x.element_size()


def errors(rank):
    def error_of(on_rank_1, pattern=WINDOW, **on_all):
        x = torch.ones(1, 2, 6, 4)
        good = {"q": x, "k": x, "v": x, "pattern": pattern, **on_all}
        try:
            ps.distributed.attention(**{**good, **(on_rank_1 if rank == 1 else {})})
        except (TypeError, ValueError, ZeroDivisionError) as error:
            return str(error)
        return "no error"

    wide, half = torch.ones(1, 2, 6, 5), torch.ones(1, 2, 6, 4).half()
    return {
        "depth": error_of({"q": wide, "k": wide}),
        "heads": error_of({"q": torch.ones(1, 4, 6, 4)}),
        "dtype": error_of({"q": half, "k": half, "v": half}),
        "pattern": error_of({"pattern": P.sliding_window(8)}),
        "key_mask": error_of({"key_mask": torch.ones(1, 6).bool()}),
        "gradient": error_of({"v": torch.ones(1, 2, 6, 4, requires_grad=True)}),
        "lengths": error_of({"q": torch.ones(1, 2, 5, 4)}),
        "sinks": error_of({"sinks": torch.ones(3)}),
        "sinks on one": error_of({"sinks": torch.ones(2)}),
        "table": error_of({"relative_bias": torch.ones(2, 5)}, relative_bias=torch.ones(2, 3)),
        "values of sinks": error_of({"sinks": torch.tensor([1.0, 2])}, sinks=torch.ones(2)),
        "equal sinks": error_of({"sinks": -torch.zeros(2).half()}, sinks=torch.zeros(2)),
        "values of table": error_of(
            {"relative_bias": torch.eye(2, 3)}, relative_bias=torch.ones(2, 3)
        ),
        "other function": error_of({}, P.from_function(lambda i, j: j <= i + rank // 2 * 3)),
        "table on one": error_of({"relative_bias": torch.ones(2, 5)}),
        "softcap": error_of({"softcap": 2.0}),
        "scale": error_of({"scale": 2.0}),
        "tensor scale": error_of({"scale": torch.tensor(2.0)}, scale=torch.tensor(3.0)),
        "equal scales": error_of({"scale": torch.tensor(0.1)}, scale=0.1),
        "dropout": error_of({"dropout_p": 0.5}),
        "no tensor": error_of({"q": None}),
        "function": error_of({}, P.from_function(lambda i, j: i > 1 // (rank - 1))),
        "none": error_of({}),
    }


def dropout_masks():
    """Ranks start from one seed. Also returns the generator's next number."""
    torch.manual_seed(0)
    q, v = torch.zeros(1, 1, 64, 1), torch.eye(64)[None, None]
    own = ps.distributed.attention(q, q, v, P.block_diagonal(64), dropout_p=0.5)
    ps.distributed.attention(q, q, v, P.from_function(far_apart), dropout_p=0.5)
    return own != 0, torch.rand(1)


def far_apart(i, j):
    """A pattern under which only the last rank has two spans."""
    return (i == 191) & ((j == 0) | (j == 191))


def scenarios(rank):
    pair = distributed.new_group([0, 2])
    found = {"errors": errors(rank), "dropout": dropout_masks()}
    for name, lengths in PIECES.items():
        if len(lengths) == 3 or rank != 1:
            found[name] = results_of_pieces(None if len(lengths) == 3 else pair, lengths)
    found["received"] = {
        "short": floats_received(WINDOW, 50),
        "long": floats_received(WINDOW, 5000, torch.bfloat16),
        "first tokens": floats_received(PATTERNS["first tokens"], 5000),
        "causal": floats_received(P.causal(), 50),
    }
    return found


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(minutes=2), 3, rank
    )
    torch.save(scenarios(rank), folder / f"{rank}.pt")
    distributed.barrier()
    end_group()
