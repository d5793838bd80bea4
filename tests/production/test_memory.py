"""What serving keeps: scratch, plans and packed weights are bounded, and go with the model."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fxquant.backends import library
from fxquant.backends.cpu import flow, pages, plan_budget, scratch, segment
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.executor import Executable
from fxquant.backends.portable import PortableSegment
from fxquant.program import ownership
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from fxquant.steps import Conv, Convert, Weight
from tests.kernels.programs import classifier
from tests.native.test_segment import network
from tests.support.checks import converted_on
from tests.support.nets import conv, image

MB = 1 << 20


class Mapped:
    """Watches what `module` takes from the operating system."""

    def __init__(self, module, monkeypatch):
        self.count, self._alive, allocate = 0, weakref.WeakValueDictionary(), module.allocate

        def watched(size):
            self.count += 1
            memory = allocate(size)
            self._alive[memory.data_ptr()] = memory
            return memory

        monkeypatch.setattr(module, "allocate", watched)

    @property
    def sizes(self):
        return [len(memory) for memory in self._alive.values()]


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(scratch.ScratchPool, "_shared", None)
    monkeypatch.setattr(scratch, "_STALE_SECONDS", float("inf"))
    return Mapped(scratch, monkeypatch)


@pytest.fixture
def no_collector():
    with FlopCounterMode(
        display=False
    ):  # Its first use imports modules, whose cycles hold the caller's frame.
        torch.ones(1)
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_burst_on_many_threads_leaves_one_bounded_pool(blocks, monkeypatch):
    model = converted_on(nn.Sequential(conv(1, 64), conv(64, 1)).eval(), (image(1),), backend="native")
    large, together, roots_of = image(1, 256, 256, batch=1), threading.Barrier(6), segment.roots_of
    expected = model(large)
    (block,) = scratch.ScratchPool.shared()._idle
    monkeypatch.setattr(scratch, "_KEPT", block.touched * 3 // 2)
    del block
    monkeypatch.setattr(segment, "roots_of", lambda *parts: (together.wait(60), roots_of(*parts))[1])
    with ThreadPoolExecutor(6) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(model, [large] * 6))
        assert (blocks.count, len(blocks.sizes)) == (6, 1)


def test_steady_serving_maps_nothing_even_beyond_the_bound(blocks):
    pool, size = scratch.ScratchPool(), scratch._KEPT
    running = [pool.take(size) for _ in range(6)]
    for _ in range(10):
        for _ in range(5):
            pool.give_back(running.pop(0), size)
        running += [pool.take(size) for _ in range(5)]
    assert blocks.count == 6
    assert len({block.address for block in running}) == 6


def test_scratch_that_calls_no_longer_need_goes_back(blocks, monkeypatch):
    pool, clock = scratch.ScratchPool(), [0.0]
    monkeypatch.setattr(scratch, "_STALE_SECONDS", 2.0)
    monkeypatch.setattr(scratch.time, "monotonic", lambda: clock[0])

    def serve(*sizes):
        for size in sizes:
            clock[0] += 0.5
            pool.give_back(pool.take(size), size)

    serve(*[100 * MB, 1000, 1000] * 5)  # as the regions of one model take turns
    assert blocks.count == 1
    serve(*[1000] * 5)
    assert 0 < sum(blocks.sizes) < MB
    serve(scratch._KEPT + 1)
    assert sum(blocks.sizes) < MB


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(plan_budget, "_BYTES_KEPT", 60_000)
    monkeypatch.setattr(flow, "_TAILED_PLANS", 5)
    natives, portable = [NativeSegment(*network()) for _ in range(3)], PortableSegment(*network())
    for size, native in itertools.product(range(4, 60, 3), natives):
        x = torch.randn(1, 3, size, 4)
        assert torch.equal(native([x])[0], portable([x])[0])
        assert 0 < sum(plan.weight for each in natives for plan in each._schedules.values()) < 60_000
        assert 0 < len({id(tail.launches) for tail in native._flow.tails.values()}) <= 5


@pytest.mark.parametrize("through_the_op", [False, True])
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_a_dropped_executable_is_freed_at_once(backend, through_the_op, blocks, no_collector, monkeypatch):
    slabs, arrays = Mapped(pages, monkeypatch), set(ownership._arrays)
    program, constants = classifier()
    executable = Executable(program, {k: ownership.owned_copy(v) for k, v in constants.items()}, backend)
    for x in (torch.randn(1, 3, 8, 8), torch.full((1, 3, 8, 8), torch.nan), torch.randn(0, 3, 8, 8)):
        if through_the_op:
            with FlopCounterMode(display=False):
                library.run(executable, [x])
        else:
            library.run(executable, [x])
    assert bool(blocks.sizes) == bool(slabs.count) == (backend == "native")
    assert set(ownership._arrays) > arrays
    del executable
    assert blocks.sizes == slabs.sizes == []
    assert set(ownership._arrays) <= arrays


def repeated(times, mode, shape, stride=1):
    """One conv, applied `times` times to inputs with different zero points."""
    geometry = {"stride": (stride,) * 2, "dilation": (1, 1), "padding": ((shape[-1] // 2,) * 2,) * 2}
    first = Conv(
        name="", inputs=(), output="", mode=mode, weight=Weight("w", "s", shape), groups=1, **geometry
    )
    steps = [replace(first, name=f"v{n + 1}", inputs=(f"v{n}",), output=f"v{n + 1}") for n in range(times)]
    formats = {f"v{n}": Quant(0.05, 100 + n) for n in range(times)} if mode == "static" else {}
    return Program(("x",), (f"v{times}",), (Convert(name="x", inputs=("x",), output="v0"), *steps), formats)


@pytest.mark.parametrize("mode", ["static", "dynamic", "float"])
@pytest.mark.parametrize("shape", [(256, 256, 1, 1), (96, 96, 3, 3)])
def test_steps_and_segments_that_name_one_weight_pack_it_once(mode, shape, monkeypatch):
    torch.manual_seed(0)
    weight, taken, take = (torch.randn(shape) * 30).to(torch.int8), [], pages.Slabs.take
    constants = {"w": weight, "s": torch.full(shape[:1], 0.03 / weight[0].numel() ** 0.5)}
    monkeypatch.setattr(pages.Slabs, "take", lambda slabs, size: taken.append(size) or take(slabs, size))
    x = torch.randn(1, shape[1], 12, 12)

    def checked(program):
        native = NativeSegment(program, constants)
        torch.testing.assert_close(native([x]), PortableSegment(program, constants)([x]), rtol=0, atol=1e-4)
        return native

    def copies():
        return sum(size >= weight.numel() for size in taken)

    first, second = checked(repeated(4, mode, shape)), checked(repeated(2, mode, shape))
    assert copies() == 1
    expected = second([x])
    del first
    assert torch.equal(second([x])[0], expected[0])
    checked(repeated(2, mode, shape, stride=2))  # This one may pack in another way.
    before = copies()
    weight[5, 7] += 1
    checked(repeated(1, mode, shape))
    assert copies() == before + 1
