"""Whole programs on real threads and reused scratch, and the lifetime of their code."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxquant.backends.cpu import pages, supports
from fxquant.backends.cpu.codegen import jit
from fxquant.backends.cpu.memory import LINE, Arena
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.portable import PortableSegment
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from fxquant.steps import Activation, Cat, Conv, Convert, Linear, Weight
from tests.native.conftest import ALL_TARGETS


def network():
    """One conv for each algorithm, residuals that may and may not be overwritten, and a concatenation."""
    torch.manual_seed(0)
    constants = {}

    def conv(name, inputs, shape, stride=1, groups=1):
        constants[name] = (torch.randn(shape) * 35).clamp(-127, 127).to(torch.int8)
        constants[f"{name}.scale"] = torch.full(shape[:1], 0.04 / constants[name][0].numel() ** 0.5)
        geometry = {"stride": (stride,) * 2, "dilation": (1, 1), "padding": ((shape[-1] // 2,) * 2,) * 2}
        fields = {"weight": Weight(name, f"{name}.scale", shape), "activation": Activation("clamp", 0.0)}
        return Conv(name=name, inputs=inputs, output=name, mode="static", groups=groups, **fields, **geometry)

    steps = (
        Convert(name="in", inputs=("x",), output="q"),
        conv("stem", ("q",), (64, 3, 3, 3), stride=2),
        conv("dense", ("stem", "stem"), (64, 64, 3, 3)),
        conv("depthwise", ("dense",), (64, 1, 3, 3), groups=64),
        Cat(name="cat", inputs=("depthwise", "stem"), output="cat", axis=1),
        conv("narrow", ("cat",), (40, 128, 1, 1)),
        conv("own", ("narrow", "narrow"), (40, 40, 3, 3)),
        conv("branch", ("own",), (16, 40, 1, 1)),
        conv("over", ("branch", "own"), (40, 16, 3, 3)),
        conv("wide", ("over",), (64, 40, 1, 1)),
        conv("y", ("wide",), (40, 64, 1, 1)),
    )
    formats = {step.output: Quant(0.03, 0) for step in steps[1:-1]} | {"q": Quant(0.03, 128)}
    return Program(("x",), ("y",), steps, formats), constants


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr("fxquant.backends.cpu.segment._LEAST_SHARED_WORK", 0)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("runnable", ALL_TARGETS, ids=lambda target: target.name)
def test_threads_and_batch_size_change_no_bit(runnable, set_threads):
    program, constants = network()
    segment, x = NativeSegment(program, constants, runnable), torch.randn(3, 3, 57, 64)
    (expected,) = PortableSegment(program, constants)([x])
    assert expected.count_nonzero() > expected.numel() / 4
    for threads in (1, 2, 5):
        set_threads(threads)
        assert torch.equal(segment([x])[0], expected)
        assert torch.equal(segment([x[1:2]], channels_last=True)[0], expected[1:2])


@pytest.mark.parametrize(("size", "workers"), [(2, 1), (64, 3)])
def test_a_tiny_call_wakes_no_thread(size, workers, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    segment, x = NativeSegment(*network()), torch.randn(1, 3, size, size)
    assert torch.equal(segment([x])[0], PortableSegment(*network())([x])[0])
    assert max(launch.tasks for launch in segment._plan([x], False, 3).launches) > 1
    assert [schedule.job.workers for schedule in segment._schedules.values()] == [workers]


def test_callers_share_a_segment_and_new_sizes_compile_nothing(monkeypatch):
    program, constants = network()
    segment, portable = NativeSegment(program, constants), PortableSegment(program, constants)
    segment([torch.randn(1, 3, 64, 64)])
    monkeypatch.setattr("fxquant.backends.cpu.resources.compile_routine", None)
    inputs = [torch.randn(1 + size % 3, 3, size, 70 - size) for size in range(3, 66, 4)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: segment([x])[0], inputs * 3))
    for result, expected in zip(results, [portable([x])[0] for x in inputs] * 3, strict=True):
        assert torch.equal(result, expected)


def test_sizes_that_meet_after_a_stride_share_the_rest_of_their_plans():
    program, constants = network()
    segment, portable = NativeSegment(program, constants), PortableSegment(program, constants)
    launches = []
    for size in ((32, 32), (31, 32), (31, 31), (20, 20), (32, 31)):
        x = torch.randn(1, 3, *size)
        assert torch.equal(segment([x])[0], portable([x])[0])
        launches.append(segment._plan([x], False, 7).launches[-1])
    assert [launch is launches[0] for launch in launches] == [True, True, True, False, True]


def test_code_goes_with_its_last_segment():
    target = type(ALL_TARGETS[0])()  # An instance of its own, so that no other test shares the code.
    segments = [NativeSegment(*network(), target) for _ in range(2)]
    for index in range(2):
        segments[index]([torch.randn(1, 3, 8, 8)])
    routines = [weakref.ref(routine) for key, routine in jit._loaded.items() if key[0] is target]
    for alive in (True, False):
        segments.pop()
        gc.collect()
        assert {routine() is not None for routine in routines} == {alive}


@pytest.mark.parametrize(("weight", "supported"), [(1, True), (127, False)])
def test_sums_that_could_overflow_are_declined(weight, supported):
    constants = {"w": torch.full((2, 70000), weight, dtype=torch.int8), "s": torch.ones(2)}
    step = Linear(name="y", inputs=("x",), output="y", mode="static", weight=Weight("w", "s", (2, 70000)))
    assert supports(step, Program(("x",), ("y",), (step,), {"x": Quant(1.0, 0)}), constants) == supported


def test_a_failed_allocation_is_a_python_error():
    with pytest.raises(MemoryError):
        pages.allocate(1 << 62)


def test_live_buffers_never_overlap():
    rng, buffers = random.Random(0), []
    places = {
        (now, size): size * rng.randint(0, 4) for now in range(500) for size in range(LINE, 41 * LINE, LINE)
    }
    arena = Arena(places)
    for now in range(500):
        size, on_grid = LINE * rng.randint(1, 40), rng.random() < 0.5
        new = arena.allocate(size, now, now + rng.randint(0, 6), on_grid)
        start = new.address.offset
        assert not on_grid or start % size == 0
        for other in buffers:
            apart = start + size <= other.address.offset or other.address.offset + other.size <= start
            assert apart or other.last_use < now
        buffers.append(new)


def test_a_tensor_without_memory_never_reaches_native_code():
    x = torch.randn(2, 3, 8, 8)[1:]
    x.untyped_storage().resize_(0)
    assert NativeSegment(*network())([x]) is None
