"""The instruction sets, and the choice among them."""

import functools
import os
import platform
import sys

from fxquant.core.errors import ConfigError
from fxquant.kernels.native.codegen.jit import llvm
from fxquant.kernels.native.targets.avx2 import Avx2
from fxquant.kernels.native.targets.avx512_vnni import Avx512Vnni
from fxquant.kernels.native.targets.avx_vnni import AvxVnni
from fxquant.kernels.native.targets.base import Target
from fxquant.kernels.native.targets.neon_dot import NeonDot

__all__ = ["TARGETS", "Target", "current_target", "runnable_targets"]

TARGETS = (Avx512Vnni(), AvxVnni(), Avx2(), NeonDot(), Target())
"""Fastest first."""


def _host_features() -> dict[str, bool]:
    """LLVM reports an extension only if the operating system has enabled its registers too."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"dotprod": True}  # Every such Mac has it, and LLVM does not list their features.
    try:
        return llvm().get_host_cpu_features()
    except RuntimeError:
        return {}


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    present = _host_features()
    return tuple(
        target
        for target in TARGETS
        if (not target.machines or platform.machine() in target.machines)
        and all(present.get(feature) for feature in target.features)
    )


def current_target() -> Target:
    """The fastest target that runs here, or the one that `FXQUANT_TARGET` names."""
    runnable = {target.name: target for target in runnable_targets()}
    name = os.environ.get("FXQUANT_TARGET") or next(iter(runnable))
    if name not in runnable:
        raise ConfigError(
            f"FXQUANT_TARGET is {name!r}, which this CPU cannot run. "
            f"Unset it, or choose from {', '.join(runnable)}."
        )
    return runnable[name]
