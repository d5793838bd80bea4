"""FXQUANT_RANDOM_NETWORKS=<count> runs more networks than the quick default."""

import os
import pickle

import pytest
import torch

import fxquant
from tests.support.checks import sqnr
from tests.support.random_nets import RandomNet


def run(model, x):
    """The outputs, and the input as the call left it."""
    x = x.clone()
    with torch.no_grad():
        return [*model(x), x]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FXQUANT_RANDOM_NETWORKS", "25"))))
def test_every_stage_agrees(seed):
    model = RandomNet(seed)
    example, other = model.sample(batch=4), model.sample()
    prepared = fxquant.prepare_fx(model, None, (example,))
    for x in (example, other):
        torch.testing.assert_close(run(prepared, x), run(model, x), rtol=1e-4, atol=1e-4)
    reference = fxquant.convert_to_reference_fx(prepared)
    native, portable = (fxquant.lower_fx(reference, backend=name) for name in ("native", "portable"))
    assert fxquant.summary(native).int8_share == 1
    reloaded = pickle.loads(pickle.dumps(native))
    for x in (example, other):
        results = zip(
            *(run(stage, x) for stage in (model, reference, portable, native, reloaded)), strict=True
        )
        for in_float, in_reference, in_portable, in_native, in_reloaded in results:
            assert in_native.shape == in_float.shape
            assert sqnr(in_float, in_reference) > 15
            assert sqnr(in_reference, in_portable) > 30  # a tie may round the other way, and then spreads
            assert torch.equal(in_native, in_portable) and torch.equal(in_native, in_reloaded)
