"""Runs segments that were generated for AArch64 under qemu-user.

The code, the plan and the data are laid out as one static executable. It puts guard pages around every piece,
runs the launches, and writes its results to standard output.
"""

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

from fxquant.backends.cpu.codegen import jit
from fxquant.backends.cpu.memory import LINE, SLACK, round_up
from fxquant.backends.cpu.targets.neon_dot import NeonDot
from fxquant.backends.cpu.threads import Job, work
from tests.native.guarded import CANARY, GuardedSide

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
BASE, PAGE, GUARD = 0x400000, 4096, 16384
WRITE, EXIT, MPROTECT = 64, 93, 226


class CrossNeonDot(NeonDot):
    name = "qemu_neon_dot"
    triple = "aarch64-unknown-linux-gnu"


def _with_arguments(*numbers):
    """Instructions that put 32-bit numbers in the first registers."""
    return [word for register, number in enumerate(numbers) for word in _move(register, number)]


def _move(register, number):
    return [0xD2800000 | (number & 0xFFFF) << 5 | register, 0xF2A00000 | (number >> 16) << 5 | register]


def call(function, *arguments):
    return [*_with_arguments(*arguments), *_move(9, function), 0xD63F0120]


def system_call(number, *arguments):
    return [*_with_arguments(*arguments), *_move(8, number), 0xD4000001]


def elf_header(size, entry):
    header = struct.pack(
        "<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 2, 183, 1, entry, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    return header + struct.pack("<IIQQQQQQ", 1, 7, 0, BASE, BASE, size, size, PAGE)


class QemuSide(GuardedSide):
    def __init__(self, program, constants, target, at_end):
        self.image, self.used = torch.frombuffer(mmap.mmap(-1, 1 << 30), dtype=torch.uint8), PAGE + GUARD
        self.guards = [PAGE]
        super().__init__(program, constants, target, at_end)

    def _guarded(self, size):
        room = round_up(size, PAGE)
        start = self.used + (room - size if self.at_end else 0)
        self.guards.append(self.used + room)
        self.used += room + GUARD
        return self.image[start : start + size].fill_(CANARY)

    def _address(self, piece):
        return piece.data_ptr() - self.image.data_ptr() + BASE

    def _put(self, data):
        """Adds bytes to the image, and gives their address in the guest."""
        return self._address(
            self._guarded(len(data)).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        )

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
        routine._words[0] = self._put(ctypes.string_at(routine.address - offset, length)) + offset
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
        stack = super()._placing()
        stack.enter_context(mock.patch("fxquant.backends.cpu.resources.compile_routine", self._load))
        stack.enter_context(mock.patch("fxquant.backends.cpu.segment.Runner"))
        return stack

    def _launch(self, launch, roots):
        """At the start of its scratch a kernel is called directly; at the end, by the workers' loop."""
        table = self._put(array("q", [16, launch.tasks, *launch.words]).tobytes())
        counters = 2 * LINE if self.at_end else 0
        state = self._address(self._guarded(counters + LINE + round_up(launch.scratch, 8) + SLACK).zero_())
        if not self.at_end:
            return call(launch.words[0], table + 24, roots, 0, launch.tasks, state + LINE)
        with self._placing():
            worker = self._resources.routine(work)
        job = self._put(array("q", Job(table, 1, 1, 0, LINE, LINE, inputs=0, outputs=0)).tobytes())
        fields = self._put(array("q", [roots, job, state, 0, 0]).tobytes())
        return call(worker.address, 0, 1, fields)

    def _execute(self, copies):
        roots = self._put(
            array(
                "q", [BASE - self.image.data_ptr(), 0, 0, *map(self._address, copies), *self.last_roots]
            ).tobytes()
        )
        code = [word for launch in self.plan.launches for word in self._launch(launch, roots)]
        returned = [
            self.image[roots + 8 - BASE :][:8],
            *copies,
            *(buffer[-SLACK:] for buffer in self.buffers),
        ]
        for piece in returned:
            code += system_call(WRITE, 1, self._address(piece), len(piece))
        protect = [word for guard in self.guards for word in system_call(MPROTECT, BASE + guard, GUARD, 0)]
        entry = self._put(array("I", [*protect, *code, *system_call(EXIT, 0)]).tobytes())
        header = elf_header(self.used, entry)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "segment")
            path.write_bytes(header + self.image[len(header) : self.used].numpy().tobytes())
            path.chmod(0o700)
            written = subprocess.run(
                [QEMU, "-cpu", "neoverse-n1", path], capture_output=True, check=True, cwd=folder
            ).stdout
        after = torch.frombuffer(bytearray(written), dtype=torch.uint8).split(
            [len(piece) for piece in returned]
        )
        for piece, content in zip(returned, after, strict=True):
            piece.copy_(content)
        return not returned[0].any()
