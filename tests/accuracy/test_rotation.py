"""Rotations of a dynamic linear's input, from the kernels to the files."""

import pytest
import torch
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.passes.numerics import decide
from fxquant.program.program import Program
from tests.native.conftest import check, target  # noqa: F401
from tests.support.checks import sqnr
from tests.support.nets import net


@pytest.mark.parametrize(("inputs", "size"), [(64, 16), (384, 16), (312, 8), (12, 4)])
def test_every_target_gives_the_exact_product(inputs, size, check):  # noqa: F811
    torch.manual_seed(0)
    x, gain, values = torch.randn(5, inputs), torch.rand(inputs) + 0.5, torch.randint(-127, 128, (24, inputs))
    constants = {"w": values.to(torch.int8), "s": torch.full((24,), 0.01), "g": gain}
    fields = {"weight": steps.Weight("w", "s", (24, inputs)), "input_gain": "g", "input_rotation": size}
    program = Program(
        ("x",), ("y",), (steps.Linear(name="l", inputs=("x",), output="y", mode="dynamic", **fields),), {}
    )
    check(program, constants, [x])
    signs = torch.tensor(
        [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    )
    wanted = (x * gain) @ torch.kron(signs, torch.eye(inputs // size)) @ (0.01 * values).T
    assert sqnr(wanted, Executable(program, constants)([x])[0]) > 40


def spiky(*shape):
    """Each token has a few large channels, which are others for the next, so no gain evens them out."""
    return torch.randn(*shape) * torch.where(torch.rand(*shape) < 0.02, 30, 1)


@pytest.fixture
def case():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 96)).eval().requires_grad_(False)
    model[0].weight.data = spiky(96, 128) / 50
    return model, [spiky(4, 20, 128) for _ in range(4)], spiky(2, 30, 128)


def test_outliers_are_spread_out(case, monkeypatch):
    model, batches, x = case
    rotated = fxquant.quantize(model, batches, progress=False)
    monkeypatch.setattr(decide, "_FEWEST_ROTATED", 1000)
    assert (
        sqnr(model(x), rotated(x)) > sqnr(model(x), fxquant.quantize(model, batches, progress=False)(x)) + 5
    )
    assert "rotation" in str(fxquant.summary(rotated))


def test_every_form_of_the_model_has_the_rotation(case, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, batches, x = case
    prepared = fxquant.prepare_fx(model, None, (x,))
    fxquant.calibrate(prepared, batches, progress=False)
    reference = fxquant.convert_to_reference_fx(prepared)
    lowered = fxquant.lower_fx(reference)
    assert sqnr(reference(x), lowered(x)) > 60 and sqnr(model(x), reference(x)) > 38
    for stage in (reference, lowered):
        fxquant.save(stage, tmp_path / "model.fxq")
        assert torch.equal(fxquant.load(tmp_path / "model.fxq")(x), stage(x))
    fxquant.export_onnx(lowered, (x,), tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert (
        sqnr(lowered(x), torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])) > 50
    )


@torch.no_grad()
def test_a_model_that_keeps_its_class_and_ties_a_table(case):
    (linear,), batches, x = case
    table, ids = nn.Embedding(96, 128), torch.arange(96)
    table.weight = linear.weight
    model = net(
        lambda m, x, ids: (m.linear(x).tanh() + m.linear(x), m.table(ids)), linear=linear, table=table
    )
    prepared = fxquant.prepare(model)
    for batch in batches:
        prepared(batch, ids)
    converted = fxquant.convert(prepared)
    assert "rotation" in str(fxquant.summary(converted))
    for _ in range(3):  # The later calls are a graph's.
        assert all(sqnr(*pair) > 33 for pair in zip(model(x, ids), converted(x, ids), strict=True))
