"""Recurrent layers. Each takes two launches: one product for all its inputs, and then the whole loop over time.

One direction of one band of the batch is a *chain*, which needs nothing from the others. If there are fewer chains
than threads, several workers share one, each with a *part* of the hidden units, whose weights then stay in that
core's cache. A time step needs all parts of the last, so they meet after each. A worker claims its own part, and
after a short wait any that nobody has claimed. So, as in `threads.py`, the loop also ends if torch runs the workers
one after another.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fxquant.backends.cpu.codegen import F32, I32, I64, Builder, Value
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import FLOAT, constant_operand, float_rows
from fxquant.backends.cpu.kernels.views import reshaped
from fxquant.backends.cpu.layers.row_product import BAND, LEAST_TASK, RowProduct, sums_fit
from fxquant.backends.cpu.memory import LINE, View, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.threads import _SPINS_BEFORE_YIELDING, _add, _read, _system_functions
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Cell, Recurrent
from fxquant.steps.recurrent import GATES, Kind, advance

_COUNTER = 2 * LINE
"""The distance between counters. Some CPUs fetch lines in pairs."""
_PATIENCE = 256
"""Spins before a worker looks at the others' claims, which takes their lines from them. It does not wait at all
if it had to do another's part in the last phase."""


def check_batch_sizes(k: Builder) -> None:
    """The loop trusts them. Giving up skips it, and the portable kernel then says what is wrong."""
    k.task_range()
    batch, steps = k.integers("batch steps")
    last, total = k.variable(batch), k.variable(0)
    with k.loop(0, steps) as time:
        size = k.load(I64, k.pointer("sizes") + time * k.integer("sizes_stride"))
        is_fit = (size > 0) & (size <= last.value) & ((time > 0) | size.equals(batch))
        with k.when(~is_fit):
            k.give_up()
        last.value, total.value = size, total.value + size
    with k.when(total.value.differs(k.integer("rows"))):
        k.give_up()


class _Chain:
    """What one worker knows of its chain."""

    def __init__(self, k: Builder, task: Value) -> None:
        self.k, self.parts = k, k.integer("parts")
        self.direction, band, self.part = k.unravel(task, k.integer("bands"), self.parts)
        self.first_row = band * k.integer("band")
        self._counters = k.pointer("counters") + (task // self.parts) * (self.parts + 1) * _COUNTER
        self._phase, self._patience = k.variable(0), k.variable(_PATIENCE)

    def state(self, name: str, row: Value) -> Value:
        """Where one sample's lies in the argument `name`."""
        k = self.k
        return k.pointer(name) + self.direction * k.integer(f"{name}_cell") + row * k.integer(f"{name}_pitch")

    def together(self, work: Callable[[Value], None]) -> None:
        """`work(part)` for all parts. The first counter counts finished parts; each other, one part's claims."""
        k, phase, done = self.k, self._phase.value, self._counters
        tried, spins, patience = k.variable(0), k.variable(0), self._patience.value
        self._patience.value = _PATIENCE
        with k.repeat_while(lambda: _read(k, done) < (phase + 1) * self.parts, at_least_once=True):
            is_due = tried.value.equals(0) | ((tried.value < self.parts) & (spins.value >= patience))
            for claims_one in k.either(is_due):
                if claims_one:
                    part = self.part + tried.value
                    part = k.where(part < self.parts, part, part - self.parts)
                    claims = self._counters + (part + 1) * _COUNTER
                    with k.when(k.assign(I64, f"atomicrmw max {claims}, {phase + 1} acq_rel").equals(phase)):
                        work(part)
                        _add(k, done, k.value(1, I64))
                        self._patience.value = k.where(tried.value > 0, 0, _PATIENCE)
                    tried.value += 1
                else:
                    k.target.pause(k)
                    spins.value += 1
                    with k.when(spins.value > _SPINS_BEFORE_YIELDING):
                        k.call(k.as_pointer(k.integer("yield_thread")).name, I32)
        self._phase.value += 1


def recur(k: Builder, kind: Kind, is_packed: bool, projects: bool, width: int) -> None:
    """A task is one worker of a chain. The rows of `given` and `y` are those of a packed sequence.

    `width` is that of a panel.
    """
    batch, steps, y_pitch = k.integers("batch steps y_pitch")
    gates = GATES[kind]
    floats = F32.x(width)  # Several registers at a time, since each waits long for its own activations.
    sums, sums_pitch = k.scratch + k.integer("sums_at"), 4 * width * gates

    def size_at(time: Value) -> Value:
        return k.load(I64, k.pointer("sizes") + time * k.integer("sizes_stride")) if is_packed else batch

    def output(first: Value, row: Value) -> Value:
        return k.pointer("y") + (first + row) * y_pitch + chain.direction * k.integer("outputs") * 4

    def last(name: str, row: Value) -> Value:
        """A sequence that had no row in the last step starts from its initial state."""
        running = output(before.value, row) if name == "h" else chain.state(name, row)
        return k.where(row < begun.value, running, chain.state(f"first_{name}", row))

    def product(name: str, pieces: int, source: Callable[[Value], Value], part: Value, finish: Any) -> None:
        """`finish(row, unit, sums, valid)` gets each vector of units of this part."""
        panels, channels, pitch = k.integers(f"{name}_panels {name}_channels {name}_pitch")
        with k.loop(0, count) as row:
            k.routine(f"{name}_stage")(source(chain.first_row + row), k.scratch + row * pitch)
        start, end = part * panels // chain.parts, (part + 1) * panels // chain.parts
        with k.loop(start, end) as index:
            # Every other step goes backwards, so it starts with the weights that are sure to be in the cache.
            panel = k.where((turn & 1).equals(0), index, start + end - 1 - index)
            for piece in range(pieces):
                number = (chain.direction * panels + panel) * pieces + piece
                k.routine(f"{name}_multiply")(k.scratch, count, number, sums + 4 * width * piece, sums_pitch)
            with k.loop(0, count) as row:
                for column, valid in k.vectors(k.minimum(channels - panel * width, width), width):
                    own = sums + row * sums_pitch + column * 4
                    vectors = [k.load(floats, own + 4 * width * piece) for piece in range(pieces)]
                    finish(chain.first_row + row, panel * width + column, vectors, valid)

    def put_output(row: Value, unit: Value, vectors: list[Value], valid: Value | None) -> None:
        for place in (output(now, row), chain.state("h", row)):
            k.store_first(vectors[0], place + unit * 4, valid)

    def update(row: Value, unit: Value, own: list[Value], valid: Value | None) -> None:
        first = (chain.direction * k.integer("hidden_panels") * width + unit) * gates
        start = k.pointer("given") + (now + row) * k.integer("given_pitch") + first * 4
        given = [k.load(floats, start + 4 * width * gate) for gate in range(gates)]
        carried = k.load_first(floats, last("c" if kind == "lstm" else "h", row) + unit * 4, valid)
        new = advance(k, kind, given, own, carried)
        if kind == "lstm":
            k.store_first(new[1], chain.state("c", row) + unit * 4, valid)
        if projects:
            k.store_first(new[0], chain.state("wide", row) + unit * 4, valid)
        else:
            put_output(row, unit, new, valid)

    with k.tasks() as task:
        chain = _Chain(k, task)
        backwards = chain.direction.equals(1)
        before, begun = k.variable(k.where(backwards, k.integer("rows"), 0)), k.variable(0)
        with k.loop(0, steps) as turn:
            size = size_at(k.where(backwards, steps - 1 - turn, turn))
            now = before.value + k.where(backwards, -size, begun.value)
            count = k.minimum(size - chain.first_row, k.integer("band"))
            with k.when(count > 0):
                chain.together(
                    lambda part: product("hidden", gates, lambda row: last("h", row), part, update)
                )
                if projects:
                    chain.together(
                        lambda part: product(
                            "projection", 1, lambda row: chain.state("wide", row), part, put_output
                        )
                    )
            before.value, begun.value = now, size


@implements(Recurrent)
class RecurrentKernel(StepKernel[Recurrent]):
    name = "recurrent"

    @classmethod
    def supports(cls, step: Recurrent, program: Program, constants: Constants) -> bool:
        return sums_fit(step)

    @classmethod
    def gives_up_on_nan(cls, step: Recurrent) -> bool:
        return step.input_qmax is not None

    def __init__(self, step: Recurrent, resources: Resources) -> None:
        super().__init__(step, resources)
        self._layers = [
            self._pack(layer, None if number else step.input_gain) for number, layer in enumerate(step.layers)
        ]
        self._zeros = resources.constant(torch.zeros(max(*step.state_widths, _COUNTER), device="cpu"))

    def _pack(self, layer: tuple[Cell, ...], input_gain: str | None) -> dict[str, RowProduct]:
        gates, qmax = GATES[self.step.kind], self.step.input_qmax
        return {
            name: RowProduct(
                [getattr(cell, name) for cell in layer], pieces, qmax, self.resources, gain, interleaved=True
            )
            for name, pieces, gain in (
                ("input", gates, input_gain),
                ("hidden", gates, None),
                ("projection", 1, None),
            )
            if getattr(layer[0], name) is not None
        }

    def channel_axis(self) -> int:
        return -1

    def plan(self, plan: LaunchPlan) -> None:
        step, shape = self.step, plan.shapes[self.step.inputs[0]]
        rows, batch, cells = math.prod(shape[:-1]), step.batch(plan.shapes), len(step.cells)
        order = (1, 0, 2) if step.time_axis(shape) else tuple(range(len(shape)))
        sizes: dict[str, Any] = {"rows": rows, "batch": batch, "steps": rows // batch}
        if step.form == "packed":
            listed = plan.view(step.inputs[1])
            sizes |= {"sizes": listed.address, "sizes_stride": listed.strides[0], "steps": listed.shape[0]}
            plan.launch(plan.resources.routine(check_batch_sizes), 1, **sizes)
        states = {}
        for number, (name, width) in enumerate(zip("hc", step.state_widths, strict=False)):
            states[name] = plan.temporary((cells, batch, width), itemsize=4)
            first = constant_operand(self._zeros, (width,)).view.expanded((cells, batch, width))
            if step.initial_states:
                first = _viewed(float_rows(plan, step.initial_states[number]), first.shape)
            states[f"first_{name}"] = first
        if step.cells[0].projection is not None:
            states["wide"] = plan.temporary(states["c"].shape, itemsize=4)
        x, first_product = float_rows(plan, step.inputs[0], order), self._layers[0]["input"]
        given = plan.temporary(
            (rows, first_product.pieces * first_product.panels * first_product.width), itemsize=4
        )
        y = plan.temporary((*x.shape[:-1], step.directions * step.state_widths[0]), itemsize=4)
        sizes |= self._shares(plan, batch)
        sizes |= {
            "given": given.address,
            "given_pitch": given.pitch(-1),
            "y": y.address,
            "y_pitch": y.pitch(-1),
        }
        chains = step.directions * sizes["bands"]
        counters = plan.temporary(
            (len(self._layers), chains * (sizes["parts"] + 1), _COUNTER // 4), itemsize=4
        )
        plan.copy(constant_operand(self._zeros, counters.shape[-1:]).view.expanded(counters.shape), counters)
        for number, products in enumerate(self._layers):
            places = {"x": x.address, "x_pitch": x.pitch(-1), "y": given.address, "y_pitch": given.pitch(-1)}
            products["input"].launch(plan, rows, 1, x_group=0, y_group=0, **places)
            own = {
                name: view.narrowed(0, number * step.directions, step.directions)
                for name, view in states.items()
            }
            self._launch_loop(
                plan, products, own, sizes | {"counters": counters.narrowed(0, number, 1).address}
            )
            x = y  # All of it has been read before the next loop writes there.
        finals = zip("hc", step.final_states, strict=False)
        results = {name: _viewed(states[state], plan.shapes[name]) for state, name in finals}
        for name, view in ({step.output: y.permuted(order)} | results).items():
            plan.copy(view, plan.output(name, plan.best_axis(name, view)), (FLOAT, name))

    def _shares(self, plan: LaunchPlan, batch: int) -> dict[str, int]:
        """Samples are shared out before units, since that needs no meetings, but only in whole register tiles."""
        step, hidden = self.step, self._layers[0]["hidden"]
        workers = ceil_div(plan.threads, step.directions)
        bands = max(ceil_div(batch, BAND), min(workers, batch // hidden.tile_rows))
        band = ceil_div(batch, round_up(bands, workers) if bands > workers else bands)
        bands, worth = (
            ceil_div(batch, band),
            band * math.prod(step.cells[0].hidden.weight.shape) // LEAST_TASK,
        )
        parts = min(plan.threads // (step.directions * bands), worth, hidden.panels)
        return {"band": band, "bands": bands, "parts": max(parts, 1)}

    def _launch_loop(
        self,
        plan: LaunchPlan,
        products: dict[str, RowProduct],
        states: dict[str, View],
        given: dict[str, Any],
    ) -> None:
        step, widths = self.step, self.step.state_widths
        arguments = given | {"outputs": widths[0], "yield_thread": _system_functions()["yield_thread"]}
        for name, view in states.items():
            arguments |= {
                name: view.address,
                f"{name}_cell": view.strides[0],
                f"{name}_pitch": view.strides[1],
            }
        for name, channels in (("hidden", widths[-1]), ("projection", widths[0])):
            if (product := products.get(name)) is not None:
                arguments[f"{name}_channels"] = channels
                arguments |= {
                    f"{name}_{key}": getattr(product, key) for key in ("stage", "multiply", "panels", "pitch")
                }
        band, width = given["band"], products["hidden"].width
        arguments["sums_at"] = band * max(
            product.pitch for name, product in products.items() if name != "input"
        )
        scratch = arguments["sums_at"] + band * 4 * GATES[step.kind] * width
        routine = plan.resources.routine(
            recur, step.kind, step.form == "packed", "projection" in products, width
        )
        plan.launch(routine, step.directions * given["bands"] * given["parts"], scratch, **arguments)


def _viewed(view: View, shape: tuple[int, ...]) -> View:
    """With axes of length 1 added or taken away."""
    result = reshaped(view, shape)
    assert result is not None
    return result
