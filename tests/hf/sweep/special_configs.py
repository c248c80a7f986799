"""Settings where the general rules do not fit, or the default config is incomplete.

A dict under the name of a nested config changes that one, and a config replaces it.
"""

from transformers import ResNetConfig

from .sizes import HEAD_DIM, HEADS, LENGTH, TARGETS, VOCABULARY, WIDTH, WINDOW
from .tables import merged_by_type

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
_STAGES = [WIDTH] * 4
_HGNET = {
    "stem_channels": [3, 8, 8],
    "hidden_sizes": _STAGES,
    "stage_in_channels": [8, *_STAGES[1:]],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": _STAGES,
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
}


def _resnet(*out_indices):
    """In place of a backbone from timm."""
    return ResNetConfig(
        embedding_size=8, hidden_sizes=_STAGES, depths=[1] * 4, out_indices=list(out_indices)
    )


def _sections(*sizes, **others):
    return {"rope_parameters": {**_ROPE, "mrope_section": list(sizes), **others}}


_TEXT = {
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral": {"head_dim": HEAD_DIM},
    """cosmos3_edge_text glm4v_text glm_image_text glm_ocr_text hy_v4_vl_text paddleocr_vl_text
    qwen2_5_omni_text qwen2_5_omni_talker qwen2_5_vl_text qwen2_vl_text hunyuan_vl_text
    """: _sections(2, 1, 1),
    "ernie4_5_vl_moe_text": _sections(1, 1, 2),
    "glm4v_moe_text": _sections(1, 1, 0, partial_rotary_factor=0.5),
    "cohere_compass_text": {
        **_SLIDING,
        "rope_parameters": {
            kind: {**_ROPE, "mrope_section": [1, 1, 2]} for kind in _SLIDING["layer_types"]
        },
    },
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba": {
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "num_hidden_layers": 3,
    },
    "step3p5 dots1 laguna mellum ministral": _SLIDING,
    "qwen2 qwen2_moe qwen3 qwen2_vl_text qwen2_5_vl_text smollm3": {
        **_SLIDING,
        "use_sliding_window": True,
    },
    "doge minimax mixtral phi3 phimoe starcoder2": {"sliding_window": WINDOW},
    "bigbird_pegasus": {"block_size": 2, "num_random_blocks": 1},
    "pegasus_x": {"block_size": 8},
    "dots3_note_text": {
        "sliding_window": WINDOW,
        "swa_head_dim": 2 * HEAD_DIM,
        **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], HEADS),
        **dict.fromkeys(["swa_q_lora_rank", "swa_kv_lora_rank"], 16),
        **dict.fromkeys(["swa_qk_nope_head_dim", "swa_v_head_dim"], HEAD_DIM),
    },
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "index_num_heads": 2,
        "index_pool_size": 16,
    },
    "apertus1p5": {
        "image_token_offset": VOCABULARY,
        "audio_token_offset": 2 * VOCABULARY,
        "text_config": {"vocab_size": 3 * VOCABULARY},
    },
    "blip-2 instructblip": {"image_token_index": VOCABULARY - 1},
    "instructblipvideo": {"video_token_index": VOCABULARY - 1},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2,
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "index_topk": 4,
        "o_groups": 2,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_DIM,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "layer_types": _SLIDING["layer_types"] * 2,
    },
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": _SLIDING["layer_types"] * 2,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2 dots1": _EXPERTS,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
    "deepseek_ocr2_text": {**_EXPERTS, "mlp_layer_types": ["dense", "sparse"]},
    "neucodec xcodec2 nemotron unlimited_ocr_text moonshine_streaming": {
        "num_key_value_heads": HEADS
    },
    "kolibri1_1 neomme": {"head_dim": 16},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 64},
    "owlv2_text_model owlvit_text_model": {"max_position_embeddings": LENGTH},
    "t5gemma2_text t5gemma2_decoder": {"dropout_rate": 0.0},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": WIDTH},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "chameleon emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "moshi_depth": {"num_codebooks": LENGTH, "input_size": WIDTH},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "vision_config": {"hidden_size": 64},
    },
}

_VISION = {
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "image_size": 64},
    "bridgetower bridgetower_vision_model bridgetower_text_model": {"hidden_size": 64},
    "detr conditional_detr": {"backbone_config": _resnet(4)},
    "deformable_detr": {"backbone_config": _resnet(2, 3, 4)},
    "rt_detr rt_detr_v2 d_fine deimv2 pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4": {
        "encoder_in_channels": _STAGES[1:],
        "decoder_in_channels": _STAGES[1:],
    },
    "rt_detr_resnet": {"hidden_sizes": _STAGES, "depths": [1] * 4, "out_indices": [2, 3, 4]},
    "hgnet_v2": {**_HGNET, "out_indices": [2, 3, 4]},
    "pp_doclayout_v3": {"backbone_config": {"out_indices": [1, 2, 3, 4]}, "x4_feat_dim": WIDTH},
    "pp_ocrv5_server_rec": {"backbone_config": {"out_indices": [4]}},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "lw_detr_vit": {"window_block_indices": [0], "num_windows": 4, "out_indices": [2]},
    "lw_detr_vit rf_detr_dinov2": {"patch_size": 4, "image_size": 32},
    "rf_detr_dinov2": {"num_windows": 2, "out_indices": [2]},
    "efficientloftr": {
        "out_features": [8, 8, 16, WIDTH],
        "stage_num_blocks": [1] * 4,
        "num_attention_heads": 8,
    },
    "eomt eomt_dinov3 videomt": {"num_blocks": 1},
    "florence_vision": {
        "embed_dim": _STAGES,
        "depths": [1] * 4,
        "num_heads": [HEADS] * 4,
        "num_groups": [HEADS] * 4,
        "window_size": 4,
    },
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "image_size": 32, "window_size": 4},
    "maskformer": {
        "mask_feature_size": WIDTH,
        "fpn_feature_size": WIDTH,
        "backbone_config": _resnet(1, 2, 3, 4),
    },
    "sapiens2": {"num_key_value_heads_per_layer": [4, 2]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mllama_vision_model": {"intermediate_layers_indices": [0]},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "molmo2_vision molmo3_vision": {"num_position_embeddings": 16},
    "siglip2_vision_model": {"num_patches": 16},
    "qwen2_5_vl_vision qwen2_5_omni_vision_encoder exaone4_5_vision": {
        "fullatt_block_indexes": [1],
        "window_size": 28,
    },
    "pp_formulanet_vision": {"post_conv_in_channels": WIDTH, "post_conv_out_channels": WIDTH},
    "deepseek_ocr2_sam_vision_model unlimited_ocr_sam_vision_model": {
        "downsample_channels": [WIDTH, WIDTH],
        "image_size": 256,
    },
    "sam_vision_model sam_hq_vision_model": {
        "num_pos_feats": WIDTH // 2,
        "global_attn_indexes": [1],
        "window_size": 2,
    },
    "sam_hq": {"mask_decoder_config": {"vit_dim": WIDTH}},
    "sam2_hiera_det_model": {
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
        "image_size": [64, 64],
    },
    "sam2_vision_model": {"backbone_channel_list": [64, 32, 16, 8]},
    "sam2_vision_model sam3_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam3_vit_model": {"global_attn_indexes": [1], "window_size": 2},
    "vitpose_backbone": {"image_size": [64, 64]},
    "videoprism_vision_model": {"image_size": 72},
    "videomae vivit": {"image_size": 64},
    "sam3_lite_text_text_model": {"num_hidden_layers": 4},  # the first and last only convolve
    "superpoint": {"max_keypoints": LENGTH, "descriptor_decoder_dim": WIDTH},
    "lightglue": {"depth_confidence": -1.0, "width_confidence": -1.0},
}

_SOUND_AND_SERIES = {
    "wavtokenizer_encoder": {"codebook_dim": WIDTH},
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": _STAGES},
    "nemotron_asr_streaming_encoder": {"default_num_lookahead_tokens": 1},
    "clap_audio_model": {"patch_embeds_hidden_size": 4, "num_attention_heads": [2] * 4},
    "audio-spectrogram-transformer": {"max_length": 48, "num_mel_bins": 48},
    "gemma4_audio": {"subsampling_conv_channels": [128, 32]},
    "moonshine_streaming_encoder": {"sliding_windows": [[WINDOW, 2], [WINDOW, 0]]},
    "neucodec xcodec2": {"quantization_dim": 2 * WIDTH},
    "pi05": {"chunk_size": TARGETS},
    "dac": {"encoder_hidden_size": 4, "downsampling_ratios": [2, 8, 10]},
    "informer time_series_transformer": {"prediction_length": 10, "context_length": LENGTH},
    "patchtsmixer": {"self_attn": True, "context_length": 64},
    "timesfm timesfm2_5": {"context_length": 256},
}

SETTINGS = merged_by_type({**_TEXT, **_VISION, **_SOUND_AND_SERIES})
