"""`grid_sample` in every mode and layout, against float64 torch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.program.program import Program
from tests.kernels.harness import UNNAMED, Case, check, image, seeded
from tests.native.conftest import ALL_TARGETS, segment_for
from tests.support.checks import prepared_on, sqnr
from tests.support.nets import net

SETTINGS = list(
    itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True))
)


def program_for(mode, padding, align_corners):
    step = steps.GridSample(
        name="s", inputs=("x", "g"), output="y", mode=mode, padding=padding, align_corners=align_corners
    )
    return Program(("x", "g"), ("y",), (step,), {})


@pytest.mark.parametrize(("mode", "padding", "align_corners"), SETTINGS)
def test_sampling_matches_exact_arithmetic(mode, padding, align_corners, seeds):
    for seed in seeds(2):
        rng = seeded(100 * seed + SETTINGS.index((mode, padding, align_corners)))
        rank = 2 if mode == "bicubic" else rng.choice([2, 2, 3])
        x = image(rng, rank, batched=True, channels=rng.choice([1, 2, 3] if seed % 2 else [9, 16, 33]))
        # Sixty-fourths make exact ties, which round to even.
        grid = (torch.randn(len(x), *(rng.randint(1, 7) for _ in range(rank)), rank) * 64).round() / 64
        step = steps.GridSample(**UNNAMED, mode=mode, padding=padding, align_corners=align_corners)
        oracle = lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners)  # noqa: E731
        check(
            rng, Case(step, [x, grid], oracle, channel_axis=-rank - 1, float_inputs=(1,), spreads_nan=False)
        )


@pytest.mark.parametrize("target", ALL_TARGETS, ids=lambda target: target.name)
def test_a_grid_may_lie_along_the_batch(target):
    x, grid = torch.randn(37, 2, 5, 6), torch.randn(3, 4, 2, 37).movedim(-1, 0)
    (y,) = segment_for(program_for("bilinear", "zeros", True), {}, target)([x, grid])
    torch.testing.assert_close(y, F.grid_sample(x, grid, align_corners=True))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("channels", [1, 16])
def test_no_coordinate_reads_outside_the_image(padding, channels):
    program, x = program_for("bilinear", padding, False), torch.randn(1, channels, 4, 8)
    run = segment_for(program, {}, ALL_TARGETS[0])
    far = torch.tensor([[2.0**30, 0], [0, -(2.0**30)], [-1e6, 1e6]])[None, None]
    torch.testing.assert_close(run([x, far])[0], F.grid_sample(x, far, "bilinear", padding, False))
    wild = torch.tensor([[math.nan, 0], [0.3, math.inf], [-3e38, 0], [0.1, 0.2]])[None, None]
    assert run([x, wild]) is None
    (y,) = Executable(program, {}, "portable")([x, wild])
    torch.testing.assert_close(y, F.grid_sample(x, wild, "bilinear", padding, False), equal_nan=True)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@torch.no_grad()
def test_a_warp_by_a_predicted_flow_is_one_region_at_any_size(frontend):
    def forward(m, x):
        across, down = m.flow(x).permute(0, 2, 3, 1).split(1, -1)
        grid = torch.cat([2 * across / (x.size(3) - 1) - 0.5, 2 * down / (x.size(2) - 1) + 0.1], -1)
        return m.last(F.grid_sample(x, grid, align_corners=True))

    model, x = net(forward, flow=nn.Conv2d(3, 2, 1), last=nn.Conv2d(3, 4, 1)), torch.randn(8, 3, 9, 12)
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,), frontend=frontend))
    quantized = fxquant.lower_fx(reference, backend="native")
    assert [row.name for row in fxquant.summary(quantized).rows if row.kernel == "torch"] == []
    for given in (x, torch.randn(2, 3, 14, 5)):
        assert sqnr(reference(given), quantized(given)) > 45
    assert sqnr(model(x), quantized(x)) > 25
