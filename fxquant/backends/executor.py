"""Runs a program: natively where it can, on torch ops where it must."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxquant.backends import trimming
from fxquant.backends.nan_rerun import run_around_nan
from fxquant.backends.portable import PortableSegment
from fxquant.core.errors import ConfigError, FxQuantError, FxQuantWarning
from fxquant.core.forks import no_forks
from fxquant.program import codec, dataflow, shapes, stages
from fxquant.program.inputs import InputCheck
from fxquant.program.ownership import private_aliases
from fxquant.program.program import Constants, Program
from fxquant.steps import Upsample

Backend = Literal["auto", "native", "portable"]
BACKENDS = ("auto", "native", "portable")

Tensors = Sequence[torch.Tensor]
Seconds = dict[str, float]
Ranks = bytes
"""The rank of every value in order, for programs that `trimming` may change; otherwise empty."""

_SHAPES_KEPT = 512

_reasons_given: set[str] = set()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ConfigError(f"There is no backend {backend!r}. Choose one of {', '.join(BACKENDS)}.")


class BackendError(FxQuantError, RuntimeError):
    """The native backend was asked for, and cannot run here."""


@dataclass(frozen=True)
class _Stage:
    program: Program
    portable: PortableSegment
    native: Any
    """A `NativeSegment`, or None. The native package is imported only when it is needed."""
    dropped: list[str]


class Executable:
    """A program with its constants, which must not change afterwards. Threads may share one.

    Nothing is compiled or packed before the first call. A copy or a pickle holds no generated code.
    """

    def __init__(self, program: Program, constants: Constants, backend: str = "auto") -> None:
        check_backend(backend)
        codec.validate(program, constants, values=False)
        self.program, self.constants, self.backend = program, dict(constants), backend
        self.text, self.constant_names = codec.encode(program), json.dumps(list(constants))
        self.checked = InputCheck(program, constants)
        images = dataflow.image_values(program)
        self._is_image = [name in images for name in program.outputs]
        self._follows_layout = any(self._is_image) or any(isinstance(s, Upsample) for s in program.steps)
        self._may_trim = backend != "portable" and trimming.may_trim(program)
        self._ranks: dict[tuple[torch.Size, ...], Ranks] = {}
        self._stages: dict[Ranks | None, list[_Stage]] = {}
        """Under None, the portable backend alone."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stages": {}, "_ranks": {}}

    def __call__(self, inputs: Tensors) -> list[torch.Tensor]:
        return self._run(inputs, None)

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
            if stage.native is None:
                names.update({step.name: f"portable {type(step).__name__}" for step in stage.program.steps})
            else:
                names.update(stage.native.kernels())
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
        for stage in self._stages_for(key):
            arguments = [values[name] for name in stage.program.inputs]
            results = stage.native and self._run_native(stage, arguments, channels_last, seconds)
            if results is None:
                results = self._run_portable(stage, arguments, channels_last, seconds)
            else:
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
        return outputs

    def _run_portable(
        self, stage: _Stage, arguments: list[torch.Tensor], channels_last: bool, seconds: Seconds | None
    ) -> list[torch.Tensor]:
        return stage.portable(arguments, channels_last, seconds)

    def _run_native(
        self, stage: _Stage, arguments: list[torch.Tensor], channels_last: bool, seconds: Seconds | None
    ) -> list[torch.Tensor] | None:
        """None if this call needs the portable backend."""
        program = stage.program

        def run(inputs: list[torch.Tensor], before_range: Any = None) -> list[torch.Tensor] | None:
            for position, name in enumerate(program.inputs):
                if name in program.formats and inputs[position].is_floating_point():
                    if inputs[position].isnan().any():
                        return None
                    inputs[position] = inputs[position].to(torch.uint8)
            return stage.native(inputs, channels_last, seconds, before_range)

        try:
            results = run(arguments)
            if results is None:
                return run_around_nan(program, stage.portable.constants, arguments, channels_last, run)
            return results
        except OSError as error:
            portable = self._without_native(str(error), stage.portable.constants)
            self._stages.update(dict.fromkeys(list(self._stages), portable))
            return None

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
                built = (
                    self._portable_stages(constants)
                    if key is None or self.backend == "portable"
                    else self._native_stages(key, constants)
                )
            found = self._stages.setdefault(key, built)
        return found

    def _portable_stages(self, constants: Constants) -> list[_Stage]:
        return [_Stage(self.program, PortableSegment(self.program, constants), None, [])]

    def _native_stages(self, ranks: Ranks, constants: Constants) -> list[_Stage]:
        from fxquant.backends import cpu

        if (reason := cpu.unavailable_reason()) is not None:
            return self._without_native(reason, constants)
        program = self.program
        if ranks:
            names = (*program.inputs, *(step.output for step in program.steps))
            program = trimming.trimmed(program, dict(zip(names, ranks, strict=True)))
        parts = stages.split(program, lambda step: cpu.supports(step, program, constants))
        segments = [cpu.NativeSegment(part, constants) if is_native else None for part, is_native in parts]
        dropped = stages.last_uses([part.inputs for part, _ in parts], program.outputs)
        return [
            _Stage(part, PortableSegment(part, constants), segment, names)
            for (part, _), segment, names in zip(parts, segments, dropped, strict=True)
        ]

    def _without_native(self, reason: str, constants: Constants) -> list[_Stage]:
        problem = f"Native kernels cannot run here ({reason})."
        if self.backend == "native":
            raise BackendError(f'{problem} Use backend="portable" or "auto".')
        if reason not in _reasons_given:
            _reasons_given.add(reason)
            warnings.warn(f"{problem} The slower portable backend takes over.", FxQuantWarning, stacklevel=2)
        return self._portable_stages(constants)
