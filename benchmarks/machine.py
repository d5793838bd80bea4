"""What a result was measured on."""

import ctypes
import importlib.metadata
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import seconds
from fxquant.backends.cpu.codegen import I8, I16, I32, I64, PTR, Builder
from fxquant.backends.cpu.codegen.jit import compile_routine, llvm
from fxquant.backends.cpu.targets import current_target

_PACKAGES = ("torch", "torchao", "onnxruntime", "openvino", "nncf", "ctranslate2", "llvmlite")
_SUMS = 10
_REPEATS = 30_000_000


def describe() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    installed = {
        distribution.name: distribution.version for distribution in importlib.metadata.distributions()
    }
    versions = {package: installed[package] for package in _PACKAGES if package in installed}
    return {"cpu": f"{name} ({llvm().get_host_cpu_name()})", "target": current_target().name, **versions}


def peers_saturate() -> bool:
    """On x86 without VNNI, the peers' byte products overflow unless an operand keeps to 7 bits."""
    features = llvm().get_host_cpu_features()
    return "avx2" in features and not (features.get("avx512vnni") or features.get("avxvnni"))


def multiply_in_registers(k: Builder) -> None:
    """Independent chains of the target's dot product, with no memory traffic."""
    data, repeats = k.parameters(PTR, I64)
    element, size = I8 if k.target.byte_products else I16, 4 * k.lanes
    sums = [k.variable(k.load(I32.x(k.lanes), data + index * size)) for index in range(_SUMS)]
    right = k.load(I32.x(k.lanes), data).view(element)
    with k.loop(0, repeats):
        for total in sums:
            total.value = k.target.dot(k, total.value, total.value.view(element), right)
    for index, total in enumerate(sums):
        k.store(total.value, data + index * size)


def int8_peak(threads: int) -> float:
    """Exact 8-bit multiply-adds per second that `threads` threads reach at best."""
    target = current_target()
    routine = compile_routine(target, multiply_in_registers, ())
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(routine.address)

    def spin(_: int) -> None:
        function(None, None, ctypes.create_string_buffer(4 * target.lanes * _SUMS), _REPEATS)

    with ThreadPoolExecutor(threads) as pool:
        best = min(seconds(lambda: list(pool.map(spin, range(threads)))) for _ in range(7))
    return threads * _REPEATS * _SUMS * target.lanes * (4 if target.byte_products else 2) / best


def resident_megabytes(field: str = "VmRSS") -> float:
    """Linux only."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def growth_megabytes(call: Callable[[], object]) -> float:
    """How far the process grows during the call, at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = resident_megabytes("VmHWM")
    call()
    return resident_megabytes("VmHWM") - before
