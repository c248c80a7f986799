"""Small problems, cut as finely as large ones are."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import tracing, versions

from support import dense, properties, targets
from support.problems import Problem
from support.watching import Watch

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

# Its rows come in three chunks, of which one has the first and the last, ragged one.
MASK = torch.eye(7, dtype=torch.bool)
MASK[0] = MASK[6] = MASK[3, 1:4] = True
MASK[4] = False
LAYOUT = ps.Layout.from_dense_mask(MASK, 2)
LISTS = torch.tensor([[0, 3], [1, 1], [-1, 2], [3, 0]]).expand(1, 1, 4, 2)
KEPT = torch.arange(7)[None] != 2


@pytest.fixture(autouse=True)
def _in_small_chunks(set_chunk_elements):
    set_chunk_elements(attention=400)
    with ps.use_backend("portable"):
        yield


@pytest.mark.parametrize("check", properties.ALL[3:])
def test_random_problems(check, set_chunk_elements):
    for seed in range(10):
        print("seed", seed)
        set_chunk_elements(attention=2 ** (15 + seed % 4))
        set_chunk_elements(topk=2 ** (7 + seed % 4))
        check(Problem(targets.load("portable"), seed))


def attend(attention, mask, selects):
    def call(x):
        options = {"select": ps.Selection(LISTS, 2) if selects else None, "key_mask": KEPT}
        options.update(scale=x[0, 0, 0, 0], relative_bias=x[0, :, :3, 0], sinks=x[0, :, 1, 1])
        options.update(bias=x[..., :1] * x[..., 1:].mT, softcap=3, return_lse=True)
        return dense.joined(attention(x, x[:, :1].cos(), x[:, 1:], mask, **options))

    return call


def loss(f):
    return lambda x: f(x).sin().sum()


def gradient(f, x, upstream=None, **options):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, upstream, **options)[0]


def derived(f):
    return lambda x: gradient(loss(f), x, create_graph=True)


def of_batched_gradients(f):
    upstream = torch.arange(84.0).double().view(2, 1, 2, 7, 3).cos()
    return lambda x: gradient(f, x, upstream, is_grads_batched=True, create_graph=True)


def forward_mode(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def with_hooks(f, x):
    with torch.autograd.graph.save_on_cpu():
        return gradient(loss(f), x)


TRANSFORMS = {
    "third derivative": lambda f, x: gradient(loss(derived(derived(f))), x),
    "batched gradients": lambda f, x: gradient(loss(of_batched_gradients(f)), x),
    "forward mode": forward_mode,
    "hooks": with_hooks,
    "checkpoint": lambda f, x: gradient(loss(lambda x: checkpoint(f, x, use_reentrant=False)), x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(loss(f)))(torch.stack([x, -x])),
    "autograd of vmap": lambda f, x: gradient(loss(torch.vmap(f)), torch.stack([x, -x])),
    "jacrev of grad": lambda f, x: torch.func.jacrev(torch.func.grad(loss(f)))(x),
    "hessian": lambda f, x: torch.func.hessian(loss(f))(x),
    "jacfwd twice": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(loss(f)))(x),
}


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_equals_that_of_dense_attention(transform, selects):
    x = torch.randn(1, 2, 7, 2, dtype=torch.float64)
    ours, expected = attend(ps.attention, LAYOUT, selects), attend(dense.attention, MASK, selects)
    dense.assert_close(transform(ours, x), transform(expected, x), slack=10)


@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(-x), lambda f, x: functionalize(f)])
def test_a_tracer_follows_the_chunks(trace):
    x = torch.randn(1, 2, 7, 2, dtype=torch.float64)
    found = trace(lambda x: ps.attention(x, x, x, LAYOUT), x)(x)
    dense.assert_close(found, dense.attention(x, x, x, MASK))


@pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")
def test_an_export_with_a_selection_and_a_dynamic_batch(set_chunk_elements):
    class Model(torch.nn.Module):
        def forward(self, x, indices, key_mask, attention=ps.attention, mask=LAYOUT):
            options = {"select": ps.Selection(indices, 2), "key_mask": key_mask, "softcap": 3}
            options.update(relative_bias=table, bias=x[..., :1], return_lse=True)
            return attention(x, shared, shared, mask, **options)

    def inputs(batch):
        indices = torch.randint(-1, 4, (batch, 4, 4, 2))
        return torch.randn(batch, 4, 7, 2), indices, torch.rand(batch, 7) < 0.8

    set_chunk_elements(attention=2400)
    table, shared, batch = torch.randn(4, 5), torch.randn(1, 2, 7, 2), torch.export.Dim("batch")
    program = torch.export.export(Model(), inputs(2), dynamic_shapes=[{0: batch}] * 3, strict=False)
    assert str(program.graph).count("aten.exp.") == 2  # one for each chunk
    for given in inputs(1), inputs(3):
        expected = Model()(*given, dense.attention, MASK)
        torch.testing.assert_close(program.module()(*given), expected, check_dtype=False)


def test_which_transforms_follow_a_function():
    def ask(x):
        answers.append(tracing.follow_functions())
        return x.sum()

    x, answers, is_recent = torch.ones(2), [], versions.TORCH_VERSION >= (2, 4)
    for call in (ask, torch.vmap(ask), functionalize(torch.vmap(ask)), torch.func.jacfwd(ask)):
        call(x)
    assert answers == [True, is_recent, False, False]


def test_vmap_over_the_lists_and_the_key_mask_alone():
    def call(lists, key_mask):
        return ps.attention(x, x, x, LAYOUT, key_mask=key_mask, select=ps.Selection(lists, 2))

    x, lists, masks = torch.randn(1, 2, 7, 2), [LISTS, LISTS.flip(2)], [KEPT, KEPT.flip(1)]
    found = torch.vmap(call)(torch.stack(lists), torch.stack(masks))
    torch.testing.assert_close(found, torch.stack(list(map(call, lists, masks))))


def test_a_second_derivative_of_the_values_alone():
    def second(attention, mask):
        return gradient(loss(derived(lambda v: attention(x, x, v, mask))), x)

    x = torch.randn(1, 2, 7, 2, dtype=torch.float64)
    dense.assert_close(second(ps.attention, LAYOUT), second(dense.attention, MASK))


@pytest.mark.parametrize("selects", [False, True])
def test_dropout_keeps_the_mask_of_the_cpu_kernels_eager_or_compiled(selects):
    def call(x):
        select = ps.Selection(LISTS, 2) if selects else None
        return ps.attention(x, x, x, LAYOUT, dropout_p=0.5, select=select)

    x, results, runs = torch.randn(2, 2, 7, 2, requires_grad=True), [], [call, call]
    if versions.HAS_OPERATORS and selects:
        runs.append(torch.compile(call, backend="eager", fullgraph=True))
    for backend, run in zip(["cpu", "portable", "portable"], runs):
        torch.manual_seed(3)
        with ps.use_backend(backend):
            out = run(x)
        results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


@pytest.mark.parametrize("elements", [2**12, 2**27])
def test_a_key_s_many_gradients_are_summed_in_float32(elements, set_chunk_elements):
    set_chunk_elements(attention=elements)
    q, v = torch.zeros(1, 1, 600, 1).bfloat16(), torch.ones(1, 1, 1, 1).bfloat16()
    layout = ps.Layout.from_pattern(P.full(), (600, 1), 1)
    assert gradient(lambda x: ps.attention(q, v, x, layout).sum(), v) == 600


def test_a_backward_pass_under_autocast_keeps_its_accuracy():
    x = torch.randn(2, 2, 20, 8).bfloat16().float()
    expected = gradient(lambda x: ps.attention(x, x, x, P.causal()).square().sum(), x.double())
    with torch.autocast("cpu"):
        found = gradient(lambda x: ps.attention(x, x, x, P.causal()).float().square().sum(), x)
    assert (found - expected).abs().max() < 2**-7 * expected.abs().max()


def test_a_shared_key_of_nan_reaches_only_the_batch_elements_that_attend_to_it(set_chunk_elements):
    set_chunk_elements(attention=2**27)
    q, (k, v) = torch.randn(3, 2, 1, 4, requires_grad=True), torch.randn(2, 1, 1, 9, 4)
    k[:, :, 0], v[:, :, 1], v[:, :, 2] = torch.nan, torch.nan, torch.nan
    key_mask = torch.arange(9) >= torch.tensor([[2], [3], [5]])
    out = ps.attention(q, k, v, P.full(), key_mask=key_mask, softcap=5)
    expected = dense.attention(q, k, v, torch.tensor(True), key_mask, softcap=5)
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1:], expected[1:])
    torch.testing.assert_close(
        *(torch.autograd.grad(x[1:].sum(), q)[0][1:] for x in (out, expected))
    )


@pytest.mark.parametrize("uneven", ["rows", "heads"])
def test_a_few_long_lists_do_not_pad_all_the_others(uneven, set_chunk_elements):
    def written(mask):
        with Watch() as watch:
            ps.attention(x, x, x, mask)
        return watch.written

    set_chunk_elements(attention=2**27)
    x, window = torch.empty(1, 16, 4096, 8, device="meta"), P.sliding_window(256)
    mask = window | P.global_tokens(1) if uneven == "rows" else [P.causal()] + [window] * 15
    assert written(mask) < 2 * written(window)


def test_padding_brings_no_nan_into_a_short_or_an_empty_row(set_chunk_elements):
    set_chunk_elements(attention=2**27)
    layout = ps.Layout.from_block_mask([[1, 1, 1], [0, 0, 0], [0, 1, 0]], 2)
    q, k = torch.randn(1, 1, 6, 2, requires_grad=True), torch.full((1, 1, 6, 2), torch.nan)
    k[:, :, 2:4] = 1
    out = ps.attention(q, k, k, layout)[0, 0, 2:]
    torch.testing.assert_close(out, torch.tensor([0.0, 0, 1, 1])[:, None].expand(4, 2))
    assert torch.autograd.grad(out.sum(), q)[0][0, 0, 2:].isfinite().all()
