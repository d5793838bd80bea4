import itertools
import math
import sys

import numpy as np
import pytest
import torch

from fxquant.backends.cpu import Moments
from fxquant.backends.moments import portable_moments
from tests.native.conftest import ALL_TARGETS
from tests.native.guarded import guarded

SHAPES = [*itertools.product((1, 3), (1, 5, 16, 35), (1, 2, 16, 49)), (2, 3, 20000), (70, 9, 1), (5000, 3, 1)]


def guarded_floats(shape, at_end):
    if sys.platform == "win32":
        return torch.empty(shape)
    return guarded(4 * math.prod(shape), at_end).view(torch.float32).view(shape)


def guarded_moments(target, at_end):
    class Guarded(Moments):
        def _result(self, parts, channels):
            return guarded_floats((4, parts, channels), at_end).numpy()

    moments = Guarded(target)
    return lambda blocks: moments(guarded_floats(blocks.shape, at_end).copy_(blocks))


@pytest.fixture(params=[None, *ALL_TARGETS], ids=lambda target: getattr(target, "name", "portable"))
def reducers(request):
    if request.param is None:
        return [portable_moments]
    return [guarded_moments(request.param, at_end) for at_end in (False, True)]


def test_moments_match_float64(reducers):
    torch.manual_seed(0)
    for reduce, shape, shift in itertools.product(reducers, SHAPES, (-9, 9)):
        blocks = torch.randn(shape) + shift
        (low, high, total, norm), exact = reduce(blocks).astype(float), blocks.double().numpy()
        np.testing.assert_array_equal(low.min(0), exact.min((0, 2)))
        np.testing.assert_array_equal(high.max(0), exact.max((0, 2)))
        np.testing.assert_allclose(total.sum(0), exact.sum((0, 2)), rtol=1e-5)
        np.testing.assert_allclose((norm**2).sum(0), (exact**2).sum((0, 2)), rtol=1e-5)


@pytest.mark.parametrize("stray", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows_in_its_norm(reducers, stray):
    for reduce, shape in itertools.product(reducers, SHAPES):
        blocks = torch.ones(shape)
        blocks[-1, -1, -1] = stray
        assert np.isfinite(reduce(blocks)[3]).all(0).tolist() == [True] * (shape[1] - 1) + [False]
