"""Saved models: a graph, its modules and its tensors as plain data. docs/saving.md describes the format."""

from fxquant.io.saved.model import load, save

__all__ = ["load", "save"]
