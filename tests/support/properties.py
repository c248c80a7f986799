"""Each operation against its dense twin, on one random problem."""

import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from . import dense, selection


def _leading(problem):
    """Groups, then the batch dimensions of two operands, which broadcast."""
    groups = problem.choice([(), (), (1,), (3,)])
    return groups, *problem.choice([((), ()), ((), ()), ((2,), (2,)), ((), (3,)), ((2, 1), (2,))])


def product(problem):
    groups, sparse_batch, dense_batch = _leading(problem)
    layout = problem.layout(groups=groups)
    transpose, dense_first = problem.random() < 0.5, problem.random() < 0.5
    inner, free = layout.shape[transpose == dense_first], problem.size()
    other = problem.tensor(
        *dense_batch, *groups, *((free, inner) if dense_first else (inner, free))
    )

    def multiply(matrix, x):
        matrix = matrix.mT if transpose else matrix
        return x @ matrix if dense_first else matrix @ x

    dense.assert_matches(
        problem.target,
        lambda values, x: multiply(ps.BlockSparseTensor(values, layout), x),
        lambda values, x: multiply(dense.to_matrices(values, layout), x),
        [problem.values(layout, *sparse_batch), other],
    )


def sampled_product(problem):
    groups, a_batch, b_batch = _leading(problem)
    layout, inner = problem.layout(groups=groups), problem.size()
    out, _ = dense.assert_matches(
        problem.target,
        lambda a, b: ps.masked_matmul(a, b, layout).values,
        lambda a, b: dense.to_values(a @ b, layout),
        [
            problem.tensor(*a_batch, *groups, layout.shape[0], inner),
            problem.tensor(*b_batch, *groups, inner, layout.shape[1]),
        ],
    )
    assert not out[..., ~dense.kept_slots(layout)].any()


def softmax(problem):
    groups, batch, _ = _leading(problem)
    layout = problem.layout(groups=groups)
    values = problem.values(layout, *batch)
    values.masked_fill_(torch.rand(values.shape) < problem.choice([0, 0.3]), -float("inf"))

    def reference(values):
        weights = dense.softmax(dense.to_matrices(values, layout), layout.to_dense_mask())
        return dense.to_values(weights, layout)

    out, (grad,) = dense.assert_matches(
        problem.target,
        lambda values: ps.BlockSparseTensor(values, layout).softmax().values,
        reference,
        [values],
    )
    assert not out[..., ~dense.kept_slots(layout)].any()
    assert not grad[..., ~dense.kept_slots(layout)].any()


def attention(problem):
    batch, key_heads = problem.randint(1, 2), problem.randint(1, 2)
    heads = key_heads * problem.randint(1, 3)
    queries, keys = problem.size(), problem.size()
    depth, value_depth = problem.size(70), problem.size(70)
    layout = problem.layout((queries, keys), problem.choice([(), (), (1,), (heads,)]))
    q = problem.tensor(batch, heads, queries, depth)
    k = problem.tensor(batch, key_heads, keys, depth)
    v = problem.tensor(batch, key_heads, keys, value_depth)
    inputs, options = [q, k, v], {"scale": problem.choice([None, 0.1, -0.15])}
    if problem.random() < 0.4:
        options["key_mask"] = torch.rand(batch, keys) < 0.7
        for x in (k, v):
            x.masked_fill_(~options["key_mask"][:, None, :, None], float("nan"))
    if problem.random() < 0.3:
        options["segment_ids"] = torch.randint(2, (batch, queries)), torch.randint(3, (batch, keys))
    if problem.random() < 0.5:
        sizes = [problem.choice([1, size, size]) for size in (batch, heads, queries, keys)]
        bias = problem.tensor(*sizes[problem.choice([0, 0, 2]) :])
        bias.masked_fill_(torch.rand(bias.shape) < 0.1, -float("inf"))
        if problem.random() < 0.3:
            inputs.append(bias)
        else:
            options["bias"] = bias

    def with_mask(attend, mask):
        def call(q, k, v, bias=None, **rest):
            return attend(q, k, v, mask, bias=bias, **rest)

        return call

    dense.assert_matches(
        problem.target,
        with_mask(ps.attention, layout),
        with_mask(dense.attention, layout.to_dense_mask()),
        inputs,
        slack=4 if problem.target.rounds_steps else 1,
        **options,
    )


def attention_options(problem, selects=False):
    """Any mix of the options that change scores or their sum, with patterns at any positions."""
    batch, key_heads = problem.randint(1, 3), problem.randint(1, 2)
    heads, key_batch = key_heads * problem.randint(1, 2), problem.choice([1, batch])
    queries, keys = problem.size(problem.choice([8, None])), problem.size()
    depth = problem.size(20)
    learnt = {
        "q": problem.tensor(batch, heads, queries, depth),
        "k": problem.tensor(key_batch, key_heads, keys, depth),
        "v": problem.tensor(key_batch, key_heads, keys, problem.size(20)),
    }
    choices = {
        "scale": lambda: torch.tensor(problem.choice([0.25, -0.125, 0]), dtype=problem.dtype),
        "relative_bias": lambda: problem.tensor(problem.choice([1, heads]), 2 * problem.size() - 1),
        "sinks": lambda: problem.tensor(heads) * 2,
        "bias": lambda: problem.tensor(problem.choice([1, batch]), 1, queries, keys),
        "softcap": lambda: problem.choice([0.5, 3, 1e4]),
        "key_mask": lambda: torch.rand(problem.choice([key_batch, batch]), keys) < 0.7,
        "segment_ids": lambda: (
            torch.randint(2, (batch, queries)),
            torch.randint(2, (batch, keys)),
        ),
    }
    options = {name: make() for name, make in choices.items() if problem.random() < 0.45}
    for name in ["scale", "relative_bias", "sinks", "bias"]:
        if name in options and problem.random() < (0.2 if name == "bias" else 0.8):
            learnt[name] = options.pop(name)

    def offset(low, high):
        is_tensor = problem.target.takes_tensor_offsets and problem.random() < 0.5
        return torch.randint(low, high, (batch,)) if is_tensor else problem.randrange(low, high)

    offsets = {"q_offset": offset(0, keys + 3), "k_offset": offset(-2, 5)}
    if problem.random() < 0.5:
        mask = problem.layout((queries, keys), problem.choice([(), (heads,)]))
        kept = mask.to_dense_mask()
        offsets = offsets if "relative_bias" in {**learnt, **options} else {}
    else:
        windows = [problem.size() for _ in range(problem.choice([1, heads]))]
        mask = [P.sliding_window(size) | P.global_tokens(1) for size in windows]
        mask = mask if len(mask) == heads else mask[0]
        i = dense.positions(learnt["q"], offsets["q_offset"])[:, None, :, None]
        j = dense.positions(learnt["k"], offsets["k_offset"])[:, None, None, :]
        kept = (i >= j) & (i - j < torch.tensor(windows)[:, None, None]) | (i == 0) | (j == 0)
    return_lse = problem.random() < 0.5

    block = problem.choice([1, 1, 1, 2, 5, 16, 40, 64]), problem.choice([1, 2, 4, 8, 16, 32, 45])
    if selects:
        groups, rows = problem.choice([1, key_heads, heads]), -(-queries // block[0])
        shape = (
            problem.choice([1, batch, batch]),
            groups,
            problem.size(problem.choice([6, 60])),
            rows,
        )
        dtype = problem.choice([torch.int64, torch.int32, torch.int16])
        options["indices"] = torch.randint(-1, keys // block[1] + 2, shape, dtype=dtype).mT

    def with_mask(attend, mask):
        def call(*inputs, indices=None, **rest):
            named = dict(zip(learnt, inputs))
            named["select"] = None if indices is None else ps.Selection(indices, block)
            return dense.joined(attend(mask=mask, **named, **rest, return_lse=return_lse))

        return call

    dense.assert_matches(
        problem.target,
        with_mask(ps.attention, mask),
        with_mask(dense.attention, kept),
        list(learnt.values()),
        slack=4 if problem.target.rounds_steps else 2,  # an option's gradient sums every score's
        summed=[n for n, name in enumerate(learnt) if name in ("scale", "relative_bias", "sinks")],
        **options,
        **offsets,
    )


def selected_attention(problem):
    attention_options(problem, selects=True)


def choice(problem):
    """Small whole numbers give exact sums, and many ties."""
    batch, key_heads, depth = problem.randint(1, 2), problem.randint(1, 2), problem.size(20)
    heads, queries, keys = key_heads * problem.randint(1, 2), problem.size(30), problem.size()
    block = problem.choice([1, 1, 3, 8]), problem.choice([1, 2, 4, 7, 16])
    q = torch.randint(-2, 3, (batch, heads, queries, depth))
    k = torch.randint(-2, 3, (problem.choice([1, batch]), key_heads, keys, depth))
    q, k = q.to(problem.dtype), k.to(problem.dtype)
    options = {"q_offset": problem.randint(-3, keys + 3), "k_offset": problem.randint(0, 2)}
    if problem.target.takes_tensor_offsets and problem.random() < 0.3:
        options["q_offset"] = torch.randint(keys + 3, (batch,))
    if problem.random() < 0.4:
        options["key_mask"] = torch.rand(batch, keys) < 0.8
        if len(k) == batch:
            k.masked_fill_(~options["key_mask"][:, None, :, None], float("nan"))
    if problem.random() < 0.4:
        of_keys = (torch.rand(batch, keys) < problem.choice([0.05, 0.5])).cumsum(1) % 2
        options["segment_ids"] = torch.randint(2, (batch, queries)), of_keys
    patterns = [P.causal(), P.full(), P.band(20, 9), P.causal() & P.strided(3)]
    mask = problem.choice(
        [
            *patterns,
            [problem.choice(patterns) for _ in range(heads)],
            P.documents([5, 30, 11, 200]),
            problem.layout((queries, keys), problem.choice([(), (heads,)])),
        ]
    )
    settings = {"local": problem.randint(1, 6), "first": problem.randint(0, 4), "block": block}
    settings.update(score=problem.choice(["mean", "bound"]), shared=problem.random() < 0.5)
    scores = selection.scores(q, k, mask, ps.TopK(2**20, **settings), **options)
    least = max(int(scores.forced.sum(-1).max()), selection.least_blocks(**settings))
    rule = ps.TopK((least + problem.randint(0, 4)) * block[1] + block[1] // 2, **settings)

    def choose(q, k, **options):
        return rule.choose(q, k, mask, **options).indices

    indices, _ = problem.target.run(choose, [q, k], **options)
    selection.assert_best(indices, scores, rule)


ALL = [product, sampled_product, softmax, attention, attention_options, selected_attention, choice]
