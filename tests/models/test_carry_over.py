"""A conversion keeps what a user has attached to a layer, or raises."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import popsparse_py as ps


def dense():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))


def sparse():
    model = dense()
    ps.sparsify(model, 4, 0.5)
    return model


def int8():
    model = sparse()
    ps.quantize(model)
    return model


def sparsify(model):
    assert ps.sparsify(model, 4, 0.5).converted == ["0", "1"]


def loading(build):
    return lambda model: ps.load_sparse(model, build().state_dict())


# How to build a model, and how to convert it.
TO_FLOATS = {
    "densify": (sparse, ps.densify),
    "densify int8": (int8, ps.densify),
    "load float": (dense, loading(sparse)),
    "load float into int8": (int8, loading(sparse)),
}
FORCED = {**TO_FLOATS, "load int8": (sparse, loading(int8))}  # these cannot skip a layer
ALL = {**FORCED, "sparsify": (dense, sparsify), "quantize": (sparse, ps.quantize)}


def over(conversions):
    return pytest.mark.parametrize("build, convert", conversions.values(), ids=conversions)


@over(FORCED)
def test_forward_hooks_carry_over_and_their_handles_still_work(build, convert):
    model, x = build(), torch.randn(3, 16)
    handles = [
        model[0].register_forward_pre_hook(lambda _, args: 2 * args[0]),
        model[0].register_forward_pre_hook(lambda _, a, k: ((a[0] + 1,), k), with_kwargs=True),
        model[0].register_forward_hook(lambda _, __, out: -out),
        model[0].register_forward_hook(lambda _, __, ___, out: out + 3, with_kwargs=True),
    ]
    old = model[0]
    convert(model)
    assert model[0] is not old
    assert torch.equal(model[0](x), 3 - model[0].forward(2 * x + 1))
    for handle in handles:
        handle.remove()
    assert torch.equal(model[0](x), model[0].forward(x))


@over(TO_FLOATS)
def test_backward_hooks_carry_over(build, convert):
    model, calls = build(), []
    model[1].register_full_backward_pre_hook(lambda layer, _: calls.append(layer))
    model[1].register_full_backward_hook(lambda layer, _, __: calls.append(layer))
    convert(model)(torch.randn(3, 16)).sum().backward()
    assert calls == [model[1], model[1]]


@pytest.mark.parametrize("name", ["densify", "load float"])
def test_a_weight_s_gradient_hook_carries_over(name):
    build, convert = TO_FLOATS[name]
    model = build()
    model[1].weight.register_hook(torch.ones_like)
    convert(model)(torch.randn(3, 16)).sum().backward()
    assert model[1].weight.grad.eq(1).all()


def test_sparsify_skips_a_layer_whose_weight_has_a_gradient_hook():
    model = dense()
    model[0].weight.register_hook(lambda grad: grad * torch.eye(16))
    assert ps.sparsify(model, 4, 0.5)["0"].reason == "it has hooks"


@over(ALL)
def test_state_dict_hooks_carry_over(build, convert):
    model, calls = build(), []
    model[0].register_state_dict_pre_hook(lambda layer, *_: calls.append(layer))
    model[0]._register_load_state_dict_pre_hook(lambda layer, *_: calls.append(layer), True)
    convert(model)
    calls.clear()
    model.load_state_dict(model.state_dict())
    assert calls == [model[0], model[0]]


@over(ALL)
def test_custom_members_modes_and_frozen_weights_carry_over(build, convert):
    model = build()
    old = model[0].eval().requires_grad_(False)
    old.tag, old.weight.no_decay = "first", True
    old.gate, old.child = nn.Parameter(torch.ones(2)), nn.LayerNorm(2).eval()
    old.register_buffer("count", torch.tensor(3))
    old.register_buffer("cache", torch.tensor(4), persistent=False)
    convert(model)
    new = model[0]
    assert new is not old and new.tag == "first" and new.weight.no_decay
    assert all(getattr(new, x) is getattr(old, x) for x in ("gate", "child", "count", "cache"))
    assert {"gate", "child.weight", "count"} < set(new.state_dict())
    assert "cache" not in new.state_dict()
    assert not new.training and model[1].training
    assert not new.weight.requires_grad and not new.bias.requires_grad


def test_densify_does_not_tie_layers_whose_scales_differ():
    model = nn.Sequential(int8()[0])
    model.append(copy.deepcopy(model[0]))
    model[1].weight = model[0].weight
    model[1].scale.data *= 2
    ps.densify(model)
    assert torch.equal(model[1].weight, 2 * model[0].weight)


@pytest.mark.parametrize("bias", [False, True])
def test_densify_keeps_an_int8_layer_s_dtype_among_float32_layers(bias):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16, bias).bfloat16())
    model.requires_grad_(not bias)
    ps.sparsify(model, 4, 0.5, "1")
    ps.quantize(model)
    assert ps.densify(model)[1].weight.dtype is torch.bfloat16


def test_a_round_trip_leaves_nothing_behind():
    model, fresh = ps.densify(int8()), dense()
    assert vars(model[0]).keys() == vars(fresh[0]).keys() and not vars(model[0].weight)


def test_a_lone_layer_keeps_its_hooks():
    layer, x = sparse()[0], torch.randn(3, 16)
    layer.register_forward_hook(lambda _, __, out: -out)
    layer.tag = "lone"
    ps.load_sparse(layer, int8()[0].state_dict())
    assert layer.weight.dtype is torch.int8 and layer.tag == "lone"
    assert torch.equal(layer(x), -layer.forward(x))


def test_an_attribute_that_the_new_layer_needs_is_refused():
    model = sparse()
    model[1].scale, layers = 2.0, list(model)
    with pytest.raises(ValueError, match=r"layer '1'.*attribute 'scale'"):
        ps.quantize(model)
    assert list(model) == layers


def test_densify_applies_a_mask_and_keeps_the_hooks_beside_it():
    model, x = sparse(), torch.randn(3, 16)
    for name in "weight", "bias":
        prune.l1_unstructured(model[0], name, 0.5)
    handle = model[0].register_forward_pre_hook(lambda _, args: -args[0])
    expected = model(x)
    torch.testing.assert_close(ps.densify(model)(x), expected)
    assert list(model[0].state_dict()) == ["weight", "bias"]
    handle.remove()
    torch.testing.assert_close(model(-x), expected)


@pytest.mark.parametrize(
    "attach, reason",
    [
        (lambda x: parametrize.register_parametrization(x, "weight", nn.Tanh()), "parametrization"),
        (nn.utils.spectral_norm, "parametrization"),
        (lambda x: setattr(x, "forward", torch.neg), "forward of its own"),
    ],
)
@over({name: TO_FLOATS[name] for name in ("densify", "load float")})
def test_what_cannot_carry_over_is_refused(build, convert, attach, reason):
    model = build()
    attach(model[1])
    layers = list(model)
    with pytest.raises((TypeError, ValueError), match=f"layer '1'.*{reason}"):
        convert(model)
    assert list(model) == layers


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(3, 16)).sum().backward()
    optimizer.step()


@over(
    {
        **TO_FLOATS,
        "sparsify": (dense, sparsify),
        "three in a row": (dense, lambda x: (sparsify(x), ps.quantize(x), ps.densify(x))),
    }
)
def test_an_optimizer_from_before_a_conversion_raises(build, convert):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    convert(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"optimizer was made before layer '\d' was converted"):
        step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), before)

    optimizer.add_param_group({"params": [layer.weight for layer in model]})
    step(model, optimizer)
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_an_optimizer_that_has_already_stepped_raises_too():
    model = dense()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    sparsify(model)
    model(torch.randn(3, 16)).sum().backward()
    with pytest.raises(RuntimeError, match="optimizer was made before"):
        optimizer.step()


def test_an_earlier_optimizer_raises_in_a_step_with_a_closure():
    model = dense()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sparsify(model)
    with pytest.raises(RuntimeError, match="optimizer was made before"):
        optimizer.step(lambda: model(torch.randn(3, 16)).sum().backward())


def test_an_earlier_optimizer_trains_what_was_not_converted():
    model = dense()
    teacher, optimizer = nn.Sequential(*model), torch.optim.SGD(model.parameters(), 0.1)
    ps.sparsify(model, 4, 0.5, "0")
    model[0].requires_grad_(False)
    before = [layer.weight.clone() for layer in teacher]
    step(model, optimizer)  # the new weight is frozen
    assert not torch.equal(model[1].weight, before[1])

    model[0].requires_grad_()(torch.randn(16)).sum().backward()
    step(teacher, optimizer)  # the old layer lives on in another model
    assert not torch.equal(teacher[0].weight, before[0])


def test_a_replaced_weight_is_freed():
    model = dense()
    weight = weakref.ref(model[0].weight)
    sparsify(model)
    gc.collect()
    assert weight() is None
