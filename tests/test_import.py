"""`import fxquant` loads little, and yet everything works in a process that has done nothing else."""

import pickle
import subprocess
import sys
import textwrap
from collections import namedtuple

import pytest
import torch

import fxquant
from tests.support import torchscript
from tests.support.checks import prepared_on
from tests.support.nets import TinyUNet, conv, image, net


def run_fresh(code, folder=None):
    """Unlike `run_python`, this imports nothing beforehand."""
    package = fxquant.__file__.removesuffix("__init__.py") + ".."
    script = f"import sys; sys.path.insert(0, {package!r})\n{textwrap.dedent(code)}"
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_the_rest_loads_at_first_use_from_any_thread_and_in_any_mode():
    run_fresh("""
        from concurrent.futures import ThreadPoolExecutor
        import torch
        before = set(sys.modules)
        import fxquant
        heavy = ("fxquant.passes", "fxquant.capture", "fxquant.io", "llvmlite", "networkx", "sympy", "torch._dynamo")
        assert not (set(sys.modules) - before).intersection(heavy)
        assert not hasattr(fxquant, "__wrapped__") and "fxquant.api" not in sys.modules

        def first_use(name):
            with torch.device("meta"), torch.inference_mode():
                return getattr(fxquant, name)

        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(first_use, ["nn", "quantize", "QConfig", "load"]))
        assert found[1] is sys.modules["fxquant.api.one_call"].quantize
        for module in [module for name, module in sys.modules.items() if name.startswith("fxquant.")]:
            for name, value in vars(module).items():
                assert not isinstance(value, torch.Tensor) or (value.is_cpu and not value.is_inference()), name
    """)


def test_names_are_listed_and_a_wrong_one_is_an_attribute_error():
    names = {}
    exec("from fxquant import *", names)
    assert names.keys() - {"__builtins__"} == {name for name in dir(fxquant) if not name.startswith("_")}
    assert names["prepare_fx"] is fxquant.quantize_fx.prepare_fx
    for name in ("quantise", "no.such", ""):
        with pytest.raises(AttributeError, match="no attribute"):
            getattr(fxquant, name)


def test_pickles_of_every_stage_need_no_import(tmp_path):
    x = image(3)
    prepared = prepared_on(TinyUNet(), (x,))
    stages = [fxquant.convert_fx(prepared), fxquant.convert_to_reference_fx(prepared), prepared]
    (tmp_path / "stages").write_bytes(pickle.dumps([(pickle.dumps(m), x, m(x).detach()) for m in stages]))
    run_fresh(
        """
        import pathlib, pickle, torch
        for data, x, expected in pickle.loads(pathlib.Path("stages").read_bytes()):
            torch.testing.assert_close(pickle.loads(data)(x), expected)
        """,
        tmp_path,
    )


def test_the_import_alone_opens_exported_models(tmp_path):
    pair = namedtuple("Pair", "first second")  # cannot be imported, so a loaded model returns the stand-in
    x = image()
    quantized = fxquant.quantize(net(lambda m, x: pair(m.a(x), x.sum()), a=conv()), [x])
    fxquant.save(quantized, tmp_path / "model.fxq")
    torch.export.save(torch.export.export(fxquant.load(tmp_path / "model.fxq"), (x,)), tmp_path / "model.pt2")
    torch.save((x, quantized(x).first), tmp_path / "case.pt")
    run_fresh(
        """
        import torch, fxquant
        x, expected = torch.load("case.pt")
        assert torch.equal(torch.export.load("model.pt2").module()(x).first, expected)
        """,
        tmp_path,
    )


def test_the_import_alone_opens_traced_models(tmp_path):
    x = image()
    quantized = fxquant.quantize(net(lambda m, x: m.a(x), a=conv()), [x])
    torchscript.trace(quantized, x).save(tmp_path / "model.pt")
    torch.save((x, quantized(x)), tmp_path / "case.pt")
    run_fresh(
        """
        import torch, fxquant
        x, expected = torch.load("case.pt")
        assert torch.equal(torch.jit.load("model.pt")(x), expected)
        """,
        tmp_path,
    )
