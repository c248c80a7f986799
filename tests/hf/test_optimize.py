"""`ps.hf.optimize`."""

import copy
import gc
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.cpu import CpuKernels
from popsparse_py.hf._attention import budget

from support import tiny_transformers as tiny
from support.tiny_transformers import assert_close, generate, transformers

KEYS = 128
SMALL = ps.TopK(48, local=8, first=0)


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    monkeypatch.setattr(CpuKernels, "has_fast_bfloat16", lambda self: False)


@pytest.fixture
def early_budget(monkeypatch):
    """Makes "auto" select in sequences that are short enough to test."""
    monkeypatch.setattr(budget, "STEP", 200)
    monkeypatch.setattr(budget, "TAIL", 8)
    monkeypatch.setattr(budget, "selector", lambda step, *_: SMALL if step > 0 else None)


def plain(kind="llama", auto="AutoModelForCausalLM", **settings):
    config = tiny.configure(kind, **{"max_position_embeddings": 4096, **settings})
    return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


def optimized(model, **options):
    return ps.hf.optimize(copy.deepcopy(model), **options)


def tokens(length, batch=1):
    return torch.randint(1, 50, (batch, length))


def error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


def kinds(model):
    return {kind.__name__ for module in model.modules() for kind in type(module).__mro__}


@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_without_int8_a_decoder_generates_what_it_did(kind):
    model, batch = plain(kind), tiny.padded((0, 4, 9))
    fast, arguments = optimized(model, int8=False), (batch["input_ids"], batch["attention_mask"])
    for beams in 1, 2:
        assert_close(*(generate(x, *arguments, num_beams=beams) for x in (fast, model)))


@pytest.mark.parametrize(
    "kind, auto",
    [
        ("llama", "CausalLM"),
        ("gpt2", "CausalLM"),
        ("gemma2", "CausalLM"),
        ("bert", "MaskedLM"),
        ("bart", "Seq2SeqLM"),
    ],
)
def test_int8_stays_close_and_survives_saving(kind, auto, tmp_path):
    model, ids = plain(kind, f"AutoModelFor{auto}", tie_word_embeddings=True), tokens(9, 2)
    fast = optimized(model)
    assert not kinds(fast) & {"Linear", "Conv1D"}
    fast.tie_weights()
    assert fast.get_input_embeddings().weight.is_floating_point()
    assert 0 < error(fast(ids).logits, model(ids).logits) < 0.08
    fast.save_pretrained(tmp_path)
    loaded = ps.hf.optimize(ps.hf.from_pretrained(type(model), tmp_path))
    pickled = [] if tiny.IS_OLDEST else [pickle.loads(pickle.dumps(fast))]  # 5.4 pickles no Llama
    for twin in [loaded, copy.deepcopy(fast), *pickled]:
        assert torch.equal(twin(ids).logits, fast(ids).logits)


def test_a_second_call_changes_nothing_and_other_keys_replace_the_first():
    model, ids = plain(), tokens(300)
    fast = optimized(model, keys=KEYS)
    modules, logits = list(fast.modules()), fast(ids).logits
    assert ps.hf.optimize(fast, keys=KEYS) is fast and list(fast.modules()) == modules
    assert torch.equal(fast(ids).logits, logits)
    ps.hf.optimize(fast, keys=None)
    assert torch.equal(fast(ids).logits, optimized(model, keys=None)(ids).logits)
    assert not torch.equal(fast(ids).logits, logits)


@pytest.mark.parametrize("keys", ["auto", None, KEYS])
@pytest.mark.parametrize("select", [None, ps.TopK(KEYS, (1, 8))])
def test_a_registered_pattern_stays(keys, select):
    model, ids = tiny.build("llama", tiny.SINKS, select=select)[0], tokens(20)
    assert_close(generate(optimized(model, keys=keys, int8=False), ids), generate(model, ids))


def test_a_number_of_keys_is_a_topk_in_the_prompt_and_in_each_step():
    registered, ids = tiny.build("llama", P.full(), select=ps.TopK(KEYS))[0], tokens(300, 2)
    fast = copy.deepcopy(registered)
    fast.set_attn_implementation("sdpa")
    ps.hf.optimize(fast, keys=KEYS, int8=False)
    for options in {}, {"num_beams": 3}:
        assert_close(*(generate(x, ids, **options) for x in (fast, registered)))


@pytest.mark.parametrize("keys", ["auto", KEYS])
def test_padding_and_speculation_change_nothing(keys, early_budget):
    model = plain()
    fast, batch = optimized(model, keys=keys, int8=False), tiny.padded((0, 21, 130), 300)
    together = generate(fast, batch["input_ids"], batch["attention_mask"])[1]
    for logits, ids in zip(together, tiny.samples(batch)):
        assert_close(logits, generate(fast, ids)[1][0])
    ids = tokens(30).repeat(1, 10)
    guessed = generate(fast, ids, prompt_lookup_num_tokens=3, eos_token_id=50)  # 5.4 needs an end
    assert_close(guessed, generate(fast, ids))
    assert error(fast(ids).logits, model(ids).logits) > 1e-3


def test_the_budget_counts_the_real_tokens_of_each_sequence_or_document(early_budget):
    fast, batch = optimized(plain(), int8=False), tiny.padded((9, 21, 5), 300)
    given = batch["input_ids"], batch["attention_mask"]
    evicting = generate(fast, *given, past_key_values=ps.hf.EvictingCache(fast))
    assert_close(evicting, generate(fast, *given))
    kept = batch["attention_mask"]
    kept[0, 280:] = kept[1, 40:90] = kept[2] = 0
    batch["position_ids"] = (kept.cumsum(1) - 1).clamp(min=0)
    assert_close(fast(**batch).logits[kept == 1], tiny.each_alone(fast, tiny.samples(batch)[:2]))
    batch, documents = tiny.packed([[30, 270]])
    assert_close(fast(**batch).logits[0], tiny.each_alone(fast, documents))


def test_models_whose_patterns_had_one_name_each_keep_their_own():
    ids, first = tokens(20), ps.hf.optimize(tiny.build("llama", tiny.SINKS)[0], int8=False)
    expected = first(ids).logits
    ps.hf.optimize(tiny.build("llama", P.sliding_window(7))[0], int8=False)
    assert torch.equal(first(ids).logits, expected)


def test_a_pickled_cache_can_be_reordered():
    fast, ids = optimized(plain(), int8=False), tokens(9, 2)
    cache = transformers.DynamicCache(config=fast.config)
    fast(ids[:, :8], past_key_values=cache)
    cache = pickle.loads(pickle.dumps(cache))
    cache.reorder_cache(torch.tensor([1, 0]))
    step = fast(ids.flip(0)[:, 8:], past_key_values=cache).logits
    assert_close(step, fast(ids.flip(0)).logits[:, 8:])


def test_recognizing_a_norm_takes_memory_linear_in_its_width():
    model = plain(hidden_size=512, num_hidden_layers=1)
    with tiny.LargestTensor() as largest:
        ps.hf.optimize(model, int8=False)
    assert "FusedRMSNorm" in kinds(model) and largest.numel < 512 * 512


def test_auto_is_exact_until_its_first_step_and_in_an_encoder(early_budget):
    model, ids = plain(), tokens(300)
    found, expected = optimized(model, int8=False)(ids).logits, model(ids).logits
    assert_close(found[:, :200], expected[:, :200])
    assert error(found[:, 200:210], expected[:, 200:210]) > 1e-3
    model = plain("modernbert", "AutoModelForMaskedLM")
    assert_close(optimized(model, int8=False)(ids).logits, model(ids).logits)


def test_the_budget_of_auto():
    second, third, fourth = map(ps.TopK, (1024, 1152, 1536))
    step = ps.TopK(1536, score="bound")
    assert budget.runs(0, 2048, 0, 3) == [(2048, None)]
    whole = [(2048, None), (2048, second), (2048, third), (1981, fourth), (64, None), (3, step)]
    assert budget.runs(0, 8192, 3, 3) == whole
    assert budget.runs(8000, 4, 3, 3) == [(4, step)]
    assert budget.runs(8000, 1, 0, 8) == budget.runs(3000, 1, 0, 3) == [(1, None)]


def test_a_decoding_step_finds_one_key_among_unlike_neighbours():
    q, k = torch.ones(1, 1, 1, 8), torch.randn(1, 1, 8000, 8) / 10
    k[0, 0, 1600:1616], k[0, 0, 1605] = -1.0, 3.0
    selection = budget.for_decoding(7999, 1).choose(q, k, P.causal(), q_offset=7999)
    assert 1605 // 16 in selection.indices


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_int8_model_lets_go_of_its_checkpoint(tmp_path):
    model, ids = plain(hidden_size=128, intermediate_size=256), tokens(9)
    model.save_pretrained(tmp_path)
    fast = ps.hf.optimize(type(model).from_pretrained(tmp_path))
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_close(fast(ids).logits, optimized(model)(ids).logits)


def test_chunks_and_turns_equal_one_pass():
    fast, ids = optimized(plain(), keys=KEYS, int8=False), tokens(600)
    cache, ends = transformers.DynamicCache(), [0, 150, 151, 170, 171, 172, 599, 600]
    parts = [fast(ids[:, a:b], past_key_values=cache).logits for a, b in zip(ends, ends[1:])]
    assert_close(torch.cat(parts, 1), fast(ids).logits)


@pytest.mark.parametrize("change", ["crop", "reorder", "assign", "copy", "inference_mode"])
def test_the_cache_and_its_pooled_keys_follow_a_change(change):
    fast, ids = optimized(plain(), keys=KEYS, int8=False), tokens(300, 2)
    cache = transformers.DynamicCache(config=fast.config)
    with torch.inference_mode(change == "inference_mode"):
        for part in ids.split([299, 1], 1):
            fast(part, past_key_values=cache)
    if change == "crop":
        cache.crop(-150)
        ids = torch.cat([ids[:, :150], tokens(150, 2)], 1)
        fast(ids[:, 150:], past_key_values=cache)
    elif change == "copy":
        twin = copy.copy(cache)
        twin.layers = list(map(copy.copy, cache.layers))
    else:
        ids = ids[[1, 1]]
        for layer in cache.layers if change == "assign" else ():
            layer.keys, layer.values = layer.keys[[1, 1]], layer.values[[1, 1]]
        cache.reorder_cache(torch.tensor([0, 1] if change == "assign" else [1, 1]))
    ids = torch.cat([ids, tokens(2, 2)], 1)
    fast(ids[:, 300:301], past_key_values=cache)
    if change == "copy":
        fast(tokens(1, 2), past_key_values=twin)
    assert_close(fast(ids[:, 301:], past_key_values=cache).logits, fast(ids).logits[:, -1:])


def test_a_step_neither_copies_nor_pools_the_whole_cache(monkeypatch):
    fast = optimized(plain(num_hidden_layers=1), keys=KEYS)
    cache = fast(tokens(320)).past_key_values
    fast(tokens(1), past_key_values=cache)
    address, pooled, pool = cache.layers[0].keys.data_ptr(), [], CpuKernels.summarise
    monkeypatch.setattr(
        CpuKernels, "summarise", lambda *x: pooled.append(x[1].shape[2]) or pool(*x)
    )
    for _ in range(20):
        fast(tokens(1), past_key_values=cache)
    assert cache.layers[0].keys.data_ptr() == address and pooled == [16]


class Clamped(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x).clamp(max=7)) * self.up(x))


@pytest.mark.parametrize(
    "kind, activation, is_fused",
    [
        ("llama", "silu", True),
        ("gemma2", "gelu_pytorch_tanh", True),
        ("llama", "relu", False),
        ("llama", "clamped", False),
    ],
)
def test_only_known_formulas_are_fused(kind, activation, is_fused):
    model, ids = plain(kind, hidden_act=activation.replace("clamped", "silu")), tokens(9)
    for layer in model.model.layers if activation == "clamped" else ():
        layer.mlp = Clamped(layer.mlp)
    keys = set(model.state_dict())
    fast = optimized(model)
    assert ("FusedGatedMLP" in kinds(fast)) == is_fused and "FusedRMSNorm" in kinds(fast)
    assert keys <= set(fast.state_dict())
    ps.quantize(model, dense=True)
    assert error(fast(ids).logits, model(ids).logits) < 0.02


@pytest.mark.parametrize(
    "kind, settings, is_fused",
    [
        ("llama", {"attention_bias": True}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {}, False),  # a soft cap
        ("olmo", {"clip_qkv": 8.0}, False),
        ("helium", {}, False),  # RoPE on interleaved pairs
        ("ministral3", {}, False),  # a scale that follows the position
    ],
)
def test_only_plain_rotary_attention_is_fused(kind, settings, is_fused, monkeypatch):
    sizes = {"hidden_size": 32, "head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": 50, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
    if kind == "olmo" and tiny.IS_OLDEST:
        pytest.skip("OlmoConfig refuses its own defaults in transformers 5.4")
    config = transformers.AutoConfig.for_model(kind, **sizes, **rest, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    fast, batch, calls = optimized(model.eval()), tiny.padded((0, 4, 9)), []
    project = CpuKernels.rotary_projection
    monkeypatch.setattr(CpuKernels, "rotary_projection", lambda *x: calls.append(1) or project(*x))
    found = generate(fast, batch["input_ids"], batch["attention_mask"])
    assert len(calls) == is_fused * 2 * found[1].shape[1]
    for layer in fast.model.layers:  # a hook makes a module run its own code
        layer.self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert_close(found, generate(fast, batch["input_ids"], batch["attention_mask"]))


def test_transformers_still_finds_a_fused_attention_by_its_class():
    fast = optimized(plain())
    fast.set_attn_implementation("eager")
    assert len(fast(tokens(5), output_attentions=True).attentions) == len(fast.model.layers)


@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.act_fn", "self_attn.o_proj"])
def test_a_fused_module_follows_later_changes(name):
    fast, ids, seen = optimized(plain()), tokens(9), []
    before = fast(ids).logits
    fast.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: seen.append(1))
    assert error(fast(ids).logits, before) < 0.02 and seen == [1]
    assert error(ps.densify(fast)(ids).logits, before) < 0.08


def test_a_processor_with_bfloat16_gets_it_but_the_rotary_frequencies_do_not(monkeypatch):
    monkeypatch.setattr(CpuKernels, "has_fast_bfloat16", lambda self: True)
    model, ids = plain(), tokens(9)
    fast = optimized(model)
    assert fast.dtype is torch.bfloat16 and fast.model.rotary_emb.inv_freq.dtype is torch.float32
    assert fast.lm_head.scale.dtype is torch.float32
    found = fast(inputs_embeds=model.get_input_embeddings()(ids).detach()).logits
    assert found.dtype is torch.bfloat16 and error(found, model(ids).logits) < 0.1


@pytest.mark.parametrize("int8, dtype", [(True, torch.bfloat16), (False, torch.float32)])
def test_other_processors_run_no_products_in_bfloat16(int8, dtype):
    assert optimized(plain().bfloat16(), int8=int8)(tokens(3)).logits.dtype is dtype


def test_a_speech_model_still_takes_features_in_its_earlier_dtype():
    sizes = {**tiny.SETTINGS["bart"], "num_mel_bins": 4, "max_source_positions": 4}
    model, features = plain("whisper", "AutoModel", **sizes), torch.randn(1, 4, 8)
    found = optimized(copy.deepcopy(model).half()).encoder(input_features=features.half())[0]
    assert error(found, model.encoder(features)[0]) < 0.08


def test_compile_builds_one_graph_for_all_layers(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile(*x, **y, backend=backend))
    model = plain("gpt2", num_hidden_layers=3)
    fast, slow = optimized(model, compile=True), optimized(model)
    for ids in tokens(9, 2), tokens(12, 3):
        assert_close(fast(ids).logits, slow(ids).logits)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "kind, options, error, words",
    [
        ("bloom", {}, ValueError, "does not use transformers' AttentionInterface"),
        ("llama", {"keys": 16}, ValueError, "keys must be at least"),
        ("llama", {"keys": "all"}, TypeError, "keys"),
        ("llama", {"int8": "no"}, TypeError, "int8 must be True or False"),
        ("llama", {}, ValueError, "must be finite"),
    ],
)
def test_a_refused_model_stays_as_it_was(kind, options, error, words):
    model = plain(kind).train()
    model.lm_head.weight.data[0, 0] = float("nan")
    modules = list(model.modules())
    with pytest.raises(error, match=words):
        ps.hf.optimize(model, **options)
    assert list(model.modules()) == modules and model.config._attn_implementation == "eager"
    assert model.training and all(x.requires_grad for x in model.parameters())


def test_only_transformers_models_on_the_cpu():
    with pytest.raises(TypeError, match="must be a transformers model"):
        ps.hf.optimize(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="parameters on 'meta'"):
        ps.hf.optimize(plain().to("meta"))
