"""Attention. This file imports nothing, since `selection` needs parts of the package."""
