"""What the machine refuses must come back as a Python error or a warning."""

import sys

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


def test_a_failed_allocation_is_a_python_error():
    run_python("""
        import resource
        x = image(1)
        model = converted_on(nn.Sequential(conv(1, 256), conv(256, 1)).eval(), (x,), backend="native")
        expected = model(x)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        with pytest.raises((MemoryError, RuntimeError)):
            model(torch.zeros(1, 1, 4000, 4000))
        assert torch.equal(model(x), expected)
    """)


def test_without_llvm_the_portable_backend_takes_over_with_one_warning():
    run_python("""
        sys.modules["llvmlite"] = None
        x = image(3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for model in (TinyResNet(), TinyUNet()):
                assert_matches(model, converted_on(model, (x,)), (x,))
        assert ["portable" in str(w.message) for w in caught if w.category is fxquant.FxQuantWarning] == [True]
        with pytest.raises(fxquant.FxQuantError, match="portable"):
            converted_on(model, (x,), backend="native")(x)
    """)


def test_where_memory_cannot_be_made_executable_the_portable_backend_takes_over():
    output = run_python("""
        import ctypes
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        model, x = TinyResNet(), image(3)
        quantized = converted_on(model, (x,))
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            print("unsupported")
            sys.exit()
        with pytest.warns(fxquant.FxQuantWarning, match="portable"):
            assert_matches(model, quantized, (x,))
    """)
    if "unsupported" in output:
        pytest.skip("this kernel cannot forbid executable memory")
