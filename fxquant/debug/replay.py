"""Running graphs one node at a time, and regions one step at a time."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned
from fxquant.program import dataflow
from fxquant.program.formats import Constants, Quant
from fxquant.program.program import Program, Step


class Walker(Interpreter):
    """An interpreter that its caller can stop after any node."""

    def __init__(self, model: GraphModule, arguments: Arguments) -> None:
        super().__init__(model)
        self.nodes = model.graph.nodes
        bound = inspect.signature(model.forward).bind(*cloned(arguments[0]), **cloned(arguments[1]))
        bound.apply_defaults()
        self._arguments = bound.arguments

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._arguments[target.lstrip("*")]

    def walk(self) -> Iterator[tuple[Node, Any]]:
        for node in self.nodes:
            self.env[node] = self.run_node(node)
            yield node, self.env[node]
            for finished in self.user_to_last_uses.get(node, ()):
                del self.env[finished]


class LoneStep:
    """One step as a program of its own. It rounds the inputs that `grids` lists, and never its result."""

    def __init__(self, step: Step, grids: Mapping[str, Quant], constants: Constants, backend: str) -> None:
        self.reads = tuple(dict.fromkeys(dataflow.reads(step)))
        rounded = {value: f"{value}'" for value in step.inputs if value in grids}
        formats = {new: grids[value] for value, new in rounded.items()}
        converts = [steps.Convert(name=step.name, inputs=(old,), output=new) for old, new in rounded.items()]
        step = replace(step, inputs=tuple(rounded.get(value, value) for value in step.inputs))
        alone = Program(self.reads, step.output_names, (*converts, step), formats)
        used = {name: constants[name] for name in _strings((step, *formats.values())) if name in constants}
        self._executable = Executable(alone, used, backend)

    def __call__(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = self._executable([values[name] for name in self.reads])
        return dict(zip(self._executable.program.outputs, outputs, strict=True))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _strings([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, Sequence):
        for part in value:
            yield from _strings(part)
