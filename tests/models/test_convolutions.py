"""1 x 1 convolutions, and everything that takes a sparse layer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import popsparse_py as ps
from popsparse_py._compat import versions
from popsparse_py.nn import BlockSparseConv1x1, QuantizedBlockSparseConv1x1

KINDS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.Conv2d(16, 24, 1, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(24, 16, 1, bias=False),
    )


def sparse_network(density=0.5):
    model = network()
    ps.sparsify(model, 4, density, convolutions=True)
    return model


def images(batch=2):
    return torch.randn(batch, 3, 7, 6)


@pytest.mark.parametrize("dims", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": 2},
        {"stride": [2], "padding": [1]},
        {"padding": "same"},
        *({"padding": 2, "stride": 3, "padding_mode": m} for m in ("reflect", "circular")),
        {"padding": 1, "padding_mode": "replicate"},
    ],
    ids=str,
)
def test_values_gradients_and_memory_format_are_torchs(dims, options):
    options = {name: x[:dims] if isinstance(x, tuple) else x for name, x in options.items()}
    dense = KINDS[dims](10, 7, 1, **options).double()
    layer = BlockSparseConv1x1.from_dense(dense, (2, 4), 0.5)
    kept = layer.layout.to_dense_mask().view(dense.weight.shape)
    dense.weight.data *= kept
    batch = torch.randn(2, 10, *(5, 4, 3)[:dims]).double()
    channels_last = batch.movedim(1, -1).contiguous().movedim(-1, 1)
    for x in batch, channels_last, batch[:0], batch[0], channels_last[0]:
        if x.dim() == dims + 1 and options.get("padding_mode") == "circular":
            expected = dense(x.requires_grad_()[None])[0]  # torch 2.0 needs a batch for this mode
        else:
            expected = dense(x.requires_grad_())
        out, upstream = layer(x), torch.randn_like(expected)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(layer.to_dense()(batch), dense(batch))
        stays_channels_last = x is channels_last and dims > 1
        assert (out.movedim(1, -1) if stays_channels_last else out).is_contiguous()
        ours = torch.autograd.grad(out, [x, layer.weight], upstream)
        theirs = torch.autograd.grad(expected, [x, dense.weight], upstream)
        weight_grad = ps.BlockSparseTensor(ours[1], layer.layout).to_dense()
        torch.testing.assert_close(
            [ours[0], weight_grad], [theirs[0], (theirs[1] * kept).flatten(1)]
        )


def test_only_the_keyword_converts_them_and_the_report_says_which_it_left():
    class Standardised(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean(), bias)

    model = nn.Sequential(
        nn.Conv2d(8, 8, 1),
        nn.Conv2d(8, 8, 1, groups=2),
        Standardised(8, 8, 1),
        nn.Conv2d(8, 8, (1, 3)),
        nn.ConvTranspose2d(8, 8, 1),
        nn.Linear(8, 8),
    )
    assert list(ps.sparsify(copy.deepcopy(model), 4, 0.5)) == ["5"]
    report = ps.sparsify(model, 4, 0.5, convolutions=True)
    assert report.converted == ["0", "5"] and report["0"].density == 0.5
    assert "2 groups" in report["1"].reason and "forward of its own" in report["2"].reason
    assert list(report.unconvertible) == ["3.weight", "4.weight"]
    assert "already" in ps.sparsify(model, 4, 0.5)["0"].reason


def test_a_masked_convolution_converts_exactly_and_densify_goes_back():
    model, x = network().eval(), images()
    structure = repr(model)
    prune.ln_structured(model[1], "weight", 0.75, 2, dim=1)
    expected = model(x)
    assert ps.sparsify(model, (8, 1), convolutions=True).converted == ["1"]
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(ps.densify(model)(x), expected)
    assert repr(model) == structure and not model[1].training


@pytest.mark.parametrize("schedule", ["GradualPruner", "RigL"])
def test_a_schedule_treats_it_as_the_linear_layer_under_the_same_name(schedule):
    linear, convolution = nn.Linear(16, 12), nn.Conv1d(16, 12, 1, stride=2)
    convolution.weight.data, convolution.bias.data = linear.weight.data[..., None], linear.bias.data
    models = nn.Sequential(copy.deepcopy(linear)), nn.Sequential(convolution)
    x = torch.randn(3, 16, 9)
    for model, input in zip(models, (x[..., ::2].mT, x)):
        names = ps.sparsify(model, 4, 0.75, convolutions=True).converted
        first, optimizer = model[0].layout, torch.optim.SGD(model.parameters(), 0.01, 0.9)
        pruner = getattr(ps.pruning, schedule)(model, optimizer, 0.5, end=4, every=1, include=names)
        for _ in range(5):
            optimizer.zero_grad()
            model(input).square().sum().backward()
            optimizer.step()
            pruner.step()
        assert model[0].layout != first
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_quantize_rounds_each_position_and_densify_goes_back():
    model, x = sparse_network(), images()
    before = model(x)
    assert ps.quantize(model).converted == ["1", "3"]
    assert type(model[1]) is QuantizedBlockSparseConv1x1
    assert 0 < (model(x) - before).norm() < 0.03 * before.norm()
    assert (ps.densify(model)(x) - before).norm() < 0.03 * before.norm()
    assert repr(model) == repr(network())


@pytest.mark.parametrize("int8", [False, True])
def test_it_is_saved_and_loaded(int8):
    model, other, x = sparse_network(), sparse_network(0.25), images()
    if int8:
        ps.quantize(model)
        ps.quantize(other)
    state = model.state_dict()
    assert {"1.weight", "1.bias", "1.layout"} <= set(state)
    other.load_state_dict(state)
    loaded = ps.load_sparse(network(), state), ps.load_sparse(sparse_network(), state)
    for each in (*loaded, other, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(each(x), model(x))
    wider = network()
    wider[1] = nn.Conv2d(16, 24, 3)
    with pytest.raises(ValueError, match=r"1\.layout"):
        ps.load_sparse(wider, state)


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
def test_it_compiles_to_one_graph():
    model, x = sparse_network(), images()
    outs = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    grads = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in outs]
    torch.testing.assert_close(*zip(outs, grads))


@pytest.mark.skipif(versions.TORCH_VERSION < (2, 7), reason="needs torch 2.7 or later")
def test_it_is_exported_with_a_free_batch():
    model, free = sparse_network(), ({0: torch.export.Dim("b")},)
    ps.quantize(model, include="3")
    program = torch.export.export(model, (images(3),), dynamic_shapes=free).module()
    for x in images(1), images(5):
        torch.testing.assert_close(program(x), model(x))


def test_bad_input_is_named():
    layout = ps.Layout.from_block_mask([[1, 0]], 4)
    for options in {"dims": 4}, {"stride": 0}, {"padding": (1, 1, 1)}, {"padding_mode": "edge"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            BlockSparseConv1x1(8, 4, layout, **options)
    for shape in (8, 8), (2, 3, 8, 8), (1, 1, 8, 8, 8):
        with pytest.raises(ValueError, match="8 channels and 2 more"):
            BlockSparseConv1x1(8, 4, layout)(torch.ones(shape))
    for dense in nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1, groups=2), nn.Linear(4, 4):
        with pytest.raises(TypeError, match="1 x 1"):
            BlockSparseConv1x1.from_dense(dense, 2)
