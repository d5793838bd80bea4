"""Checks of a call's tensors, apart from their shapes, which `shapes` checks."""

from collections.abc import Sequence
from typing import Any

import torch

from fxquant.core.errors import InputError
from fxquant.program.formats import Constants
from fxquant.program.program import Program


class InputCheck:
    def __init__(self, program: Program, constants: Constants) -> None:
        self._readers = _input_readers(program)
        self._devices = {tensor.device for tensor in constants.values()}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`inputs`, if their number, types and devices are right."""
        if len(inputs) != len(self._readers):
            raise InputError(f"The program takes {len(self._readers)} tensors, but got {len(inputs)}.")
        checked = []
        for x, (reader, dtypes) in zip(inputs, self._readers, strict=True):
            if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
                raise InputError(f"{reader}: its input is not a dense tensor. Pass an ordinary tensor.")
            if dtypes is not None:
                x = x if x.dtype in dtypes else _undo_autocast(x, reader, dtypes)
                if self._devices and x.device not in self._devices:
                    raise InputError(
                        f"{reader}: its input is on {x.device}, and its weights are not. Move one with .to()."
                    )
            checked.append(x.resolve_neg() if x.is_neg() else x)
        return checked


def is_in_memory(x: torch.Tensor) -> bool:
    """Whether generated code finds the tensor's values at its address. A lazy or freed tensor has none."""
    return x.is_cpu and not x.is_neg() and x.numel() > 0 and x.data_ptr() > x.storage_offset() * x.itemsize


def _input_readers(program: Program) -> list[tuple[str, tuple[torch.dtype, ...] | None]]:
    """For each input, a step that reads it and its possible dtypes (None if only its shape counts)."""
    readers: dict[str, Any] = {name: (name, None) for name in program.inputs}
    for step in program.steps:
        for position, name in enumerate(step.inputs):
            if name in readers:
                accepted, before = step.accepted_dtypes(position), readers[name][1]
                if before is None or not set(before) <= set(accepted):
                    readers[name] = (step.name, tuple(t for t in accepted if before is None or t in before))
    return list(readers.values())


def _undo_autocast(x: torch.Tensor, reader: str, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """Under autocast the float ops before a program hand it half precision."""
    halved = x.dtype in (torch.float16, torch.bfloat16) and torch.float32 in dtypes
    if halved and torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        return x.float()
    wanted = " or ".join(map(str, dtypes))
    raise InputError(
        f"{reader}: its input is {x.dtype}, but it takes {wanted}. Convert the input with .to()."
    )
