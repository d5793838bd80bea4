"""The instruction sets, and the choice among them."""

import ctypes
import functools
import os
import platform
import sys

from fxquant.backends.cpu.codegen.jit import llvm
from fxquant.backends.cpu.codegen.target import Target
from fxquant.backends.cpu.targets.avx2 import Avx2
from fxquant.backends.cpu.targets.avx512_vnni import Avx512Vnni
from fxquant.backends.cpu.targets.avx_vnni import AvxVnni
from fxquant.backends.cpu.targets.neon_dot import NeonDot
from fxquant.core.errors import ConfigError, warn

__all__ = ["TARGETS", "Target", "current_target", "runnable_targets"]

TARGETS = (Avx512Vnni(), AvxVnni(), Avx2(), NeonDot(), Target())
"""Fastest first."""

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
"""From Linux's interface for AArch64: the CPU's extensions, and the bit for dot products."""


def _auxiliary_value(kind: int) -> int:
    """What Linux told the process at its start."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return getauxval(kind)


def _host_features() -> dict[str, bool]:
    """LLVM reports an extension only if the operating system has enabled its registers too."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"dotprod": True}  # Every such Mac has it, and LLVM does not list their features.
    if sys.platform == "linux" and platform.machine() == "aarch64":
        return {"dotprod": bool(_auxiliary_value(_AT_HWCAP) & _HWCAP_ASIMDDP)}  # LLVM leaves it out.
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
    name = os.environ.get("FXQUANT_TARGET")
    if not name:
        if len(runnable) == 1:
            _warn_of_plain_code()
        return runnable_targets()[0]
    if name not in runnable:
        raise ConfigError(
            f"FXQUANT_TARGET is {name!r}, which this CPU cannot run. "
            f"Unset it, or choose from {', '.join(runnable)}."
        )
    return runnable[name]


@functools.cache
def _warn_of_plain_code() -> None:
    warn(
        f"This CPU ({platform.machine()}) has neither AVX2 nor AArch64's dot products, so int8 layers run as "
        "plain code, which can be slower than float. Set FXQUANT_TARGET=generic to accept that without a warning."
    )
