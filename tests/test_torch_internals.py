"""Each private torch name in `_compat` still means what we take it to mean."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import popsparse_py as ps
from popsparse_py._compat import (
    autocast,
    autograd,
    dynamo,
    modules,
    tracing,
    versions,
)
from popsparse_py.pruning._ranks import end_group

needs_operators = pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")


def answer(question, watcher):
    """What `question(x)` gives inside a function that `watcher` runs."""
    answers = []

    def function(x):
        answers.append(question(x))
        return x.sum()

    watcher(function, torch.ones(2, 3))
    return answers[0]


def forward_mode(function, x):
    with forward_ad.dual_level():
        function(x)


WATCHERS = {
    "nobody": lambda f, x: f(x),
    "forward mode": forward_mode,
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "make_fx": lambda f, x: make_fx(f)(x),
    "fake make_fx": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
}


@pytest.mark.parametrize("name", WATCHERS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_and_tracers_are_detected(name):
    def question(_):
        return tracing.under_transform(), tracing.is_recorded(), tracing.is_compiling()

    expected = name in ("forward mode", "grad", "vmap"), "fx" in name or name == "jit", False
    assert answer(question, WATCHERS[name]) == expected


def test_the_compiler_is_told_from_an_export_and_from_what_it_leaves_out():
    def flags():
        return 1 * tracing.is_compiling() + 2 * tracing.is_exporting()

    class Flags(nn.Module):
        def forward(self, x):
            return x + flags()

    left_out = tracing.dynamo_disable(flags)
    zero = torch.zeros(())
    assert torch.compile(Flags(), backend="eager")(zero) == 1
    assert torch.compile(lambda x: x + left_out(), backend="eager")(zero) == 0
    assert torch.compile(lambda x: x + tracing.uncompiled(flags)(), backend="eager")(zero) == 0
    if versions.TORCH_VERSION >= (2, 7):
        assert torch.export.export(Flags(), (zero,), strict=True).module()(zero) == 3


@pytest.mark.parametrize("name", ["nobody", "grad", "vmap", "make_fx"])
def test_values_can_be_read_under_a_transform(name):
    def question(x):
        values = tracing.values_of(x)
        with tracing.disable_tracing_modes():
            return (values + 1).numpy().tolist()

    assert answer(question, WATCHERS[name]) == [[2, 2, 2]] * 2


def test_fake_and_meta_tensors_have_no_values():
    assert answer(tracing.values_of, WATCHERS["fake make_fx"]) is None
    assert tracing.values_of(torch.ones(1, device="meta")) is None


def test_an_assertion_in_a_graph():
    tracing.assert_in_graph(torch.tensor(True), "fault")
    with pytest.raises(RuntimeError):
        tracing.assert_in_graph(torch.tensor(False), "fault")


def test_autocast():
    x = torch.ones(1)
    assert not autocast.is_on_anywhere()
    with torch.autocast("cpu", torch.bfloat16):
        assert autocast.is_on_anywhere()
        assert [y.dtype for y in autocast.cast(x, x.double())] == [torch.bfloat16, torch.float64]
        with autocast.off(x):
            assert (x[None] @ x[None]).dtype == torch.float32


def test_gradients_with_no_memory_of_their_own():
    x, seen = torch.ones(3, requires_grad=True), []
    y = x * 1
    y.register_hook(lambda grad: seen.append(autograd.is_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(3), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(3))
    assert seen == [True, False]
    zeros = autograd.materialized(torch._efficientzerotensor(3))
    assert zeros.data_ptr() and zeros.tolist() == [0, 0, 0]
    assert autograd.materialized(torch._neg_view(torch.ones(1))).numpy().tolist() == [-1]


def test_an_expanded_tensor_is_bypassed_only_if_nothing_would_notice():
    base = torch.ones(2**12, requires_grad=True)
    plain, hooked = base.expand(2**12, -1), base.expand(2**12, -1)
    hooked.register_hook(lambda grad: grad)
    assert autograd.unexpanded(plain).shape == (1, 2**12)
    assert autograd.unexpanded(hooked) is hooked


def test_earlier_graphs_fail_and_later_ones_do_not():
    leaf = torch.ones(2, requires_grad=True)
    earlier = leaf.sum()
    autograd.fail_earlier_graphs(leaf, "too late")
    with torch.no_grad():
        leaf.set_(torch.ones(3))
    leaf.sum().backward()
    with pytest.raises(RuntimeError, match="too late"):
        earlier.backward()


def test_members_of_tensors():
    x = torch.ones(2)
    before = tracing.write_count(x)
    assert tracing.write_count(x.add_(1)) == before + 1


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_the_hooks_of_a_module(kind):
    module = nn.utils.spectral_norm(nn.Linear(2, 2))
    assert modules.has_norm_hook(module) and not modules.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert modules.has_hooks(module)


def test_a_copy_of_a_state_dict_keeps_the_versions_of_its_modules():
    state = modules.copy_of_state_dict(nn.BatchNorm1d(2).state_dict())
    del state["num_batches_tracked"]  # which torch excuses only in an unversioned state
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        nn.BatchNorm1d(2).load_state_dict(state)


@needs_operators
def test_the_name_of_a_module_s_compiled_call():
    module = nn.Identity()
    module.compile()
    assert callable(vars(module)[modules.COMPILED_CALL])


def test_what_distributed_data_parallel_ignores(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    parallel, model = nn.parallel.DistributedDataParallel, nn.Linear(2, 2)
    parallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert model.bias._ddp_ignored and not hasattr(model.weight, "_ddp_ignored")
    layer = ps.nn.BlockSparseLinear(4, 4, ps.Layout.from_block_mask([[1]], 4))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert parallel(nn.Sequential(copy.copy(layer))).modules_buffers == []
    finally:
        end_group()


@needs_operators
def test_the_compiler_s_method_is_still_there_to_wrap():
    torch.compile(torch.sin, backend="eager")
    assert dynamo.calls_operator_methods()


@pytest.mark.skipif(versions.TORCH_VERSION < (2, 13), reason="older ones may break the graph")
def test_the_compiler_shows_a_closure_that_it_has_traced():
    def function(x):
        doubled = 2 * x
        return dynamo.captured(lambda: doubled, "doubled")

    x = torch.ones(2)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


@needs_operators
def test_the_mark_of_a_function_whose_result_is_constant():
    ours, torchs = (
        tracing.assume_constant_result(lambda: 1),
        torch.compiler.assume_constant_result(lambda: 1),
    )
    assert vars(ours) == vars(torchs) != {}
