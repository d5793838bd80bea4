import math

import pytest
import torch

from fxquant.program import formulas
from fxquant.program.frame import MATH
from tests.kernels.harness import ACTIVATIONS


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
class TestActivations:
    def test_accurate_at_every_magnitude(self, activation):
        sizes = torch.logspace(-30, 30, 2000)
        x = torch.cat([torch.linspace(-20, 20, 40_001), sizes, -sizes])
        exact = ACTIVATIONS[activation](x.double())
        error = (formulas.activate(MATH, x, activation) - exact).abs()
        scale = torch.maximum(exact.abs(), x.abs().clamp(max=1))
        assert (error <= 1.5e-6 * scale).all()

    def test_infinity_gives_the_limit_and_nan_stays(self, activation):
        y = formulas.activate(MATH, torch.tensor([-math.inf, math.inf, math.nan]), activation)
        limits = ACTIVATIONS[activation](torch.tensor([-1e100, 1e100, math.nan], dtype=torch.float64))
        torch.testing.assert_close(y, limits.float(), equal_nan=True)
