import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import popsparse_py as ps
from popsparse_py.pruning import _stream, distill


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 8))


def quick(model, batches, density=0.5, **options):
    return distill(
        model, batches, density, **{"block": 4, "steps": 4, "progress": False, **options}
    )


def sparse_names(model):
    return [name for name, x in model.named_modules() if isinstance(x, ps.nn.BlockSparseLinear)]


def test_it_keeps_the_blocks_that_the_data_needs_and_beats_pruning_at_once():
    """The large weights meet inputs that are always zero."""
    model = mlp().eval()
    model[0].weight.data[:, 8:] *= 10
    x = torch.randn(1024, 16) * (torch.arange(16) < 8)
    wanted, at_once = model(x), copy.deepcopy(model)
    ps.sparsify(at_once, 4, 2 / 3)
    report = quick(model, x.split(32), 2 / 3, steps=100, lr=0.01, include="*")
    assert not model[0].layout.to_block_mask()[:, 2:].any()
    assert sum(model[n].layout.num_blocks for n in (0, 3)) == 32  # all that are of use
    assert (model(x) - wanted).norm() < 0.05 * (at_once(x) - wanted).norm()
    assert report.converted == ["0", "3"]
    assert report["0"].density == model[0].layout.density < 1
    assert report.bytes_after < 0.9 * report.bytes_before


@pytest.mark.parametrize(
    "form",
    [
        lambda xs: xs,
        lambda xs: (x for x in xs),
        lambda xs: [(x,) for x in xs],
        lambda xs: [{"input": x} for x in xs],
        lambda xs: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat(xs)), 5),
    ],
)
def test_each_form_of_batches_is_repeated_to_the_same_result(form):
    model, xs = mlp(), list(torch.randn(2, 5, 16))
    twin = copy.deepcopy(model)
    quick(twin, xs * 2)
    quick(model, form(xs))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_only_the_start_of_a_long_generator_is_remembered():
    halves_of_a_gib = (torch.tensor(float(n)).expand(2**27) for n in range(4))
    passes = _stream._passes(halves_of_a_gib)
    assert [[x[0] for x in next(passes)] for _ in range(3)] == [[0, 1, 2, 3], [0, 1], [0, 1]]


def test_modes_flags_and_input_are_left_as_they_were(capsys):
    model, x = nn.Sequential(nn.ReLU(inplace=True), *mlp(), nn.BatchNorm1d(8)), torch.randn(5, 16)
    model[1].requires_grad_(False)
    model[3].eval()
    given, bias = x.clone(), model[1].bias.clone()
    with torch.no_grad():
        quick(model, [given], progress=True)
    assert [part.training for part in model] == [True, True, True, False, True, True]
    assert [p.requires_grad for p in model.parameters()] == [False] * 2 + [True] * 4
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(given, x) and not model[5].running_mean.any()
    assert torch.equal(model[1].bias, bias)
    assert "4/4" in capsys.readouterr().err


def test_layers_smaller_than_a_block_stay_dense_and_include_chooses():
    model, other = nn.Sequential(*mlp(), nn.Linear(8, 8)), mlp()
    quick(model, [torch.randn(5, 16)], block=16)
    quick(other, [torch.randn(5, 16)], include="3")
    assert (sparse_names(model), sparse_names(other)) == (["0"], ["3"])


@pytest.mark.parametrize("convolutions, names", [(False, ["4"]), (True, ["1", "4"])])
def test_convolutions_are_pruned_on_request(convolutions, names):
    stem = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, groups=2)
    model = nn.Sequential(*stem, nn.Flatten(), nn.Linear(32, 4), nn.Linear(4, 4))
    quick(model, [torch.randn(2, 3, 4, 4)], convolutions=convolutions)
    assert sparse_names(model) == names


def test_a_sparse_model_is_pruned_further():
    model = mlp()
    ps.sparsify(model, 4, 0.5)
    assert quick(model, [torch.randn(5, 16)], 0.25, include="*").converted == ["0", "3"]
    assert sum(model[n].layout.num_blocks for n in (0, 3)) == 12


@pytest.mark.parametrize(
    "kind, auto, stack",
    [
        ("bert", "AutoModelForSequenceClassification", "bert.encoder.layer."),
        ("gpt2", "AutoModelForCausalLM", "transformer.h."),
    ],
)
def test_a_transformer_loses_only_weights_of_its_stack_and_padding_has_no_say(kind, auto, stack):
    from support import tiny_transformers as tiny

    model = getattr(tiny.transformers, auto).from_config(tiny.configure(kind)).double()
    twin, embeddings = copy.deepcopy(model), model.get_input_embeddings().weight.clone()
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    tokens = torch.randint(1, 50, mask.shape)
    quick(model, [{"input_ids": tokens, "attention_mask": mask}], block=8)
    quick(twin, [(tokens * mask, mask) if kind == "bert" else [tokens * mask, None, mask]], block=8)
    assert len(sparse_names(model)) == {"bert": 12, "gpt2": 8}[kind]
    assert all(name.startswith(stack) for name in sparse_names(model))
    assert torch.equal(model.get_input_embeddings().weight, embeddings)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_what_cannot_train_is_refused_and_the_model_stays():
    model = mlp()
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
        quick(model, X)
    ps.sparsify(model, 4, 0.75, "3")
    ps.quantize(model)
    with pytest.raises(ValueError, match="layer '3' is int8"):
        quick(model, X)
    assert model.training and not sparse_names(model)


def test_autocast_around_the_call_sees_each_update():
    model, x = mlp(), torch.randn(5, 16)
    twin = copy.deepcopy(model)
    for own, caches in (model, True), (twin, False):
        with torch.autocast("cpu", cache_enabled=caches):
            quick(own, [x], include="0", lr=0.01)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_decoder_has_its_own_padding_however_long_the_encoder_s_input_is():
    from support import tiny_transformers as tiny

    config = tiny.configure("bart", num_hidden_layers=1, decoder_start_token_id=1)
    model = tiny.transformers.AutoModelForSeq2SeqLM.from_config(config).double()
    twin, labels = copy.deepcopy(model), torch.tensor([[5, 6, 7, -100]])
    for own, length in (model, 4), (twin, 2):
        source = torch.tensor([[8, 9, 0, 0]])[:, :length]
        batch = {"input_ids": source, "attention_mask": source != 0}
        quick(own, [{**batch, "labels": labels[:, : max(length, 3)]}], block=8, steps=2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_a_trained_classifier_keeps_its_accuracy():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 100))
    labels = torch.arange(1000) % 100
    x = torch.randn(100, 64)[labels] + 0.3 * torch.randn(1000, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    report = distill(model, x.split(100), 0.2, steps=150, lr=3e-3, progress=False)
    assert report.converted == ["0"] and "gives the model's output" in report["2"].reason
    assert model[0].layout.density < 0.21 and (model(x).argmax(1) == labels).float().mean() > 0.97


class Heads(nn.Module):
    """The layers are registered in another order than they run."""

    def __init__(self, finish):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.up, self.finish = nn.ConvTranspose1d(16, 2, 3), finish

    def forward(self, x):
        return self.finish(self, self.body(x[None]).relu_()[0])


@pytest.mark.parametrize(
    "finish, pruned",
    [
        (lambda m, h: m.a(m.b(h)).log_softmax(-1), ["b", "body"]),
        (lambda m, h: {"logits": m.a(h), "value": m.b(h), "features": h}, ["body"]),
        (lambda m, h: torch.cat([m.a(h), m.b(h) + h]), ["body"]),
        (lambda m, h: m.a(m.b(m.a(h))), ["b", "body"]),
        (lambda m, h: m.up(m.a(m.b(h))[..., None]), ["a", "b", "body"]),
    ],
)
def test_the_layers_that_give_the_output_are_spared(finish, pruned):
    assert quick(Heads(finish), [torch.randn(5, 16)]).converted == pruned


def test_the_head_of_a_wrapped_transformer_is_spared_and_its_last_layer_is_not():
    from support import tiny_transformers as tiny

    config = tiny.configure("llama", num_hidden_layers=1, tie_word_embeddings=False)
    for auto in tiny.transformers.AutoModelForCausalLM, tiny.transformers.AutoModel:
        report = quick(nn.Sequential(auto.from_config(config)), [torch.tensor([[1, 2]])], steps=1)
        assert len(report.converted) == 7 and all(".layers.0." in x for x in report.converted)


def test_a_layer_that_the_first_batches_do_not_use_is_left_alone():
    class Towers(nn.ModuleList):
        def forward(self, x, which):
            return self[which](x)

    model, x = Towers(nn.Linear(16, 8) for _ in range(3)), torch.randn(5, 16)
    weight = model[2].weight.clone()
    with pytest.raises(ValueError, match="no output of the model depends"):
        quick(model, [(x, 0)], include="2")
    assert not sparse_names(model)
    with pytest.warns(UserWarning, match=r"leaves 1 of 3 layers .*\['2'\]"):
        report = quick(model, [(x, 0), (x, 1)], steps=34, include="*")
    assert report.converted == sparse_names(model) == ["0", "1"]
    assert "no output depends" in report["2"].reason and torch.equal(model[2].weight, weight)


def test_a_layer_under_a_pruning_mask_is_converted():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.3)
    assert quick(model, X).converted == ["0"]


class Chooser(nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(-1)


X = [torch.ones(2, 16)]


@pytest.mark.parametrize(
    "model, batches, options, error, words",
    [
        (mlp(), [], {}, ValueError, "batches must not be empty"),
        (mlp(), X[0], {}, TypeError, "batches must be a list, loader or generator"),
        (mlp(), [torch.ones(2, 3)], {}, ValueError, "cannot multiply shapes"),
        (mlp(), X, {"density": 2}, ValueError, "density"),
        (mlp(), X, {"steps": 0}, ValueError, "steps"),
        (mlp(), X, {"lr": 0}, ValueError, "lr must be positive"),
        (mlp(), X, {"block": 64}, ValueError, "linear layer of at least 64 x 64"),
        (nn.Sequential(nn.Conv1d(2, 8, 1)), X, {}, ValueError, "has none: convolutions=True"),
        (nn.Sequential(nn.Linear(16, 8)), X, {}, ValueError, "name it in include"),
        (mlp().bfloat16(), X, {}, TypeError, r"call model.float\(\)"),
        (nn.Sequential(nn.Linear(16, 8), Chooser(8, 2)), X, {}, TypeError, "tensors of floats"),
    ],
)
def test_bad_input_is_named_while_the_model_is_still_dense(model, batches, options, error, words):
    with pytest.raises(error, match=words):
        quick(model, batches, **options)
    assert not sparse_names(model)


def test_a_batch_with_no_finite_gradient_stops_before_it_spoils_the_weights():
    model = mlp()
    with pytest.raises(RuntimeError, match="batch 1 gave a gradient that is not finite"):
        quick(model, [X[0], X[0] * torch.nan])
    assert all(p.isfinite().all() for p in model.parameters()) and model.training
