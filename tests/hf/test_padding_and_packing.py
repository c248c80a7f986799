"""However sequences are padded or packed, each gets what it gets alone."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import (
    SINKS,
    assert_close,
    build,
    each_alone,
    generate,
    gradients,
    packed,
    padded,
    samples,
    transformers,
)

SETTINGS = {
    "window": {"pattern": P.sliding_window(4)},
    "first tokens": {"pattern": SINKS},
    "top-k": {"pattern": P.full(), "select": ps.TopK(12, (1, 4), 2, 1)},
    "rows and tail": {"pattern": P.full(), "select": ps.TopK(16, (4, 4), 1, 1), "dense_tail": 3},
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def with_gaps(length=36):
    batch = padded((0, 3, 0), length)
    kept = batch["attention_mask"]
    kept[0, 8:14] = kept[1, 20:21] = kept[1, -4:-1] = kept[2, -5:] = 0
    return {**batch, "position_ids": (kept.cumsum(1) - 1).clamp(min=0)}


@every_setting
def test_padding_between_real_tokens_is_not_counted(setting):
    model, batch = build("mistral", sliding_window=25, **setting)[0], with_gaps()
    actual = model(**batch).logits[batch["attention_mask"] == 1]
    expected = each_alone(model, samples(batch))
    assert_close(actual, expected)
    assert_close(gradients(model, actual), gradients(model, expected))


@every_setting
@pytest.mark.parametrize("cache", ["dynamic", "static", "evicting"])
def test_decoding_after_gaps_equals_the_unpadded_run(setting, cache):
    model, batch = build("llama", num_hidden_layers=1, **setting)[0], with_gaps()
    batch["attention_mask"][2, -1] = 1
    options = {"cache_implementation": cache}
    if cache == "evicting":
        options = {"past_key_values": ps.hf.EvictingCache(model)}
    logits = generate(model, batch["input_ids"], batch["attention_mask"], **options)[1]
    assert_close(logits, torch.cat([generate(model, ids)[1] for ids in samples(batch)]))


@pytest.mark.parametrize("setting", ["first tokens", "top-k"])
@torch.no_grad()
def test_a_second_turn_follows_a_right_padded_first(setting):
    model, batch = build("llama", **SETTINGS[setting])[0], with_gaps()
    (ids, kept, positions), cache = batch.values(), ps.hf.EvictingCache(model)
    logits = [
        model(ids[:, a:b], kept[:, :b], positions[:, a:b], cache).logits
        for a, b in ((0, 12), (12, 34), (34, 36))
    ]
    assert_close(torch.cat(logits, 1)[kept == 1], each_alone(model, samples(batch)))


def test_a_sliding_cache_that_spent_its_window_on_a_gap_names_the_cure():
    model, batch = build("mistral", P.sliding_window(4))[0], with_gaps()
    ids, kept = batch["input_ids"][:2], batch["attention_mask"][:2]
    expected = torch.cat([generate(model, x)[1] for x in samples(batch)[:2]])
    assert_close(generate(model, ids[:1], kept[:1])[1], expected[:1])  # that gap is long past
    with pytest.raises(ValueError, match="EvictingCache"):
        generate(model, ids, kept)
    actual = generate(model, ids, kept, past_key_values=ps.hf.EvictingCache(model))
    assert_close(actual[1], expected)


def test_prefix_tuning_with_left_padding():
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(build("llama", SINKS)[0], config), padded((0, 4))
    alone = [model(ids, torch.ones_like(ids)).logits[0] for ids in samples(batch)]
    kept = torch.nn.functional.pad(batch["attention_mask"], (3, 0), value=1)
    logits = model.base_model(
        batch["input_ids"], kept, batch["position_ids"] + 3, model.get_prompt(2)
    ).logits
    assert_close(logits[batch["attention_mask"] == 1], torch.cat(alone))


def test_gaps_in_an_encoder_and_in_a_mask_of_four_dimensions():
    batch = with_gaps()
    real = batch["attention_mask"] == 1
    encoder = build("bert", P.longformer(4, 1), "AutoModel")[0]
    assert_close(encoder(**batch)[0][real], torch.cat([encoder(x)[0][0] for x in samples(batch)]))
    decoder, mask = build("llama", SINKS)[0], real[:, None, None] & torch.ones(36, 36).tril().bool()
    actual = decoder(**{**batch, "attention_mask": mask}).logits[real]
    assert_close(actual, each_alone(decoder, samples(batch)))


@pytest.mark.parametrize("setting", [{"pattern": P.full()}, *SETTINGS.values()])
def test_positions_that_restart_keep_documents_apart_beside_a_cache_and_a_mask(setting):
    model, (batch, documents) = build("llama", **setting)[0], packed([[1, 23, 6], [30]])
    expected = each_alone(model, documents)
    assert_close(model(**batch).logits.flatten(0, 1), expected)
    kept = torch.ones(2, 33, dtype=torch.bool)
    kept[0, [0, 25, 26]] = kept[1, -3:] = False
    spread = {x: torch.zeros(2, 33).long().masked_scatter(kept, y) for x, y in batch.items()}
    assert_close(model(**spread, attention_mask=kept).logits[kept], expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama4_text", "bert", "modernbert"])
def test_the_stock_flattening_collator(kind):
    """Llama 4 and ModernBERT do not pass `position_ids` on to their layers."""
    pattern = P.band(3, 3) | P.global_tokens(1)
    model, documents = build(kind, pattern, "AutoModel")[0], packed([[9, 1, 7]])[1]
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": x[0]} for x in documents])
    del batch["labels"]
    expected = torch.cat([model(ids)[0] for ids in documents], 1)
    assert_close(model(**batch)[0], expected)
    assert_close(model(**batch, attention_mask=torch.ones(1, 17))[0], expected)


def test_positions_may_start_above_zero_skip_and_repeat():
    ours, eager = build("llama", P.full())
    ids, positions = torch.randint(1, 50, (1, 8)), torch.tensor([[2, 3, 3, 3, 9, 4, 2, 3]])
    parts = zip(ids.split(6, 1), positions.split(6, 1))
    expected = torch.cat([eager(x, position_ids=y).logits for x, y in parts], 1)
    assert_close(ours(ids, position_ids=positions).logits, expected)
    assert_close(*(model(ids, position_ids=positions * 0).logits for model in (ours, eager)))
    with pytest.raises(ValueError, match="need an empty cache"):
        ours(ids, position_ids=positions, past_key_values=ours(ids).past_key_values)


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
def test_decoding_on_from_packed_documents_is_refused(kind):
    model, (batch, _) = build(kind, P.full())[0], packed([[7, 5]])
    cache = model(**batch).past_key_values
    with pytest.raises(ValueError, match="does not record packed documents"):
        model(torch.tensor([[1]]), position_ids=torch.tensor([[5]]), past_key_values=cache)
    batch = padded((7,))  # the same length and positions, but one document
    actual = generate(model, batch["input_ids"], batch["attention_mask"])[1]
    assert_close(actual, generate(model, *samples(batch))[1])


def test_a_dense_tail_after_gaps_keeps_to_the_model_s_own_chunks():
    model, _ = build("llama4_text", SINKS, dense_tail=6, num_hidden_layers=1)
    batch = with_gaps()
    actual = model(**batch).logits[batch["attention_mask"] == 1]
    assert_close(actual, each_alone(model, samples(batch)))
