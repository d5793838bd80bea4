"""The module that runs one int8 region of a converted model."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from fxquant.backends import library
from fxquant.backends.executor import Executable
from fxquant.core.errors import ConfigError, FxQuantError, StateError
from fxquant.core.json_tensor import json_tensor, read_json_tensor
from fxquant.core.torch_private.modules import BUFFER_TABLE, buffer_table
from fxquant.core.torch_private.stamps import Stamp
from fxquant.core.typed_json import Unfit, require, typed
from fxquant.graph.sharing import ConstantPool
from fxquant.nn.borders import Borders
from fxquant.nn.rounding import uncalibrated_error
from fxquant.program import codec, ownership
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Layer

STATE_VERSION = 1
DESCRIPTION = "description"
_PLAIN = (torch.Tensor, type(None))


@dataclass(frozen=True)
class StepNote:
    """What reports say about a step, beyond what the program holds."""

    op: str
    macs: int = 0
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def read_notes(description: Any) -> dict[str, StepNote]:
    notes: dict[str, StepNote] = typed(Mapping[str, StepNote], description["notes"], "notes")
    require(all(note.macs >= 0 for note in notes.values()), "a count of multiply-adds is out of range")
    return notes


class Region(nn.Module):
    """Float tensors in, a tuple of float tensors out. Its buffers are the program's constants.

    Its state_dict holds the program too, so loading one applies every choice that was made from statistics.
    `missing_range` names an observer that had no range, if the model was never calibrated.
    The regions of one model take their copies of the constants from one `pool`.
    """

    program: Program
    _built: tuple[Executable, Stamp]

    def __init__(
        self,
        program: Program,
        constants: Constants,
        notes: Mapping[str, StepNote],
        backend: str,
        missing_range: str | None = None,
        pool: ConstantPool | None = None,
    ) -> None:
        super().__init__()
        self.backend = backend
        self.notes, self.missing_range = dict(notes), missing_range
        pool = pool or ConstantPool()
        self._install(program, {name: pool.copy_of(tensor) for name, tensor in constants.items()})

    @property
    def constants(self) -> dict[str, torch.Tensor]:
        return dict(buffer_table(self))

    @property
    def executable(self) -> Executable:
        """Kernels pack the weights, so they are built anew once a buffer is replaced, moved or written to."""
        executable, stamp = self._built
        if executable.program is not self.program or not stamp.fits(buffer_table(self).values()):
            now = vars(self).copy()  # a program and its own buffers, whatever another thread installs
            executable, _ = self._built = self._build(now["program"], now[BUFFER_TABLE])
        return executable

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.missing_range is not None:
            raise uncalibrated_error(self.missing_range)
        if library.is_direct(inputs):
            now = vars(self)  # `executable`, without the frames and the lookups of a module's attributes
            executable, stamp = now["_built"]
            if executable.program is now["program"] and stamp.fits(now[BUFFER_TABLE].values()):
                return tuple(executable.__call__(inputs))  # as a method, it does not pass through C
        buffers = buffer_table(self)
        is_traced = torch.compiler.is_compiling() or type(next(iter(buffers.values()), None)) not in _PLAIN
        return tuple(library.run(self._built[0] if is_traced else self.executable, inputs, buffers))

    def extra_repr(self) -> str:
        layers = self.layer_names()
        span = f", {layers[0]!r} to {layers[-1]!r}" if layers else ""
        return f"{len(self.program.steps)} steps{span}, backend={self.backend!r}"

    def describe(self) -> dict[str, Any]:
        """Everything but the constants and the backend, as JSON data."""
        return {
            "version": STATE_VERSION,
            "program": json.loads(codec.encode(self.program)),
            "notes": json.loads(json.dumps(self.notes, default=vars)),
            "missing_range": self.missing_range,
        }

    @classmethod
    def from_description(
        cls, description: Any, constants: Constants, backend: str, pool: ConstantPool
    ) -> Self:
        """The inverse of `describe`, for data that is not trusted."""
        try:
            if description["version"] != STATE_VERSION:
                raise ConfigError(f"it has format version {description['version']!r}; upgrade fxquant")
            for name in constants:
                if not re.fullmatch(r"\w+", name, re.ASCII) or name in _RESERVED:
                    raise ConfigError(f"{name[:80]!r} cannot be the name of a constant")
            program = codec.decode(json.dumps(description["program"]))
            codec.validate(program, constants)
            missing = typed(str | None, description["missing_range"], "missing_range")
            return cls(program, constants, read_notes(description), backend, missing, pool)
        except FxQuantError:
            raise
        except (AttributeError, KeyError, TypeError, Unfit, ValueError) as error:
            raise ConfigError(f"its description is damaged ({error!r})") from error

    def check_state(self, state: dict[str, Any], prefix: str, pool: ConstantPool) -> "Region | None":
        """The region that `state` holds under `prefix`, if any. Raises if it cannot replace this one.

        The result takes its description's place in `state`, where loading finds it.
        """
        tensors = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
        if not tensors:
            return None
        try:
            saved = tensors.pop(DESCRIPTION)
            if not isinstance(saved, Region):
                saved = Region.from_description(read_json_tensor(saved), tensors, self.backend, pool)
            if saved._layers() != self._layers():
                raise ConfigError("it has other layers")
            if difference := saved._borders().difference(self._borders()):
                raise ConfigError(difference)
        except (FxQuantError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise StateError(
                f"The state for {prefix.rstrip('.')!r} cannot be loaded: {cause}. Nothing was changed. Load the "
                "whole state_dict of the same model, converted with the same config."
            ) from error
        state[prefix + DESCRIPTION] = saved
        return saved

    def layer_names(self) -> list[str]:
        return [name for name, _ in self._layers()]

    def _layers(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(step.name, step.weight.shape) for step in self.program.steps if isinstance(step, Layer)]

    def _borders(self) -> Borders:
        return Borders.of(self.program, {name: note.fused for name, note in self.notes.items()})

    def _install(self, program: Program, constants: Constants) -> None:
        """In one step, since other threads may be serving."""
        new = {"program": program, BUFFER_TABLE: dict(constants), "_built": self._build(program, constants)}
        old = vars(self).copy()  # freeing a tensor lets other threads run, so that has to wait
        vars(self).update(new)
        del old

    def _take_over(self, program: Program, constants: Constants) -> None:
        """`_install`, for tensors that torch has made."""
        for tensor in constants.values():
            ownership.take_over(tensor)
        self._install(program, constants)

    def _build(self, program: Program, constants: Constants) -> tuple[Executable, Stamp]:
        stamp = Stamp(constants.values())
        return Executable(program, constants, self.backend, serves=True), stamp

    def __prepare_scriptable__(self) -> None:
        raise ConfigError(
            "torch.jit.script cannot compile int8 regions. Use torch.jit.trace or torch.export."
        )

    def __getstate__(self) -> dict[str, Any]:
        # As text, the program does not tie a pickle to the names of the kernels' modules.
        state = {key: value for key, value in vars(self).items() if key != "_built"}
        return state | {"program": codec.encode(self.program)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "program"})
        self._take_over(codec.decode(state["program"]), self.constants)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # `.to(device)` moves the constants; `.half()` and `.to(memory_format=...)` must leave them alone.
        def move(tensor: torch.Tensor) -> torch.Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype and moved.is_contiguous() else tensor.to(moved.device)

        constants = self.constants
        moved = {name: move(tensor) for name, tensor in constants.items()}
        if not all(map(operator.is_, moved.values(), constants.values())):
            self._take_over(self.program, moved)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + DESCRIPTION] = json_tensor(self.describe())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: Any, *_: Any
    ) -> None:
        saved = self.check_state(state_dict, prefix, ConstantPool())
        if saved is None:
            missing_keys.extend(prefix + name for name in (*self.constants, DESCRIPTION))
            return
        device = next((tensor.device for tensor in self.buffers() if not tensor.is_meta), None)
        self._install(saved.program, {name: tensor.to(device) for name, tensor in saved.constants.items()})
        self.notes, self.missing_range = saved.notes, saved.missing_range


_RESERVED = frozenset((*dir(Region), *vars(nn.Module()), "backend", "notes", "missing_range", DESCRIPTION))
_RESERVED |= {"program", "_built"}
