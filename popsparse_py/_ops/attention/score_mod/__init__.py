"""Attention with a function of each score: its trace, its fusion, and its chunked evaluation."""
