"""`quantize`, and the arithmetic of its layers."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import popsparse_py as ps
from popsparse_py._compat import versions

from support.dense import rotated

Int8 = ps.nn.QuantizedBlockSparseLinear
FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
NO_GRADIENT = "int8 layer is for inference"


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with ps.use_backend(request.param):
        yield


def float_layer(block=4, shape=(10, 18), bias=True):
    """Ragged, with partial blocks."""
    layout = ps.Layout.from_dense_mask(torch.rand(shape) < 0.3, block)
    return ps.nn.BlockSparseLinear(shape[1], shape[0], layout, bias)


def int8_layer(*arguments, **options):
    layer = float_layer(*arguments, **options)
    ps.quantize(layer)
    return layer


def mlp():
    model = nn.Sequential(nn.Linear(18, 32), nn.ReLU(inplace=True), nn.Linear(32, 10))
    ps.sparsify(model, 4, 0.5)
    return model


def rotation_size(layer):
    mask, size = (
        layer.layout.to_dense_mask(),
        np.gcd(64, np.gcd(layer.layout.block[1], layer.in_features)),
    )
    while (mask.unflatten(1, (-1, size)).diff() != 0).any():
        size //= 2
    return size if layer.get_buffer("layout")[0] == -2 else 1


def reference(layer, x):
    """The manual's formula, in NumPy, on the dense matrix."""
    integers = layer.weight.clone()  # which no longer knows of the rotation
    matrix = ps.BlockSparseTensor(integers, layer.layout).to_dense().numpy().astype(np.int64)
    rows = rotated(x.float().numpy(), rotation_size(layer))
    peaks = np.abs(rows).max(-1, keepdims=True, initial=0)
    s = np.maximum(peaks / np.float32(127), np.finfo(np.float32).tiny)
    sums = np.rint(rows * (np.float32(1) / s)).astype(np.int64) @ matrix.T
    out = sums.astype(np.float32) * layer.scale.detach().numpy() * s
    if layer.bias is not None:
        out = out + layer.bias.detach().float().numpy()
    return torch.from_numpy(out).to(x.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# Arithmetic


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("block", [1, 4, 16, (3, 5), (32, 4), (1, 64)])
def test_the_result_is_the_formula_to_the_bit(backend, block, dtype, set_chunk_elements):
    set_chunk_elements(products=2**13)
    layer = int8_layer(block, (37, 70), bias=block != 4).to(dtype)
    x = (torch.randn(70, 9) * torch.logspace(-3, 2, 9)).to(dtype).mT
    x[1], x[2, 5] = 0, 1e4
    assert_same(layer(x), reference(layer, x))


@pytest.mark.parametrize("shape", [(18,), (0, 18), (2, 0, 18), (1, 3, 18), (2, 1, 3, 18)])
def test_any_leading_dimensions(backend, shape):
    layer, x = int8_layer(), torch.randn(shape)
    assert_same(layer(x), reference(layer, x))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same(layer(x), reference(layer, x))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (8, 8)])
def test_a_layer_with_no_blocks_gives_its_bias(backend, shape):
    layout = ps.Layout.from_dense_mask(torch.zeros(shape, dtype=torch.bool), 4)
    layer = ps.nn.BlockSparseLinear(shape[1], shape[0], layout)
    nn.init.normal_(layer.bias)
    ps.quantize(layer)
    assert_same(layer(torch.randn(3, shape[1])), layer.bias.expand(3, -1))


@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e37])
def test_inputs_at_the_ends_of_float32(backend, size):
    layer, x = int8_layer(bias=False), torch.randn(3, 18) * size
    assert_same(layer(x), reference(layer, x))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e300])
def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others(backend, bad):
    layer = ps.nn.BlockSparseLinear(8, 8, ps.Layout.from_block_mask([[1, 0], [0, 0]], 4))
    ps.quantize(layer)
    x = torch.randn(3, 8, dtype=torch.float64)
    x[1, 7] = bad  # which no block reads
    out = layer(x)
    assert out[1].isnan().all()
    assert_same(out[::2], reference(layer, x[::2]))


@pytest.mark.parametrize("width", [1024, 4096])
def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(backend, width):
    def row(blocks):
        layout = ps.Layout.from_block_mask([[1] * blocks], (1, width))
        return ps.nn.BlockSparseLinear(blocks * width, 1, layout, bias=False)

    layer, x = Int8(2**17, 1, row(2**17 // width).layout, False), torch.full((2, 2**17), 127.0)
    layer.weight.fill_(127)
    x[1, 2**16 :], x[1, 0] = -127, 126  # all but one step cancels
    assert layer(x).tolist() == [[127 * 127 * 2**17], [-127]]
    model = nn.Sequential(float_layer(), row(2**17 // width + 1))
    with pytest.raises(ValueError, match=r"layer '1' stores .* at most 131,072"):
        ps.quantize(model)
    assert type(model[0]) is ps.nn.BlockSparseLinear
    with pytest.raises(ValueError, match="at most 131,072"):
        Int8(model[1].in_features, 1, model[1].layout)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_weight_is_within_half_a_step_of_its_own_output(dtype):
    layer = float_layer().to(dtype)
    matrix = layer.to_dense().weight.detach() * torch.logspace(-2, 3, 10).to(dtype)[:, None]
    matrix[3] = 0
    kept = ps.BlockSparseTensor.from_dense(torch.ones(10, 18), layer.layout).values == 1
    blocks = ps.BlockSparseTensor.from_dense(matrix, layer.layout).values
    layer.weight.data = blocks.masked_fill(~kept, float("nan"))
    ps.quantize(layer)
    integers = ps.BlockSparseTensor(layer.weight, layer.layout).to_dense().double()
    scale = layer.scale.double()[:, None]
    assert integers.abs().amax(1).tolist() == [127] * 3 + [0] + [127] * 6
    assert ((integers * scale - matrix.double()).abs() <= 0.5001 * scale).all()
    assert not layer.weight[~kept].any()


def test_bad_calls(backend):
    layer = int8_layer()
    for x in torch.randn(3, 17), torch.tensor(1.0):
        with pytest.raises(ValueError, match=r"input must be \[\.\.\., 18\]"):
            layer(x)
    for x in torch.ones(3, 18, dtype=torch.int8), [1.0] * 18:
        with pytest.raises(TypeError, match="input must be"):
            layer(x)
    for name, wrong in ("weight", layer.weight.float()), ("scale", layer.scale[:1]):
        with pytest.raises((TypeError, ValueError), match=name):
            torch.func.functional_call(layer, {name: wrong}, torch.randn(3, 18))


# Converting


def test_quantize_converts_sparse_layers_alone_and_reports():
    model, x = mlp().append(nn.Linear(10, 4)).eval(), torch.randn(5, 18)
    before, last, bias = model(x), model[3], model[0].bias
    report = ps.quantize(model)
    assert report.converted == list(report) == ["0", "2"] and "2 of 2" in repr(report)
    assert type(model[0]) is Int8 and model[3] is last and model[0].bias is bias
    assert not model[0].training and "density=" in repr(model[0])
    state = [value for key, value in model[0].state_dict().items() if key != "bias"]
    assert report["0"].bytes_after == sum(x.numel() * x.element_size() for x in state)
    assert 0 < (model(x) - before).norm() < 0.02 * before.norm()


def test_a_second_call_changes_nothing():
    model = mlp()
    assert ps.quantize(model, include="2").converted == ["2"]
    layer = model[2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ps.quantize(model).converted == ["0"]
        assert ps.quantize(model)["2"].reason == "it is already int8"
    assert model[2] is layer
    assert ps.sparsify(model, 4, 0.5)["2"].reason == "it is already block-sparse"


def test_a_dense_model_gets_a_warning():
    with pytest.warns(UserWarning, match="call sparsify first"):
        assert not ps.quantize(nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(TypeError, match="model must be"):
        ps.quantize({})


@pytest.mark.parametrize("spoil", ["nan", "inf", "1e300", "meta"])
def test_a_bad_weight_is_refused_before_anything_changes(spoil):
    model = mlp().double()
    if spoil == "meta":
        model[2].to("meta")
    else:
        model[2].weight.data[0, 0, 0] = float(spoil)
    layers = list(model)
    with pytest.raises(ValueError, match="weight of layer '2' must"):
        ps.quantize(model)
    assert list(model) == layers


def test_shared_layers_and_tied_weights_stay_so():
    first = float_layer()
    tied = ps.nn.BlockSparseLinear(18, 10, first.layout)
    tied.weight = first.weight
    model = nn.ModuleList([first, first, tied])
    ps.quantize(model)
    assert model[0] is model[1] and type(model[2]) is Int8
    assert model[0].weight is model[2].weight and model[0].scale is model[2].scale
    ps.densify(model)
    assert model[0] is model[1] and model[0].weight is model[2].weight


@pytest.mark.parametrize("as_root", [False, True])
@pytest.mark.parametrize("wrapped", ["pruned", "parametrized"])
def test_a_computed_weight_is_quantised_as_it_is_now(wrapped, as_root):
    model, x = nn.Sequential(float_layer()), torch.randn(3, 18)
    plain = copy.deepcopy(model)
    if wrapped == "pruned":
        for name in "weight", "bias":
            prune.l1_unstructured(model[0], name, 0.7)
        model[0].weight_orig.data *= 2
        plain[0].weight.data *= 2 * model[0].weight_mask
        plain[0].bias.data *= model[0].bias_mask
    else:
        parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        plain[0].weight.data.tanh_()
    ps.quantize(model[0] if as_root else model)
    ps.quantize(plain)
    assert type(model[0]) is Int8 and list(model.state_dict()) == list(plain.state_dict())
    assert_same(model(x), plain(x))


class Doubling(ps.nn.BlockSparseLinear):
    def forward(self, input):
        return 2 * super().forward(input)


class Casting(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype))


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, out: out + 1)
    return layer


@pytest.mark.parametrize(
    "wrap, reason",
    [
        (hooked, "it has hooks"),
        (lambda layer: Doubling(18, 10, layer.layout), "forward of its own"),
        (Casting, "reads .weight or its dtype"),
    ],
)
def test_a_layer_that_would_behave_otherwise_stays_in_floats(wrap, reason):
    model, x = nn.Sequential(wrap(float_layer())), torch.randn(3, 18)
    before = model(x)
    with pytest.warns(UserWarning, match=f"left 1 of 1 layers in floats.*{reason}"):
        assert not ps.quantize(model).converted
    assert_same(model(x), before)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_densify_gives_the_rounded_weights_in_the_model_s_dtype(bias, trains):
    model = nn.Sequential(float_layer(bias=bias)).requires_grad_(trains)
    matrix = model[0].to_dense().weight
    ps.quantize(model.double())
    assert model[0].to_dense().weight.dtype is torch.float64
    layer = ps.densify(model.float())[0]
    assert type(layer) is nn.Linear and layer.weight.requires_grad == trains
    torch.testing.assert_close(layer.weight, matrix, rtol=0, atol=matrix.abs().max().item() / 250)


# As a module


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cast", [nn.Module.to, nn.Module.type])
def test_a_cast_spares_the_weight_and_the_scales(cast, dtype):
    model = nn.Sequential(int8_layer())
    before = copy.deepcopy(model.state_dict())
    before["0.bias"] = before["0.bias"].to(dtype)
    assert_same(cast(model, dtype).state_dict(), before)


@pytest.mark.parametrize("bias, dtype", [(True, torch.float16), (False, torch.float32)])
def test_the_first_parameter_has_a_dtype_to_which_activations_can_be_cast(bias, dtype):
    assert next(int8_layer(bias=bias).half().parameters()).dtype is dtype


def test_a_layer_moves_to_meta_and_back():
    layer, x = int8_layer(), torch.randn(3, 18)
    moved = copy.deepcopy(layer).to("meta", torch.float16)
    assert moved.scale.dtype is torch.float32 and moved(x.to("meta")).shape == (3, 10)
    moved.to_empty(device="cpu").float().load_state_dict(layer.state_dict())
    assert_same(moved(x), layer(x))


def test_autocast_and_inference_mode(backend):
    layer, x = int8_layer(), torch.randn(3, 18)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_same(layer(x), reference(layer, x.bfloat16()))
    model = mlp()
    with torch.inference_mode():
        ps.quantize(model)
        inside = model(x)
    assert_same(model(x), inside)


@pytest.mark.parametrize("learner", ["input", "bias", "weight"])
def test_a_backward_pass_raises(backend, learner):
    layer, x = float_layer().requires_grad_(False), torch.randn(2, 3, 18)
    (x if learner == "input" else getattr(layer, learner)).requires_grad_()
    ps.quantize(layer)
    loss = layer(x).relu_().sum()
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        loss.backward()


def test_a_head_trains_on_frozen_int8_layers():
    body, head = mlp(), nn.Linear(10, 2)
    ps.quantize(body)
    head(body.requires_grad_(False)(torch.randn(3, 18))).sum().backward()
    assert head.weight.grad.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_vmap_works_and_derivatives_raise():
    layer, x = int8_layer(), torch.randn(2, 3, 18)
    assert_same(torch.func.vmap(layer)(x), layer(x))
    for derivative in torch.func.jacrev, torch.func.jacfwd:
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            derivative(layer)(x[0])


def test_pruners_refuse_int8_layers():
    model = mlp()
    ps.quantize(model, include="2")
    for start in (
        lambda: ps.pruning.prune(model, None, 0.25),
        lambda: ps.pruning.GradualPruner(model, None, 0.25, end=2),
        lambda: ps.pruning.RigL(model, None, end=2),
    ):
        with pytest.raises(ValueError, match="layer '2' cannot be pruned: it is int8"):
            start()
    pruner = ps.pruning.GradualPruner(model, None, 0.25, end=2, include="0")
    ps.quantize(model[0])
    with pytest.raises(ValueError, match="layer '0' cannot be pruned: it is int8"):
        pruner.step()


def test_the_ipu_back_end_is_refused():
    with ps.use_backend("ipu"), pytest.raises(ValueError, match="cannot run under PopTorch"):
        int8_layer()(torch.randn(3, 18))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_bits_of_the_cpu():
    layer, x = int8_layer(16, (37, 70)), torch.randn(9, 70)
    expected = reference(layer, x)
    assert_same(layer.cuda()(x.cuda()).cpu(), expected)


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
def test_a_compiled_model_gives_the_same_bits_and_no_gradient():
    model = nn.Sequential(int8_layer(), int8_layer(shape=(6, 10), bias=False))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 3, 18)
    out = compiled(x)
    assert_same(out, model(x))
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        out.sum().backward()


@pytest.mark.skipif(versions.TORCH_VERSION < (2, 7), reason="needs torch 2.7 or later")
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_only_torch_s_ops_and_a_free_batch(strict):
    model = nn.Sequential(int8_layer())
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        model, (torch.randn(3, 18),), dynamic_shapes=shapes, strict=strict
    )
    assert not [node for node in program.graph.nodes if "popsparse" in str(node.target)]
    for batch in 1, 7:
        x = torch.randn(batch, 18)
        assert_same(program.module()(x), model(x))
