"""Argument checks, checked casts, optional imports and atomic file writes."""
