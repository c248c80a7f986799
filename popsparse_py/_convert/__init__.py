"""Converts whole models between dense, block-sparse and int8 layers."""
