"""Tiny random models against eager attention under the same mask, written out densely."""

import pytest
import torch

from popsparse_py import patterns as P

from support.tiny_transformers import (
    DECODERS,
    IS_OLDEST,
    SINKS,
    SIZES,
    LargestTensor,
    additive,
    assert_close,
    build,
    generate,
    gradients,
    padded,
    samples,
    use_reference,
)


@pytest.mark.parametrize("kind", DECODERS)
def test_full_equals_eager_on_a_left_padded_batch(kind):
    ours, eager = build(kind, P.full())
    batch = padded()
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert_close(ours(**batch).logits[mask == 1], eager(**batch).logits[mask == 1])
    assert_close(generate(ours, ids, mask), generate(eager, ids, mask))


@pytest.mark.parametrize(
    ("kind", "pattern", "own"),
    [
        ("gpt2", SINKS, P.causal()),
        ("llama", P.band(2, 5) | P.strided(4), P.causal()),
        (
            "llama",
            [SINKS, P.full(), P.fixed(3), P.from_function(lambda i, j: j % 3 == 0)],
            P.causal(),
        ),
        ("mistral", SINKS, P.sliding_window(5)),
    ],
)
def test_padded_training_equals_each_sample_under_both_masks(kind, pattern, own):
    ours, eager = build(kind, pattern)
    both = [own & head for head in pattern] if isinstance(pattern, list) else own & pattern
    batch = padded()
    batch["attention_mask"][1, -2:] = 0  # and on the right
    actual = ours(**batch).logits[batch["attention_mask"] == 1]
    expected = torch.cat(
        [
            eager(ids, attention_mask=additive(both, ids.shape[1])).logits[0]
            for ids in samples(batch)
        ]
    )
    assert_close(actual, expected)
    grads = [
        torch.autograd.grad(logits.logsumexp(1).mean(), list(model.parameters()))
        for model, logits in ((ours, actual), (eager, expected))
    ]
    assert_close(*grads)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma3_text"])
def test_cached_generation_equals_one_unpadded_pass(kind, cache):
    ours, _ = build(kind, SINKS)
    batch = padded()
    mask = batch["attention_mask"]
    tokens, logits = generate(ours, batch["input_ids"], mask, cache_implementation=cache)
    for sequence, start, steps in zip(tokens, mask.argmax(1), logits):
        assert_close(steps, ours(sequence[None, start:-1]).logits[0, -7:])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_beam_search_and_speculation_keep_their_positions(kind):
    ours, _ = build(kind, SINKS)
    batch = padded((0, 4))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    beams = generate(ours, ids, mask, num_beams=3)[0]
    assert torch.equal(beams[1:, 4:], generate(ours, ids[1:, 4:], num_beams=3)[0])
    repeated, never = ids[:1].repeat(1, 2), SIZES["vocab_size"]  # transformers 5.4 needs an end
    guessed = generate(ours, repeated, prompt_lookup_num_tokens=3, eos_token_id=never)
    assert_close(guessed, generate(ours, repeated))


def test_prefill_in_chunks_that_end_inside_the_padding():
    ours, _ = build("llama", SINKS)
    batch = padded()
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert_close(generate(ours, ids, mask, prefill_chunk_size=3), generate(ours, ids, mask))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_each_packed_document_equals_its_own_run(kind):
    ours, _ = build(kind, SINKS)
    lengths = [[7, 1, 8], [16], [6, 10]]
    ids = torch.randint(1, 50, (3, 16))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    alone = [ours(part[None]).logits[0] for part in ids.flatten().split([7, 1, 8, 16, 6, 10])]
    packed = ours(ids, position_ids=positions, use_cache=False).logits
    assert_close(packed.flatten(0, 1), torch.cat(alone))


def test_bert_equals_each_sample_under_the_pattern():
    pattern = P.longformer(2, global_tokens=1)
    ours, eager = build("bert", pattern, "AutoModel")
    batch = padded()
    batch["attention_mask"][0, -3:] = 0
    alone = [eager(ids, additive(pattern, ids.shape[1]))[0][0] for ids in samples(batch)]
    assert_close(ours(**batch)[0][batch["attention_mask"] == 1], torch.cat(alone))


def test_a_bidirectional_window_equals_eager():
    ours, eager = build("modernbert", P.full(), "AutoModel")
    batch = padded()
    kept = batch["attention_mask"] == 1
    assert_close(ours(**batch)[0][kept], eager(**batch)[0][kept])


def test_a_model_that_makes_no_mask():
    pattern, images = P.neighborhood_2d(5, 1, (3, 1)), torch.randn(2, 3, 4, 4)
    ours, reference = build("vit", pattern, "AutoModel", image_size=4, patch_size=2)
    use_reference(reference, lambda layer, queries, keys: additive(pattern, 5))
    assert_close(ours(images)[0], reference(images)[0])


@pytest.mark.parametrize("targets", [5, 12])
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_cross_attention_is_left_whole(kind, targets):
    if kind == "t5" and IS_OLDEST:
        pytest.skip("this T5 computes its own attention")
    pattern = P.band(2, 2) | P.global_tokens(2)
    ours, eager = build(kind, pattern, "AutoModel")
    batch, answer = padded((0, 0, 3)), torch.randint(1, 50, (3, targets))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    encoded = ours.encoder(ids, mask)[0]
    dense_masks = [additive(pattern, 12)[0]] * 2 + [
        torch.nn.functional.pad(additive(pattern, 9)[0], (3, 0, 3, 0), value=-1e30)
    ]
    assert_close(encoded[mask == 1], eager.encoder(ids, torch.stack(dense_masks))[0][mask == 1])
    context = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
    expected = eager.decoder(answer, additive(P.causal() & pattern, targets), **context)
    assert_close(ours.decoder(answer, **context)[0], expected[0])


def test_dropout_applies_in_training_only_and_survives_checkpointing():
    ours, _ = build("llama", SINKS, attention_dropout=0.5)
    batch = padded()

    def gradient():
        torch.manual_seed(1)
        ours.zero_grad()
        ours(**batch, use_cache=False).logits.square().mean().backward()
        return ours.model.embed_tokens.weight.grad

    in_eval = gradient()
    ours.train()
    in_training = gradient()
    assert not torch.allclose(in_eval, in_training, atol=1e-3)
    ours.gradient_checkpointing_enable()
    assert_close(gradient(), in_training)


def test_autocast():
    ours, _ = build("llama", SINKS)
    batch = padded()
    with torch.autocast("cpu", torch.bfloat16):
        low = ours(**batch).logits
    assert low.dtype == torch.bfloat16
    torch.testing.assert_close(low.float(), ours(**batch).logits, atol=0.25, rtol=0)


def test_no_tensor_grows_with_the_square_of_the_length():
    ours, _ = build("mistral", SINKS)
    batch = padded((0, 100), 2048)
    with LargestTensor() as largest:
        ours(**batch).logits.sum().backward()
    assert largest.numel == 2 * 2048 * SIZES["vocab_size"]


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_train_as_in_eager(kind):
    ours, eager = build(kind, P.full())
    ids = torch.randint(1, 50, (2, 9))
    assert_close(*(gradients(model, model(ids).logits) for model in (ours, eager)))


def test_what_cannot_be_honoured_raises():
    ids = torch.randint(1, 50, (1, 6))
    with pytest.raises(ValueError, match="one pattern for each of 4 heads"):
        build("llama", [P.full(), SINKS])[0](ids)
    with pytest.raises(ValueError, match="attention weights"):
        build("llama", P.full())[0](ids, output_attentions=True)
