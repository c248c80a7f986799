"""The attention and mask functions that are registered with transformers."""
