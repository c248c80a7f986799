"""The size that a tiny model takes for a setting, by the setting's name."""

import re

WIDTH = 32
HEADS = 4
HEAD_DIM = WIDTH // HEADS
VOCABULARY = 128
LENGTH = 24  # of every text, so each window and budget below is well under it
TARGETS = 10  # a decoder's length, beside an encoder's LENGTH
FRAMES = 96  # of every spectrogram
WINDOW = 6

DEPTH = r"(num_hidden_layers|num_layers|n_layers?|depth|layers)"

# The first that matches the whole name gives an upper limit.
_LIMITS = {
    # Windows and budgets
    r"sliding_window(_size)?|attention_(window|chunk)_size|local_attention(_window_len)?": WINDOW,
    r"keep_window_size|local_radius|global_block_size|num_global_tokens": 4,
    r"index_topk|indexer_budget": 8,
    r"index_block_size|index_compression|index_kpool|index_num_local_tokens": 4,
    r"index_topk_blocks|index_num_sink_tokens": 2,
    # Heads
    r"linear_num_key_heads|.*(key_value(_attention)?|kv)_heads|num_query_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_head_dim|qk_head_dim": 2 * HEAD_DIM,
    r"(.*_)?(heads|n_head)": HEADS,
    r".*head_dim|d_kv|kv_channels|mamba_d_head|.*dim_head|query_pre_attn_scalar": HEAD_DIM,
    r"rotary_dim": HEAD_DIM // 2,
    # Experts
    r"num_experts_per_tok(en)?|moe_k|moe_topk": 2,
    r"n_groups?|topk_group|num_expert_group": 1,
    r".*_experts|zero_expert_num": 4,
    # Depths
    rf"{DEPTH}|.*(coder|hidden|spatial|temporal|global|num|prediction)_layers": 2,
    r"resampler_depth|num_layers_per_stack|n_(input|output|recurrent)_layers|num_loops": 2,
    # Widths
    r".*vocab(_size.*|_base)?|num_embeddings|num_embeds|codebook_size": VOCABULARY,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*_rank|.*lowrank|mamba_d_state|ssm_state_size|mamba_chunk_size": 16,
    r".*(hidden|intermediate|embed|embedding|emb|ffn|mlp|proj|projection)_(size|dim)(_.*)?": WIDTH,
    r"d_model|d_ff|dff|dim|n_embd|lru_width|.*(output|out|in|input|project|expert)_dims?": WIDTH,
    r".*(conv|base|latent|output|out)_channels|pooler_output_size|upsample_initial_channel": WIDTH,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"num_queries|num_query_tokens|num_detection_tokens|.*latents|latent_query_num": 12,
    r"condition_dim|upsample_groups|adapter_input_size|descriptor_dim": WIDTH,
    r"depthwise_separable_out_channel|ext_pw_out_channel|quantization_dim": WIDTH,
    r"max_source_positions": FRAMES // 2,
    r"num_frames|frames_per_clip": 4,
    r"num_filters": 4,
}


def limit_for(name):
    return next((limit for names, limit in _LIMITS.items() if re.fullmatch(names, name)), None)
