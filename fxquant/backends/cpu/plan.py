"""The launches and the memory of one segment at one input size."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxquant.backends.cpu.copy import plan_copy
from fxquant.backends.cpu.flow import Flow, Tail
from fxquant.backends.cpu.growing import WORDS
from fxquant.backends.cpu.launches import Launches
from fxquant.backends.cpu.memory import ARENA, Address, Buffer, View, dense_view, round_up
from fxquant.backends.cpu.resources import Resources
from fxquant.program.sizes import Shape
from fxquant.steps import Layer


class LaunchPlan(Launches):
    """Step kernels ask it for their tensors, by the names that values have in the program, and add launches."""

    def __init__(
        self,
        resources: Resources,
        flow: Flow,
        planners: "Sequence[Callable[[LaunchPlan], None]]",
        shapes: Mapping[str, Shape],
        inputs: Sequence[torch.Tensor],
        channels_last: bool,
        threads: int,
    ) -> None:
        super().__init__(resources, shapes, threads, flow.places)
        self.channels_last = channels_last
        self.shared: dict[Hashable, Any] = {}
        self._flow = flow
        self._views: dict[str, View] = {}
        self._copies: dict[tuple[str, int], View] = {}
        program = resources.program
        self.dtypes = {name: tensor.dtype for name, tensor in zip(program.inputs, inputs, strict=True)}
        """Of the inputs only. Everything else is float32 or uint8, or int32 for indices."""
        self._unplanned = flow.growing.unplanned_among(inputs)
        self.results = [
            self._external(len(inputs) + index, name, channels_last)
            for index, name in enumerate(program.outputs)
        ]
        self._results = dict(zip(program.outputs, self.results, strict=True))
        for index, (name, tensor) in enumerate(zip(program.inputs, inputs, strict=True)):
            self._add_input(name, tensor, Buffer(Address(ARENA + 1 + index), 0))
        self.arena_size = self._add_steps(planners)

    def _add_steps(self, planners: "Sequence[Callable[[LaunchPlan], None]]") -> int:
        """Plans each step until the rest is as in an earlier plan. Returns the size of the arena."""
        flow, steps, cuts, size = self._flow, self.resources.program.steps, [], 0
        for self._now, step in enumerate(steps):
            planners[self._now](self)
            if step.output in flow.cuts:
                buffer, *layout = self._views[step.output]
                key = self._now, self.threads, self.channels_last, buffer.address, buffer.size, *layout
                if tail := flow.tails.get(key):
                    self.launches += tail.launches[tail.start :]
                    size = tail.arena
                    break
                cuts.append((key, len(self.launches), self.arena.take_size()))
        else:
            for name, result in zip(self.resources.program.outputs, self.results, strict=True):
                self.copy(self.view(name), result)
        size = max(size, self.arena.take_size())
        tails: dict[Hashable, Tail] = {}
        for key, start, size_before in reversed(cuts):
            tails[key], size = Tail(self.launches, start, size), max(size, size_before)
        flow.add_tails(tails)
        return size

    def _external(self, index: int, name: str, channels_last: bool) -> View:
        shape = self.shapes[name]
        axis = 1 if channels_last and len(shape) in (4, 5) else -1
        itemsize = 8 if name in self.resources.indices else self._itemsize(name)
        return dense_view(Buffer(Address(ARENA + 1 + index), 0), shape, axis, itemsize)

    def _add_input(self, name: str, tensor: torch.Tensor, buffer: Buffer) -> None:
        size = tensor.element_size()
        view = View(buffer, buffer.address, self.shapes[name], tuple(size * s for s in tensor.stride()), size)
        if size == 1 and name in self._flow.last_use and not self.is_unplanned(name):
            # Kernels read bytes in whole vectors, which needs the slack that only scratch has.
            axis = self._flow.wanted_axis.get(name, -1) if name in self.formats else -1
            axis = axis if -axis <= len(view.shape) else -1
            inside = self._allocate(view.shape, axis, 1, self._flow.last_use[name])
            self.copy(view, inside)
            view = inside
        self._views[name] = view

    def _itemsize(self, name: str) -> int:
        return 1 if name in self.formats else 4

    # Reading.

    def view(self, name: str) -> View:
        """The value as it lies, with any strides."""
        return self._views[name]

    def sums_shape(self, layer: Layer) -> Shape:
        """`layer.sums_shape`, remembered."""
        return self._flow.sums_shape(layer, self.shapes)

    def is_unplanned(self, name: str) -> bool:
        """Whether other calls of this plan may give the value another length and other strides."""
        return name in self._unplanned

    def layout_arguments(self, role: str, name: str, view: View, axis: int) -> dict[str, Any]:
        """Those behind `growing.layout_words(k, role)`, for the value `name` that grows along `axis`."""
        first = ARENA + 1 + 2 * len(self.dtypes) + len(self.results)
        words = view.shape[axis], *(stride // view.itemsize for stride in view.strides)
        return {
            role: view.address,
            f"{role}_words": first + WORDS * self._unplanned[name] if self.is_unplanned(name) else 0,
            **{f"{role}_word_{field}": word for field, word in enumerate(words)},
        }

    def rows(self, name: str, axis: int, dense: bool = False) -> View:
        """The value with `axis` contiguous, so that `pitch(axis)` holds. It is copied if need be."""
        view = self._views[name]
        if view.is_dense(axis) if dense else view.pitch(axis) is not None:
            return view
        key = name, axis % len(view.shape)
        if key not in self._copies:
            self._copies[key] = self._allocate(view.shape, axis, view.itemsize, self._flow.last_use[name])
            self.copy(view, self._copies[key])
        return self._copies[key]

    def pitched_rows(self, name: str, axis: int) -> tuple[View, int | None]:
        """`rows` and its pitch."""
        if (pitch := (view := self._views[name]).pitch(axis)) is None:
            pitch = (view := self.rows(name, axis)).pitch(axis)
        return view, pitch

    # Writing.

    def best_axis(self, name: str, like: View) -> int:
        """The innermost axis for the value `name`, for kernels that can work along any."""
        if (gained := self.gain_axis(name)) is not None:
            return gained
        axis = self._flow.wanted_axis.get(name)
        if axis is None or -axis > len(self.shapes[name]):
            return self._results.get(name, like).innermost_axis()
        return axis

    def output(self, name: str, axis: int, dense: bool = False, over: Sequence[View] = ()) -> View:
        """Memory for a step's result, with `axis` contiguous.

        The kernel reads each view in `over` only where it is about to write, so the result may replace one.

        Unless `dense`, rows may lie further apart than their length: inside the concatenation that reads them.
        """
        if name in self._views:  # A concatenation, in which some part already lies.
            return self._views[name]
        shape, view = self.shapes[name], self._results.get(name)
        if view is None or view.itemsize != 4 or not (shape and view.is_dense(axis)):
            view = None if dense or name not in self._flow.joined_by else self._place_in_cat(name, axis)
        for old in over if view is None else ():
            if self._can_replace(old, name, axis):
                return self.alias(name, old)
        if view is None:
            # The value at the next cut may be written over this one, and should lie as it did for other sizes.
            on_grid = shape == self.shapes.get(self._flow.next_cut[self._now])
            view = self._allocate(shape, axis, self._itemsize(name), self._now, on_grid)
        return self.alias(name, view)

    def _can_replace(self, old: View, name: str, axis: int) -> bool:
        """Writing to lines that were just read saves fetching others. The caller's tensors have no size."""
        is_spent = old.buffer.size > 0 and old.buffer.last_use <= self._now
        fits = old.shape == self.shapes[name] and old.itemsize == self._itemsize(name)
        return is_spent and fits and old.is_dense(axis)

    def padded_output(self, name: str, axis: int, multiple: int) -> View:
        """Like a dense `output`, but with room for the last axis to be a `multiple` long."""
        *outer, length = self.shapes[name]
        if length % multiple == 0:
            return self.output(name, axis, dense=True)
        whole = self._allocate((*outer, round_up(length, multiple)), axis, self._itemsize(name), self._now)
        return self.alias(name, whole.narrowed(-1, 0, length))

    def _place_in_cat(self, name: str, axis: int) -> View | None:
        cat, shape = self._flow.joined_by[name], self.shapes[name]
        if (cat.axis - axis) % len(shape):
            return None
        whole = self.output(cat.output, axis)
        start = sum(self.shapes[part][axis] for part in cat.inputs[: cat.inputs.index(name)])
        return whole.narrowed(axis, start, shape[axis])

    def alias(self, name: str, view: View) -> View:
        """Declares that the value `name` is `view`, which shares another value's memory."""
        if (last_use := self._flow.last_use[name]) > view.buffer.last_use:
            view.buffer.last_use = last_use
        self._views[name] = view
        return view

    def companion(self, name: str, shape: Shape, axis: int = -1) -> View:
        """Bytes that last as long as the value `name`, for something that its readers find in `shared`."""
        return self._allocate(shape, axis, 1, self._flow.last_use[name])

    def copy(self, source: View, destination: View, names: tuple[str, str] | None = None) -> None:
        """Copies between views of one shape. With `names`, from the first value's format to the second's."""
        plan_copy(self, source, destination, names)
