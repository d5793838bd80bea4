"""Runs a program, each step on the first backend that supports it."""

import importlib
import json
import math
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.backends import shuffles, trimming
from fxquant.backends.range_watch import RangeWatch, has_ranges
from fxquant.core.errors import ConfigError, FxQuantError, warn
from fxquant.core.forks import no_forks
from fxquant.program import codec, dataflow, shapes, stages
from fxquant.program.backend import Backend, Repeater, Seconds, Segment
from fxquant.program.formats import Constants
from fxquant.program.inputs import InputCheck
from fxquant.program.ownership import private_aliases
from fxquant.program.program import Program, Step

_ANY_DEVICE = ("portable",)
BACKENDS = {"auto": ("cpu", *_ANY_DEVICE), "native": ("cpu", *_ANY_DEVICE), "portable": _ANY_DEVICE}
"""For each value of `backend=`, the modules to try for tensors on the CPU. Each is imported when it is needed."""

Tensors = Sequence[torch.Tensor]
Ranks = bytes
"""The rank of every value in order, for programs that `trimming` may change; otherwise empty."""

_SHAPES_KEPT = 512

_reasons_given: set[str] = set()


def check_backend(backend: str) -> None:
    if backend not in tuple(BACKENDS):
        raise ConfigError(f"There is no backend {backend!r}. Choose one of {', '.join(BACKENDS)}.")


class BackendError(FxQuantError, RuntimeError):
    """The native backend was asked for, and cannot run here."""


@dataclass(frozen=True)
class _Stage:
    program: Program
    segments: list[Segment]
    """Each call goes to the first that takes it. The last takes all."""
    dropped: list[str]


class Executable:
    """A program with its constants, which must not change afterwards. Threads may share one.

    Nothing is compiled or packed before the first call. A copy or a pickle holds no generated code.
    One that `serves` a user's model warns of inputs that do not fit its ranges.
    """

    def __init__(
        self, program: Program, constants: Constants, backend: str = "auto", *, serves: bool = False
    ) -> None:
        check_backend(backend)
        codec.validate(program, constants, values=False)
        self.program, self.constants, self.backend = program, dict(constants), backend
        self.text, self.constant_names = codec.encode(program), json.dumps(list(constants))
        self.checked = InputCheck(program, constants)
        images = dataflow.image_values(program)
        self._is_image = [name in images for name in program.outputs]
        self._follows_layout = any(self._is_image) or any(step.depends_on_layout for step in program.steps)
        self._may_trim = backend != "portable" and trimming.may_trim(program)
        self._ranks: dict[tuple[torch.Size, ...], Ranks] = {}
        self._stages: dict[Ranks | None, list[_Stage]] = {}
        """Under None, those for any device."""
        self._repeat: Repeater | None = None
        self._watch: RangeWatch | None = None
        self._calls_to_look = 0 if serves and has_ranges(program) else math.inf

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stages": {}, "_ranks": {}, "_repeat": None, "_watch": None}

    def __call__(self, inputs: Tensors) -> list[torch.Tensor]:
        self._calls_to_look -= 1
        if self._calls_to_look < 0:
            return self._watched_call(inputs)
        return (self._repeat and self._repeat(inputs)) or self._run(inputs, None)

    def _watched_call(self, inputs: Tensors) -> list[torch.Tensor]:
        start = time.perf_counter()
        outputs = (self._repeat and self._repeat(inputs)) or self._run(inputs, None)
        seconds = time.perf_counter() - start
        watch = self._watch = self._watch or RangeWatch(self.program, self.constants)
        self._calls_to_look = watch.look(self.checked(inputs), seconds)
        return outputs

    def timed(self, inputs: Tensors) -> tuple[list[torch.Tensor], Seconds]:
        """The outputs, and the seconds spent under each step name."""
        seconds = dict.fromkeys((step.name for step in self.program.steps), 0.0)
        return self._run(inputs, seconds), seconds

    def kernels(self) -> dict[str, str]:
        """For each step name, the kernel that ordinary calls use: "native ..." or "portable ..."."""
        names = {}
        on_cpu = all(tensor.is_cpu for tensor in self.constants.values())
        used = next((key for key in list(self._stages) if key is not None), b"")
        for stage in self._stages_for(used if on_cpu else None):
            names.update(stage.segments[0].kernels())
        return names

    def output_formats(self, inputs: Tensors, output_shapes: Sequence[Any]) -> list[torch.memory_format]:
        """The memory format that each output has, given its shape."""
        wanted = dataflow.wants_channels_last(self.program, inputs)
        outputs = zip(output_shapes, self._is_image, strict=True)
        return [dataflow.memory_format(shape, wanted and image) for shape, image in outputs]

    def _run(self, inputs: Tensors, seconds: Seconds | None) -> list[torch.Tensor]:
        inputs = self.checked(inputs)
        channels_last = self._follows_layout and dataflow.wants_channels_last(self.program, inputs)
        values = dict(zip(self.program.inputs, inputs, strict=True))
        fresh: set[str] = set()
        key = self._ranks_for(inputs) if all(x.is_cpu for x in inputs) else None
        for stage in (parts := self._stages_for(key)):
            arguments = [values[name] for name in stage.program.inputs]
            segment, results = self._run_stage(stage, arguments, channels_last, seconds)
            if not segment.gives_views:
                fresh.update(stage.program.outputs)
            values.update(zip(stage.program.outputs, results, strict=True))
            for name in stage.dropped:
                del values[name]
        outputs = []
        for name, image in zip(self.program.outputs, self._is_image, strict=True):
            y = values[name]
            layout = dataflow.memory_format(y.shape, channels_last and image)
            keep = name in fresh and y.is_contiguous(memory_format=layout)
            outputs.append(y if keep else y.detach().clone(memory_format=layout))
        if len(parts) == 1 and _are_same(arguments, inputs) and _are_same(results, outputs):
            self._repeat = segment.repeater(inputs, channels_last) or self._repeat
        return outputs

    def _run_stage(
        self, stage: _Stage, arguments: Tensors, channels_last: bool, seconds: Seconds | None
    ) -> tuple[Segment, list[torch.Tensor]]:
        for segment in stage.segments:
            try:
                if (results := segment(arguments, channels_last, seconds)) is not None:
                    return segment, results
            except OSError as error:
                if segment is stage.segments[-1]:
                    raise
                self._report_unavailable(str(error))
                self._stages.update(dict.fromkeys(list(self._stages), self._stages_for(None)))
        raise AssertionError("the last backend declined a call")

    def _ranks_for(self, inputs: Tensors) -> Ranks:
        """This also finds the misfits that a trimmed program would overlook."""
        if not self._may_trim:
            return b""
        sizes = tuple(x.shape for x in inputs)
        ranks = self._ranks.get(sizes)
        if ranks is None:
            known = shapes.infer(self.program, self.constants, sizes)
            if len(self._ranks) >= _SHAPES_KEPT:
                self._ranks = {}
            ranks = self._ranks[sizes] = bytes(map(len, known.values()))
        return ranks

    def _stages_for(self, key: Ranks | None) -> list[_Stage]:
        # Threads that race here build equal stages, and all of them go on with the first one's.
        found = self._stages.get(key)
        if found is None:
            with no_forks():
                constants = private_aliases(self.constants)
                codec.validate(self.program, constants)
                built = self._compile(key, constants)
            found = self._stages.setdefault(key, built)
        return found

    def _compile(self, ranks: Ranks | None, constants: Constants) -> list[_Stage]:
        backends: list[Backend] = []
        for name in _ANY_DEVICE if ranks is None else BACKENDS[self.backend]:
            backend: Any = importlib.import_module(f"fxquant.backends.{name}")
            if (reason := backend.unavailable_reason()) is None:
                backends.append(backend)
            else:
                self._report_unavailable(reason)
        program, constants = shuffles.finished_early(self.program, constants)
        if ranks:
            names = (*program.inputs, *(name for step in program.steps for name in step.output_names))
            program = trimming.trimmed(program, dict(zip(names, ranks, strict=True)))

        def able(step: Step) -> tuple[Backend, ...]:
            return tuple(backend for backend in backends if backend.supports(step, program, constants))

        parts = stages.split(program, able)
        dropped = stages.last_uses([part.inputs for part, _ in parts], program.outputs)
        return [
            _Stage(part, [backend.compile_segment(part, constants) for backend in chosen], names)
            for (part, chosen), names in zip(parts, dropped, strict=True)
        ]

    def _report_unavailable(self, reason: str) -> None:
        problem = f"Native kernels cannot run here ({reason})."
        if self.backend == "native":
            raise BackendError(f'{problem} Use backend="portable" or "auto".')
        if reason not in _reasons_given:
            _reasons_given.add(reason)
            warn(f"{problem} The slower portable backend takes over.")


def _are_same(some: Tensors, others: Tensors) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))
