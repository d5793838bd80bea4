"""Launches of generated code, in order, and the memory that they work in."""

import math
from typing import Any, NamedTuple

from fxquant.backends.cpu.codegen.jit import Binding, Words
from fxquant.backends.cpu.formats import Storage, storage_of
from fxquant.backends.cpu.memory import Arena, Places, View, dense_strides
from fxquant.backends.cpu.resources import Resources, UnsupportedCall
from fxquant.program.sizes import Shape, Shapes


class Launch(NamedTuple):
    step: int
    words: Words
    tasks: int
    scratch: int
    measured: tuple[str, View] | None = None
    """The value whose range this launch begins to take, and where it lies."""


class Launches:
    def __init__(self, resources: Resources, shapes: Shapes, threads: int, places: Places) -> None:
        self.resources, self.shapes, self.threads = resources, shapes, threads
        self.target, self.formats = resources.target, resources.program.formats
        self.launches: list[Launch] = []
        self.arena = Arena(places)
        self._now = 0
        """The index of the step that is being planned."""

    def _allocate(self, shape: Shape, axis: int, itemsize: int, last_use: int, on_grid: bool = False) -> View:
        buffer = self.arena.allocate(math.prod(shape) * itemsize, self._now, last_use, on_grid)
        return View(buffer, buffer.address, shape, dense_strides(shape, axis, itemsize), itemsize)

    def temporary(self, shape: Shape, axis: int = -1, itemsize: int = 1) -> View:
        """Memory that all workers share, until this step ends."""
        return self._allocate(shape, axis, itemsize, self._now)

    def gain_axis(self, name: str) -> int | None:
        quant = self.formats.get(name)
        return None if quant is None or quant.gain is None else quant.axis

    def storage(self, name: str, axis: int | None = None) -> Storage:
        """Give the `axis` that lanes run along to have it checked against the value's gain."""
        quant = self.formats.get(name)
        if quant and quant.gain and axis is not None and (quant.axis - axis) % len(self.shapes[name]):
            raise UnsupportedCall
        return storage_of(quant)

    def operand(self, role: str, name: str, view: View) -> dict[str, Any]:
        """The arguments behind `Stored(k, role, ...)`."""
        return {role: view.address, **self.resources.format_arguments(role, name)}

    def launch(self, routine: Binding, tasks: int, scratch: int = 0, **arguments: Any) -> None:
        """Runs `routine` over `range(tasks)`, after all earlier launches. `scratch` is bytes per worker."""
        self.add(routine.bind(arguments), tasks, scratch)

    def add(self, bound: Words, tasks: int, scratch: int) -> None:
        self.launches.append(Launch(self._now, bound, tasks, scratch))

    def note_measured(self, name: str, view: View) -> None:
        """Declares that the latest launch begins to take the range of the value `name`, from `view`."""
        self.launches[-1] = self.launches[-1]._replace(measured=(name, view))
