"""What this machine can check of the others: the choice of a target on AArch64, and code for Windows."""

import platform
import subprocess
import sys
import warnings
from array import array

import pytest

from fxquant.backends.cpu import targets
from fxquant.core.errors import FxQuantWarning
from tests.native import qemu
from tests.support.processes import run_python

LOAD_STACK_POINTER_INTO_X1, STACK_BYTES = 0x910003E1, 256


def auxiliary_vector(cpu, folder):
    """What Linux tells a process on that CPU. It follows the arguments and the environment on the stack."""
    write = qemu.system_call(qemu.WRITE, 1, 0, STACK_BYTES)
    code = array("I", [*write[:-1], LOAD_STACK_POINTER_INTO_X1, write[-1], *qemu.system_call(qemu.EXIT, 0)])
    path = folder / "stack"
    path.write_bytes(qemu.elf_header(2 * qemu.PAGE, qemu.BASE + qemu.PAGE).ljust(qemu.PAGE, b"\0"))
    path.write_bytes(path.read_bytes() + code.tobytes().ljust(qemu.PAGE, b"\0"))
    path.chmod(0o700)
    stack = array("Q", subprocess.run([qemu.QEMU, "-cpu", cpu, path], capture_output=True, env={}).stdout)
    pairs = stack[stack.index(0, stack[0] + 2) + 1 :]
    return dict(zip(pairs[::2], pairs[1::2], strict=False))


@pytest.fixture
def fresh_choice(monkeypatch):
    monkeypatch.delenv("FXQUANT_TARGET", raising=False)
    remembered = (targets.runnable_targets, targets._warn_of_plain_code)
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


@pytest.mark.skipif(not qemu.QEMU or sys.platform != "linux", reason="needs qemu-user")
@pytest.mark.parametrize(
    ("cpu", "name"),
    [
        ("cortex-a53", "generic"),
        ("cortex-a72", "generic"),
        ("cortex-a76", "neon_dot"),
        ("neoverse-n1", "neon_dot"),
    ],
)
def test_linux_on_aarch64_gets_the_best_target_or_one_warning(cpu, name, tmp_path, monkeypatch, fresh_choice):
    monkeypatch.setattr(targets, "_auxiliary_value", auxiliary_vector(cpu, tmp_path).__getitem__)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [targets.current_target().name for _ in range(2)] == [name] * 2
    assert [warning.category for warning in caught] == [FxQuantWarning] * (name == "generic")


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
def test_the_auxiliary_vector_is_read_rightly():
    import resource

    page_size = 6
    assert targets._auxiliary_value(page_size) == resource.getpagesize()


@pytest.mark.filterwarnings("error")
def test_asking_for_plain_code_gives_no_warning(monkeypatch, fresh_choice):
    monkeypatch.setattr(targets, "_host_features", dict)
    monkeypatch.setenv("FXQUANT_TARGET", "generic")
    assert targets.current_target().name == "generic"


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="runs x86 code")
def test_code_for_windows_loads_and_runs_under_its_calling_convention():
    """LLVM ends the process if it cannot load an object, or find a function that the code calls."""
    run_python("""
        import ctypes
        from fxquant.backends.cpu import current_target
        from fxquant.backends.cpu.codegen import I64, PTR, jit
        from fxquant.backends.portable import PortableSegment
        from tests.native.guarded import GuardedSide
        from tests.native.test_segment import network

        def as_windows_calls(k):
            bound = k._bound("kernel")
            arguments = ", ".join(map(str, [bound + 8, k._roots, *k.task_range()]))
            k.lines.append(f"call win64cc void {k.load(PTR, bound).name}({arguments})")

        bridge = jit.compile_routine(current_target(), as_windows_calls, ())

        class FromLinux(GuardedSide):
            def _execute(self, copies):
                plan = self.plan
                plan.launches = [one._replace(words=bridge.bind({"kernel": one.words})) for one in plan.launches]
                return super()._execute(copies)

        windows = type("OnWindows", (type(current_target()),), {"triple": "x86_64-pc-windows-msvc"})()
        x = torch.randn(1, 3, 33, 40)
        assert torch.equal(FromLinux(*network(), windows, True)([x])[0], PortableSegment(*network())([x])[0])

        def large_frame(k):
            slot = k.stack(40000) + k.integer("number")
            k.store(k.integer("number"), slot)
            k.store(k.assign(I64, f"load volatile i64, {slot}"), k.scratch)

        assert "probe_stack" in jit.assembly(windows, large_frame).partition("fxquant_large_frame:")[2]
        routine, result = jit.compile_routine(windows, large_frame, ()), ctypes.c_int64()
        words = bridge.bind({"kernel": routine.bind({"number": 7})})
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(bridge.address)
        call(words.buffer_info()[0] + 8, 0, 0, 0, ctypes.addressof(result))
        assert result.value == 7

        with pytest.raises(OSError, match="x86-64 only"):
            jit.target_machine(type("OnArm", (type(windows),), {"triple": "aarch64-pc-windows-msvc"})())
    """)
