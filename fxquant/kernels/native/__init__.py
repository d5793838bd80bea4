"""Kernels generated with LLVM for this CPU. docs/kernels.md explains how they fit together."""

import functools

from fxquant.kernels.native import steps as _steps  # noqa: F401 (registers the kernels)
from fxquant.kernels.native.kernel import kernel_for
from fxquant.kernels.native.moments import Moments
from fxquant.kernels.native.segment import NativeSegment
from fxquant.kernels.native.targets import current_target, runnable_targets
from fxquant.kernels.native.threads import Runner
from fxquant.kernels.program import Constants, Program, Step

__all__ = ["Moments", "NativeSegment", "current_target", "supports", "unavailable_reason"]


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
