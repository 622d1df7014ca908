"""Writes a GGUF with a real model's shapes and random weights, for benchmarks."""
