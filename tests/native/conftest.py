import sys

import pytest
import torch

from fxquant.backends.cpu.codegen import I16, I32
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.cpu.targets import TARGETS, runnable_targets
from fxquant.backends.cpu.targets.avx2 import Avx2
from fxquant.backends.cpu.targets.x86 import X86
from fxquant.backends.portable import PortableSegment
from tests.native.guarded import GuardedSegment, GuardedSide
from tests.native.qemu import QEMU, CrossNeonDot, QemuSide
from tests.support.strict import no_fallback  # noqa: F401


class VnniOnAvx2:
    """Stands in for a VNNI target's few instructions of its own, so that all its other code runs here."""

    features = Avx2.features

    def per_128(self, k, instruction, element, a, b):
        halves = zip(a.split(256 // a.type.bits), b.split(256 // b.type.bits), strict=True)
        return k.join([X86.per_128(self, k, instruction, element, *pair) for pair in halves])

    def to_integers(self, k, x):
        return k.join([X86.to_integers(self, k, half) for half in x.split(8)])

    def dot(self, k, total, left, right):
        if left.type.bits == 16:
            return total + self.per_128(k, "pmadd.wd", I32, left, right)
        left, right = left.view(I16), right.view(I16)
        total = self.dot(k, total, left & 255, right << 8 >> 8)
        return self.dot(k, total, left.shift_in_zeros(8), right >> 8)


def emulated(real):
    fields = {"name": f"emulated_{real.name}", "vector_constraint": ""}
    return type("Emulated", (VnniOnAvx2, type(real)), fields)()


ALL_TARGETS = list(runnable_targets())
if any(target.name == Avx2.name for target in ALL_TARGETS):
    ALL_TARGETS += [emulated(t) for t in TARGETS if isinstance(t, X86) and t not in runnable_targets()]


FOREIGN_TARGETS = [CrossNeonDot()] if QEMU and sys.platform == "linux" else []


def segment_for(program, constants, target):
    if sys.platform == "win32":
        return NativeSegment(program, constants, target)
    return GuardedSegment(program, constants, target, QemuSide if target.triple else GuardedSide)


@pytest.fixture(params=ALL_TARGETS + FOREIGN_TARGETS, ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture
def check(target):
    """Asserts that a program gives the portable backend's bits, and returns its segment."""

    def run(program, constants, *calls):
        segment = segment_for(program, constants, target)
        for inputs in calls:
            outputs = segment(inputs)
            assert outputs is not None, program
            for got, wanted in zip(outputs, PortableSegment(program, constants)(inputs), strict=True):
                assert got.shape == wanted.shape
                assert torch.equal(got.float(), wanted), (program, [x.shape for x in inputs])
        return segment

    return run
