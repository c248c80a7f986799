"""Inputs that an argument's name does not settle. They replace the usual ones."""

import torch
from torch import randn
from transformers import cache_utils

from .samples import BATCH, features, images, ones, setting, side_of, tokens, video
from .sizes import FRAMES, LENGTH, TARGETS, WIDTH
from .tables import by_type


def _image(config):
    return {"pixel_values": images(side_of(config))}


def _states(length=LENGTH):
    return randn(BATCH, length, WIDTH)


def _bins_first(config):
    return {"input_features": features(config).transpose(1, 2)}


def _square_patches(config, *leading):
    return {"pixel_values": images(config.patch_size, *leading, BATCH * 16)}


def _flat_patches(config, frames=1):
    return randn(BATCH, 16, frames * 3 * setting(config, "patch_size") ** 2)


def _with_slots(placeholder, count):
    return tokens().index_fill(1, 8 + torch.arange(count), placeholder)


def _draft_cache(config):
    cache = cache_utils.DFlashCache(config=config)
    cache.set_previous_accepted_tokens(LENGTH)
    return cache


def _image_in_text(config):
    slots = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    slots[:, 8 : 8 + config.latent_query_num] = 1
    return {"image_embeds_position_mask": slots}


def _prompted_image(config):
    side = config.prompt_encoder_config.image_size
    return {"pixel_values": images(side), "input_points": side * torch.rand(BATCH, 1, 3, 2)}


def _forecast(config):
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": randn(BATCH, past),
        "past_time_features": randn(BATCH, past, 0),
        "past_observed_mask": torch.ones(BATCH, past),
        "future_values": randn(BATCH, config.prediction_length),
        "future_time_features": randn(BATCH, config.prediction_length, 0),
    }


def _trajectory(config):
    steps = LENGTH // 3
    return {
        "states": randn(BATCH, steps, config.state_dim),
        "actions": randn(BATCH, steps, config.act_dim),
        "returns_to_go": randn(BATCH, steps, 1),
        "timesteps": tokens(BATCH, steps),
    }


_TEXT = {
    "gemma3": lambda _: {"token_type_ids": (torch.arange(LENGTH) // 4 == 3).long() * ones()},
    "dia": lambda c: {"decoder_input_ids": tokens(BATCH, TARGETS, c.decoder_config.num_channels)},
    "kyutai_speech_to_text": lambda c: {"input_ids": tokens(BATCH, LENGTH, c.num_codebooks + 1)},
    "csm": lambda c: {"input_ids": tokens(BATCH, LENGTH, c.num_codebooks)},
    "musicgen_decoder musicgen_melody_decoder": lambda c: {
        "input_ids": tokens(BATCH * c.num_codebooks, LENGTH)
    },
    "musicgen musicgen_melody": lambda c: {
        "decoder_input_ids": tokens(BATCH * c.decoder.num_codebooks, TARGETS)
    },
    """nemotron3_5_transcribe_word_timestamp qwen3_omni_moe_talker_code_predictor
    qwen3_omni_moe_talker_text qwen2_5_omni_talker""": lambda _: {
        "input_ids": None,
        "inputs_embeds": _states(),
    },
    "muse_glimmer_assistant": lambda c: {
        "noise_embeds": _states(TARGETS),
        "context_hidden_states": randn(BATCH, LENGTH, WIDTH * len(c.target_layer_ids)),
        "cache": _draft_cache(c),
    },
    "voxtral_realtime_text": lambda _: {"t_cond": randn(1, 1, WIDTH)},
    "mllama_text_model": lambda _: {"cross_attention_states": _states(16)},
    "moshi_depth": lambda _: {"last_hidden_state": _states()},
    "udop": lambda _: {"bbox": torch.rand(BATCH, LENGTH, 4)},
    "blip-2 instructblip": lambda c: {"input_ids": _with_slots(c.image_token_id, 12)},
    "blt": lambda _: {"use_cache": False},
    "decision_transformer": _trajectory,
}

_VISION = {
    "aimv2 bridgetower git": _image,
    "layoutlmv3": lambda c: {"pixel_values": images(c.input_size), "attention_mask": ones()},
    "idefics": lambda c: {
        "pixel_values": images(side_of(c), BATCH, 1),
        "image_attention_mask": ones(BATCH, LENGTH, 1),
    },
    "instructblipvideo": lambda c: {
        "input_ids": _with_slots(c.video_token_id, 12),
        "pixel_values": images(side_of(c), BATCH, 1),
    },
    "molmo2_adapter molmo3_adapter": lambda _: {
        "image_features": randn(BATCH, 16, 2 * WIDTH),
        "pooled_patches_idx": torch.arange(BATCH * 16).view(-1, 4),
    },
    "kosmos-2": _image_in_text,
    "bridgetower_vision_model": lambda c: {"image": images(side_of(c))},
    "florence_vision": lambda _: {"hidden_states": images(64)},
    "blip_2_qformer": lambda _: {"query_embeds": _states(12), "encoder_hidden_states": _states()},
    "idefics2_perceiver": lambda _: {"context": _states(), "attention_mask": ones()},
    "videomae vivit xclip": lambda c: {"pixel_values": video(c)},
    "xclip_vision_model": lambda c: {"pixel_values": video(c).flatten(0, 1)},
    "efficientloftr lightglue": lambda _: {"pixel_values": images(96, 1, 2).sigmoid()},
    "kimi_k25_vision": _square_patches,
    "paddleocr_vl_vision": lambda c: _square_patches(c, 1),
    "molmo2_vision molmo3_vision": lambda c: {"pixel_values": _flat_patches(c)},
    "muse_glimmer_vision muse_spark_vision": lambda c: {
        "pixel_values": _flat_patches(c, frames=2).flatten(0, 1)
    },
    "siglip2 siglip2_vision_model": lambda c: {
        "pixel_values": _flat_patches(c),
        "pixel_attention_mask": ones(BATCH, 16),
        "spatial_shapes": 4 * ones(BATCH, 2),
    },
    "gemma4_vision": lambda c: {
        "pixel_values": torch.rand(BATCH, 36, 3 * c.patch_size**2),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).repeat(BATCH, 1, 1),
    },
    "minicpm_ocr_vision minicpmv4_6_vision minicpmv4_7_vision": lambda c: {
        "pixel_values": randn(1, 3, c.patch_size, BATCH * 16 * c.patch_size),
        "target_sizes": 4 * ones(BATCH, 2),
    },
    "mllama_vision_model": lambda c: {
        "pixel_values": images(side_of(c), BATCH, 1, c.max_num_tiles),
        "aspect_ratio_ids": ones(BATCH, 1),
        "aspect_ratio_mask": ones(BATCH, 1, c.max_num_tiles),
    },
    "inkling2_vision": lambda c: {
        "pixel_values": images(c.patch_size * c.spatial_merge_size, BATCH * 4).movedim(1, 3),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * BATCH),
    },
    "pp_ocrv5_mobile_rec": lambda _: {"hidden_states": randn(BATCH, 384, 1, LENGTH)},
    "pp_ocrv5_server_rec pp_ocrv6_small_rec": lambda _: {"pixel_values": randn(BATCH, 3, 48, 96)},
    "video_llama_3_vision": lambda _: {"merge_sizes": ones(BATCH)},
    "sam sam_hq sam2 sam3_tracker": _prompted_image,
    "sam2_vision_model": lambda _: {"pixel_values": images(64)},
    "lw_detr rf_detr sam3 sam3_lite_text sam3_vision_model": lambda c: {
        "pixel_values": images(getattr(c, "vision_config", c).backbone_config.image_size)
    },
    "pi05": lambda c: {
        "action_embeds": _states(TARGETS),
        "input_ids": _with_slots(c.vlm_config.image_token_id, 16),
        "pixel_values": images(side_of(c.vlm_config), BATCH, 1),
        "pixel_attention_mask": ones(BATCH, 1) == 1,
        "timestep_embeds": randn(BATCH, WIDTH),
    },
}

_SOUND_AND_SERIES = {
    """audioflamingo3_encoder glmasr_encoder moss_transcribe_diarize_audio qwen2_audio_encoder
    voxtral_encoder voxtral_realtime_encoder whisper""": _bins_first,
    "voxtral_realtime": lambda c: {"input_features": randn(BATCH, 128, 8 * LENGTH)},
    "qwen3_asr_encoder": lambda _: {
        "input_features": randn(BATCH, 128, 200),
        "input_features_mask": ones(BATCH, 200),
    },
    "qwen2_5_omni_audio_encoder qwen3_omni_moe_audio_encoder": lambda c: {
        "input_features": randn(c.num_mel_bins, BATCH * FRAMES),
        "feature_lens": FRAMES * ones(BATCH),
    },
    """mimi mimi_encoder omniasr_audio pe_audio pe_audio_encoder pocket_tts_audio_tokenizer
    pocket_tts_audio_tokenizer_encoder""": lambda _: {"input_values": randn(BATCH, 1, 12000)},
    "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda _: {
        "latents": randn(BATCH, WIDTH, 8)
    },
    "neucodec xcodec2": lambda _: {
        "input_values": randn(BATCH, 1, 320 * LENGTH),
        "input_features": randn(BATCH, LENGTH, WIDTH),
        "input_features_mask": None,
    },
    "fun_asr_nano_encoder": lambda _: {"input_features": randn(BATCH, FRAMES, 560)},
    "liquid_codec liquid_codec_encoder": lambda _: {"input_features": randn(BATCH, 1923, FRAMES)},
    "liquid_codec_decoder": lambda c: {
        "latents": randn(BATCH, c.num_codebooks * c.codebook_dim, LENGTH)
    },
    "audio-spectrogram-transformer": lambda _: {"input_values": randn(BATCH, 48, 48)},
    "clap clap_audio_model": lambda _: {"input_features": randn(BATCH, 1, FRAMES, 64)},
    "granite_speech5_encoder granite_speech5_ctc": lambda _: {
        "input_features": randn(BATCH, FRAMES, 320)
    },
    "gemma4_audio nemotron3_5_transcribe_audio": lambda _: {
        "input_features": randn(BATCH, FRAMES, 128)
    },
    "dots3_note_audio_encoder": lambda _: {
        "input_features": randn(BATCH, 128, FRAMES),
        "chunk_sample_lengths": 160 * FRAMES * ones(BATCH),
    },
    "gemma3n_audio": lambda _: {
        "audio_mel": randn(BATCH, FRAMES, 128),
        "audio_mel_mask": ones(BATCH, FRAMES) == 0,
    },
    "phi4_multimodal_audio": lambda c: {"hidden_states": features(c), "mask": None},
    "informer time_series_transformer": _forecast,
    "timesfm2_5": lambda c: {"past_values": randn(BATCH, c.context_length)},
    "timesfm": lambda c: {
        "past_values": randn(BATCH, c.context_length),
        "past_values_padding": 0 * ones(BATCH, c.context_length),
        "freq": ones(BATCH, 1),
    },
}

INPUTS = by_type({**_TEXT, **_VISION, **_SOUND_AND_SERIES})
