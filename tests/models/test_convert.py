import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py.nn import BlockSparseLinear


def mlp():
    inner = nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 32))
    return nn.Sequential(nn.Linear(16, 32), inner, nn.Linear(32, 10))


def sparse_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, BlockSparseLinear)]


def reasons(report):
    return {name: layer.reason for name, layer in report.items() if layer.reason}


def test_each_layer_gets_the_density_and_densify_goes_back():
    model, x = mlp().double().eval(), torch.randn(3, 16).double()
    model[0].requires_grad_(False)
    masked = copy.deepcopy(model)
    report = ps.sparsify(model, 8, 0.25)
    assert report.converted == sparse_names(model) == ["0", "1.0", "1.2", "2"]
    assert [model.get_submodule(name).layout.num_blocks for name in report] == [2, 4, 4, 2]
    for name in report:
        masked.get_submodule(name).weight.data *= model.get_submodule(name).layout.to_dense_mask()
    torch.testing.assert_close(model(x), masked(x))

    assert ps.densify(model) is model
    assert repr(model) == repr(masked) and not any(layer.training for layer in model.modules())
    for ours, theirs in zip(model.parameters(), masked.parameters()):
        assert torch.equal(ours, theirs) and ours.requires_grad == theirs.requires_grad


def test_the_report_counts_saved_bytes_and_prints_as_a_table():
    model = mlp()
    ps.sparsify(model, 8, 0.25, "0")
    report = ps.sparsify(model, 8, 0.25, ["0", "1.0"])
    saved = sum(t.numel() * t.element_size() for t in model[1][0].state_dict().values())
    assert report["1.0"].bytes_after == saved
    assert str(report).splitlines() == [
        "layer               density    bytes before    bytes after",
        "0                     25.0%             584            584"
        "  skipped: it is already block-sparse",
        "1.0                   25.0%           4,096          1,112",
        "1 of 2 converted                      4,680          1,696",
        "The converted layers were 39.6% of the whole model, which goes from 10,352 to 7,368 bytes",
    ]
    assert report.model_bytes == 584 + 4 * (32 + 32 * 32 + 33 * 32 + 33 * 10)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_the_report_lists_the_largest_weights_that_cannot_be_converted():
    convolutions = [nn.Conv2d(10, 10, size, bias=False) for size in (1, *[3] * 8, 10)]
    head = nn.Linear(20, 95, bias=False)
    model = nn.Sequential(*convolutions, nn.LayerNorm(400), nn.LazyConv1d(3, 1), head)
    model[1].weight = model[2].weight
    report = ps.sparsify(model, 5, 0.5)
    assert list(report) == ["12"] and report.model_bytes == 4 * 19100
    assert report.unconvertible["0.weight"] == 400 and "2.weight" not in report.unconvertible
    lines = str(report).splitlines()
    assert "were 9.9% of the whole model" in lines[3]
    assert lines[4:] == [
        "85.9% of it is in weights that cannot be converted:",
        "  52.4%  9.weight",
        *(f"   4.7%  {n}.weight" for n in (1, 3, 4, 5, 6, 7, 8)),
        "   0.5%  1 more",
    ]
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def warnings_of(model, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ps.sparsify(model, *arguments, **options)
    assert all("include" in str(w.message) and w.filename == __file__ for w in caught)
    return [str(w.message) for w in caught]


@pytest.mark.parametrize(
    "outputs, block, density, growth",
    [
        (2, 32, 0.25, "6,144 to 24,796"),  # by padding
        (2, 32, 1.0, "6,144 to 98,668"),
        (32, 1, 0.4, "98,304 to 118,140"),  # by its layout
        (30, 4, 1.0, None),  # as before gradual pruning
        (32, 32, 0.25, None),
    ],
)
def test_a_layer_that_grows_is_converted_with_a_warning(outputs, block, density, growth):
    model = nn.Sequential(nn.Linear(768, outputs))
    messages = warnings_of(model, block, density)
    assert len(messages) == (growth is not None) and sparse_names(model) == ["0"]
    assert all(f"'0' grows from {growth} bytes" in message for message in messages)


def test_outputs_that_lose_every_weight_are_counted_and_the_last_layers_named():
    model = nn.Sequential(*(nn.Linear(32, 20) for _ in range(7)))
    for layer in model:
        layer.weight.data[:8] = 100  # this block row takes all the blocks
        layer.weight.data[[3, 19]] = 0  # these outputs had nothing to lose
    assert not warnings_of(copy.deepcopy(model), 8)
    (message,) = warnings_of(model, 8, 1 / 12)
    assert "11 of 20 outputs of '6', among 7 layers" in message and "'1'" not in message
    assert len(sparse_names(model)) == 7


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(768, 2))
    with pytest.raises(UserWarning):
        ps.sparsify(model, 32, 0.25)
    assert not sparse_names(model)


@pytest.mark.parametrize(
    "include, names",
    [
        ("1.*", ["1.0", "1.2"]),
        (["2", "*.0"], ["1.0", "2"]),
        ([], []),
        (lambda name, layer: name != "0" and layer.bias is not None, ["1.2", "2"]),
    ],
)
def test_include(include, names):
    model = mlp()
    assert list(ps.sparsify(model, 8, 0.5, include)) == sparse_names(model) == names


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ((8, 0.5, ["0", "encoder.*"]), ValueError, r"'encoder\.\*', which matches"),
        ((8, 0.5, "1"), ValueError, "whole name of no linear layer"),
        ((8, 0.5, [nn.Linear]), TypeError, "include must be"),
        ((8, 25), ValueError, "density must lie in"),
        ((0.25,), TypeError, "block must be"),
        ((8, 0.5), ValueError, "layer '2' must hold values"),
    ],
)
def test_after_an_error_the_model_is_as_it_was(arguments, error, words):
    model = mlp()
    model[2].to("meta")
    with pytest.raises(error, match=words):
        ps.sparsify(model, *arguments)
    assert not sparse_names(model)


def test_a_lone_layer_cannot_be_replaced_in_place():
    with pytest.raises(TypeError, match="from_dense"):
        ps.sparsify(nn.Linear(8, 8), 4, 0.5)
    with pytest.raises(TypeError, match="to_dense"):
        ps.densify(BlockSparseLinear.from_dense(nn.Linear(8, 8), 4))
    with pytest.raises(TypeError, match="model must be"):
        ps.sparsify(mlp().state_dict(), 4)


@pytest.mark.parametrize("block, converted", [(8, ["1.0", "1.2"]), (1, ["1.0"])])
def test_without_a_density_only_layers_that_gain_are_converted(block, converted):
    model, x = mlp(), torch.randn(3, 16)
    model[1][0].weight.data[8:] = 0
    model[1][2].weight.data[16:] = 0
    expected = model(x)
    report = ps.sparsify(model, block)
    assert report.converted == converted
    assert all("too dense to gain" in reason for reason in reasons(report).values())
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("rows, converted", [(24, ["0"]), (28, [])])
def test_three_quarters_is_the_most_that_converts_without_a_density(rows, converted):
    model = nn.Sequential(nn.Linear(256, 32))
    model[0].weight.data[rows:] = 0
    assert ps.sparsify(model, (4, 256)).converted == converted


def test_tied_weights_are_left_and_shared_layers_stay_shared():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(nn.Embedding(8, 8), shared, shared, nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight, model[4].bias = model[0].weight, shared.bias
    report = ps.sparsify(model, 4, 0.5, ["2", "3", "4"])
    assert reasons(report) == {"3": "its weight is tied to 0.weight"}
    assert report.converted == ["1", "4"]
    assert model[1] is model[2] and model[4].bias is model[1].bias
    ps.densify(model)
    assert model[1] is model[2] and model[4].bias is model[1].bias


def mask_by_hook(model):
    prune.l1_unstructured(model[1], "weight", 0.5)


def mask_by_parametrization(model):
    ps.pruning.BlockMagnitudeSparsifier(4, 0.5).prepare(model, [{"tensor_fqn": "1.weight"}])


@pytest.mark.parametrize("mask", [mask_by_hook, mask_by_parametrization])
def test_a_mask_does_not_hide_a_tie(mask):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    mask(model)
    assert reasons(ps.sparsify(model, 4, 0.5)) == {"1": "its weight is tied to 0.weight"}


def test_densify_keeps_weights_tied():
    layout = ps.Layout.from_block_mask([[1, 0], [1, 1]], 4)
    model = nn.Sequential(*(BlockSparseLinear(8, 8, layout) for _ in range(3)))
    model[1].weight, x = model[0].weight, torch.randn(2, 8)
    expected = model(x)
    torch.testing.assert_close(ps.densify(model)(x), expected)
    assert model[0].weight is model[1].weight is not model[2].weight


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_transformer_runs_in_training_and_on_its_fast_path():
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)
    report = ps.sparsify(model, 4, 0.5)
    assert report.converted == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    assert all("reads .weight directly" in reason for reason in reasons(report).values())
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    trained = model(x, x, **masks)
    trained.sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, x, **masks), trained)


def apply_weight(x, layer):
    return x @ layer.weight


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def project(self, x):
        return functional.linear(x, self.linear.weight)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.passed, self.helper = nn.Linear(8, 8), nn.Linear(8, 8), Projection()
        self.listed = nn.ModuleList([nn.Linear(8, 8)])
        self.blocks = nn.ModuleList([nn.ModuleDict({"inner": nn.Linear(8, 8)})])
        nn.init.normal_(self.called.weight)

    def forward(self, x):
        if isinstance(self.called.weight, torch.Tensor):
            x = x.to(self.called.weight.dtype)
        for block in self.blocks:
            x = x @ block.inner.weight
        x = apply_weight(checkpoint(self.called, x, use_reentrant=False)[:], self.passed)
        return self.helper.project(x) @ self.listed[0].weight.T


class DerivedReader(Reader):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("kind", [Reader, DerivedReader])
def test_layers_whose_matrix_a_parent_reads_are_left(kind):
    model = nn.Sequential(kind())
    assert ps.sparsify(model, 4, 0.5).converted == ["0.called"]
    assert model(torch.randn(3, 8)).shape == (3, 8)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Renamed(nn.Linear):
    pass


def test_layers_that_do_more_than_a_product_are_left():
    model = nn.Sequential(Doubling(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), Renamed(8, 8))
    model[1].register_forward_hook(lambda layer, inputs, out: -out)
    parametrizations.orthogonal(model[2])
    assert reasons(ps.sparsify(model, 4, 0.5)) == {
        "0": "this Doubling has a forward of its own",
        "1": "it has hooks",
        "2": "it has a parametrization other than a mask",
    }


def test_densify_refuses_a_layer_that_does_more_than_a_product():
    class Negating(BlockSparseLinear):
        def forward(self, x):
            return -super().forward(x)

    kinds = BlockSparseLinear, Negating
    model = nn.Sequential(*(kind.from_dense(nn.Linear(8, 8), 4) for kind in kinds))
    with pytest.raises(TypeError, match="Negating"):
        ps.densify(model)
    assert sparse_names(model) == ["0", "1"]


def test_masks_of_torchs_prune_convert_with_their_latest_weights():
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(3, 32)
    prune.ln_structured(model[0], "weight", 0.75, 2, dim=0)
    prune.l1_unstructured(model[0], "bias", 0.5)
    model[0].weight_orig.data *= 2  # as an optimizer's step would
    layer = model[0]
    assert ps.sparsify(model, (1, 32)).converted == ["0"]
    torch.testing.assert_close(model(x), layer(x))
    assert [p.requires_grad for p in model.parameters()] == [True, True]
