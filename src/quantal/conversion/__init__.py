"""Checkpoint quantization and dequantization."""
