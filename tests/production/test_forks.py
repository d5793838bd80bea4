"""A child must be able to serve, whatever another thread was doing when it was forked."""

import os

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FORKING = """
        import copy, signal, threading
        from unittest import mock
        warnings.simplefilter("ignore", DeprecationWarning)
        inside, forked = threading.Event(), threading.Event()

        def linger():
            '''The first to come here stays until the fork, or until it is plain that the fork waits for it.'''
            if not inside.is_set():
                inside.set()
                forked.wait(0.3)

        def lingering(function):
            return lambda *arguments: (linger(), function(*arguments))[1]

        def fork_during(work, check):
            inside.clear()
            forked.clear()
            thread = threading.Thread(target=work)
            thread.start()
            while not inside.wait(0.01):
                assert thread.is_alive(), "the work never came to the place"
            if not (child := os.fork()):
                signal.alarm(120)
                # On a new thread, which has no share in the locks that the fork took.
                worker = threading.Thread(target=lambda: os._exit(0 if check() else 1))
                worker.start()
                worker.join()
                os._exit(2)
            forked.set()
            thread.join()
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
"""


def test_a_fork_while_another_thread_imports_packs_compiles_or_plans():
    run_python(
        FORKING
        + """
        import importlib.machinery

        def lingering_import(name):
            assert name not in sys.modules
            run = importlib.machinery.SourceFileLoader.exec_module

            def exec_module(loader, module):
                if module.__name__ == name:
                    linger()
                run(loader, module)

            return mock.patch.object(importlib.machinery.SourceFileLoader, "exec_module", exec_module)

        with lingering_import("fxquant.api.one_call"):
            fork_during(lambda: fxquant.quantize, lambda: callable(fxquant.quantize))

        model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.randn(2, 8)
        mapping = fxquant.get_default_qconfig_mapping(mode="dynamic")
        original, portable = (
            fxquant.convert_fx(fxquant.prepare_fx(model, mapping, (x,)), backend=backend)
            for backend in ("native", "portable")
        )

        def fork_during_a_first_call():
            quantized, other = copy.deepcopy(original), torch.randn(3, 8)
            fork_during(lambda: quantized(x), lambda: torch.equal(quantized(other), portable(other)))

        with lingering_import("fxquant.backends.cpu.segment"):
            fork_during_a_first_call()
        from fxquant.backends.cpu import segment
        from fxquant.backends.cpu.codegen import jit
        from fxquant.backends.cpu.layers import direct
        for module, name in [(direct, "pack_panels"), (jit, "object_code"), (segment, "Schedule")]:
            jit._loaded.clear()
            with mock.patch.object(module, name, lingering(getattr(module, name))):
                fork_during_a_first_call()

        llvm = jit.llvm()
        llvm.ffi.register_lock_callback(linger, lambda: None)
        fork_during(llvm.get_host_cpu_name, lambda: torch.equal(original(x), portable(x)))
        """,
        OMP_NUM_THREADS="1",
    )
