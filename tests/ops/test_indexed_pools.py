"""Max pools with indices and unpools, against float torch."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.core.errors import InputError
from fxquant.program.checks import ProgramError
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from tests.io.runtimes import in_each_runtime
from tests.kernels.harness import UNNAMED, Case, check, image, restride, seeded
from tests.kernels.test_step_properties import pool_window
from tests.native.conftest import ALL_TARGETS, segment_for
from tests.support.checks import prepared_on, sqnr
from tests.support.nets import net


def unpooled(values, indices, size):
    """In order, so that the last of the values with one index stays."""
    flat = values.flatten(-len(size))
    result = flat.new_zeros(*flat.shape[:-1], math.prod(size))
    for place, index in enumerate(indices.flatten(-len(size)).unbind(-1)):
        result.scatter_(-1, index[..., None], flat[..., place, None])
    return result.unflatten(-1, size)


def round_trip(window, dilation, size, formats=()):
    """Pools x, and unpools other values v by its indices."""
    parts = (
        steps.IndexedMaxPool(
            name="pool", inputs=("x",), output="y", indices="i", dilation=dilation, **window
        ),
        steps.Convert(name="in", inputs=("v",), output="q"),
        steps.MaxUnpool(name="unpool", inputs=("q", "i"), output="u", size=size),
        steps.Convert(name="out", inputs=("u",), output="z"),
    )
    return Program(("x", "v"), ("y", "i", "z"), parts, dict.fromkeys(formats, Quant(1.0, 100)))


@pytest.mark.parametrize("seed", range(24))
def test_ties_and_overlaps_go_as_in_torch(seed):
    rng = seeded(seed)
    rank = rng.randint(1, 3)
    window, dilation = pool_window(rng, rank), tuple(rng.choice([1, 1, 2]) for _ in range(rank))
    if seed % 2:
        window["stride"], dilation = tuple(k + (seed % 3 == 0) for k in window["kernel"]), (1,) * rank
    x = image(rng, rank, least=7).round()
    x = restride(rng, x.masked_fill(x < -2, -math.inf))
    kernel, stride, padding, ceil_mode = window.values()
    y, indices = getattr(F, f"max_pool{rank}d")(
        x.contiguous(), kernel, stride, padding, dilation, ceil_mode, True
    )
    values, size = (
        torch.randint(-99, 99, y.shape).float(),
        tuple(n + (seed % 5 == 0) for n in x.shape[-rank:]),
    )
    program = round_trip(window, dilation, size, rng.choice(["", "q", "u", "qu"]))
    for run in (Executable(program, {}, "portable"), segment_for(program, {}, rng.choice(ALL_TARGETS))):
        for got, expected in zip(
            run([x, values]), (y, indices, unpooled(values, indices, size)), strict=True
        ):
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_an_unpool_takes_indices_from_anywhere(seed):
    rng = seeded(seed)
    rank = rng.randint(1, 3)
    x, size = image(rng, rank), tuple(rng.randint(1, 7) for _ in range(rank))
    inputs = [x, torch.randint(math.prod(size), x.shape)]
    step = steps.MaxUnpool(**UNNAMED, size=size)
    check(rng, Case(step, inputs, lambda x, indices: unpooled(x, indices, size), channel_axis=-rank - 1))


@pytest.mark.parametrize("index", [-1, 16, 2**32, -(2**63)])
def test_an_index_outside_the_output_is_refused(index, backend):
    step = steps.MaxUnpool(name="decoder.unpool", inputs=("x", "i"), output="y", size=(4, 4))
    indices = torch.zeros(1, 3, 2, 2, dtype=torch.int64)
    indices[0, 2, 1, 0] = index
    with pytest.raises(InputError, match="unpool: an index lies outside"):
        Executable(Program(("x", "i"), ("y",), (step,), {}), {}, backend)([torch.ones(1, 3, 2, 2), indices])


def test_a_program_cannot_round_indices():
    with pytest.raises(ProgramError, match="indices are rounded"):
        Executable(round_trip({"kernel": (2,), "stride": (2,), "padding": (0,)}, (1,), (4,), "i"), {})


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@torch.no_grad()
def test_indices_leave_one_region_as_torch_gives_them(frontend, tmp_path):
    def forward(m, x):
        y, indices = m.pool(x)
        return m.b(m.unpool(m.a(y), indices, output_size=x.shape[2:])), indices % 3, m.pool(x)

    layers = {"a": nn.Conv2d(5, 5, 1), "b": nn.Conv2d(5, 4, 3)}
    model = net(forward, pool=nn.MaxPool2d(2, return_indices=True), unpool=nn.MaxUnpool2d(2), **layers)
    x = torch.randn(4, 5, 9, 10)
    x[:, 0] = 1 + 1e-6 * x[:, 0]  # any rounding makes these equal
    quantized = fxquant.convert_fx(prepared_on(model, (x,), frontend=frontend))
    assert {steps.IndexedMaxPool, steps.MaxUnpool} <= set(map(type, quantized.region_0.program.steps))
    spoilt = x.clone()
    spoilt[1, 2, 3, 4] = math.nan
    for given in (x, x.to(memory_format=torch.channels_last), spoilt):
        (y, thirds, pair), expected = quantized(given), model(given)
        assert torch.equal(y.isnan(), expected[0].isnan()) and sqnr(expected[0][0], y[0]) > 30
        torch.testing.assert_close(
            (thirds, *pair), (expected[1], *expected[2]), rtol=0, atol=0, equal_nan=True
        )
    assert torch.equal(torch.export.export(quantized, (x,)).module()(x)[1], model(x)[1])
    fxquant.export_onnx(quantized, (x,), tmp_path / "model.onnx")
    for runtime, outputs in in_each_runtime(tmp_path / "model.onnx", (x,)):
        assert torch.equal(outputs[1], model(x)[1]), runtime


@torch.no_grad()
def test_a_returned_pair_comes_from_the_kernel():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.MaxPool1d(3, 2, return_indices=True)).eval()
    x = torch.randn(4, 3, 20)
    quantized = fxquant.convert_fx(prepared_on(model, (x,)))
    assert [row.name for row in fxquant.summary(quantized).rows if row.kernel == "torch"] == []
    (y, indices), features = quantized(x), model[:2](x)
    assert sqnr(features.gather(2, indices), y) > 30 and sqnr(model(x)[0], y) > 30


def _encoder_and_decoder():
    def forward(m, x):
        y, indices = m.pool(m.a(x).relu())
        return m.c(m.unpool(m.b(y).relu(), indices))

    layers = {name: nn.Conv2d(4, 4, 3, padding=1) for name in "abc"}
    model = net(forward, pool=nn.MaxPool2d(2, return_indices=True), unpool=nn.MaxUnpool2d(2), **layers)
    return model, torch.randn(8, 4, 8, 8)


def _kernels(model):
    return {row.name: row.kernel for row in fxquant.summary(model).rows}


@torch.no_grad()
def test_a_state_loads_into_an_uncalibrated_model_and_reports_follow_the_indices():
    model, x = _encoder_and_decoder()
    quantized = fxquant.convert_fx(prepared_on(model, (x,)))
    with pytest.warns(fxquant.FxQuantWarning, match="(?i)calibration"):
        fresh = fxquant.convert_fx(fxquant.prepare_fx(model, None, (x,)))
    fresh.load_state_dict(quantized.state_dict())
    assert torch.equal(fresh(x), quantized(x)) and "torch" not in _kernels(fresh).values()
    assert re.search(r"^c +conv", str(fxquant.compare(model, quantized, [(x,)])), re.MULTILINE)


def test_a_trained_model_converts_to_one_region():
    model, x = _encoder_and_decoder()
    prepared = fxquant.prepare_qat_fx(model.train(), None, (x,))
    prepared(x).square().mean().backward()
    quantized = fxquant.convert_fx(prepared.eval())
    assert "torch" not in _kernels(quantized).values()
    assert sqnr(prepared(x).detach(), quantized(x)) > 15  # A rounding that differs can move an index.
