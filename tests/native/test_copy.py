import random

import pytest
import torch

from fxquant.program.formats import Quant
from fxquant.program.program import Program
from fxquant.steps import Convert
from tests.native.conftest import segment_for


def round_trip(quant):
    steps = Convert(name="in", inputs=("x",), output="q"), Convert(name="out", inputs=("q",), output="y")
    return Program(("x",), ("q", "y"), steps, {"q": quant})


@pytest.mark.parametrize("gained", [False, True])
def test_any_layout(check, gained):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        shape = [rng.choice([1, 2, 3, 4, 9, 17, 32]) for _ in range(rng.randint(1, 4))]
        order = rng.sample(range(len(shape)), len(shape))
        x = torch.randn(shape).permute(order)[..., :: rng.choice([1, 1, 2])]
        axis = rng.randrange(-x.dim(), 0)
        quant = Quant(0.01, rng.randrange(3, 250), 2, 251, "gain" if gained else None, axis)
        check(round_trip(quant), {"gain": torch.rand(x.shape[axis]) + 0.5}, [x])


@pytest.mark.parametrize("planes", [2, 3, 4])
def test_pixels_become_planes(check, planes):
    torch.manual_seed(0)
    images = [torch.randn(2, *size, planes).permute(0, 3, 1, 2) for size in ((1, 2), (8, 8), (91, 101))]
    check(round_trip(Quant(0.01, 100)), {}, *([image] for image in images))


def test_a_kernel_gives_up_on_nan(target):
    segment = segment_for(round_trip(Quant(0.1, 3)), {}, target)
    for position in (0, 70, 20000):
        x = torch.zeros(20001)
        x[position] = float("inf")
        assert segment([x])[0][position] == 255
        x[position] = float("nan")
        assert segment([x]) is None
