"""A native call whose inputs hold NaN, which a byte cannot store.

The kernels run on inputs with a number in place of each NaN. `nan_masks` says which results that number has
touched, and those become NaN. The others never read it, so they have the bits that the portable backend gives.
The exception is a dynamic conv, whose range is that of a whole sample: the touched part of its input is set to
zero first, which every range holds anyway.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fxquant.kernels import dataflow, shapes
from fxquant.kernels.inputs import is_in_memory
from fxquant.kernels.nan_masks import Mask, Reach
from fxquant.kernels.program import Constants, Program
from fxquant.kernels.stages import last_uses
from fxquant.kernels.steps import Conv, ConvTranspose

_STAND_IN = 1.0
"""Not zero, which a division would turn back into NaN."""


def run_around_nan(
    program: Program,
    constants: Constants,
    inputs: Sequence[torch.Tensor],
    channels_last: bool,
    run: Callable[[list[torch.Tensor], Any], list[torch.Tensor] | None],
) -> list[torch.Tensor] | None:
    """The outputs of `run(inputs, before_range)` with NaN where it belongs, all as float32.

    None if the inputs hold no NaN, or if the kernels give up without it too.
    """
    known = shapes.infer(program, constants, [x.shape for x in inputs])
    if any(0 in shape for shape in known.values()) or not all(map(is_in_memory, inputs)):
        return None
    reach = Reach(known, dataflow.image_values(program) if channels_last else (), {})
    numbers = list(inputs)
    for position, (name, x) in enumerate(zip(program.inputs, inputs, strict=True)):
        if x.dtype == torch.float32:
            reach.note(name, np.isnan(np.from_dlpack(x.detach())))  # `numpy()` would forbid resizing `x`
        if name in reach.masks:
            numbers[position] = x.detach().nan_to_num(_STAND_IN, math.inf, -math.inf)
    if not reach.masks:
        return None
    ranged = _follow(program, reach)

    def before_range(name: str, view: Any, address: int) -> None:
        if name in ranged:
            zero = program.formats[name].zero_point if name in program.formats else 0
            _fill(_tensor_at(address, view.shape, view.strides, view.itemsize), ranged[name], zero)

    outputs = run(numbers, before_range if ranged else None)
    if outputs is None:
        return None
    for position, name in enumerate(program.outputs):
        if name in reach.masks:
            outputs[position] = _fill(outputs[position].float(), reach.masks[name], math.nan)
    return outputs


def _follow(program: Program, reach: Reach) -> Mapping[str, Mask]:
    """Leaves the outputs' masks in `reach`, and returns those of the dynamic convs' inputs."""
    ranged = {}
    dropped = last_uses([step.inputs for step in program.steps], program.outputs)
    for step, names in zip(program.steps, dropped, strict=True):
        reach.follow(step)
        if (
            isinstance(step, Conv | ConvTranspose)
            and step.mode == "dynamic"
            and step.inputs[0] in reach.masks
        ):
            mask = reach.masks[step.inputs[0]]
            if math.prod(mask.shape[1 - len(step.weight.shape) :]) > 1:  # Else samples are spoilt whole.
                ranged[step.inputs[0]] = mask
        for name in names:
            reach.masks.pop(name, None)
    return ranged


def _tensor_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> torch.Tensor:
    size = itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * size).from_address(address)
    return torch.from_numpy(np.ndarray(shape, np.uint8 if itemsize == 1 else np.float32, memory, 0, strides))


def _fill(x: torch.Tensor, mask: Mask, number: float) -> torch.Tensor:
    """`masked_fill_` within the box that holds the mask, which for a few NaN is a small part of `x`."""
    box = [slice(None)] * mask.ndim
    for axis in (axis for axis in range(mask.ndim) if mask.shape[axis] > 1):
        (used,) = np.nonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        box[axis] = slice(int(used[0]), int(used[-1]) + 1)
    part, inside = x[tuple(box)], np.array(mask[tuple(box)])
    if inside.all():
        part.fill_(number)
    else:
        part.masked_fill_(torch.from_numpy(inside), number)
    return x
