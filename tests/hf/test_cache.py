"""`EvictingCache` against the ordinary cache."""

import copy

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import (
    DECODERS,
    IS_OLDEST,
    SINKS,
    LargestTensor,
    assert_close,
    build,
    generate,
    padded,
    transformers,
)

WIDE_SINKS = P.sliding_window(15) | P.global_tokens(6)


def held(cache):
    """Keys a sample and head, by the memory that each layer really takes."""
    return [x.keys.untyped_storage().nbytes() // x.keys[:, :, 0].nbytes for x in cache.layers]


def compare(model, ids, mask=None, **options):
    cache = ps.hf.EvictingCache(model)
    expected = generate(model, ids, mask, **options)
    assert_close(generate(model, ids, mask, past_key_values=cache, **options), expected)
    return cache


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 5}])
def test_generation_is_the_same_in_bounded_memory(kind, options):
    batch = padded((0, 7, 7), 30)
    cache = compare(build(kind, SINKS)[0], batch["input_ids"], batch["attention_mask"], **options)
    assert cache.get_seq_length() == 36 and max(held(cache)) <= 2 + 2 + 2


@pytest.mark.parametrize(
    "kind, pattern, settings, keys",
    [
        ("llama", P.full(), {}, [36, 36]),
        ("llama", P.sliding_window(1), {}, [0, 0]),
        ("llama", P.fixed(5), {}, [8, 8]),
        ("llama", [P.sliding_window(n) for n in (2, 3, 9, 4)], {}, [8, 8]),
        ("llama", lambda n: P.sliding_window(4 + n), {}, [3, 4]),
        ("llama", P.sliding_window(3) | P.global_tokens([33]), {}, [3, 3]),
        ("llama", P.sliding_window(3) | P.global_tokens([50]), {}, [36, 36]),
        ("llama", P.sliding_window(3) | P.random_blocks(32, 4, 1), {}, [2, 2]),
        ("llama", P.from_function(lambda i, j: j % 3 == 0), {}, [36, 36]),
        ("llama", P.sliding_window(19), {"select": ps.TopK(8, (1, 4), 1, 0)}, [20, 20]),
        ("gemma3_text", SINKS, {"dense_tail": 1}, [4, 36]),
    ],
)
def test_it_keeps_what_later_queries_can_see(kind, pattern, settings, keys):
    cache = compare(build(kind, pattern, **settings)[0], torch.randint(1, 50, (2, 30)))
    assert [layer.keys.shape[2] for layer in cache.layers] == keys


def test_a_second_turn_a_copy_and_a_reset():
    model, _ = build("llama", SINKS)
    ids, cache = torch.randint(1, 50, (2, 40)), ps.hf.EvictingCache(model)
    with torch.no_grad():
        model(ids[:, :20], past_key_values=cache)
        for own in (copy.deepcopy(cache), cache):
            assert_close(model(ids[:, 20:], past_key_values=own).logits, model(ids).logits[:, 20:])
        cache.reset()
        assert_close(model(ids, past_key_values=cache).logits, model(ids).logits)


def test_gradients_pass_through_it():
    model, _ = build("llama", SINKS)
    ids, cache = torch.randint(1, 50, (1, 20)), ps.hf.EvictingCache(model)
    parts = [model(part, past_key_values=cache).logits for part in ids.split(8, 1)]
    losses = torch.cat(parts, 1).square().mean(), model(ids).logits.square().mean()
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.skipif(IS_OLDEST, reason="it does not tell a cache that tokens may be taken back")
def test_speculation_can_take_tokens_back():
    repeated = torch.randint(1, 50, (1, 50)).sort().values.repeat(1, 2)
    cache = compare(build("llama", SINKS)[0], repeated, prompt_lookup_num_tokens=3)
    assert max(held(cache)) < 10


def test_keys_that_are_gone_are_never_passed_over():
    model, _ = build("llama", SINKS)
    ids = torch.randint(1, 50, (1, 20))

    def filled():
        return model(ids, past_key_values=ps.hf.EvictingCache(model)).past_key_values

    cropped, outgrown, misused = filled(), filled(), filled()
    cropped.crop(-5)
    with pytest.raises(ValueError, match="has dropped keys that the model now needs"):
        model(ids[:, :1], past_key_values=cropped)
    ps.hf.register("tested", P.sliding_window(9))
    with pytest.raises(ValueError, match="has dropped keys that the model now needs"):
        model(ids[:, :1], past_key_values=outgrown)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match=r"name from ps\.hf\.register"):
        model(ids[:, :1], past_key_values=misused)


def test_it_refuses_other_models():
    with pytest.raises(ValueError, match=r"name from ps\.hf\.register"):
        ps.hf.EvictingCache(build("llama", SINKS)[1])
    with pytest.raises(ValueError, match="decoder alone"):
        ps.hf.EvictingCache(build("bart", P.full(), "AutoModel")[0])
    with pytest.raises(TypeError, match="transformers model"):
        ps.hf.EvictingCache(torch.nn.Linear(1, 1))


def sliding_cache():
    layer = transformers.cache_utils.DynamicSlidingWindowLayer
    return transformers.Cache([layer(6), layer(6)])


@pytest.mark.parametrize(
    "pattern, tail", [(SINKS, 0), (P.sliding_window(7), 0), (P.sliding_window(3), 1)]
)
def test_a_sliding_cache_that_lacks_keys_names_the_cure(pattern, tail):
    model, _ = build("llama", pattern, dense_tail=tail)
    with pytest.raises(ValueError, match="EvictingCache"):
        generate(model, torch.randint(1, 50, (1, 12)), past_key_values=sliding_cache())


@pytest.mark.parametrize("pattern", [P.sliding_window(6), P.from_function(lambda i, j: i - j < 6)])
def test_a_sliding_cache_serves_a_pattern_within_it(pattern):
    model, ids = build("llama", pattern)[0], torch.randint(1, 50, (1, 12))
    assert_close(generate(model, ids, past_key_values=sliding_cache()), generate(model, ids))


def test_a_topk_that_scores_keys_which_a_sliding_cache_lacks_names_the_cure():
    ids = torch.randint(1, 50, (3, 40))
    model, _ = build("mistral", P.full(), select=ps.TopK(12, (1, 4), 2, 0), sliding_window=22)
    actual = generate(model, ids, past_key_values=ps.hf.EvictingCache(model))
    assert_close(actual, generate(model, ids, use_cache=False))
    with pytest.raises(ValueError, match=r"first=0.*EvictingCache"):
        generate(model, ids)


@pytest.mark.filterwarnings("error:.*computes with its attention mask")
def test_a_model_with_a_device_map_builds_no_mask_and_evicts():
    accelerate = pytest.importorskip("accelerate")
    model, batch = build("llama", SINKS)[0], padded((0, 4))
    given = batch["input_ids"], batch["attention_mask"]
    expected, cache = generate(model, *given), ps.hf.EvictingCache(model)
    places = {name: "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places.update({f"layers.{n}": "cpu" for n in range(2)})
    accelerate.dispatch_model(model.model, places, force_hooks=True)
    assert_close(generate(model, *given, past_key_values=cache), expected)
    assert held(cache) == [2 + 2 + 2] * 2


def test_it_cannot_be_copied_by_its_keys_once_some_are_dropped():
    model = build("llama", SINKS)[0]
    cache = compare(model, torch.randint(1, 50, (1, 30)))
    with pytest.raises(ValueError, match=r"without their positions.*deepcopy"):
        transformers.DynamicCache(cache)


@pytest.mark.parametrize(
    "pattern, select",
    [(SINKS, None), (P.sliding_window(8), None), (WIDE_SINKS, ps.TopK(12, (1, 4), 2, 1))],
)
@torch.no_grad()
def test_a_step_allocates_for_the_held_keys_only(pattern, select):
    model, _ = build("llama", pattern, select=select, num_hidden_layers=1)
    ids, cache = torch.randint(1, 50, (1, 4001)), ps.hf.EvictingCache(model)
    model(ids[:, :-1], past_key_values=cache)
    last = ids[:, -1:].clone()
    with LargestTensor() as largest:
        step = model(last, past_key_values=cache).logits
    assert largest.numel < 2000
    assert_close(step, model(ids).logits[:, -1:])


@pytest.mark.parametrize(
    "pattern, select",
    [
        ([SINKS, P.fixed(3), P.sliding_window(2), ~P.band(1, 0) & SINKS], None),
        (WIDE_SINKS, ps.TopK(12, (1, 4), 2, 1)),
        (P.block_diagonal(18) | P.global_tokens(5), ps.TopK(16, (1, 4), 2, 1)),
        (P.fixed(7), ps.TopK(16, (1, 4), 1, 1)),
    ],
)
def test_scattered_keys_serve_a_padded_batch(pattern, select):
    batch = padded((0, 5), 45)
    batch["attention_mask"][0, 30:37] = 0
    model, _ = build("llama", pattern, select=select)
    compare(model, batch["input_ids"], batch["attention_mask"], prefill_chunk_size=20)


@pytest.mark.skipif(IS_OLDEST, reason="this Falcon-H1 has a cache class of its own")
def test_it_evicts_from_a_layer_that_also_has_recurrent_states():
    sizes = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
    model, _ = build("falcon_h1", SINKS, num_key_value_heads=2, **sizes)
    ids = torch.randint(1, 50, (1, 15)).repeat(1, 2)
    assert held(compare(model, ids, num_beams=2)) == [4, 4]
    assert max(held(compare(model, ids, prompt_lookup_num_tokens=3))) < 10


@pytest.mark.parametrize("thinned", [0, 1])
@torch.no_grad()
def test_a_cache_thinned_in_one_layer_is_taken_as_by_sdpa(thinned):
    ours, sdpa = build("llama", P.full())
    sdpa.set_attn_implementation("sdpa")
    ids = torch.randint(1, 50, (2, 13))

    def step(model):
        cache = sdpa(ids[:, :12]).past_key_values
        layer = cache.layers[thinned]
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]
        return model(ids[:, 12:], position_ids=torch.tensor([[12]]), past_key_values=cache).logits

    assert_close(step(ours), step(sdpa))
    ps.hf.register("tested", SINKS)
    with pytest.raises(ValueError, match="positions are unknown"):
        step(ours)


def test_a_new_pattern_raises_at_the_first_query_that_needs_a_dropped_key():
    model, _ = build("llama", SINKS, num_hidden_layers=1)
    ids, cache = torch.randint(1, 50, (1, 23)), ps.hf.EvictingCache(model)
    model(ids[:, :20], past_key_values=cache)
    ps.hf.register("tested", SINKS | P.global_tokens([22]))
    assert_close(model(ids[:, 20:22], past_key_values=cache).logits, model(ids).logits[:, 20:22])
    with pytest.raises(ValueError, match="has dropped keys that the model now needs"):
        model(ids[:, 22:], past_key_values=cache)
