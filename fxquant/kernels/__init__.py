"""Tensors in, tensors out: programs of steps, and the backends that run them."""
