"""`select`, `dense_tail` and settings for each layer, and models that choose their own keys."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py.hf._attention import run

from support.tiny_transformers import (
    IS_OLDEST,
    SINKS,
    additive,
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

TOPK = ps.TopK(12, (1, 4), local=2, first=1)
ROWS = ps.TopK(16, (4, 4), local=1, first=1)
SETTINGS = {
    "select": (P.full(), TOPK, 0),
    "select in rows": (P.full(), ROWS, 0),
    "select in a pattern": (P.sliding_window(19), ps.TopK(16, (1, 4), 2, 1, "bound", True), 0),
    "tail": (SINKS, None, 3),
    "select and tail": (P.full(), TOPK, 5),
    "by layer": (lambda n: [SINKS, P.full()][n], lambda n: [None, TOPK][n], 2),
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def use_dense_reference(model, pattern, select, tail):
    """For one unpadded sequence, with the model's own window if it has one."""

    def attend(layer, q, k, v, _, scaling, sliding_window=None, **__):
        own, rule = (x(layer.layer_idx) if callable(x) else x for x in (pattern, select))
        length, model_mask = q.shape[2], P.sliding_window(sliding_window or q.shape[2])
        kept = additive(model_mask & own, length).expand(1, 4, -1, -1) == 0
        if rule is not None:
            body = q[:, :, : max(length - tail, 0)]
            lists = rule.choose(body, k, model_mask & own, q_offset=0).indices
            lists = lists.repeat_interleave(4 // lists.shape[1], 1)
            lists = lists.repeat_interleave(rule.block[0], 2)[:, :, : body.shape[2]]
            listed = (lists[..., None] == torch.arange(length) // rule.block[1]).any(3)
            kept[:, :, : body.shape[2]] &= listed
        if tail:
            kept[:, :, -tail:] = additive(model_mask, length)[:, :, -tail:] == 0
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (q @ k.mT * scaling).masked_fill(~kept, -torch.inf).softmax(3)
        return (weights @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("reference", attend)
    model.set_attn_implementation("reference")


def models(setting, kind="llama", **more):
    pattern, select, tail = setting
    ours, reference = build(kind, pattern, select=select, dense_tail=tail, **more)
    use_dense_reference(reference, *setting)
    return ours, reference


@every_setting
@pytest.mark.parametrize("right_padding", [0, 6])
def test_a_padded_batch_trains_as_each_sample_does(setting, right_padding):
    ours, reference = models(setting)
    batch = padded((0, 3, 8, 38), 40)
    batch["attention_mask"][1, 40 - right_padding :] = 0
    actual = ours(**batch).logits[batch["attention_mask"] == 1]
    expected = each_alone(reference, samples(batch))
    assert_close(actual, expected)
    assert_close(gradients(ours, actual), gradients(reference, expected))
    reference.set_attn_implementation("eager")
    assert (expected - each_alone(reference, samples(batch))).abs().max() > 0.1


@every_setting
def test_packed_documents_train_as_each_does(setting):
    ours, reference = models(setting, "mistral", sliding_window=25)
    batch, documents = packed([[27, 1, 22], [50], [3, 47]])
    actual = ours(**batch, use_cache=False).logits.flatten(0, 1)
    expected = each_alone(reference, documents)
    assert_close(actual, expected)
    assert_close(gradients(ours, actual), gradients(reference, expected))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind, window", [("llama", None), ("mistral", 22)])
def test_decoding_with_a_topk_equals_one_unpadded_pass(kind, window, cache):
    rule = ps.TopK(16, (1, 4), local=2, first=1)
    ours, _ = build(kind, P.full(), select=rule, sliding_window=window)
    batch = padded((0, 3, 10), 30)
    mask = batch["attention_mask"]
    tokens, logits = generate(ours, batch["input_ids"], mask, cache_implementation=cache)
    for sequence, start, steps in zip(tokens, mask.argmax(1), logits):
        assert_close(steps, ours(sequence[None, start:-1]).logits[0, -7:])


def test_with_a_tail_decoding_is_dense():
    ours, reference = models((P.full(), TOPK, 4))
    tokens, logits = generate(ours, torch.randint(1, 50, (1, 30)))
    use_dense_reference(reference, P.full(), TOPK, 4 + 6)
    assert_close(logits, reference(tokens[:, :-1]).logits[:, -7:])


@every_setting
def test_beams_and_samples_do_not_depend_on_the_padding(setting):
    ours, _ = models(setting)
    ids = torch.randint(1, 50, (1, 25))
    longer = torch.nn.functional.pad(ids, (3, 0))
    for options in ({"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}):
        results = []
        for prompt in (ids, longer):
            torch.manual_seed(0)
            out = ours.generate(prompt, attention_mask=prompt != 0, max_new_tokens=5, **options)
            results.append(out[:, -5:])
        assert torch.equal(*results)


@pytest.mark.parametrize("pattern, select", [(SINKS, None), (P.full(), TOPK)])
def test_a_left_padded_batch_takes_one_call(pattern, select, monkeypatch):
    batches = []

    def counted(q, *arguments, **options):
        batches.append(len(q))
        return ps.attention(q, *arguments, **options)

    monkeypatch.setattr(run, "attention", counted)
    batch = padded(range(32), 40)
    generate(build("llama", pattern, select=select)[0], batch["input_ids"], batch["attention_mask"])
    assert batches == [32] * 2 * 7


def test_a_layer_without_an_index_is_numbered_by_its_place():
    numbers = []

    def pattern(number):
        numbers.append(number)
        return P.band(1, 1)

    build("vit", pattern, "AutoModel", image_size=4, patch_size=2)[0](torch.randn(1, 3, 4, 4))
    assert numbers == [0, 1]


def test_what_a_function_returns_is_checked():
    ids = torch.randint(1, 50, (1, 6))
    with pytest.raises(TypeError, match="the result of pattern must"):
        build("llama", lambda n: None)[0](ids)
    with pytest.raises(TypeError, match="the result of select must"):
        build("llama", P.full(), select=lambda n: 5)[0](ids)


CHOOSERS = {
    "glm_moe_dsa": {
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "index_head_dim"), 8),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "num_key_value_heads"), 4),
        "index_topk": 5,
        "index_n_heads": 32,
        "mlp_layer_types": ["dense"] * 2,
    },
    "minimax_m3_vl_text": {
        **dict.fromkeys(("num_key_value_heads", "index_n_heads", "index_topk_blocks"), 2),
        **dict.fromkeys(("head_dim", "index_head_dim", "rotary_dim", "dense_intermediate_size"), 8),
        "index_block_size": 3,
        "layer_types": ["indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
    },
}


def chooser(kind, pattern, **more):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return build(kind, pattern, **CHOOSERS[kind], **more)


@pytest.mark.parametrize("kind", CHOOSERS)
def test_a_model_that_chooses_its_keys_runs_on_its_lists(kind, monkeypatch):
    selections = []

    def noted(*arguments, **options):
        selections.append(options["select"])
        return ps.attention(*arguments, **options)

    monkeypatch.setattr(run, "attention", noted)
    ours, eager = chooser(kind, P.full())
    batch = padded((0, 4), 17)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert_close(ours(**batch).logits[mask == 1], eager(**batch).logits[mask == 1])
    assert_close(generate(ours, ids, mask), generate(eager, ids, mask))
    assert {type(selection) for selection in selections} == {ps.Selection}
    with pytest.raises(ValueError, match="select must be None"):
        chooser(kind, P.full(), select=TOPK)[0](ids)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pattern_narrows_a_model_s_own_choice_from_each_sample_s_start(cache):
    if cache == "static" and IS_OLDEST:
        pytest.skip("this GLM fails on a static cache with any attention")
    ours, eager = chooser("glm_moe_dsa", SINKS)
    batch = padded((0, 4), 17)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    tokens, logits = generate(ours, ids, mask, cache_implementation=cache)
    assert_close(logits[1], ours(tokens[1:, 4:-1]).logits[0, -7:])
    assert (ours(ids[:1]).logits - eager(ids[:1]).logits).abs().max() > 0.1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_topk_selects_among_the_keys_that_a_mask_of_four_dimensions_keeps(is_compiled):
    ours, reference = models((P.full(), TOPK, 0), num_hidden_layers=1)
    if is_compiled:
        torch._dynamo.reset()
        ours.model.layers[0].self_attn.compile(backend="eager")
    ids, halves = torch.randint(1, 50, (2, 48)), P.documents([24, 24]) & P.causal()
    mask = torch.cat([additive(halves, 48), additive(P.causal(), 48)])
    actual = ours(ids, attention_mask=mask, use_cache=False).logits.flatten(0, 1)
    expected = each_alone(reference, [ids[:1, :24], ids[:1, 24:], ids[1:]])
    assert_close(actual, expected)
    assert_close(gradients(ours, actual), gradients(reference, expected))


@pytest.mark.parametrize("kind", CHOOSERS)
def test_a_checkpointed_layer_that_chooses_its_keys_knows_the_padding(kind):
    ours, _ = chooser(kind, SINKS, dense_tail=3)
    batch = padded((0, 3), 17)
    batch["attention_mask"][0, -5:] = 0
    embedding = ours.get_input_embeddings()  # the indexer's weights get no gradient
    expected = gradients(embedding, each_alone(ours, samples(batch)))
    ours.train().gradient_checkpointing_enable()
    actual = ours(**batch).logits[batch["attention_mask"] == 1]
    assert_close(gradients(embedding, actual), expected)


@pytest.mark.parametrize("kind", ["llama", "stablelm"])
@pytest.mark.parametrize("pattern, select, tail", [(SINKS, None, 1), (P.full(), ROWS, 0)])
def test_speculation_gives_greedy_search_s_logits(kind, pattern, select, tail):
    model, assistant = build(kind, pattern, select=select, dense_tail=tail)
    ids, never = torch.randint(1, 50, (1, 15)).repeat(1, 2), 50  # transformers 5.4 needs an end
    expected, whole = generate(model, ids), model(ids).logits
    assert_close(generate(model, ids, prompt_lookup_num_tokens=5, eos_token_id=never), expected)
    assistant.generation_config.assistant_confidence_threshold = 0
    assert_close(generate(model, ids, assistant_model=assistant), expected)
    with torch.no_grad():  # other calls are not taken for speculation
        assert_close(model.lm_head(model.model(ids)[0]), whole)
        assert_close(model(ids, logits_to_keep=9).logits, whole[:, -9:])


def test_speculation_in_an_encoder_decoder_model():
    model, assistant = build("bart", SINKS, "AutoModelForSeq2SeqLM", dense_tail=1)
    ids, options = torch.randint(1, 50, (1, 9)), {"forced_eos_token_id": None}
    assistant.generation_config.assistant_confidence_threshold = 0
    actual = generate(model, ids, assistant_model=assistant, **options)
    assert_close(actual, generate(model, ids, **options))
