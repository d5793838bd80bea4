"""Running a plan's launches on torch's threads, in one native call.

All workers enter one parallel region. For each launch a worker claims tasks from its own share, then from
the others' shares, and waits until all are done. Nothing waits for a worker that holds no task, so this
is also right when torch runs the workers one after another.
"""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from fxquant.kernels.native.codegen import I32, I64, PTR, Builder, Value
from fxquant.kernels.native.codegen.builder import NAN_FLAG
from fxquant.kernels.native.codegen.jit import compile_routine
from fxquant.kernels.native.memory import LINE, round_up
from fxquant.kernels.native.targets import Target

_CLAIMS_PER_SHARE = 16
_SPINS_BEFORE_YIELDING = 2000


@functools.cache
def _system_functions() -> tuple[int, int]:
    """The addresses of `torch_parallel_for` and of the call that gives up a time slice."""
    if sys.platform == "win32":
        name, yield_thread = "torch_cpu.dll", ctypes.windll.kernel32.SwitchToThread
    else:
        name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
        yield_thread = ctypes.CDLL(None).sched_yield
    bundled = Path(torch.__file__).parent / "lib" / name
    parallel_for = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    first, second = (
        ctypes.cast(function, ctypes.c_void_p).value for function in (parallel_for, yield_thread)
    )
    assert first and second
    return first, second


def _read(k: Builder, counter: Value) -> Value:
    return k.assign(I64, f"load atomic i64, {counter} acquire, align 8")


def _add(k: Builder, counter: Value, amount: Value) -> Value:
    return k.assign(I64, f"atomicrmw add {counter}, {amount} acq_rel")


def work(k: Builder) -> None:
    """The callback of `torch_parallel_for`, whose first two parameters are a range of workers."""
    worker = k.assign(I64, "ptrtoint ptr %words to i64")
    (call,) = k.parameters(PTR)
    table, roots, state, yield_thread = (k.load(PTR, call + 8 * field) for field in range(4))
    launches, workers, pitch, counters = (k.load(I64, call + 8 * field) for field in range(4, 8))
    scratch = state + (worker + 1) * pitch + counters
    with k.loop(0, launches) as launch:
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
    table, state, launches, workers, pitch, counters = k.parameters(PTR, PTR, I64, I64, I64, I64)
    roots = Value(k, PTR, "%roots")
    call = k.stack(64)
    fields = table, roots, state, k.integer("yield_thread"), launches, workers, pitch, counters
    for index, field in enumerate(fields):
        k.store(field, call + 8 * index)
    with k.loop(0, workers + 1) as owner, k.loop(0, launches) as launch:
        k.store(k.value(0, I64), state + owner * pitch + 8 * launch)
    zero, one, callback = k.value(0, I64), k.value(1, I64), k.as_pointer(k.integer("work"))
    status = k.call(k.as_pointer(k.integer("parallel_for")).name, I32, zero, workers, one, callback, call)
    with k.when(status.differs(0)):
        k.give_up()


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
        parallel_for, yield_thread = _system_functions()
        arguments = {
            "parallel_for": parallel_for,
            "yield_thread": yield_thread,
            "work": self._routines[1].address,
        }
        address, *words = self._routines[0].bind(arguments)
        words_array = (ctypes.c_int64 * len(words))(*words)
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)(address)
        self.run = functools.partial(function, words_array)
        """Takes roots, the table, the workers' state, launches, workers and the two of `state_layout`."""
