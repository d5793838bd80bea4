"""Errors, quantization parameters and arithmetic that every other package shares."""
