"""Kernels generated with LLVM for this CPU. docs/kernels.md explains how they fit together."""

import functools

from fxquant.backends.cpu import kernels as _kernels  # noqa: F401 (registers the kernels)
from fxquant.backends.cpu.kernel import kernel_for
from fxquant.backends.cpu.moments import Moments
from fxquant.backends.cpu.nan_rerun import CpuSegment as compile_segment
from fxquant.backends.cpu.targets import current_target, runnable_targets
from fxquant.backends.cpu.threads import Runner
from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step

__all__ = ["Moments", "compile_segment", "current_target", "supports", "unavailable_reason"]


@functools.cache
def unavailable_reason() -> str | None:
    """Why code cannot be generated or run in this process, or None if it can."""
    try:
        Runner(runnable_targets()[0])
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def supports(step: Step, program: Program, constants: Constants) -> bool:
    return kernel_for(step, program, constants) is not None
