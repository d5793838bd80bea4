"""Runs segments that were generated for AArch64 under qemu-user.

The code, the plan and the data are laid out as one static executable, which runs the workers' loop once and
writes its memory to standard output.
"""

import contextlib
import ctypes
import mmap
import shutil
import struct
import subprocess
import tempfile
from array import array
from pathlib import Path
from unittest import mock

import torch

from fxquant.kernels.native import NativeSegment, pages
from fxquant.kernels.native.codegen import jit
from fxquant.kernels.native.kernel import Resources
from fxquant.kernels.native.memory import LINE, round_up
from fxquant.kernels.native.targets.neon_dot import NeonDot
from fxquant.kernels.native.threads import work
from tests.native.guarded import extent

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
BASE, PAGE, HEADERS = 0x400000, 4096, 120


class CrossNeonDot(NeonDot):
    name = "qemu_neon_dot"
    triple = "aarch64-unknown-linux-gnu"


def executable_header(size, worker, call, results):
    """The ELF headers, then code that calls `worker(0, 1, call)`, writes `results` and exits."""

    def move(register, number):
        return [0xD2800000 | (number & 0xFFFF) << 5 | register, 0xF2A00000 | (number >> 16) << 5 | register]

    call_x3, system_call = 0xD63F0060, 0xD4000001
    code = [*move(0, 0), *move(1, 1), *move(2, call), *move(3, worker), call_x3]
    code += [*move(0, 1), *move(1, results.start), *move(2, len(results)), *move(8, 64), system_call]
    code += [*move(0, 0), *move(8, 93), system_call]
    header = struct.pack(
        "<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 2, 183, 1, BASE + HEADERS, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    return (
        header + struct.pack("<IIQQQQQQ", 1, 7, 0, BASE, BASE, size, size, PAGE) + array("I", code).tobytes()
    )


class QemuSegment(NativeSegment):
    def __init__(self, program, constants, target):
        self.image, self.used = torch.frombuffer(mmap.mmap(-1, 256 << 20), dtype=torch.uint8), PAGE
        with self._placing():
            super().__init__(program, constants, target)

    def _take(self, size, alignment=LINE):
        start = round_up(self.used, alignment)
        self.used = start + size
        return self.image[start : self.used]

    def _put(self, data, alignment=LINE):
        """Adds bytes to the image, and gives their address in the guest."""
        data = (
            data if isinstance(data, torch.Tensor) else torch.frombuffer(bytearray(data), dtype=torch.uint8)
        )
        return self._take(len(data), alignment).copy_(data).data_ptr() - self.image.data_ptr() + BASE

    def _load(self, target, generator, options):
        """The JIT links the code as usual. It is position-independent, so its pages can then be moved."""
        routine = jit.Routine(target, generator, options)
        sections = (
            jit.llvm().ObjectFileRef.from_data(jit.object_code(target, generator, options)[0]).sections()
        )
        sizes = [
            (section.is_text(), section.size())
            for section in sections
            if b"data" in (section.name() or b"") or section.is_text()
        ]
        code, data = (
            sum(size + 16 for is_text, size in sizes if is_text == wanted) for wanted in (True, False)
        )
        offset = routine.address % PAGE
        length = self._mapped(routine.address - offset, round_up(code, PAGE) + round_up(data, PAGE) + PAGE)
        routine._words[0] = self._put(ctypes.string_at(routine.address - offset, length), PAGE) + offset
        return routine

    @staticmethod
    def _mapped(start, most):
        """How many of these bytes can be read."""
        end = start
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            low, high = (int(number, 16) for number in span.split("-"))
            if low <= end < high and "r" in rights:
                end = high
        return min(end - start, most)

    def _placing(self):
        def borrow(resources, tensor):
            return original(resources, self._take(tensor.nbytes).copy_(extent(tensor.contiguous())))

        original, stack = Resources.borrow, contextlib.ExitStack()
        stack.enter_context(mock.patch.object(pages.Slabs, "take", lambda _, size: self._take(size).zero_()))
        stack.enter_context(mock.patch.object(Resources, "borrow", borrow))
        stack.enter_context(mock.patch("fxquant.kernels.native.kernel.compile_routine", self._load))
        stack.enter_context(mock.patch("fxquant.kernels.native.segment.Runner"))
        return stack

    def _plan(self, *arguments):
        with self._placing():
            self.worker = self._resources.routine(work)
            return super()._plan(*arguments)

    def _run(self, schedule, tensors, seconds):
        kept, table, arena = (
            self.used,
            self._put(schedule.table.tobytes() or b"\0"),
            self._put(bytes(schedule.size)),
        )
        places = [self._put(extent(tensor)) for tensor in tensors]
        roots = self._put(array("q", [BASE - self.image.data_ptr(), 0, arena, *places]).tobytes())
        fields = table, roots, arena + schedule.state_offset, 0, len(schedule.steps), 1, *schedule.layout
        call = self._put(array("q", fields).tobytes())
        header = executable_header(self.used, self.worker.address, call, range(places[0], call))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "segment")
            path.write_bytes(header + self.image[len(header) : self.used].numpy().tobytes())
            path.chmod(0o700)
            written = subprocess.run(
                [QEMU, "-cpu", "neoverse-n1", path], capture_output=True, check=True
            ).stdout
        self.used, after = kept, torch.frombuffer(bytearray(written), dtype=torch.uint8)
        for tensor, place in list(zip(tensors, places, strict=True))[-len(schedule.results) :]:
            extent(tensor).copy_(after[place - places[0] :][: len(extent(tensor))])
        return not after[roots + 8 - places[0]]
