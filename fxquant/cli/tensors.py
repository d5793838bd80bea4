"""Reads tensor files and checkpoints. Nothing in them is ever run."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fxquant.capture.structure import map_leaves
from fxquant.io.files import FileError, reading

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")


def read_tensors(path: Path) -> Any:
    """A tensor, or containers of them. Floats become float32."""
    return map_leaves(read_file(path), _as_float32)


def read_file(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        try:
            if path.suffix.lower() == ".safetensors":
                # It checks the header against the size before it reads. Its tensors would map the file.
                return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
            if path.suffix.lower() not in (".npy", ".npz"):
                return torch.load(file, map_location="cpu", weights_only=True)
            arrays = np.load(file, allow_pickle=False)
            if not isinstance(arrays, np.ndarray):
                return {name: _from_numpy(arrays[name]) for name in arrays}
            if file.read(1):  # as after several calls of numpy.save on one open file
                raise ValueError("more data follows its first array, and would be left out")
            return _from_numpy(arrays)
        except Exception as error:  # each reader has its own errors for a damaged file
            has_objects = isinstance(error, pickle.UnpicklingError) or "pickle" in str(error)
            cause = "it is damaged, or holds Python objects, which are never loaded" if has_objects else error
            raise FileError(
                f"Cannot read {path}: {cause}. Save plain tensors with numpy.save, safetensors or torch.save."
            ) from error


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _as_float32(leaf: Any) -> Any:
    return leaf.detach().float() if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf
