import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

pytestmark = pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
needs_export = pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")

RULE = ps.TopK(16, block=(1, 4), local=3, first=1)


def with_gradient(function, x, *rest):
    out = function(x, *rest)
    return out, torch.autograd.grad(out.square().sum(), x)


@pytest.mark.parametrize("backend, compiler", [("cpu", "inductor"), ("portable", "aot_eager")])
def test_new_indices_compile_nothing_and_new_lengths_once(backend, compiler):
    def attend(x, given):
        inside = ps.TopK(16, block=(2, 2), local=2, first=0, score="bound", shared=True)
        x = ps.attention(x, x, x, P.causal(), select=given)
        x = ps.attention(x, x, x, P.causal(), select=ps.Selection(given.indices - 1, given.block))
        return ps.attention(x, x, x, P.causal() & P.documents([9, 99]), select=inside)

    counter = CompileCounterWithBackend(compiler)
    fast = torch.compile(attend, fullgraph=True, backend=counter)
    for length, graphs in [(30, 1), (30, 1), (41, 2), (52, 2)]:
        x = torch.randn(1, 2, length, 4, requires_grad=True)
        given = ps.Selection(torch.randint(-1, 9, (1, 2, length, 3)), (1, 4))
        with ps.use_backend(backend):
            torch.testing.assert_close(
                with_gradient(fast, x, given), with_gradient(attend, x, given)
            )
        assert counter.frame_count == graphs


def test_decoding_with_summaries():
    def step(q, k, summaries):
        summaries = RULE.summarise(k, previous=summaries)
        position = k.shape[2] - 1
        select = RULE.choose(q, k, P.causal(), q_offset=position, summaries=summaries)
        return ps.attention(q, k, k, P.causal(), q_offset=position, select=select), summaries

    fast, x = torch.compile(step, fullgraph=True, backend="aot_eager"), torch.randn(1, 2, 44, 4)
    whole, summaries = ps.attention(x, x, x, P.causal(), select=RULE), RULE.summarise(x[:, :, :30])
    for t in range(30, 44):
        out, summaries = fast(x[:, :, t : t + 1], x[:, :, : t + 1], summaries)
        torch.testing.assert_close(out, whole[:, :, t : t + 1])


def test_compiled_code_refuses_stale_pooled_keys_and_bad_beams():
    def step(k, summaries, beams):
        return RULE.summarise(k, previous=summaries.reorder(beams))

    fast, k = torch.compile(step, fullgraph=True, backend="aot_eager"), torch.randn(2, 2, 30, 4)
    summaries = RULE.summarise(k[:, :, :20])
    assert fast(k.flip(0), summaries, torch.tensor([1, 0])).length == 30
    with pytest.raises(ValueError, match="pooled keys are stale"):
        fast(k, summaries, torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="samples must be indices into the batch"):
        fast(k, summaries, torch.tensor([0, -1]))


@pytest.mark.parametrize("padded", [False, True])
def test_decoding_compiles_three_times_whatever_the_prompt(padded):
    def step(q, k, key_mask, summaries, position):
        summaries = RULE.summarise(k, key_mask, summaries)
        options = {"key_mask": key_mask, "q_offset": position}
        select = RULE.choose(q, k, P.causal(), summaries=summaries, **options)
        return ps.attention(q, k, k, P.causal(), select=select, **options), summaries

    def mask(length):
        return torch.arange(length)[None] >= 1 if padded else None

    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(1, 2, 50, 4)
    fast = torch.compile(step, fullgraph=True, backend=counter)
    whole = ps.attention(x, x, x, P.causal(), key_mask=mask(50), select=RULE)
    for prompt in (30, 5, 16):
        summaries = RULE.summarise(x[:, :, :prompt], mask(prompt))
        for t in range(prompt, prompt + 14):
            q, k = x[:, :, t : t + 1].clone(), x[:, :, : t + 1].clone()
            out, summaries = fast(q, k, mask(t + 1), summaries, t)
            torch.testing.assert_close(out, whole[:, :, t : t + 1])
    # Older versions guard on `sym_min`, so also on whether the cache is shorter than the budget.
    assert counter.frame_count <= 3 + (versions.TORCH_VERSION < (2, 10))


@needs_export
@pytest.mark.parametrize("strict", [False, True])
def test_a_rule_beside_documents_is_exported(strict):
    mask = P.sliding_window(22) & P.documents([9, 41])
    layer, (x, y) = ps.nn.BlockSparseAttention(8, 2, mask, select=RULE), torch.randn(2, 2, 50, 8)
    program = torch.export.export(layer, (x,), strict=strict)
    torch.testing.assert_close(program.module()(y), layer(y))


@needs_export
@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_with_a_selector_is_exported_with_a_dynamic_batch(strict):
    layer, (x, y) = (
        ps.nn.BlockSparseAttention(8, 2, P.causal(), select=RULE),
        torch.randn(2, 2, 30, 8),
    )
    batch, y = {0: torch.export.Dim("batch")}, y.repeat(2, 1, 1)[:3]
    program = torch.export.export(layer, (x,), dynamic_shapes=[batch], strict=strict)
    torch.testing.assert_close(program.module()(y), layer(y))


@needs_export
def test_an_export_that_loses_its_assertions_gives_nan_for_an_additive_key_mask():
    class Masked(torch.nn.Module):
        def forward(self, x, key_mask):
            return ps.attention(x, x, x, P.causal(), key_mask=key_mask)

    x, kept = torch.randn(2, 1, 9, 4), (torch.arange(9) < torch.tensor([[9], [5]])).long()
    module = torch.export.export(Masked(), (x, kept)).module()
    for node in list(module.graph.nodes):  # as ONNX's exporter does
        if "assert_async" in str(node.target):
            module.graph.erase_node(node)
    module.recompile()
    torch.testing.assert_close(module(x, kept), Masked()(x, kept))
    assert module(x, (kept - 1) * 10000).isnan().all()


def test_the_operators_keep_their_contract():
    ops, q, k = torch.ops.popsparse_py, torch.randn(2, 4, 9, 4), torch.randn(1, 2, 14, 4)
    key_mask, layout = torch.rand(2, 14) < 0.8, ps.Layout.from_pattern(P.full(), (9, 14), 4)
    for backend in ("cpu", "portable"):
        earlier = ps.TopK(99, 4, 1, 1, "bound").summarise(k[:, :, :13])._parts
        for previous in ([], list(earlier[:3])):
            torch.library.opcheck(ops.summarise.default, (k, key_mask, 4, True, backend, previous))
        masks, offsets, borders = (key_mask, None, None), (0, 0, None, None), ([0, 5, 14], [])
        records = *masks, *offsets, *borders, *ps.TopK(99, 4, 1, 1)._config()
        torch.library.opcheck(ops.choose.default, (layout._handle, backend, q, k, [], *records))
