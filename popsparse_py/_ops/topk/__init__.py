"""Top-k block selection."""
