"""Ctrl-C at any point of a first call, which packs, compiles and plans, must leave no half-made state."""

import contextlib
import copy
import functools
import itertools
import sys

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import converted_on


def calls_made(function, interrupted_at=None):
    """Runs `function`, and counts the calls that it makes into the kernels package."""
    counter = itertools.count()

    def watch(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith(
            ("fxquant.backends", "fxquant.program", "fxquant.steps")
        )
        if event == "call" and is_ours and next(counter) == interrupted_at:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_an_interrupted_first_call_leaves_the_model_usable(mode):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 16, 3, 2), nn.MaxPool2d(2), nn.Linear(6, 4)
    x, mapping = torch.randn(1, 3, 8, 8), fxquant.get_default_qconfig_mapping(mode=mode)
    original = converted_on(nn.Sequential(*layers).eval(), (x,), mapping, "native")
    expected, model = original(x), copy.deepcopy(original)
    total = calls_made(lambda: model(x))
    for position in range(0, total, total // 40):
        model = copy.deepcopy(original)
        with contextlib.suppress(KeyboardInterrupt):
            calls_made(functools.partial(model, x), position)
        assert torch.equal(model(x), expected), position
