"""Whatever copies a model's state ends with weights and layout together, or raises."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.func import functional_call, stack_module_state
from torch.optim.swa_utils import AveragedModel

import popsparse_py as ps

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.distributed|TypedStorage).*")

X = torch.randn(3, 32, generator=torch.Generator().manual_seed(1))


def sparse(density=0.5, outputs=32):
    """Each call gives another layout. With 30 outputs it has tiles, whose words are large."""
    model = nn.Sequential(nn.Linear(32, outputs))
    if outputs == 30:
        model[0].weight.data[24:] *= 2  # so that the ragged edge is kept
    ps.sparsify(model, 8, density)
    return model


def assert_same(model, source):
    torch.testing.assert_close(model(X), source(X))
    assert model[0].layout == source[0].layout


def state_entries(model):
    return list(model.state_dict().values())


def parameters_and_buffers(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def own_tensors(model):
    return [tensor.data for tensor in parameters_and_buffers(model).values()]


def copy_in_place(model, source, tensors_of=state_entries):
    for own, other in zip(tensors_of(model), tensors_of(source)):
        own.copy_(other)


def swap_blocks(model):
    rigl = ps.pruning.RigL(model, None, end=100, every=1)
    model(X).square().sum().backward()
    assert rigl.step()


def test_the_layout_is_a_buffer_and_the_attribute_a_layout():
    model = sparse()
    assert list(model.state_dict()) == ["0.weight", "0.bias", "0.layout"]
    assert model.get_buffer("0.layout") is dict(model.named_buffers())["0.layout"]
    assert ps.Layout.from_tensor(model.get_buffer("0.layout")) == model[0].layout
    with pytest.raises(AttributeError, match="load_state_dict"):
        model[0].layout = sparse()[0].layout


def through_distributed_checkpoint(model, source, folder):
    save = getattr(checkpoint, "save", None) or checkpoint.save_state_dict
    load = getattr(checkpoint, "load", None) or checkpoint.load_state_dict
    save(source.state_dict(), storage_writer=checkpoint.FileSystemWriter(folder), no_dist=True)
    load(model.state_dict(), storage_reader=checkpoint.FileSystemReader(folder), no_dist=True)


def test_a_distributed_checkpoint_brings_its_layout(tmp_path):
    model, source = sparse(), sparse()
    assert model[0].layout != source[0].layout
    through_distributed_checkpoint(model, source, tmp_path)
    assert_same(model, source)


@pytest.mark.parametrize("density", [0.25, 0.75])
def test_a_distributed_checkpoint_of_another_number_of_blocks_is_refused(density, tmp_path):
    model = sparse(density)
    before = copy.deepcopy(model)
    try:
        through_distributed_checkpoint(model, sparse(), tmp_path)
    except checkpoint.CheckpointException:
        assert_same(model, before)
    else:  # torch 2.0 compares no sizes, and loads what fits
        with pytest.raises(RuntimeError, match=r"0\.layout was overwritten"):
            model(X)


def loaded_with(state):
    model = sparse(0.25)
    model.load_state_dict(state)
    return model


NEXT_STEPS = {
    "use": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cast": lambda model: model.double().float(),
    "type": lambda model: model.type(torch.float64).type(torch.float32),
    "share_memory": lambda model: model.share_memory(),
    "state_dict": lambda model: loaded_with(model.state_dict()),
    "buffers": lambda model: loaded_with(copy.deepcopy(parameters_and_buffers(model))),
}


def replace_tensors(model, source):
    for name, tensor in copy.deepcopy(parameters_and_buffers(source[0])).items():
        setattr(model[0], name, tensor)


@pytest.mark.parametrize("write", [copy_in_place, replace_tensors])
@pytest.mark.parametrize("step", NEXT_STEPS.values(), ids=NEXT_STEPS)
def test_a_layout_that_was_written_reaches_whatever_comes_next(step, write):
    model, source = sparse(), sparse()
    write(model, source)
    result = step(model)
    assert_same(result, source)
    source = sparse()
    copy_in_place(result, source)
    assert_same(result, source)


def test_one_state_dict_serves_for_many_writes():
    model = sparse()
    state = model.state_dict()
    for source in sparse(), sparse(), copy.deepcopy(model):
        for key, value in source.state_dict().items():
            state[key].copy_(value)
        assert_same(model, source)


@pytest.mark.parametrize("detach", [nn.Module.double, swap_blocks])
def test_a_state_dict_that_no_longer_shares_the_weight_is_a_copy(detach):
    model = sparse()
    before, state = copy.deepcopy(model), model.state_dict()
    detach(model)
    layout = model[0].layout
    assert_same(loaded_with(state), before)
    state["0.layout"].copy_(sparse().state_dict()["0.layout"])
    assert model[0].layout == layout


def test_a_state_dict_from_before_the_tensors_were_replaced_does_not_bring_its_layout_back():
    model, source = sparse(), sparse()
    before, state = copy.deepcopy(model), model.state_dict()
    replace_tensors(model, source)
    assert_same(model.to("cpu"), source)
    assert_same(loaded_with(state), before)


def test_a_layout_written_apart_from_its_weight_is_refused():
    model = sparse()
    state = model.state_dict()
    model[0].weight.data = model[0].weight.data.clone()
    state["0.layout"].copy_(sparse().state_dict()["0.layout"])
    with pytest.raises(RuntimeError, match="layout that does not go with"):
        model(X)


def write_nonsense(model, source):
    model.state_dict()["0.layout"].fill_(7)


def copy_buffers(model, source):
    copy_in_place(model, source, own_tensors)


@pytest.mark.parametrize("damage", [write_nonsense, copy_buffers])
def test_a_layer_in_error_prints_and_refuses_all_else_until_it_is_loaded(damage):
    model, source = sparse(), sparse()
    state = copy.deepcopy(model.state_dict())
    damage(model, source)
    assert "density=0.5" in repr(model)
    for use in lambda model: model(X), nn.Module.state_dict, copy.deepcopy, ps.densify:
        with pytest.raises(RuntimeError, match="layout"):
            use(model)
    model.load_state_dict(state)
    assert_same(model, loaded_with(state))


@pytest.mark.parametrize("state_of", [nn.Module.state_dict, parameters_and_buffers])
@pytest.mark.parametrize("density", [0.5, 0.25])
def test_functional_call_computes_with_the_given_layout_for_that_call_alone(state_of, density):
    model, sources = sparse(), [sparse(density), sparse(density)]
    before, skeleton = copy.deepcopy(model), copy.deepcopy(model).to("meta")
    for source in (*sources, model):
        for each in model, skeleton:
            torch.testing.assert_close(functional_call(each, state_of(source), X), source(X))
    assert_same(model, before)


def test_a_forward_pass_may_list_its_state_during_a_functional_call():
    model, source = sparse(), sparse(0.25)
    before = copy.deepcopy(model)
    seen = []
    model.register_forward_pre_hook(lambda module, _: seen.extend(module.buffers()))
    torch.testing.assert_close(functional_call(model, source.state_dict(), X), source(X))
    assert ps.Layout.from_tensor(seen[0]) == source[0].layout
    assert_same(model, before)
    assert_same(loaded_with(model.state_dict()), before)


def test_gradients_of_a_functional_call_lie_on_the_given_layout():
    model, source = sparse(), sparse(0.25)
    loss = torch.func.grad(lambda *state: functional_call(model, state, X).square().sum())
    grads = loss(dict(source.named_parameters()), dict(source.named_buffers()))
    source(X).square().sum().backward()
    torch.testing.assert_close(grads["0.weight"], source[0].weight.grad)


@pytest.mark.parametrize(
    "state, words",
    [
        (lambda: {"0.layout": sparse().state_dict()["0.layout"].float()}, "int32"),
        (lambda: {"0.layout": torch.ones(30, dtype=torch.int32)}, "layout is corrupt"),
        (lambda: sparse(outputs=24).state_dict(), "layout must be one matrix"),
        (lambda: dict(sparse(0.25).named_parameters()), "for this layout"),
    ],
)
def test_functional_call_refuses_a_layout_that_does_not_fit(state, words):
    with pytest.raises(ValueError, match=words):
        functional_call(sparse(), state(), X)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_takes_an_ensemble_of_one_layout_only():
    skeleton, first = sparse().to("meta"), sparse()
    second = copy.deepcopy(first)
    second[0].reset_parameters()
    ensemble = torch.vmap(lambda *state: functional_call(skeleton, state, X))
    outs = ensemble(*stack_module_state([first, second]))
    torch.testing.assert_close(outs, torch.stack([first(X), second(X)]))
    with pytest.raises(ValueError, match="one layout"):
        ensemble(*stack_module_state([first, sparse()]))


def load(model, source):
    model.load_state_dict(source.state_dict())


def assign(model, source):
    if torch.__version__ < "2.1":
        pytest.skip("assign came with torch 2.1")
    model.load_state_dict(source.state_dict(), assign=True)


CHANGES = {
    "load": load,
    "load fewer blocks": lambda model, _: load(model, sparse(0.25)),
    "cast and load": lambda model, source: load(model.type(torch.float32), source),
    "swap": lambda model, _: swap_blocks(model),
    "prune": lambda model, _: ps.pruning.prune(model, None, 0.25),
    "copy": copy_in_place,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    "state_of", [parameters_and_buffers, lambda model: model.state_dict(keep_vars=True)]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda model, state: functional_call(model, state, X),
        lambda model, state: functional_call(sparse(), state, X),
        lambda model, state: loaded_with(state)(X),
    ],
)
def test_held_parameters_and_buffers_follow_the_layer(use, state_of, change):
    model = sparse()
    state = state_of(model)
    change(model, sparse())
    torch.testing.assert_close(use(model, state), model(X))


def test_parameters_and_buffers_from_before_assign_stay_as_they_were():
    model, source = sparse(), sparse()
    before, state = copy.deepcopy(model), parameters_and_buffers(model)
    assign(model, source)
    torch.testing.assert_close(functional_call(model, state, X), before(X))
    assert_same(model, source)


def test_every_state_dict_that_shares_the_weight_shares_the_layout():
    model, source = sparse(), sparse()
    of_layer = model[0].state_dict()
    copy_in_place(model, source)
    assert torch.equal(of_layer["layout"], source[0].layout.to_tensor())


@pytest.mark.parametrize("name", ["0", "1"])
def test_a_layer_under_two_names_has_a_layout_of_its_own_under_each(name):
    layer, source = sparse()[0], sparse()
    state = nn.Sequential(layer, layer).state_dict()
    assert state["0.layout"].data_ptr() != state["1.layout"].data_ptr()
    for key, value in source[0].state_dict().items():
        state[f"{name}.{key}"].copy_(value)
    assert_same(nn.Sequential(layer), source)


@pytest.mark.parametrize("written", [0, 1])
def test_after_assign_two_models_share_the_layout_with_the_weight(written):
    models, source = [sparse(), sparse()], sparse()
    assign(*models)
    for model in models:
        model(X)
    copy_in_place(models[written], source)
    for model in models:
        assert_same(model, source)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="assign came with torch 2.1")
def test_after_assign_a_model_follows_the_given_state_until_its_weight_moves():
    model, source, state = sparse(), sparse(), copy.deepcopy(sparse().state_dict())
    model.load_state_dict(state, assign=True)
    copy_in_place(state.values(), state_entries(source), list)
    assert_same(model, source)
    model[0].weight.data = model[0].weight.data.clone()
    state["0.layout"].copy_(sparse().state_dict()["0.layout"])
    assert_same(model, source)
    model.load_state_dict(state := copy.deepcopy(source.state_dict()), assign=True)
    state["0.layout"].share_memory_()  # which frees its old memory
    assert_same(model, source)


@pytest.mark.parametrize("is_used_again", [False, True])
@pytest.mark.parametrize("how", ["cpu", "portable", "compiled"])
def test_a_layout_written_between_forward_and_backward_is_refused(how, is_used_again):
    if how == "compiled" and torch.__version__ < "2.4":
        pytest.skip("our operators need torch 2.4")
    model, source = sparse(), sparse()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    with ps.use_backend("portable" if how == "portable" else "cpu"):
        early = run(X)
        copy_in_place(model, source)
        late = run(X) if is_used_again else None
        with pytest.raises(RuntimeError, match="between its forward and its backward"):
            early.sum().backward()
        (run(X) if late is None else late).sum().backward()
    source(X).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, source[0].weight.grad)


def test_a_written_layout_drops_the_gradient_of_the_old_blocks():
    model = sparse()
    out = model(X)
    copy_in_place(model, copy.deepcopy(model))
    out.sum().backward()
    model(X)
    assert model[0].weight.grad is not None
    copy_in_place(model, sparse())
    model(X)
    assert model[0].weight.grad is None


def test_to_empty_keeps_the_layout():
    model = sparse()
    layout = model[0].layout
    assert model.to("meta").to_empty(device="cpu")[0].layout == layout
    source = sparse()
    copy_in_place(model, source)
    assert_same(model, source)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="assign came with torch 2.1")
def test_after_assign_an_earlier_state_dict_is_a_copy():
    model = sparse()
    source, state = copy.deepcopy(model), model.state_dict()
    model.load_state_dict(source.state_dict(), assign=True)
    state["0.layout"].copy_(sparse().state_dict()["0.layout"])
    assert_same(model, source)


def test_in_shared_memory_another_process_cannot_change_the_layout_unseen():
    model, source = sparse().share_memory(), sparse()
    assert all(buffer.is_shared() for buffer in model.buffers())

    def write_and_use():
        copy_in_place(model, source)
        assert model[0].layout == source[0].layout

    worker = torch.multiprocessing.get_context("fork").Process(target=write_and_use, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    with pytest.raises(RuntimeError, match="another layout"):
        model(X)


AVERAGES = {
    "equal": {},
    "exponential": {"avg_fn": lambda old, new, _: 0.9 * old + 0.1 * new},
    "slow": {"avg_fn": lambda old, new, _: 0.999 * old + 0.001 * new},
}
each_average = pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)


@each_average
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_equals_the_average_of_the_dense_ones(use_buffers, options):
    model = sparse(outputs=30)
    ours = AveragedModel(model, use_buffers=use_buffers, **options)
    expected = AveragedModel(model[0].to_dense(), **options)
    for _ in range(10):
        model[0].reset_parameters()
        ours.update_parameters(model)
        expected.update_parameters(model[0].to_dense())
    torch.testing.assert_close(ours(X), expected(X))


@each_average
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_refuses_to_mix_layouts(use_buffers, options):
    model = sparse()
    before, average = copy.deepcopy(model), AveragedModel(model, use_buffers=use_buffers, **options)
    average.update_parameters(model)
    swap_blocks(model)
    assert_same(average.module, before)
    average.update_parameters(model)
    with pytest.raises(RuntimeError, match="after the last change of layout"):
        average(X)


RELATIVES = {
    "as built": lambda model, average: (model, average),
    "pickled": lambda *both: pickle.loads(pickle.dumps(both)),
    "copied": lambda model, average: (model, copy.deepcopy(average)),
    "an equal model": lambda model, average: (loaded_with(model.state_dict()), average),
}


@pytest.mark.parametrize("relate", RELATIVES.values(), ids=RELATIVES)
def test_an_average_is_refused_only_once_its_own_model_has_changed(relate):
    if relate is RELATIVES["pickled"] and torch.__version__ < "2.1":
        pytest.skip("torch 2.0 cannot pickle any AveragedModel")
    for _ in range(15):
        model = sparse()
        bystander = copy.deepcopy(model)
        model, average = relate(model, AveragedModel(model, use_buffers=True))
        swap_blocks(bystander)
        for _ in range(5):
            average.update_parameters(model)
        assert_same(average.module, model)
        mask = model[0].layout.to_block_mask().clone()
        row = next(row for row in mask if row.any() and not row.all())
        row.copy_(row.roll(1))
        load(
            model,
            nn.Sequential(ps.nn.BlockSparseLinear(32, 32, ps.Layout.from_block_mask(mask, 8))),
        )
        average.update_parameters(model)
        with pytest.raises(RuntimeError, match="after the last change of layout"):
            average(X)
        load(average.module, model)
        average.update_parameters(model)
        assert_same(average.module, model)


def test_an_average_that_leaves_the_words_unchanged_is_refused_too():
    def layer(columns):
        mask = torch.eye(4)[list(columns)]
        return ps.nn.BlockSparseLinear(32, 32, ps.Layout.from_block_mask(mask, 8))

    model = layer([0, 0, 0, 0])
    average = AveragedModel(model, use_buffers=True)
    average.update_parameters(model)
    model.load_state_dict(layer([0, 0, 0, 1]).state_dict())  # (0 + 1) / 2 is cut to 0
    average.update_parameters(model)
    with pytest.raises(RuntimeError, match="another layout"):
        average(X)


def decay_towards(averages, tensors, decay):
    for average, tensor in zip(averages, tensors):
        average.copy_(decay * average + (1 - decay) * tensor)


@pytest.mark.filterwarnings("error:.*rounded")
@pytest.mark.parametrize("tensors_of", [state_entries, own_tensors])
@pytest.mark.parametrize("outputs", [32, 30])
@pytest.mark.parametrize("decay", [0.9, 0.9998])
def test_a_moving_average_in_place_may_round_the_words(tensors_of, outputs, decay):
    model = sparse(outputs=outputs)
    average, expected = copy.deepcopy(model), model[0].to_dense()
    for step in range(30):
        model[0].reset_parameters()
        decay_towards(tensors_of(average), tensors_of(model), decay)
        decay_towards(tensors_of(expected), tensors_of(model[0].to_dense()), decay)
        if step % 10 == 9:
            torch.testing.assert_close(average(X), expected(X))
    assert torch.equal(average.state_dict()["0.layout"], model[0].layout.to_tensor())


def test_functional_call_takes_a_moving_average_whose_words_are_rounded():
    model = sparse(outputs=30)
    average = {name: x.detach().clone() for name, x in parameters_and_buffers(model).items()}
    decay_towards(average.values(), own_tensors(model), 0.9)
    assert not torch.equal(average["0.layout"], model.get_buffer("0.layout"))
    torch.testing.assert_close(functional_call(model, average, X), model(X))


def test_a_layout_that_looks_like_rounding_is_taken_from_a_live_model_and_else_refused():
    def one_block(column):
        layout = ps.Layout.from_block_mask(torch.eye(8)[column : column + 1], 4)
        return nn.Sequential(ps.nn.BlockSparseLinear(32, 4, layout))

    model, source = one_block(7), one_block(6)
    copy_in_place(model, source)
    assert_same(model, source)
    model, state = one_block(7), source.state_dict()
    del source
    gc.collect()
    with pytest.raises(ValueError, match="load_state_dict"):
        functional_call(model, state, X)


def saved_file(model, folder):
    pytest.importorskip("safetensors.torch").save_model(model, str(folder / "model.safetensors"))
    return str(folder / "model.safetensors")


def test_safetensors_loads_another_number_of_blocks(tmp_path):
    model, source = sparse(0.25), sparse()
    pytest.importorskip("safetensors.torch").load_model(model, saved_file(source, tmp_path))
    assert_same(model, source)


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.mark.parametrize("density, device_map", [(0.25, None), (0.5, {"": "cpu"})])
def test_accelerate_loads_a_checkpoint(accelerate, tmp_path, density, device_map):
    model, source = sparse(density), sparse()
    accelerate.load_checkpoint_in_model(model, saved_file(source, tmp_path), device_map)
    assert_same(model, source)


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerate_dispatches_a_checkpoint(accelerate, tmp_path, place, offload_buffers):
    model, source = (nn.Sequential(*sparse(), *sparse()) for _ in range(2))
    accelerate.load_checkpoint_and_dispatch(
        model.to("meta"),
        saved_file(source, tmp_path),
        {"0": "cpu", "1": place},
        offload_folder=tmp_path / "offloaded",
        offload_buffers=offload_buffers,
    )
    for _ in range(2):
        torch.testing.assert_close(model(X), source(X))
    assert model[1].layout == source[1].layout


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads(accelerate, offload_buffers):
    source = sparse()
    model = accelerate.cpu_offload(copy.deepcopy(source), "cpu", offload_buffers)
    for _ in range(2):
        assert_same(model, source)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads_another_state(accelerate, offload_buffers):
    source = sparse()
    model = accelerate.cpu_offload(sparse(), "cpu", offload_buffers, source.state_dict())
    for _ in range(2):
        assert_same(model, source)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same(model, source)


def test_accelerate_restores_a_saved_state(accelerate, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(sparse())
    before = copy.deepcopy(model)
    accelerator.save_state(tmp_path)
    ps.pruning.prune(model, None, 0.25)
    accelerator.load_state(tmp_path)
    assert_same(model, before)
