"""The backend that runs every step on any device, by its own portable kernel of ordinary torch ops."""

import time
from collections.abc import Sequence

import torch

from fxquant.program import dataflow, shapes
from fxquant.program.backend import Seconds
from fxquant.program.formats import Constants
from fxquant.program.frame import Frame
from fxquant.program.program import Program, Step
from fxquant.program.stages import last_uses


class PortableSegment:
    gives_views = True

    def __init__(self, program: Program, constants: Constants) -> None:
        self.program, self.constants = program, constants
        self._dropped = last_uses([step.inputs for step in program.steps], program.outputs)

    def kernels(self) -> dict[str, str]:
        return {step.name: f"portable {type(step).__name__}" for step in self.program.steps}

    def repeater(self, inputs: Sequence[torch.Tensor], channels_last: bool) -> None:
        return None

    def __call__(
        self, inputs: Sequence[torch.Tensor], channels_last: bool = False, seconds: Seconds | None = None
    ) -> list[torch.Tensor]:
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
                _run(step, frame)
                if seconds is not None:
                    seconds[step.name] = seconds.get(step.name, 0.0) + time.perf_counter() - start
                for name in dropped:
                    del stored[name]
        return [stored[name] for name in program.outputs]


def _run(step: Step, frame: Frame) -> None:
    if all(0 in frame.shapes[name] for name in step.output_names):
        for name in step.output_names:
            dtype = torch.int64 if name in step.index_outputs else torch.float32
            frame.stored[name] = torch.empty(frame.shapes[name], dtype=dtype, device=frame.device)
        return
    for name, result in step.one_per_output(step.run_portable(frame)):
        frame.stored[name] = result if step.rounds_output else frame.in_format(name, result)


def unavailable_reason() -> None:
    return None


def supports(step: Step, program: Program, constants: Constants) -> bool:
    return True


compile_segment = PortableSegment
