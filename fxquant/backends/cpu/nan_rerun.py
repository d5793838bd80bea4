"""A native call whose inputs hold NaN, which a byte cannot store.

The kernels run on inputs with a number in place of each NaN. Each step's `nan_mask` says which results that number has
touched, and those become NaN. The others never read it, so they have the bits that the portable backend gives.
The exception is a dynamic conv, whose range is that of a whole sample: the touched part of its input is set to
zero first, which every range holds anyway.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.segment import BeforeRange, NativeSegment
from fxquant.program import dataflow, shapes
from fxquant.program.backend import Seconds
from fxquant.program.formats import Constants
from fxquant.program.inputs import is_in_memory
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.program import Program
from fxquant.program.stages import last_uses
from fxquant.steps import Layer

_STAND_IN = 1.0
"""Not zero, which a division would turn back into NaN."""
_NAN_BITS = 0x7FC00000


class CpuSegment:
    """A `NativeSegment` that also takes NaN, and formatted values that come as float32."""

    gives_views = False

    def __init__(self, program: Program, constants: Constants) -> None:
        self._program, self._constants = program, constants
        self._native = NativeSegment(program, constants)
        self._formatted = [
            position for position, name in enumerate(program.inputs) if name in program.formats
        ]
        self.kernels, self.repeater = self._native.kernels, self._native.repeater

    def __call__(
        self, inputs: Sequence[torch.Tensor], channels_last: bool = False, seconds: Seconds | None = None
    ) -> list[torch.Tensor] | None:
        def run(
            inputs: list[torch.Tensor], before_range: BeforeRange | None = None
        ) -> list[torch.Tensor] | None:
            for position in self._formatted:
                if inputs[position].is_floating_point():
                    if inputs[position].isnan().any():
                        return None
                    inputs[position] = inputs[position].to(torch.uint8)
            return self._native(inputs, channels_last, seconds, before_range)

        return run(list(inputs)) or _run_around_nan(
            self._program, self._constants, inputs, channels_last, run
        )


def _run_around_nan(
    program: Program,
    constants: Constants,
    inputs: Sequence[torch.Tensor],
    channels_last: bool,
    run: Callable[[list[torch.Tensor], BeforeRange | None], list[torch.Tensor] | None],
) -> list[torch.Tensor] | None:
    """The outputs of `run(inputs, before_range)` with NaN where it belongs, all as float32.

    None if the inputs hold no NaN, if a step cannot say where it goes, or if the kernels give up without it too.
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
    try:
        ranged = _follow(program, reach)
    except NotImplementedError:
        return None

    def before_range(name: str, view: View, address: int) -> None:
        if name in ranged:
            zero = program.formats[name].zero_point if name in program.formats else 0
            bits = _array_at(address, view.shape, view.strides, view.itemsize)
            _fill(torch.from_numpy(bits), ranged[name], zero)

    outputs = run(numbers, before_range if ranged else None)
    if outputs is None:
        return None
    for position, name in enumerate(program.outputs):
        if name in reach.masks:
            outputs[position] = outputs[position].float()
            _fill(outputs[position].view(torch.int32), reach.masks[name], _NAN_BITS)
    return outputs


def _follow(program: Program, reach: Reach) -> Mapping[str, Mask]:
    """Leaves the outputs' masks in `reach`, and returns those of the dynamic convs' inputs."""
    ranged = {}
    dropped = last_uses([step.inputs for step in program.steps], program.outputs)
    for step, names in zip(program.steps, dropped, strict=True):
        if any(name in reach.masks for name in step.inputs):
            for name, mask in step.one_per_output(step.nan_mask(reach.of(step.inputs[0]), reach)):
                reach.note(name, mask)
        if isinstance(step, Layer) and step.rank and step.mode == "dynamic" and step.inputs[0] in reach.masks:
            mask = reach.masks[step.inputs[0]]
            if math.prod(mask.shape[-step.rank - 1 :]) > 1:  # Else samples are spoilt whole.
                ranged[step.inputs[0]] = mask
        for name in names:
            reach.masks.pop(name, None)
    return ranged


def _array_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> np.ndarray:
    """A value of the plan, as the bits of its elements."""
    size = itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.ndarray(shape, np.uint8 if itemsize == 1 else np.int32, memory, 0, strides)


def _fill(bits: torch.Tensor, mask: Mask, pattern: int) -> None:
    """`masked_fill_` on integers, which torch does not vectorise, as arithmetic, which it does."""
    # A few NaN fit in a small box.
    for axis in (axis for axis in range(mask.ndim) if mask.shape[axis] > 1):
        (used,) = np.nonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        box = (slice(None),) * axis + (slice(int(used[0]), int(used[-1]) + 1),)
        bits, mask = bits[box], mask[box]
    if mask.all():
        bits.fill_(pattern)
        return
    order = sorted(range(bits.dim()), key=bits.stride, reverse=True)
    bits, kept = bits.permute(order), torch.from_numpy(np.logical_not(mask.transpose(order), order="C"))
    bits.mul_(kept)
    if pattern:
        bits.add_(~kept, alpha=pattern)
