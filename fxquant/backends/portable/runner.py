"""Runs a program one portable kernel at a time."""

import time
from collections.abc import Sequence

import torch

from fxquant.backends.portable.frame import Frame
from fxquant.program import dataflow, shapes
from fxquant.program.program import Constants, Program
from fxquant.program.stages import last_uses


class PortableSegment:
    """A program's steps on torch ops. Its uint8 inputs may come as uint8 or as float32 tensors."""

    def __init__(self, program: Program, constants: Constants) -> None:
        self.program, self.constants = program, constants
        self._dropped = last_uses([step.inputs for step in program.steps], program.outputs)

    def __call__(
        self,
        inputs: Sequence[torch.Tensor],
        channels_last: bool = False,
        seconds: dict[str, float] | None = None,
    ) -> list[torch.Tensor]:
        """The outputs, which may be views of anything. Each step's time is added to `seconds`."""
        program, device = self.program, inputs[0].device
        named = zip(program.inputs, inputs, strict=True)
        stored = {name: x.float() if name in program.formats else x for name, x in named}
        all_shapes = shapes.infer(program, self.constants, [x.shape for x in inputs])
        images = dataflow.image_values(program) if channels_last else ()
        frame = Frame(program.formats, self.constants, all_shapes, stored, device, images)
        autocast_device = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        with torch.no_grad(), torch.autocast(autocast_device, enabled=False):
            for step, dropped in zip(program.steps, self._dropped, strict=True):
                start = time.perf_counter()
                frame.run(step)
                if seconds is not None:
                    seconds[step.name] = seconds.get(step.name, 0.0) + time.perf_counter() - start
                for name in dropped:
                    del stored[name]
        return [stored[name] for name in program.outputs]
