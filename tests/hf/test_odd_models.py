"""One model for each odd habit that the sweep has found."""

import warnings

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import (
    IS_OLDEST,
    SINKS,
    additive,
    assert_close,
    build,
    each_alone,
    flattened,
    generate,
    gradients,
    packed,
    padded,
    transformers,
    use_reference,
)

sweep = pytest.importorskip("hf.sweep")  # after transformers, which it needs


def tiny(class_name, pattern, **options):
    """With our attention, and with eager attention."""
    if not hasattr(transformers, class_name):
        pytest.skip(f"this transformers has no {class_name}")
    ps.hf.register("tested", pattern, **options)
    kind = getattr(transformers, class_name)
    return sweep.build_class(kind, "tested"), sweep.build_class(kind, "eager")


@pytest.mark.parametrize(
    "class_name",
    [
        "BridgeTowerModel",  # a bidirectional layer that says it is causal, and gets no mask
        "InformerModel",  # a mask of the wrong size, which eager attention never gets
        "MoonshineStreamingModel",  # a window that counts only beside a mask
    ],
)
def test_where_eager_gets_no_mask_nothing_is_masked(class_name):
    outputs = []
    for model in tiny(class_name, P.full()):
        torch.manual_seed(0)
        outputs.append(model(**sweep.inputs_for(model))[0])
    assert_close(*outputs)


@pytest.mark.parametrize("class_name", ["BridgeTowerModel", "LightGlueForKeypointMatching"])
def test_an_encoder_that_says_it_is_causal_refuses_a_causal_pattern(class_name):
    if IS_OLDEST and class_name.startswith("LightGlue"):
        pytest.skip("this LightGlue passes a mask tensor, so its is_causal is taken at its word")
    ours, _ = tiny(class_name, SINKS)
    with pytest.raises(ValueError, match="its model has no causal layer"):
        ours(**sweep.inputs_for(ours))


def test_a_mask_that_masks_nothing_may_have_any_size():
    ours, eager = build("bert", P.full())
    ids = torch.randint(1, 50, (1, 6))
    steps = []
    for model in (ours, eager):
        cache = transformers.DynamicCache()
        model.bert.encoder(torch.ones(1, 3, 32), past_key_values=cache)
        hook = transformers.AttentionMaskInterface()[model.config._attn_implementation]
        mask = hook(
            batch_size=1,
            q_length=6,
            kv_length=6,
            mask_function=transformers.masking_utils.bidirectional_mask_function,
            allow_is_bidirectional_skip=True,
        )
        steps.append(model.bert.encoder(model.bert.embeddings(ids), mask, past_key_values=cache)[0])
    assert_close(*steps)


def test_dropped_cu_seq_lens_survive_checkpointing():
    ours, _ = build("stablelm", SINKS)
    _, documents = packed([[3, 2, 11]])
    expected = gradients(ours, each_alone(ours, documents))
    ours.train().gradient_checkpointing_enable()
    assert_close(gradients(ours, ours(**flattened(documents)).logits[0]), expected)
    with pytest.raises(ValueError, match="does not pass cu_seq_lens_q on"):
        ours(**flattened(documents), attention_mask=additive(P.causal(), 16))


def test_dropped_cu_seq_lens_are_fetched_for_a_compiled_model():
    ours, _ = build("stablelm", P.sliding_window(9), num_hidden_layers=1)
    torch._dynamo.reset()
    fast = torch.compile(ours.model, backend="eager")
    for lengths in ([3, 9], [7, 5]):
        _, documents = packed([lengths])
        with torch.no_grad():
            logits = ours.lm_head(fast(**flattened(documents))[0])
        assert_close(logits[0], each_alone(ours, documents))


@pytest.mark.filterwarnings("ignore:.*computes with its attention mask")
def test_cu_seq_lens_reach_a_model_that_computes_with_its_mask():
    ours, _ = tiny("DogeForCausalLM", SINKS)
    _, documents = packed([[7, 11]])
    assert_close(ours(**flattened(documents)).logits[0], each_alone(ours, documents))


@pytest.mark.filterwarnings("ignore:.*computes with its attention mask")
@pytest.mark.parametrize("window", [None, 5])
def test_a_decoder_that_does_not_say_so_keeps_its_pattern_in_decoding(window):
    ours, _ = build("doge", SINKS, sliding_window=window)
    batch = padded((0, 4))
    given = batch["input_ids"], batch["attention_mask"]
    assert_close(generate(ours, *given), generate(ours, *given, use_cache=False))


def test_a_mask_that_the_model_edits_is_followed():
    ours, eager = build("llama", P.full())

    def let_the_first_see_all(layer, arguments, keywords):
        keywords["attention_mask"][:, :, 0] = 0

    for model in (ours, eager):
        model.model.layers[0].register_forward_pre_hook(let_the_first_see_all, with_kwargs=True)
    ids = torch.randint(1, 50, (2, 7))
    assert_close(ours(ids).logits, eager(ids).logits)


APPENDING = ["T5Gemma2ForConditionalGeneration", "DeepseekV4ForCausalLM"]


@pytest.mark.parametrize("class_name", APPENDING)
def test_keys_that_a_decoder_appends_are_left_whole(class_name):
    ours, reference = tiny(class_name, SINKS)
    ids, given = torch.randint(5, 50, (2, 17)), {}
    if ours.config.is_encoder_decoder:
        ours, reference = ours.model.decoder, reference.model.decoder
        heard = torch.arange(17) < torch.tensor([[17], [9]])
        given = {"encoder_hidden_states": torch.randn(2, 17, 32), "encoder_attention_mask": heard}

    def on_own_keys(layer, queries, keys):
        return torch.nn.functional.pad(additive(SINKS, 17), (0, keys - 17))

    use_reference(reference, on_own_keys)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # so no mask of length squared was built
        actual = ours(ids, **given)[0]
    expected = reference(ids, **given)[0]
    assert_close(actual, expected)
    weights = (model.get_input_embeddings().weight for model in (ours, reference))
    losses = (out.logsumexp(2).mean() for out in (actual, expected))
    assert_close(*map(torch.autograd.grad, losses, weights))


@pytest.mark.parametrize("class_name", APPENDING)
def test_decoding_beside_appended_keys_equals_a_whole_pass(class_name):
    ours, _ = tiny(class_name, SINKS)
    batch = padded((0, 3), 14)
    given = batch["input_ids"], batch["attention_mask"]
    assert_close(generate(ours, *given), generate(ours, *given, use_cache=False))


def test_attention_over_earlier_layers_is_left_whole():
    ours, eager = tiny("Inkling2TextModel", P.band(0, 0))
    earlier, latest = torch.randn(2, 5, 2, 32), torch.randn(2, 5, 32)  # 3 queries meet 3 keys
    assert_close(*(model.layers[1].attention_input(earlier, latest) for model in (ours, eager)))


def test_self_attention_that_looks_like_cross_attention_takes_the_pattern():
    ours, eager = tiny("NllbMoeModel", P.band(2, 2))
    ids, heard = torch.randint(5, 50, (1, 9)), {"encoder_hidden_states": torch.randn(1, 9, 32)}
    actual = ours.decoder(ids, additive(P.causal(), 9), **heard)[0]
    assert_close(actual, eager.decoder(ids, additive(P.band(2, 0), 9), **heard)[0])
    cache = ours.decoder(ids[:, :8], **heard, use_cache=True).past_key_values
    step = ours.decoder(ids[:, 8:], torch.zeros(1, 1, 1, 9), **heard, past_key_values=cache)[0]
    assert_close(step, actual[:, 8:])


@pytest.mark.parametrize(
    "class_name, layer",
    [
        ("PPFormulaNetVisionModel", "PPFormulaNetVisionAttention"),  # added to its list late
        ("Kosmos2_5Model", "Kosmos2_5VisionAttention"),  # its lookup never finds a name
    ],
)
def test_hidden_ways_to_ignore_the_pattern_warn(class_name, layer):
    with pytest.warns(UserWarning, match=f"is ignored by {layer}"):
        tiny(class_name, P.band(0, 0))


def test_a_convolutional_tower_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tiny("DetrModel", P.band(1, 1))


def test_a_model_with_a_fixed_list_of_attentions_takes_the_name_once_built():
    with pytest.raises(KeyError, match="tested"):
        tiny("GitModel", P.band(0, 0))
    model = sweep.build_class(transformers.GitModel, "eager").image_encoder
    image = torch.randn(1, 3, model.config.image_size, model.config.image_size)
    whole = model(image)[0]
    model.set_attn_implementation("tested")
    assert (model(image)[0] - whole).abs().max() > 0.1


@pytest.mark.skipif(IS_OLDEST, reason="this model takes no cache from its caller")
def test_an_evicting_cache_shows_which_layers_slide():
    ours, _ = tiny("RecurrentGemmaForCausalLM", SINKS)
    ids, cache = torch.randint(5, 50, (2, 16)), ps.hf.EvictingCache(ours)
    assert_close(generate(ours, ids, past_key_values=cache), generate(ours, ids))


@pytest.mark.parametrize(
    "class_name, mixes",
    [
        ("DeepseekV4ForCausalLM", True),  # in the keys that it compresses
        ("MiniMaxM3VLForCausalLM", True),  # in the blocks that it chooses
        ("GlmMoeDsaForCausalLM", False),
    ],
)
def test_a_model_that_mixes_documents_itself_is_refused(class_name, mixes):
    if IS_OLDEST:
        pytest.skip("no model of this transformers chooses keys by document")
    ours, _ = tiny(class_name, P.full())
    ours(**flattened(packed([[20]])[1]))
    batch, documents = packed([[9, 11]])
    for given in (batch, flattened(documents)):
        if mixes or given is batch:  # GLM's indexer reads `cu_seq_lens_q` alone
            with pytest.raises(ValueError, match="across packed documents"):
                ours(**given)
        else:
            assert_close(ours(**given).logits[0], each_alone(ours, documents))


def test_a_model_whose_cross_attention_alone_uses_the_interface_is_refused():
    with pytest.warns(UserWarning, match="is ignored by InformerProbSparseAttention"):
        ours, _ = tiny("InformerModel", P.band(1, 1))
    with pytest.raises(ValueError, match="no layer of InformerModel can take"):
        ours(**sweep.inputs_for(ours))
