"""Segments whose every tensor, buffer, constant and scratch lies against pages that fault when touched."""

import contextlib
import ctypes
import itertools
import mmap
from array import array
from unittest import mock

import torch

from fxquant.backends.cpu import memory, pages, resources
from fxquant.backends.cpu.memory import ABSOLUTE, LINE, SLACK, Address, Buffer, round_up
from fxquant.backends.cpu.segment import NativeSegment

CANARY = 0xA5
GUARD = 1 << 20


def guarded(size, at_end):
    """`size` bytes of `CANARY` that end, or begin, at a guard."""
    room = round_up(size, mmap.PAGESIZE)
    whole = torch.frombuffer(mmap.mmap(-1, room + 2 * GUARD, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    for start in (0, GUARD + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + start), GUARD, 0) == 0
    first = GUARD + (room - size if at_end else 0)
    return whole[first : first + size].fill_(CANARY)


def extent(tensor):
    """All the bytes from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,)).view(torch.uint8)


class GuardedSide(NativeSegment):
    """Runs each launch alone, on scratch of just the size that it asked for."""

    def __init__(self, program, constants, target, at_end):
        self.at_end, self.buffers, self.packings = at_end, [], {}
        with self._placing():
            super().__init__(program, constants, target)

    def _guarded(self, size):
        return guarded(size, self.at_end)

    def _placing(self):
        def take(_, size):
            return self._guarded(round_up(size, 4)).zero_()

        def immovable(tensor):
            return self._guarded(tensor.nbytes).copy_(extent(tensor.contiguous()))

        def allocate(_, size, now, last_use, on_grid):
            self.buffers.append(self._guarded(size + SLACK))
            return Buffer(Address(ABSOLUTE, self.buffers[-1].data_ptr()), size, last_use)

        stack = contextlib.ExitStack()
        for owner, name, new in [
            (pages.Slabs, "take", take),
            (resources, "immovable", immovable),
            (resources, "_packings", self.packings),
            (memory.Arena, "allocate", allocate),
        ]:
            stack.enter_context(mock.patch.object(owner, name, new))
        return stack

    def _plan(self, *arguments):
        self._schedules.clear()
        self._flow.tails.clear()
        with self._placing():
            self.plan = super()._plan(*arguments)
        return self.plan

    def _run(self, schedule, inputs, seconds=None, before_range=None):
        tensors = [*inputs, *(outputs := [make() for make in schedule.output_makers])]
        self.last_roots = [0] * len(inputs) + self._growing.words(inputs)
        copies = [self._guarded(len(extent(tensor))).copy_(extent(tensor)) for tensor in tensors]
        finished = self._execute(copies)
        assert all((buffer[-SLACK:] == CANARY).all() for buffer in self.buffers), "a kernel wrote into slack"
        for position, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
            if position < len(inputs):
                assert torch.equal(extent(tensor), copy), "a kernel wrote to an input"
            else:
                extent(tensor).copy_(copy)
        return outputs if finished else None

    def _execute(self, copies):
        roots = array("q", [0, 0, 0, *(copy.data_ptr() for copy in copies), *self.last_roots])
        for launch in self.plan.launches:
            words, scratch = array("q", launch.words), guarded(LINE + launch.scratch + SLACK, self.at_end)
            function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(words[0])
            # Backwards, because tasks may run in any order and must not write into each other's results.
            cuts = sorted({0, 1, launch.tasks // 2, launch.tasks}, reverse=self.at_end)
            scratch[:8] = 0
            for cut in itertools.pairwise(cuts):
                function(
                    words.buffer_info()[0] + 8,
                    roots.buffer_info()[0],
                    *sorted(cut),
                    scratch.data_ptr() + LINE,
                )
        return not roots[1]


class GuardedSegment:
    """Like `NativeSegment`. A stray access ends the process, and pytest shows the test that made it."""

    def __init__(self, program, constants, target, side=GuardedSide):
        self.sides = [side(program, constants, target, at_end) for at_end in (False, True)]

    def kernels(self):
        return self.sides[0].kernels()

    def __call__(self, inputs):
        first, second = (side(inputs) for side in self.sides)
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
        return first
