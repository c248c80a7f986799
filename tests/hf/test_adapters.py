"""`ps.hf.get_peft_model`. What is right is peft's own result on the densified model."""

import copy
import gc
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import popsparse_py as ps

from support import tiny_transformers as tiny
from support.tiny_transformers import transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

CAUSAL = transformers.AutoModelForCausalLM
TOKENS = torch.arange(1, 17).view(2, 8)


def sparse(kind="llama", int8=False, auto=CAUSAL, **settings):
    model = auto.from_config(tiny.configure(kind, num_hidden_layers=1, **settings)).eval()
    ps.sparsify(model, 4, 0.75, "*")
    if int8:
        ps.quantize(model)
    return model


def lora(targets="all-linear", **options):
    """Its adapters start at random, so they change the model."""
    return peft.LoraConfig(r=2, target_modules=targets, **{"init_lora_weights": False, **options})


def with_dense_twin(model, config):
    theirs = peft.get_peft_model(ps.densify(copy.deepcopy(model)), copy.deepcopy(config))
    ours = ps.hf.get_peft_model(model, config)
    state = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    peft.set_peft_model_state_dict(ours, state)
    return ours.eval(), theirs.eval()


def gradients(model, out):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(trained, torch.autograd.grad(out.square().mean(), list(trained.values()))))


def assert_near(ours, theirs, share):
    ours, theirs = (torch.cat([x.flatten() for x in each]) for each in (ours, theirs))
    assert (ours - theirs).norm() <= share * theirs.norm()


@pytest.mark.parametrize(
    "kind, int8, settings, config",
    [
        ("llama", False, {}, lora()),
        (
            "llama",
            True,
            {},
            lora(["q_proj", "lm_head"], use_rslora=True, rank_pattern={"q_proj": 3}),
        ),
        ("llama", False, {}, lora(layer_replication=[(0, 1), (0, 1)])),
        ("gpt2", True, {}, lora(None, bias="all")),
        ("gpt2", False, {}, lora(lora_bias=True)),
        ("mixtral", False, {**tiny.GROUPED, "num_local_experts": 2}, lora()),
    ],
)
def test_targets_values_gradients_and_merging_are_those_of_the_dense_model(
    kind, settings, config, int8
):
    model, share = sparse(kind, int8, **settings), 0.2 if int8 else 1e-4
    ours, theirs = with_dense_twin(model, copy.deepcopy(config))
    outs = [x(TOKENS, use_cache=False).logits for x in (ours, theirs)]
    assert_near(*outs, share)
    grads = gradients(ours, outs[0]), gradients(theirs, outs[1])
    assert grads[0].keys() == grads[1].keys()
    assert_near(*([each[name] for name in grads[0]] for each in grads), share)

    merged = ps.densify(ours.merge_and_unload())
    assert_near(merged(TOKENS, use_cache=False).logits, outs[1], 1e-4)
    assert repr(merged) == repr(theirs.unload())


@pytest.mark.parametrize("kind, int8", [(nn.Conv1d, False), (nn.Conv2d, True), (nn.Conv3d, False)])
def test_convolutions_take_adapters(kind, int8):
    model = nn.Sequential(kind(8, 12, 1, 2, 1), nn.ReLU(inplace=True), kind(12, 8, 1))
    ps.sparsify(model, 4, 0.75, convolutions=True)
    if int8:
        ps.quantize(model)
    x, share = torch.randn(2, 8, *[5] * len(model[0].stride)), 0.1 if int8 else 1e-5
    ours, theirs = with_dense_twin(model, lora(["0"]))
    assert_near(*(gradients(each, each(x)).values() for each in (ours, theirs)), share)
    ours.add_adapter("second", lora(["0"]))
    assert_near(ours.merge_and_unload()(x), theirs(x), share)


@pytest.mark.parametrize("int8", [False, True])
def test_adapters_and_a_head_train_and_are_saved_loaded_and_disabled(int8, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    sparse("bert", int8, auto).save_pretrained(tmp_path / "base")
    base = ps.hf.from_pretrained(auto, tmp_path / "base")
    before, structure = base(TOKENS).logits, repr(base)
    model = ps.hf.get_peft_model(base, lora(task_type="SEQ_CLS", init_lora_weights=True))
    head = base.classifier.modules_to_save["default"]
    assert type(head) is ps.nn.BlockSparseLinear and head.weight.requires_grad
    torch.testing.assert_close(model.eval()(TOKENS).logits, before, atol=0.02, rtol=0)

    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=torch.tensor([0, 1])).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    with model.disable_adapter():
        assert torch.equal(model(TOKENS).logits, before)

    model.save_pretrained(tmp_path / "adapter")
    config = peft.PeftConfig.from_pretrained(tmp_path / "adapter")
    loaded = ps.hf.get_peft_model(ps.hf.from_pretrained(auto, tmp_path / "base"), config)
    loaded.load_adapter(tmp_path / "adapter", "default", strict_adapter_check="error")
    for each in loaded, pickle.loads(pickle.dumps(model)):
        assert torch.equal(each(TOKENS).logits, model(TOKENS).logits)
    assert structure.count("BlockSparseLinear") == repr(model.unload()).count("BlockSparseLinear")


def test_the_trainable_copy_of_an_int8_layer_has_its_rounded_weights():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 12))
    model[1].weight.data *= torch.arange(1, 13)[:, None]
    ps.sparsify(model, 4, 0.75)
    ps.quantize(model)
    expected = model[1].to_dense().weight
    ps.hf.get_peft_model(model, lora(["0"], modules_to_save=["1"]))
    assert torch.equal(model[1].modules_to_save["default"].to_dense().weight, expected)


def test_a_merge_in_place_is_refused_until_the_layers_are_dense():
    model = ps.hf.get_peft_model(sparse(), lora())
    expected = model(TOKENS).logits
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.merge_adapter()
    assert torch.equal(model(TOKENS).logits, expected)
    ps.densify(model).merge_adapter()
    tiny.assert_close(model(TOKENS).logits, expected)


def test_a_model_is_quantized_under_its_adapters_which_go_on_training():
    model = ps.hf.get_peft_model(sparse(), lora(modules_to_save=["lm_head"]))
    expected = model(TOKENS).logits
    grads = gradients(model, expected)
    assert len(ps.quantize(model).converted) == 8
    out = model(TOKENS).logits
    assert_near(out, expected, 0.1)
    assert_near(gradients(model, out).values(), grads.values(), 0.2)


def test_a_prompt_trains_through_int8_layers():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    models = with_dense_twin(sparse(int8=True), config)
    assert_near(*(gradients(x, x(TOKENS).logits).values() for x in models), 0.2)


@pytest.mark.parametrize(
    "config, message",
    [
        (lora(use_dora=True), "use_dora"),
        (lora(init_lora_weights="pissa"), "pissa"),
        (peft.LoHaConfig(target_modules="all-linear"), "LoHaConfig"),
        (peft.AdaLoraConfig(total_step=1), "AdaLoraConfig"),
        (lora([], target_parameters=["q_proj.weight"]), "q_proj.* only target_modules"),
        (lora(["absent"]), "not found"),
    ],
)
def test_what_cannot_work_is_refused_and_the_model_stays(config, message):
    model = sparse()
    structure, expected = repr(model), model(TOKENS).logits
    with pytest.raises(ValueError, match=message):
        ps.hf.get_peft_model(model, config)
    assert repr(model) == structure and torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("copied", [False, True])
def test_a_later_adapter_has_the_targets_and_head_of_the_dense_model(int8, copied, tmp_path):
    model = sparse("bert", int8, transformers.AutoModelForSequenceClassification)
    theirs = peft.get_peft_model(
        ps.densify(copy.deepcopy(model)), lora(["query"], task_type="SEQ_CLS")
    )
    ours = ps.hf.get_peft_model(model, lora(["query"], task_type="SEQ_CLS"))
    ours = pickle.loads(pickle.dumps(ours)) if copied else ours
    for each in ours, theirs:
        each.add_adapter("second", lora(task_type="SEQ_CLS"))
        each.set_adapter("second")
        each.eval()
    state = {key: x for key, x in theirs.state_dict().items() if "lora_" in key}
    assert not ours.load_state_dict(state, strict=False).unexpected_keys
    outs = [x(TOKENS).logits for x in (ours, theirs)]
    assert_near(*outs, 0.2 if int8 else 1e-4)
    assert gradients(ours, outs[0]).keys() == gradients(theirs, outs[1]).keys()

    for name, source in ("on_sparse", ours), ("on_dense", theirs):
        source.save_pretrained(tmp_path / name, selected_adapters=["second"])
        ours.load_adapter(tmp_path / name / "second", name, strict_adapter_check="error")
        ours.set_adapter(name)
        assert_near(ours(TOKENS).logits, outs[0], 1e-4)
    assert_near(ours.merge_and_unload()(TOKENS).logits, outs[1], 1e-4)


def test_a_later_prompt_has_its_own_head_over_an_int8_one():
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    model = sparse("bert", True, transformers.AutoModelForSequenceClassification)
    adapted = ps.hf.get_peft_model(model, config)
    adapted.add_adapter("second", copy.deepcopy(config))
    adapted.set_adapter("second")
    adapted(TOKENS).logits.sum().backward()
    assert model.classifier.modules_to_save["second"].weight.grad.any()


@pytest.mark.parametrize("prepare_first", [False, True])
def test_int8_layers_follow_the_upcast_for_kbit_training(prepare_first):
    model = sparse(int8=True).bfloat16()
    if prepare_first:
        peft.prepare_model_for_kbit_training(model)
        assert ps.densify(copy.deepcopy(model))(TOKENS).logits.dtype is torch.float32
    adapted = ps.hf.get_peft_model(model, lora())
    if not prepare_first:
        peft.prepare_model_for_kbit_training(adapted)
    expected = adapted(TOKENS).logits
    assert_near(adapted.merge_and_unload()(TOKENS).logits, expected, 0.1)


def test_a_bfloat16_model_stays_so_through_a_merge():
    merged = ps.hf.get_peft_model(sparse(int8=True).bfloat16(), lora()).merge_and_unload()
    assert {x.dtype for x in ps.densify(merged).parameters()} == {torch.bfloat16}


def test_dense_layers_under_adapters_are_not_made_sparse():
    state = ps.hf.get_peft_model(sparse(), lora(["q_proj"])).state_dict()
    model = peft.get_peft_model(ps.densify(sparse()), lora(["q_proj"]))
    structure = repr(model)
    for part in model, model.base_model.model.model.layers:
        with pytest.raises(ValueError, match="merge_and_unload"):
            ps.sparsify(part, 4, 0.5)
    with pytest.raises(ValueError, match=r"ps\.hf\.get_peft_model"):
        ps.load_sparse(model, state)
    assert repr(model) == structure
    assert ps.sparsify(model.merge_and_unload(), 4, 0.5).converted


def test_merging_keeps_a_layer_s_hooks():
    model = sparse()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: out + 1)
    adapted = ps.hf.get_peft_model(model, lora())
    expected = adapted(TOKENS).logits
    tiny.assert_close(adapted.merge_and_unload()(TOKENS).logits, expected)


def test_merging_does_not_search_the_heap_for_each_layer():
    def searches(targets):
        adapted = ps.hf.get_peft_model(sparse(), lora(targets))
        with mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as search:
            adapted.merge_and_unload()
        return search.call_count

    assert searches("all-linear") == searches(["q_proj"])


@pytest.mark.parametrize(
    "config, message",
    [
        (lora(["q_proj"], use_dora=True), "use_dora"),
        (lora(["k_proj"], init_lora_weights="pissa"), "pissa"),
        (lora([], target_parameters=["k_proj.weight"]), "k_proj.* only target_modules"),
    ],
)
def test_a_later_adapter_is_checked_too(config, message):
    model = ps.hf.get_peft_model(sparse(), lora(["q_proj"]))
    structure, expected = repr(model), model(TOKENS).logits
    with pytest.raises(ValueError, match=message):
        model.add_adapter("second", config)
    assert repr(model) == structure and list(model.peft_config) == ["default"]
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_dense_model_takes_any_option():
    model = ps.hf.get_peft_model(nn.Sequential(nn.Linear(4, 4)), lora(use_dora=True), "mine")
    assert "mine" in model.base_model.model[0].lora_magnitude_vector


def test_missing_peft_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[peft\]"):
        ps.hf.get_peft_model(nn.Linear(1, 1), None)
