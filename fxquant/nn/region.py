"""The module that runs one int8 region of a converted model."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from fxquant.core.errors import ConfigError, FxQuantError
from fxquant.core.torch_private.graphs import write_counts
from fxquant.core.torch_private.modules import buffer_table
from fxquant.graph.state import StateError
from fxquant.kernels import codec, library
from fxquant.kernels.executor import Executable
from fxquant.kernels.program import Constants, Program
from fxquant.kernels.steps import Layer
from fxquant.nn.rounding import uncalibrated_error

STATE_VERSION = 1
_DESCRIPTION = "description"
_PLAIN = (torch.Tensor, type(None))


@dataclass(frozen=True)
class StepNote:
    """What reports say about a step, beyond what the program holds."""

    op: str
    macs: int = 0
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        return {"op": self.op, "macs": self.macs, "fused": list(self.fused), "notes": list(self.notes)}

    @classmethod
    def from_description(cls, data: Any) -> Self:
        if not 0 <= int(data["macs"]) < 2**63:
            raise ValueError("a count of multiply-adds is out of range")
        texts = (tuple(map(str, data[key])) for key in ("fused", "notes"))
        return cls(str(data["op"]), int(data["macs"]), *texts)


class Region(nn.Module):
    """Float tensors in, a tuple of float tensors out. Its buffers are the program's constants.

    Its state_dict holds the program too, so loading one applies every choice that was made from statistics.
    `missing_range` names an observer that had no range, if the model was never calibrated.
    """

    def __init__(
        self,
        program: Program,
        constants: Constants,
        notes: Mapping[str, StepNote],
        backend: str,
        missing_range: str | None = None,
    ) -> None:
        super().__init__()
        self.backend = backend
        self.notes, self.missing_range = dict(notes), missing_range
        # Only tensors made outside inference mode count their writes.
        with torch.inference_mode(False):
            layout = torch.contiguous_format
            self._install(program, {k: v.detach().clone(memory_format=layout) for k, v in constants.items()})

    @property
    def program(self) -> Program:
        return self._executable.program

    @property
    def constants(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(remove_duplicate=False))

    @property
    def executable(self) -> Executable:
        """Kernels pack the weights, so they are built anew once a buffer is replaced or written to."""
        if self._stamp != self._current_stamp():
            self._install(self.program, self.constants)
        return self._executable

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.missing_range is not None:
            raise uncalibrated_error(self.missing_range)
        buffers = buffer_table(self)
        is_traced = torch.compiler.is_compiling() or type(next(iter(buffers.values()), None)) not in _PLAIN
        return tuple(library.run(self._executable if is_traced else self.executable, inputs, buffers))

    def extra_repr(self) -> str:
        layers = [step.name for step in self.program.steps if isinstance(step, Layer)]
        span = f", {layers[0]!r} to {layers[-1]!r}" if layers else ""
        return f"{len(self.program.steps)} steps{span}, backend={self.backend!r}"

    def describe(self) -> dict[str, Any]:
        """Everything but the constants and the backend, as JSON data."""
        return {
            "version": STATE_VERSION,
            "program": json.loads(self._executable.text),
            "notes": {name: note.describe() for name, note in self.notes.items()},
            "missing_range": self.missing_range,
        }

    @classmethod
    def from_description(cls, description: Any, constants: Constants, backend: str) -> Self:
        """The inverse of `describe`, for data that is not trusted."""
        try:
            if description["version"] != STATE_VERSION:
                raise ConfigError(f"it has format version {description['version']!r}; upgrade fxquant")
            for name in constants:
                if not re.fullmatch(r"\w+", name, re.ASCII) or name in _RESERVED:
                    raise ConfigError(f"{name[:80]!r} cannot be the name of a constant")
            program = codec.decode(json.dumps(description["program"]))
            codec.validate(program, constants)
            notes = {name: StepNote.from_description(note) for name, note in description["notes"].items()}
            missing = description["missing_range"]
            return cls(program, constants, notes, backend, None if missing is None else str(missing))
        except FxQuantError:
            raise
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise ConfigError(f"its description is damaged ({error!r})") from error

    def check_state(self, state: Mapping[str, Any], prefix: str) -> "Region | None":
        """The region that `state` holds under `prefix`, if any. Raises if it cannot replace this one."""
        tensors = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
        if not tensors:
            return None
        try:
            description = json.loads(tensors.pop(_DESCRIPTION).cpu().numpy().tobytes())
            saved = Region.from_description(description, tensors, self.backend)
            if saved._outline() != self._outline():
                raise ConfigError("it has other layers, inputs or outputs")
        except (FxQuantError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise StateError(
                f"The state for {prefix.rstrip('.')!r} cannot be loaded: {cause}. Load the whole state_dict of "
                "the same model, converted with the same config."
            ) from error
        return saved

    def _outline(self) -> tuple[object, ...]:
        """What the statistics have no say in."""
        layers = [(step.name, step.weight.shape) for step in self.program.steps if isinstance(step, Layer)]
        return len(self.program.inputs), len(self.program.outputs), layers

    def _install(self, program: Program, constants: Constants) -> None:
        executable = Executable(program, constants, self.backend)
        buffer_table(self).clear()
        for name, tensor in constants.items():
            self.register_buffer(name, tensor)
        self._executable, self._stamp = executable, self._current_stamp()

    def _current_stamp(self) -> tuple[list[int], list[int]]:
        tensors = buffer_table(self).values()
        return list(map(id, tensors)), write_counts(tensors)

    def __prepare_scriptable__(self) -> None:
        raise ConfigError(
            "torch.jit.script cannot compile int8 regions. Use torch.jit.trace or torch.export."
        )

    def __getstate__(self) -> dict[str, Any]:
        # As text, the program does not tie a pickle to the names of the kernels' modules.
        state = {key: value for key, value in vars(self).items() if key not in ("_executable", "_stamp")}
        return state | {"program": self._executable.text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "program"})
        self._install(codec.decode(state["program"]), self.constants)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # `.to(device)` moves the constants; `.half()` and `.to(memory_format=...)` must leave them alone.
        def move(tensor: torch.Tensor) -> torch.Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype and moved.is_contiguous() else tensor.to(moved.device)

        self._install(self.program, {name: move(tensor) for name, tensor in self.constants.items()})
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = bytearray(json.dumps(self.describe(), separators=(",", ":")).encode())
        destination[prefix + _DESCRIPTION] = torch.frombuffer(text, dtype=torch.uint8).clone()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: Any, *_: Any
    ) -> None:
        saved = self.check_state(state_dict, prefix)
        if saved is None:
            missing_keys.extend(prefix + name for name in (*self.constants, _DESCRIPTION))
            return
        device = next((tensor.device for tensor in self.buffers() if not tensor.is_meta), None)
        self._install(saved.program, {name: tensor.to(device) for name, tensor in saved.constants.items()})
        self.notes, self.missing_range = saved.notes, saved.missing_range


_RESERVED = frozenset((*dir(Region), *vars(nn.Module()), "backend", "notes", "missing_range", _DESCRIPTION))
_RESERVED |= {"_executable", "_stamp"}
