"""Random text, images and sound of the sizes that a config asks for."""

import torch

from .configs import PATCHES_A_SIDE
from .sizes import FRAMES, LENGTH, TARGETS, VOCABULARY

BATCH = 2


def tokens(*shape):
    return torch.randint(5, VOCABULARY // 2, shape or (BATCH, LENGTH))


def ones(*shape):
    return torch.ones(shape or (BATCH, LENGTH), dtype=torch.long)


def images(side, *leading, channels=3):
    return torch.randn(*(leading or [BATCH]), channels, side, side)


def setting(config, *names, default=None):
    """The first of these that the config or one of its towers has."""
    towers = ("vision_config", "audio_config", "encoder_config")
    for holder in (config, *(getattr(config, name, None) for name in towers)):
        for name in names:
            value = getattr(holder, name, None)
            if value is not None:
                return value[-1] if isinstance(value, (list, tuple)) else value
    return default


def side_of(config):
    patch = setting(config, "patch_size", default=32)
    return setting(config, "image_size", default=PATCHES_A_SIDE * patch)


def _pixels(config):
    return images(side_of(config), channels=setting(config, "num_channels", default=3))


def video(config):
    return images(side_of(config), BATCH, setting(config, "num_frames", default=4))


def patches(config):
    """Two images as one list of flattened patches."""
    size = 3 * setting(config, "temporal_patch_size", default=1)
    return torch.randn(BATCH * PATCHES_A_SIDE**2, size * setting(config, "patch_size") ** 2)


def features(config):
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
    bins = setting(config, *names, default=80)
    return torch.randn(BATCH, FRAMES, bins)


def _numbered_patches(config):
    """Each starts with its row and column."""
    places = torch.randint(1, 5, (BATCH, LENGTH, 2))
    values = torch.randn(BATCH, LENGTH, setting(config, "patch_embed_hidden_size"))
    return torch.cat([places, values], 2)


MAKERS = {
    "input_ids": lambda _: tokens(),
    "attention_mask": lambda _: ones(),
    "decoder_input_ids": lambda _: tokens(BATCH, TARGETS),
    "pixel_values": _pixels,
    "pixel_values_videos": video,
    "hidden_states": patches,
    "grid_thw": lambda _: torch.tensor([[1, PATCHES_A_SIDE, PATCHES_A_SIDE]] * BATCH),
    "input_values": lambda _: torch.randn(BATCH, 8000),
    "input_features": features,
    "input_features_mask": lambda _: ones(BATCH, FRAMES),
    "flattened_patches": _numbered_patches,
    "qformer_input_ids": lambda _: tokens(BATCH, 6),
    "bbox": lambda _: torch.randint(500, (BATCH, LENGTH, 4)).sort().values,
    "past_values": lambda config: torch.randn(BATCH, config.context_length, 1),
}
