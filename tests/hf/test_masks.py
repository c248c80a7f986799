"""Masks in other forms than `[batch, length]`, and layers that a pattern is not meant for."""

import copy
import warnings

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import (
    SINKS,
    additive,
    assert_close,
    build,
    configure,
    each_alone,
    flattened,
    generate,
    gradients,
    packed,
    padded,
    samples,
    transformers,
)

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}


@pytest.mark.parametrize("pattern", [P.full(), SINKS])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "llama4_text", "stablelm"])
@pytest.mark.parametrize("mask", ["none", "ones", "four dimensions"])
def test_cu_seq_lens_keep_documents_apart(kind, pattern, mask):
    ours, _ = build(kind, pattern)
    _, documents = packed([[3, 2, 11]])
    if mask == "four dimensions":  # which stands in for the model's own window too
        given = additive(P.causal(), 16)
        alone = [ours(x, attention_mask=additive(P.causal(), x.shape[1])) for x in documents]
    else:
        given, alone = torch.ones(1, 16) if mask == "ones" else None, map(ours, documents)
    actual = ours(**flattened(documents), attention_mask=given).logits
    assert_close(actual, torch.cat([out.logits for out in alone], 1))


def test_flattened_documents_equal_eager_on_each_alone():
    ours, eager = build("llama", P.full())
    documents = torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9]])
    assert_close(ours(**flattened(documents)).logits[0], each_alone(eager, documents))


def test_cu_seq_lens_in_an_encoder():
    ours, _ = build("bert", P.longformer(2, 1), "AutoModel")
    _, documents = packed([[3, 2, 11]])
    batch = flattened(documents)
    del batch["labels"]
    assert_close(ours(**batch)[0], torch.cat([ours(ids)[0] for ids in documents], 1))


@pytest.mark.parametrize("kind", ["llama", "stablelm"])
def test_cu_seq_lens_may_leave_out_the_padding_at_the_end(kind):
    ours, _ = build(kind, SINKS)
    _, documents = packed([[3, 9, 4]])
    batch = flattened(documents)
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = batch["cu_seq_lens_q"][:-1]
    assert_close(ours(**batch).logits[0, :12], each_alone(ours, documents[:2]))


@pytest.mark.parametrize("kind", ["llama", "stablelm"])
def test_cu_seq_lens_that_do_not_fit_raise(kind):
    ours, _ = build(kind, SINKS)
    batch = flattened(packed([[3, 4]])[1])
    with pytest.raises(ValueError, match="need an empty cache"):
        ours(**batch, past_key_values=ours(batch["input_ids"]).past_key_values)
    with pytest.raises(ValueError, match="counts 14 tokens, but the layer has 7"):
        ours(**{**batch, "cu_seq_lens_q": batch["cu_seq_lens_q"] * 2})


def test_a_mask_of_four_dimensions_is_added_and_gets_a_gradient():
    ours, eager = build("llama", P.band(3, 2))
    ids = torch.randint(1, 50, (2, 9))
    mask = torch.randn(2, 4, 9, 9).masked_fill(torch.rand(2, 1, 9, 9).triu(1) > 0.5, -1e4)
    actual = ours(ids, attention_mask=mask.requires_grad_()).logits
    expected = eager(ids, attention_mask=mask + additive(P.band(3, 2), 9)).logits
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x.square().mean(), mask) for x in (actual, expected)))
    with pytest.raises(TypeError, match="must be bool"):
        ours(ids, attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.int64))


@pytest.mark.parametrize("select", [None, ps.TopK(12, (1, 4), 2, 1)])
@pytest.mark.parametrize("is_bool", [False, True])
def test_padding_and_documents_are_read_from_a_mask_of_four_dimensions(is_bool, select):
    ours, _ = build("llama", P.full() if select else SINKS, select=select)

    def given(kept):
        kept = kept[:, None] & torch.ones(30, 30, dtype=torch.bool).tril()
        return kept if is_bool else torch.where(kept, 0, torch.finfo(torch.float32).min)

    batch = padded((0, 5), 30)
    real = batch["attention_mask"] == 1
    logits = ours(**{**batch, "attention_mask": given(real[:, None])}).logits
    assert_close(logits[real], each_alone(ours, samples(batch)))

    batch, documents = packed([[7, 23], [30]])
    numbers = (batch["position_ids"] == 0).cumsum(1)
    logits = ours(**batch, attention_mask=given(numbers[:, :, None] == numbers[:, None])).logits
    assert_close(logits.flatten(0, 1), each_alone(ours, documents))


def test_a_learnt_prefix_in_the_cache():
    ours, eager = build("llama", P.full())
    prefix, batch = torch.randn(2, 2, 4, 2, 3, 8, requires_grad=True), padded()
    real = batch["attention_mask"] == 1
    mask = torch.nn.functional.pad(real, (3, 0), value=True)
    results = []
    for model in (ours, eager):
        cache = transformers.DynamicCache([tuple(layer) for layer in prefix])
        logits = model(batch["input_ids"], mask, past_key_values=cache).logits[real]
        results.append([logits, *torch.autograd.grad(logits.square().mean(), prefix)])
    assert_close(*results)


def gemma_3(**options):
    config = transformers.Gemma3Config(
        text_config=configure("gemma3_text").to_dict(), vision_config=VISION, mm_tokens_per_image=4
    )
    return build(config, P.full(), "AutoModelForImageTextToText", **options)


def test_a_topk_spends_nothing_on_later_keys_beside_an_image():
    ours, _ = gemma_3(select=ps.TopK(16, (1, 4), 2, 1))
    ids, types = torch.randint(1, 50, (2, 60)), torch.zeros(2, 60, dtype=torch.int64)
    types[0, 4:8] = 1
    logits = ours(ids, token_type_ids=types).logits
    assert_close(logits[1:], ours(ids[1:]).logits)
    assert_close(logits[:, :40], ours(ids[:, :40], token_type_ids=types[:, :40]).logits)
    whole = gemma_3()[1]
    whole.load_state_dict(ours.state_dict())
    assert_close(logits[:, :16], whole(ids, token_type_ids=types).logits[:, :16])


@pytest.mark.parametrize("images", [0, 1])
def test_gemma_3_sees_a_whole_image(images):
    ours, eager = gemma_3()
    batch = padded((0, 2), 14)
    real = batch["attention_mask"] == 1
    batch["token_type_ids"] = images * (torch.arange(14) // 4 == 1).expand(2, -1)
    assert_close(ours(**batch).logits[real], eager(**batch).logits[real])
    given, types = (batch["input_ids"], batch["attention_mask"]), batch["token_type_ids"]
    ps.hf.register("tested", P.sliding_window(20))
    actual = generate(ours, *given, token_type_ids=types, past_key_values=ps.hf.EvictingCache(ours))
    assert_close(actual, generate(ours, *given, token_type_ids=types))


def test_a_causal_pattern_leaves_a_vision_tower_whole():
    config = transformers.LlavaConfig(
        text_config=configure("llama"), vision_config={"model_type": "clip_vision_model", **VISION}
    )
    ours, eager = build(config, SINKS, "AutoModelForImageTextToText")
    image, ids = torch.randn(1, 3, 4, 4), torch.randint(1, 50, (1, 9))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_close(ours.model.vision_tower(image)[0], eager.model.vision_tower(image)[0])
        expected = eager(ids, attention_mask=additive(P.causal() & SINKS, 9))
        assert_close(ours(ids).logits, expected.logits)


def test_a_causal_pattern_reaches_only_the_decoder_of_a_pair():
    ours, eager = build("bart", SINKS, "AutoModel")
    ids, answer = torch.randint(1, 50, (2, 2, 9))
    expected = eager(ids, None, answer, additive(P.causal() & SINKS, 9))
    assert_close(ours(ids, None, answer)[0], expected[0])


def test_an_encoder_takes_a_causal_pattern_only_beside_a_causal_mask():
    ours, eager = build("bert", SINKS, "AutoModel")
    ids = torch.randint(1, 50, (1, 9))
    with pytest.raises(ValueError, match=r"is causal, but .* no causal layer: use a two-sided"):
        ours(ids)
    expected = eager(ids, additive(P.causal() & SINKS, 9))
    assert_close(ours(ids, additive(P.causal(), 9))[0], expected[0])


@pytest.mark.parametrize("compiled", ["nothing", "decoder", "layer"])
def test_unmarked_cross_attention_is_left_whole_at_equal_lengths(compiled):
    sizes = {"decoder_num_hidden_layers": 2, "decoder_num_attention_heads": 4}
    _, eager = build("moonshine", SINKS, "AutoModel", encoder_num_hidden_layers=1, **sizes)
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("tested")
    torch._dynamo.reset()
    if compiled == "layer":  # whose wrapper then bears the name
        layer = ours.decoder.layers[0]
        layer.encoder_attn = torch.compile(layer.encoder_attn, backend="eager")
    decoder = (
        torch.compile(ours.decoder, backend="eager") if compiled == "decoder" else ours.decoder
    )
    ids, heard = torch.randint(1, 50, (2, 9)), {"encoder_hidden_states": torch.randn(2, 9, 32)}
    expected = eager.decoder(ids, additive(P.causal() & SINKS, 9), **heard)[0]
    assert_close(decoder(ids, **heard, use_cache=False)[0], expected)


def test_a_layer_that_is_given_other_tokens_is_left_whole_under_any_name():
    ours, eager = (x.encoder.layers[0].self_attn for x in build("bart", P.band(1, 1), "AutoModel"))
    own, other = torch.randn(2, 2, 9, 32)
    assert_close(ours(own, key_value_states=other)[0], eager(own, key_value_states=other)[0])
    assert_close(ours(own)[0], eager(own, attention_mask=additive(P.band(1, 1), 9))[0])


@pytest.mark.parametrize("kind", ["deberta-v2", "bloom", "mpt", "xglm", "longformer", "fnet"])
def test_a_model_with_its_own_attention_takes_full_and_refuses_a_pattern(kind):
    ours, eager = build(kind, P.full(), "AutoModel")
    ids = torch.randint(1, 50, (2, 6))
    assert_close(ours(ids)[0], eager(ids)[0])
    message = r"no layer of \w+ can take the pattern 'tested' \(band\(0, 0\)\)"
    with pytest.raises(ValueError, match=message), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        build(kind, P.band(0, 0), "AutoModel")[0](ids)
    with pytest.raises(ValueError, match=message):  # the name was registered again
        ours(ids)


def test_t5_equals_eager():
    ours, eager = build("t5", P.full(), "AutoModel")
    batch, answer = padded(), torch.randint(1, 50, (4, 5))
    given = batch["input_ids"], batch["attention_mask"], answer
    assert_close(*(gradients(model, model(*given)[0]) for model in (ours, eager)))


def test_one_kind_of_layer_with_its_own_attention_warns():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    with pytest.warns(UserWarning, match="is ignored by BigBirdPegasusEncoderAttention"):
        build("bigbird_pegasus", P.band(1, 1), "AutoModel", **sizes)


@pytest.mark.filterwarnings("ignore:.*computes with its attention mask")
@pytest.mark.parametrize("other", ["eager", "sdpa", "whole"])
@pytest.mark.parametrize("for_model", [False, True])
def test_a_layer_s_own_setting_wins(other, for_model):
    ps.hf.register("whole", P.full())
    mixed, _ = build("llama", SINKS)
    ps.hf.register("by_layer", lambda n: SINKS if (n == 1) == for_model else P.full())
    expected = copy.deepcopy(mixed)
    expected.set_attn_implementation("by_layer")
    layer = mixed.model.layers[1].self_attn
    layer.config = copy.deepcopy(layer.config)
    (mixed if for_model else layer).config._attn_implementation = other
    for batch in (padded((0,)), padded((0, 4))):
        given = batch["input_ids"], batch["attention_mask"]
        assert_close(generate(mixed, *given), generate(expected, *given))


def test_a_causal_pattern_reaches_only_clip_s_text():
    config = transformers.CLIPConfig(
        text_config={**VISION, "vocab_size": 50, "eos_token_id": 2}, vision_config=VISION
    )
    ours, eager = build(config, SINKS, "AutoModel")
    given = torch.randint(3, 50, (1, 9)), torch.randn(1, 3, 4, 4)
    actual, whole = ours(*given), eager(*given)
    assert_close(actual.image_embeds, whole.image_embeds)
    texts = (x.text_model_output[0] for x in (actual, whole))
    assert not torch.allclose(*texts, atol=1e-3)
