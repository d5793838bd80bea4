"""TorchScript's entry points. Where torch no longer has them, a call skips the test."""

import warnings

import pytest
import torch


def _call(name, *args):
    if not hasattr(torch.jit, name):
        pytest.skip(f"torch {torch.__version__} has no torch.jit.{name}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit\.")  # that it is deprecated
        return getattr(torch.jit, name)(*args)


def script(model):
    return _call("script", model)


def trace(model, example):
    return _call("trace", model, example)
