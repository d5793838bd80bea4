"""Keeps the portable backend from hiding a native kernel that is missing, declines a call or gives up."""

import pytest

from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.backends.portable import PortableSegment
from fxquant.backends.shuffles import finished_early
from fxquant.program import shapes
from fxquant.program.program import STEP_TYPES

OWN_STEPS = [cls for cls in STEP_TYPES if getattr(steps, cls.__name__, None) is cls]


def _needs_no_kernel(step):
    """A step from outside the package, or a lookup in a float table, which only copies."""
    is_outside = type(step) not in OWN_STEPS
    return is_outside or (isinstance(step, steps.Embedding) and step.weight.scale is None)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """Import it, and a test fails if an executable that may run natively computes a step on torch ops.

    Empty values and refused inputs are the portable backend's job. A test of any other fallback asks for the
    fixture by name and calls what it gives.
    """
    original = Executable._run_stage

    def run(executable, stage, arguments, *rest):
        segment, results = original(executable, stage, arguments, *rest)
        if not isinstance(segment, PortableSegment):
            return segment, results
        _, constants = finished_early(executable.program, executable.constants)
        known = shapes.infer(stage.program, constants, [x.shape for x in arguments])
        if executable.backend != "portable" and not any(0 in shape for shape in known.values()):
            missed = [
                f"{s.name} ({type(s).__name__})" for s in stage.program.steps if not _needs_no_kernel(s)
            ]
            assert not missed, f"fell back to the portable backend: {', '.join(missed)}"
        return segment, results

    monkeypatch.setattr(Executable, "_run_stage", run)
    return lambda: monkeypatch.setattr(Executable, "_run_stage", original)
