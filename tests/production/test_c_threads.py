"""Callbacks from threads that C code started. Python makes and destroys a thread state for each one."""

import sys

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses pthreads")


def test_serving_and_calibrating_in_repeated_callbacks():
    run_python("""
        import copy, ctypes
        from unittest import mock
        from fxquant.backends.cpu import current_target, scratch
        from fxquant.backends.cpu.codegen import jit
        libc = ctypes.CDLL(None)

        def thread_body(k):
            '''Its one argument is the callback.'''
            for _ in range(3):
                k.call("%words", None)

        body = jit.compile_routine(current_target(), thread_body, ())

        def on_a_c_thread(action):
            results, thread = [], ctypes.c_ulong()
            callback = ctypes.CFUNCTYPE(None)(lambda: results.append(action()))
            assert libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(body.address), callback) == 0
            libc.pthread_join(thread, None)
            assert len(results) == 3
            return results

        model, x = TinyResNet(), image(3)
        prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(), (x,))
        on_a_c_thread(lambda: prepared(x))
        quantized = fxquant.convert_fx(prepared)
        results = on_a_c_thread(lambda: quantized(x))  # the first call, too
        results += on_a_c_thread(lambda: copy.deepcopy(quantized)(x))  # a model that dies there
        with mock.patch.object(scratch, "allocate", side_effect=AssertionError("scratch is not reused")):
            results += on_a_c_thread(lambda: quantized(x))
        assert_matches(model, quantized, (x,))
        assert all(torch.equal(result, quantized(x)) for result in results)
    """)
