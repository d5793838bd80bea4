"""A run of steps as one native call."""

import contextlib
import functools
import itertools
import threading
import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fxquant.backends.cpu import plan_budget
from fxquant.backends.cpu.chains import chained
from fxquant.backends.cpu.codegen.builder import NAN_FLAG
from fxquant.backends.cpu.codegen.residency import release_compiler
from fxquant.backends.cpu.flow import Flow
from fxquant.backends.cpu.growing import Growing
from fxquant.backends.cpu.kernel import StepKernel, kernel_for
from fxquant.backends.cpu.launches import Launch
from fxquant.backends.cpu.memory import SLACK, View, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources, UnsupportedCall
from fxquant.backends.cpu.scratch import ScratchPool
from fxquant.backends.cpu.spelled_attention import with_attention
from fxquant.backends.cpu.targets import Target, current_target
from fxquant.backends.cpu.threads import Job, Runner, roots_of, state_layout, table_of
from fxquant.core.forks import no_forks
from fxquant.program.backend import Repeater
from fxquant.program.formats import Constants
from fxquant.program.inputs import is_in_memory
from fxquant.program.program import Program

_EMPTY = {
    dtype.itemsize: torch.empty(0, dtype=dtype, device="cpu")
    for dtype in (torch.uint8, torch.float32, torch.int64)
}
"""To make outputs from, which is quicker than naming a dtype and a device."""

BeforeRange = Callable[[str, View, int], None]
"""Takes a value's name, its view and its address, and may change the value there."""

_LAUNCH_BYTES = 128
"""Of table entries and Python objects, besides a launch's words."""
_LEAST_SHARED_WORK = 1 << 19
"""In multiply-adds of bytes, of which a core does 40 to 80 in a nanosecond. Starting a second thread and meeting it
after each launch takes about 4 us, which halving the work repays only from twice that."""


class Schedule:
    """A finished plan, in the form that `threads.work` reads."""

    def __init__(self, plan: LaunchPlan, threads: int) -> None:
        columns = list(zip(*plan.launches, strict=True)) or [()] * len(Launch._fields)
        self.steps, self._routines, tasks, scratches, self.measured = columns
        self.table = table_of(self._routines, tasks)
        self.weight = 8 * sum(map(len, self._routines)) + _LAUNCH_BYTES * len(tasks)
        """The bytes that it keeps alive, at most."""
        workers, scratch = min(threads, max(tasks, default=1)), max(scratches, default=0)
        pitch, counters = state_layout(len(plan.launches), scratch + SLACK)
        state, table = round_up(plan.arena_size, 4096), self.table.buffer_info()[0]
        self.size = state + (workers + 1) * pitch
        self.job = Job(
            table, len(self.steps), workers, state, pitch, counters, len(plan.dtypes), len(plan.results)
        )
        self._job_words = array("q", self.job)
        self.job_address = self._job_words.buffer_info()[0]
        self.output_makers = [
            functools.partial(
                _EMPTY[view.itemsize].new_empty_strided,
                view.shape,
                tuple(stride // view.itemsize for stride in view.strides),
            )
            for view in plan.results
        ]


class NativeSegment:
    """Runs a program whose steps all have kernels. Any number of threads may call it at once."""

    def __init__(self, program: Program, constants: Constants, target: Target | None = None) -> None:
        program = chained(with_attention(program))
        self._resources = Resources(program, constants, target or current_target())
        self._runner = Runner(self._resources.target)
        self._scratch = ScratchPool.shared()
        self._lock = threading.Lock()
        self._schedules: dict[tuple[bool, Hashable], Schedule | None] = {}
        self._repeats: dict[Hashable, Schedule] = {}
        kernels: list[StepKernel[Any]] = []
        for step in program.steps:
            kernel = kernel_for(step, program, constants)
            assert kernel is not None, step
            kernels.append(kernel(step, self._resources))
        gives_up = any(kernel.gives_up_on_nan(kernel.step) for kernel in kernels)
        self._resources.carries_nan = not program.formats and not gives_up
        self._growing = Growing(program, [kernel.growing_axes() for kernel in kernels])
        self._kernels, self._flow = kernels, Flow(self._resources, _wanted_axes(kernels), self._growing)
        self._dtypes = [
            (
                program.inputs.index(name),
                (torch.uint8,) if name in program.formats else kernel.step.accepted_dtypes(position),
            )
            for kernel in kernels
            for position, name in enumerate(kernel.step.inputs)
            if name in program.inputs
        ]

    def kernels(self) -> dict[str, str]:
        """The kernel for each step name. A layer settles on its algorithm at the first call."""
        return {name: f"native {kernel.name}" for kernel in self._kernels for name in kernel.step_names}

    def __call__(
        self,
        inputs: Sequence[torch.Tensor],
        channels_last: bool = False,
        seconds: dict[str, float] | None = None,
        before_range: BeforeRange | None = None,
    ) -> list[torch.Tensor] | None:
        """The outputs, or None if a kernel declined these shapes or met a NaN, or if an input was moved.

        If `seconds` is given, each step's time is added under its name. `before_range` is called before a
        dynamic layer takes the range of its input.
        """
        # Aliases keep their sizes and their storages, whatever other threads assign to the inputs.
        inputs = [tensor.data for tensor in inputs]
        if not all(map(is_in_memory, inputs)):
            return None
        threads = torch.get_num_threads()
        key = channels_last, self._growing.key(inputs, threads)
        schedule = self._schedules.get(key) or self._schedule(key, inputs, channels_last, threads)
        return self._run(schedule, inputs, seconds, before_range) if schedule else None

    def repeater(self, inputs: Sequence[torch.Tensor], channels_last: bool) -> Repeater | None:
        key = self._growing.key(inputs, torch.get_num_threads())
        if (schedule := self._schedules.get((channels_last, key))) is None:
            return None
        self._repeats[key] = schedule
        return self._repeat

    def _repeat(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """The key holds all that the executor checks of a tensor that is in memory."""
        aliases = []
        try:
            for tensor in inputs:
                if not is_in_memory(alias := tensor.data):
                    return None
                aliases.append(alias)
            schedule = self._repeats.get(self._growing.key(aliases, torch.get_num_threads()))
        except (AttributeError, IndexError, RuntimeError, TypeError):  # not the program's dense tensors
            return None
        return self._run(schedule, aliases) if schedule else None

    def _run(
        self,
        schedule: Schedule,
        inputs: list[torch.Tensor],
        seconds: dict[str, float] | None = None,
        before_range: BeforeRange | None = None,
    ) -> list[torch.Tensor] | None:
        outputs, addresses = [], []
        for make in schedule.output_makers:
            outputs.append(output := make())
            addresses.append(output.data_ptr())
        block = self._scratch.take(schedule.size)
        roots = roots_of(block.address, inputs, addresses)
        if self._growing.unplanned:
            roots.extend(self._growing.words(inputs))
        if seconds is None and before_range is None:
            self._runner.run(roots.buffer_info()[0], schedule.job_address)
        else:
            for index, step in enumerate(schedule.steps):
                start = time.perf_counter()
                if before_range and (measured := schedule.measured[index]):
                    value, view = measured
                    before_range(value, view, roots[view.address.root] + view.address.offset)
                alone = array("q", schedule.job._replace(table=schedule.job.table + 16 * index, launches=1))
                self._runner.run(roots.buffer_info()[0], alone.buffer_info()[0])
                if seconds is not None:
                    name = self._kernels[step].step.name
                    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
        self._scratch.give_back(block, schedule.size)
        return None if roots[NAN_FLAG] else outputs

    def _schedule(
        self, key: tuple[bool, Hashable], inputs: Sequence[torch.Tensor], channels_last: bool, threads: int
    ) -> Schedule | None:
        with no_forks(), self._lock:
            with contextlib.suppress(KeyError):
                return self._schedules[key]
            schedule = None
            with contextlib.suppress(UnsupportedCall):
                plan = self._plan(inputs, channels_last, threads)
                schedule = Schedule(plan, threads if self._is_worth_sharing(plan) else 1)
            if not self._schedules:  # The first plan compiles everything.
                release_compiler()
            self._schedules[key] = schedule
            plan_budget.charge(self._forget, key, schedule.weight if schedule else 0)
            return schedule

    def _is_worth_sharing(self, plan: LaunchPlan) -> bool:
        """A plan that reads lengths from the call also serves far longer ones than it was made for."""
        divisible = itertools.groupby(launch.step for launch in plan.launches if launch.tasks > 1)
        work = itertools.accumulate(self._kernels[step].work(plan.shapes) for step, _ in divisible)
        return bool(self._growing.unplanned) or any(total >= _LEAST_SHARED_WORK for total in work)

    def _forget(self, key: Any) -> None:
        self._schedules.pop(key, None)
        self._repeats.pop(key[1], None)

    def _plan(self, inputs: Sequence[torch.Tensor], channels_last: bool, threads: int) -> LaunchPlan:
        shapes = self._flow.shapes([tensor.shape for tensor in inputs])
        if 0 in itertools.chain.from_iterable(shapes.values()):
            raise UnsupportedCall
        if any(inputs[index].dtype not in allowed for index, allowed in self._dtypes):
            raise UnsupportedCall
        planners = [kernel.plan for kernel in self._kernels]
        return LaunchPlan(self._resources, self._flow, planners, shapes, inputs, channels_last, threads)


def _wanted_axes(kernels: Sequence[StepKernel[Any]]) -> dict[str, int]:
    wanted: dict[str, int] = {}
    for kernel in reversed(kernels):
        axis = kernel.channel_axis()
        if axis is None and kernel.keeps_layout:
            axis = wanted.get(kernel.step.output)
        if axis is not None:
            wanted |= dict.fromkeys(kernel.step.inputs, axis)
    return wanted
