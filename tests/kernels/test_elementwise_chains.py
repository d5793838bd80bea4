"""Elementwise steps that run as one pass, with and without sums along an axis."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.cpu.chains import chained
from fxquant.backends.executor import Executable
from fxquant.backends.portable import PortableSegment
from fxquant.nn.region import Region
from fxquant.program import shapes
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from tests.kernels.harness import CHANNELS, pick_activation, restride, seeded
from tests.native.conftest import ALL_TARGETS, FOREIGN_TARGETS, segment_for
from tests.support.checks import sqnr

FUNCTIONS = {
    ("abs", 0.0): torch.abs,
    ("exp", 0.0): torch.exp,
    ("log", 0.0): torch.log,
    ("log1p", 0.0): torch.log1p,
    ("quotient", 3.0): lambda x: 3 / x,
    **{("power", n): lambda x, n=n: x**n for n in (2.0, 3.0, 6.0, -1.0, 0.5, -0.5, 1.5, -0.3)},
}


def assert_same(actual, expected, program):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{m}\n{program}"
    )


@pytest.mark.parametrize("target", ALL_TARGETS + FOREIGN_TARGETS, ids=lambda target: target.name)
def test_functions_at_every_magnitude(target):
    sizes = torch.cat(
        [torch.logspace(-44, 38, 3001, dtype=torch.float64).float(), torch.linspace(0, 110, 4001)]
    )
    x = torch.cat([sizes, -sizes, 1 + sizes, torch.tensor([-1, math.inf, math.nan])])
    names = tuple(f"{kind}{number}" for kind, number in FUNCTIONS)
    each = (
        steps.Function(name=name, inputs=("x",), output=name, kind=kind, number=number)
        for name, (kind, number) in zip(names, FUNCTIONS, strict=True)
    )
    program = Program(("x",), names, tuple(each), {})
    results = segment_for(program, {}, target)([x])
    assert_same(results, PortableSegment(program, {})([x]), "")
    for result, ((_, number), function) in zip(results, FUNCTIONS.items(), strict=True):
        # Such a power is the exponential of a logarithm, which has seven digits and can be as large as 88.
        tolerance = 2e-5 if number in (1.5, -0.3) else 1e-6
        torch.testing.assert_close(
            result, function(x.double()).float(), rtol=tolerance, atol=3e-45, equal_nan=True
        )


def some_step(rng, known, channels, with_sums):
    """A step on recent values. None gives NaN or infinity."""
    names, output = list(known), f"v{len(known)}"
    source, (activation, _) = rng.choice(names[-2:]), pick_activation(rng)
    one = {"name": output, "inputs": (source,), "output": output}
    two = one | {"inputs": (source, rng.choice(names))}
    choices = [
        steps.Binary(**two, op=rng.choice(["add", "sub"]), activation=activation),
        steps.Binary(**two, op="add"),
        steps.Binary(**one, op="truediv", scalar=-1.7),
        steps.Function(**one, kind="abs"),
        steps.Extreme(**two, op=rng.choice(["max", "min"])),
    ]
    if len(known[source]) == 4 and known[source][1] == channels:
        choices += [steps.Affine(**one, scale="gain", shift="gain"), steps.PRelu(**one, slopes="gain")]
    if not with_sums:
        comparison = rng.choice(["lt", "le", "gt", "ge", "eq", "ne"])
        choices.append(steps.Where(**two, comparison=comparison, numbers=(None, 0.0, 0.5, None)))
    elif len(known[source]) == 4 and rng.random() < 0.4:
        axis = rng.choice([1, 1, -3, -1])
        choices = [
            steps.Mean(**one, axes=(axis,), keepdim=True),
            steps.Reduce(**one, op=rng.choice(["sum", "norm"]), axes=(axis,), keepdim=True),
            steps.Variance(**one, axis=axis, correction=0.0, root=rng.random() < 0.5),
            steps.GroupNorm(**one, channels=known[source][1], groups=1, eps=0.1, activation=activation),
        ]
    return rng.choice(choices)


@pytest.mark.parametrize("with_sums", [False, True])
def test_random_chains_agree_with_their_steps(seeds, with_sums):
    for seed in seeds(15):
        rng = seeded(seed)
        full = (
            rng.choice([1, 2]),
            (channels := rng.choice(CHANNELS)),
            rng.choice([1, 3]),
            rng.choice([1, 7, 19]),
        )
        smaller = [[rng.choice([n, 1]) for n in full[rng.randrange(2) :]] for _ in range(2)]
        inputs = [restride(rng, torch.randn(shape)) for shape in rng.sample([full, *smaller], 3)]
        sizes, constants = [x.shape for x in inputs], {"gain": torch.rand(channels) + 0.5}
        program = Program(("a", "b", "c"), (), (), {})
        for _ in range(9):
            step = some_step(rng, shapes.infer(program, constants, sizes), channels, with_sums)
            program = replace(program, steps=(*program.steps, step))
        # Whatever nothing has read is added to the result.
        for name in [*program.inputs, *(step.output for step in program.steps[:-1])]:
            if all(name not in step.inputs for step in program.steps):
                total = {"name": f"+{name}", "output": f"+{name}", "inputs": (program.steps[-1].output, name)}
                program = replace(program, steps=(*program.steps, steps.Binary(**total, op="add")))
        known, formats = shapes.infer(program, constants, sizes), {}
        for step in () if with_sums else rng.sample(program.steps[:-1], 3):
            gained = known[step.output][-3] == channels and rng.random() < 0.5
            formats[step.output] = Quant(0.03, 100, gain="gain" if gained else None, axis=-3)
        program = replace(program, outputs=(program.steps[-1].output,), formats=formats)
        (actual,) = segment_for(program, constants, rng.choice(ALL_TARGETS))(inputs)
        (expected,) = PortableSegment(program, constants)(inputs)
        if with_sums:
            assert (actual - expected).abs().max() <= 2e-5 * (1 + expected.abs().max()), (seed, program)
        else:
            assert len(chained(program).steps) == 1
            assert_same(actual, expected, program)


@pytest.mark.parametrize("picks", [False, True])
def test_nan_goes_where_it_does_in_torch(no_fallback, picks):
    no_fallback()
    members = (
        steps.Mean(name="mean", inputs=("x",), output="mean", axes=(1,), keepdim=True),
        steps.Binary(name="sum", inputs=("x", "mean"), output="sum", op="add"),
        steps.Where(name="q", inputs=("sum",), output="q", comparison="gt", numbers=(None, 0.0, 1.0, 2.0))
        if picks
        else steps.Function(name="q", inputs=("sum",), output="q", kind="power", number=0.5),
        steps.Convert(name="y", inputs=("q",), output="y"),
    )
    executable = Executable(Program(("x",), ("y",), members, {"q": Quant(0.01, 0)}), {}, "native")
    for planted in (math.nan, -9.0):
        x = torch.ones(3, 21)
        x[1, 20] = planted
        total = x + x.mean(1, keepdim=True)
        expected = torch.where(total > 0, 1.0, 2.0) if picks else total.sqrt()
        torch.testing.assert_close(executable([x])[0], expected, rtol=0, atol=0.005, equal_nan=True)


def by_hand(x, weight, bias):
    mean = x.mean(1, keepdim=True)
    y = (x - mean) / ((x - mean).pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return weight[:, None, None] * y + bias[:, None, None]


class InFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        _, channels, _, _ = x.size()
        centred = x - x.mean(1, keepdim=True)
        y = centred * (1.0 / torch.sqrt((centred**2).mean(1, keepdim=True) + 1e-6))
        return weight.view(1, channels, 1, 1) * y + bias.view(1, channels, 1, 1)


def with_variance(x, weight, bias):
    scale = torch.rsqrt(x.var(dim=1, unbiased=False, keepdim=True) + 1e-5)
    return F.gelu((x - x.mean(dim=1, keepdim=True)) * scale * weight.view(-1, 1, 1))


class Normed(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(3, 21, 3), norm, nn.Conv2d(21, 5, 1)
        self.weight, self.bias = nn.Parameter(torch.rand(21) + 0.5), nn.Parameter(torch.randn(21))

    def forward(self, x):
        return self.last(self.norm(self.first(x), self.weight, self.bias))


@pytest.mark.parametrize("norm", [by_hand, InFunction.apply, with_variance])
@torch.no_grad()
def test_a_spelled_out_channel_norm_is_one_pass(norm):
    torch.manual_seed(0)
    model, x = Normed(norm).eval(), torch.randn(8, 3, 12, 13)
    converted = fxquant.quantize(model, [(x,)])
    (region,) = (module for module in converted.modules() if isinstance(module, Region))
    kinds = [type(step).__name__ for step in chained(region.program).steps]
    assert [kind for kind in kinds if kind not in ("Convert", "Reshape")] == ["Conv", "Chain", "Conv"]
    assert sqnr(model(x[:3, :, :9]), converted(x[:3, :, :9])) > 30
