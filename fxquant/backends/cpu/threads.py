"""Running a plan's launches on torch's threads, in one native call.

All workers enter one parallel region. For each launch a worker claims tasks from its own share, then from
the others' shares, and waits until all are done. Nothing waits for a worker that holds no task, so this
is also right when torch runs the workers one after another.

The inputs are the only memory that a call does not own, and another thread may move one, say to shared memory.
Each torch op asks for a tensor's address afresh, so before each launch a worker asks torch too, and gives up
if an input is no longer where it was. One more check at the end catches a move during the last launch.
"""

import ctypes
import functools
import itertools
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fxquant.backends.cpu.codegen import I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.codegen.builder import NAN_FLAG
from fxquant.backends.cpu.codegen.jit import Words, compile_routine
from fxquant.backends.cpu.memory import ARENA, LINE, round_up
from fxquant.backends.cpu.targets import Target
from fxquant.core.torch_private.storages import handle_target

_CLAIMS_PER_SHARE = 16
_SPINS_BEFORE_YIELDING = 2000


@functools.cache
def _system_functions() -> dict[str, int | None]:
    """The addresses of two functions of torch's C interface, and of the call that gives up a time slice."""
    if sys.platform == "win32":
        name, yield_thread = "torch_cpu.dll", ctypes.windll.kernel32.SwitchToThread
    else:
        name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
        yield_thread = ctypes.CDLL(None).sched_yield
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    functions = {
        "parallel_for": library.torch_parallel_for,
        "get_data_ptr": library.aoti_torch_get_data_ptr,
        "yield_thread": yield_thread,
    }
    return {role: ctypes.cast(function, ctypes.c_void_p).value for role, function in functions.items()}


def roots_of(arena: int, inputs: Sequence[torch.Tensor], outputs: list[int]) -> "array[int]":
    """A call's `roots`, given its outputs' addresses. After them come the words that the inputs' handles point to."""
    words, handles = [0, 0, arena], []
    for x in inputs:
        words.append(x.data_ptr())
        handles.append(handle_target(x))
    words += outputs
    words += handles
    return array("q", words)


def table_of(routines: Sequence[Words], tasks: Sequence[int]) -> Words:
    """A `Job`'s table. It points to `routines`, which plans share, so they have to outlive it."""
    table = array("q", bytes(16 * len(routines)))
    entries = itertools.count(table.buffer_info()[0], 16)
    table[::2] = array(
        "q", [words.buffer_info()[0] - at for words, at in zip(routines, entries, strict=False)]
    )
    table[1::2] = array("q", tasks)
    return table


class Job(NamedTuple):
    """What all calls of one plan have in common."""

    table: int
    """The address of two words for each launch: the distance from there to its bound routine, and its tasks."""
    launches: int
    workers: int
    state: int
    """Where the workers' state begins in the arena."""
    pitch: int
    counters: int
    """These two are those of `state_layout`."""
    inputs: int
    outputs: int


def _check_inputs(k: Builder, roots: Value, job: Value, get_data_ptr: Value) -> None:
    inputs, outputs = _fields(k, job, "inputs outputs")
    address, first = k.stack(8), roots + 8 * (ARENA + 1)
    with k.loop(0, inputs) as index:
        status = k.call(get_data_ptr.name, I32, first + (inputs + outputs + index) * 8, address)
        with k.when(status.differs(0) | k.load(I64, address).differs(k.load(I64, first + index * 8))):
            k.give_up(roots)


def _fields(k: Builder, job: Value, names: str) -> list[Value]:
    return [k.load(I64, job + 8 * Job._fields.index(name)) for name in names.split()]


def _read(k: Builder, counter: Value) -> Value:
    return k.assign(I64, f"load atomic i64, {counter} acquire, align 8")


def _add(k: Builder, counter: Value, amount: Value) -> Value:
    return k.assign(I64, f"atomicrmw add {counter}, {amount} acq_rel")


def work(k: Builder) -> None:
    """The callback of `torch_parallel_for`, whose first two parameters are a range of workers."""
    worker = k.assign(I64, "ptrtoint ptr %words to i64")
    (call,) = k.parameters(PTR)
    roots, job, state, yield_thread, get_data_ptr = (k.load(PTR, call + 8 * field) for field in range(5))
    first_entry, launches, workers, pitch, counters = _fields(k, job, "table launches workers pitch counters")
    table = k.as_pointer(first_entry)
    scratch = state + (worker + 1) * pitch + counters
    with k.loop(0, launches) as launch:
        _check_inputs(k, roots, job, get_data_ptr)
        entry = table + 16 * launch
        bound, tasks = entry + k.load(I64, entry), k.load(I64, entry + 8)
        done, finished = state + 8 * launch, k.variable(0)
        k.store(k.value(0, I64), scratch)
        chunk = k.maximum(tasks // (workers * _CLAIMS_PER_SHARE), 1)
        with k.loop(worker, worker + workers) as turn:
            owner = turn % workers
            first, end = ((tasks * share + workers - 1) // workers for share in (owner, owner + 1))
            claimed = state + (owner + 1) * pitch + 8 * launch
            with k.repeat_while(lambda: first + _read(k, claimed) < end):
                begin = first + _add(k, claimed, chunk)
                with k.when(begin < end):
                    stop = k.minimum(begin + chunk, end)
                    # Once a kernel has given up, nobody reads this call's results.
                    with k.when(_read(k, roots + 8 * NAN_FLAG).equals(0)):
                        k.invoke(bound, roots, begin, stop, scratch + LINE)
                    finished.value += stop - begin
        with k.when(finished.value > 0):
            _add(k, done, finished.value)
        spins = k.variable(0)
        with k.repeat_while(lambda: _read(k, done) < tasks):
            k.target.pause(k)
            spins.value += 1
            with k.when(spins.value > _SPINS_BEFORE_YIELDING):
                k.call(yield_thread.name, I32)


def start(k: Builder) -> None:
    """Clears the counters, and runs `work` on every worker."""
    (job,), roots = k.parameters(PTR), Value(k, PTR, "%roots")
    launches, workers, offset, pitch = _fields(k, job, "launches workers state pitch")
    state = k.load(PTR, roots + 8 * ARENA) + offset
    yield_thread, get_data_ptr = map(k.as_pointer, k.integers("yield_thread get_data_ptr"))
    fields = roots, job, state, yield_thread, get_data_ptr
    call = k.stack(8 * len(fields))
    for index, field in enumerate(fields):
        k.store(field, call + 8 * index)
    with k.loop(0, workers + 1) as owner, k.loop(0, launches) as launch:
        k.store(k.value(0, I64), state + owner * pitch + 8 * launch)
    zero, one, callback = k.value(0, I64), k.value(1, I64), k.as_pointer(k.integer("work"))
    status = k.call(k.as_pointer(k.integer("parallel_for")).name, I32, zero, workers, one, callback, call)
    with k.when(status.differs(0)):
        k.give_up()
    _check_inputs(k, roots, job, get_data_ptr)


def scratch_tag(k: Builder) -> Value:
    """A word before the worker's scratch that is zero when a launch begins.

    A kernel notes there what its scratch holds, so that its next task need not prepare it again.
    """
    return k.scratch + -LINE


def state_layout(launches: int, scratch: int) -> tuple[int, int]:
    """Bytes for each worker, and for the counters at their start. One more share holds the common counters."""
    counters = round_up(8 * launches, 2 * LINE)
    return round_up(counters + LINE + scratch, 4096), counters


class Runner:
    """The entry point. ctypes releases the GIL for the call."""

    def __init__(self, target: Target) -> None:
        self._routines = compile_routine(target, start, ()), compile_routine(target, work, ())
        arguments = {**_system_functions(), "work": self._routines[1].address}
        address, *words = self._routines[0].bind(arguments)
        self._words = array("q", words)
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address)
        self.run = functools.partial(function, self._words.buffer_info()[0])
        """Takes the addresses of `roots_of` and of a `Job`, as 64-bit words."""
