"""Resizing reads the sources that torch reads, whichever of its kernels it would take."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.backends.shuffles import finished_early
from fxquant.program.program import Program
from tests.kernels.harness import UNNAMED, seeded
from tests.support.checks import assert_matches, converted_on, prepared_on, sqnr
from tests.support.nets import net
from tests.support.strict import no_fallback  # noqa: F401

FACTORS = (1.1, 2.1, 1.004, 2.003, 0.7, 1.2, 0.6, 1 / 3, 1.5, 1.0, 2.0, 3.0)
"""The first few keep or double some lengths, without being 1 or 2."""


def resizing(rng):
    """An input whose elements all differ, and a size or a scale factor."""
    rank = rng.randint(1, 3)
    lengths = [rng.randint(4, 12) for _ in range(rank)]
    lengths[rng.randrange(rank)] = rng.randint(4, rng.choice([12, 70, 200]))
    shape = (1, rng.choice([1, 3, 4]), *lengths)
    x = torch.randperm(math.prod(shape)).float().view(shape)
    if rank > 1 and rng.random() < 0.4:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if rng.random() < 0.3:
        return x, {"size": tuple(rng.choice([n, 2 * n, rng.randint(1, 3 * n)]) for n in lengths)}
    return x, {"scale_factor": tuple(rng.choice([*FACTORS, rng.randint(30, 300) / 100]) for _ in lengths)}


def run(step, x, backend):
    return Executable(Program(("x",), ("y",), (step,), {}), {}, backend)([x])[0]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_copies_what_torch_copies(mode, backend):
    for seed in range(250):
        x, target = resizing(seeded(seed))
        step = steps.Upsample(**UNNAMED | {"inputs": ("x",)}, **target, exact=mode != "nearest")
        assert torch.equal(run(step, x, backend), F.interpolate(x, mode=mode, **target)), (x.shape, target)


@pytest.mark.parametrize("corners", [False, True])
def test_linear_blends_what_torch_blends(corners, backend):
    for seed in range(100):
        x, target = resizing(seeded(seed))
        x, mode = x / x.numel(), ("linear", "bilinear", "trilinear")[x.dim() - 3]
        step = steps.Interpolate(**UNNAMED | {"inputs": ("x",)}, **target, align_corners=corners)
        expected = F.interpolate(x, mode=mode, align_corners=corners, **target)
        torch.testing.assert_close(run(step, x, backend), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize("recompute", [None, True])
def test_a_fraction_that_keeps_the_length(recompute, frontend):
    model = net(
        lambda m, x: m.b(F.interpolate(m.a(x), scale_factor=1.1, recompute_scale_factor=recompute)),
        a=nn.Conv1d(8, 16, 1),
        b=nn.Conv1d(16, 8, 1),
    )
    quantized = converted_on(model, (torch.randn(4, 8, 9),), frontend=frontend)
    for length in (9, 25):
        assert_matches(model, quantized, (torch.randn(4, 8, length),), 25)


def test_a_channels_last_classifier_resizes_as_in_that_layout(backend):
    layers = [nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=1.1), nn.Flatten(), nn.Linear(4 * 132 * 9, 5)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(4, 3, 120, 9)
    quantized = converted_on(model, (x,), backend=backend)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_matches(model, quantized, (given,), 25)


@pytest.mark.parametrize("activation", [nn.PReLU(init=-0.3), nn.GELU()], ids=["prelu", "gelu"])
@pytest.mark.parametrize("spread", [1, 100], ids=["plain", "smoothed"])
@torch.no_grad()
def test_a_conv_takes_the_activation_from_behind_its_shuffle(activation, spread):
    up, last = nn.Conv2d(4, 80, 3), nn.Conv2d(20, 3, 3)
    up.weight[:8] *= spread
    last.weight[:, :2] /= spread
    model, x = nn.Sequential(up, nn.PixelShuffle(2), activation, last).eval(), torch.randn(8, 4, 9, 7)
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,)))
    native, portable = (fxquant.lower_fx(reference, backend=name) for name in ("native", "portable"))
    assert torch.equal(native(x), portable(x)) and sqnr(reference(x), native(x)) > 55
    program, _ = finished_early(native.region_0.program, native.region_0.constants)
    conv = next(step for step in program.steps if step.name == "0")
    assert conv.activation and bool(program.formats[conv.output].gain) == (spread > 1)


def test_a_bicubic_skip_joins_the_region_that_it_is_added_in():
    def forward(m, x):
        return F.pixel_shuffle(m.up(x), 2) + F.interpolate(x, scale_factor=2, mode="bicubic")

    model, x = net(forward, up=nn.Conv2d(3, 12, 3, padding=1)), torch.randn(4, 3, 9, 7)
    quantized = converted_on(model, (x,))
    assert [row.name for row in fxquant.summary(quantized).rows if row.kernel == "torch"] == []
    assert_matches(model, quantized, (x,), 35)
