"""The rotary position embedding."""

from typing import Any

from fxquant.backends.cpu.codegen import Builder
from fxquant.backends.cpu.formats import Storage, Stored, load_widened
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import as_float, readable, writable
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import Rotary


def rotate_rows(k: Builder, storages: tuple[Storage, Storage], itemsizes: tuple[int, int]) -> None:
    """A task is all heads of one position."""
    x, y, half = Stored(k, "x", storages[0]), Stored(k, "y", storages[1]), k.integer("half")
    with k.tasks() as task, k.loop(0, k.integer("heads")) as head:
        batch, position = k.unravel(task, k.integer("positions"))
        x_row, y_row, *angles = (
            k.pointer(role)
            + (
                batch * k.integer(f"{role}_0")
                + head * k.integer(f"{role}_1")
                + position * k.integer(f"{role}_2")
            )
            for role in ("x", "y", "cos", "sin")
        )
        for feature, valid in k.vectors(half):
            places = feature, feature + half
            first, second = (x.load(x_row + at * x.itemsize, at, valid) for at in places)
            for at, own, other in zip(places, (first, second), (-second, first), strict=True):
                cos, sin = (
                    load_widened(k, row + at * size, size, valid)
                    for row, size in zip(angles, itemsizes, strict=True)
                )
                y.store(own * cos + other * sin, y_row + at * y.itemsize, at, valid)


@implements(Rotary)
class RotaryKernel(StepKernel[Rotary]):
    name = "rotary"

    def channel_axis(self) -> int:
        return -1

    def plan(self, plan: LaunchPlan) -> None:
        source, *names = self.step.inputs
        x, (batch, heads, positions, features) = readable(plan, source, -1), plan.shapes[source]
        angles = [(as_float if name in plan.formats else readable)(plan, name, -1).view for name in names]
        angles = [
            view.expanded((heads, batch, positions, features)).permuted((1, 0, 2, 3)) for view in angles
        ]
        with writable(plan, self.step.output, -1) as y:
            arguments: dict[str, Any] = x.arguments(plan, "x") | y.arguments(plan, "y")
            for role, view in zip(("x", "y", "cos", "sin"), (x.view, y.view, *angles), strict=True):
                arguments |= {role: view.address} | {
                    f"{role}_{axis}": n for axis, n in enumerate(view.strides)
                }
            variant = (x.storage(plan), y.storage(plan)), tuple(view.itemsize for view in angles)
            routine = plan.resources.routine(rotate_rows, *variant)
            plan.launch(
                routine, batch * positions, heads=heads, positions=positions, half=self.step.half, **arguments
            )
