import copy
import math
import pickle

import pytest
import torch
from torch.ao import quantization as ao

from fxquant.core.errors import ConfigError, FxQuantError
from fxquant.core.qparams import ActivationQParams
from fxquant.observers import FixedQParamsObserver, HistogramObserver, MinMaxObserver, PercentileObserver
from fxquant.observers.site import ObserverSite


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def site_after(*batches, observer=HistogramObserver, axis=-3):
    site = ObserverSite("conv:in", observer(), axis)
    for batch in batches:
        assert site(batch) is batch
    return site


def assert_channels(site, by_channel):
    actual = [getattr(site.channels, name) for name in ("minimum", "maximum", "mean", "mean_square")]
    expected = [[c.min(), c.max(), c.mean(), c.square().mean()] for c in by_channel]
    torch.testing.assert_close(torch.stack(actual, 1), torch.tensor(expected).float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("axis", [-1, -2, -3, -4])
@pytest.mark.parametrize("shape", [(3, 5, 6, 7), (1, 5, 1, 1), (4, 3, 300, 150), (8, 40, 3, 3)])
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[..., ::2],
        lambda x: x.double().requires_grad_(),
    ],
)
def test_channel_statistics(axis, shape, layout):
    batches = [layout(torch.randn(shape) + shift) for shift in (0, 2)]
    by_channel = torch.cat([b.detach().movedim(axis, 0).flatten(1) for b in batches], 1)
    assert_channels(site_after(*batches, axis=axis), by_channel.double())


def test_changing_or_absent_channels_are_pooled():
    batches = [torch.randn(2, length) for length in (3, 4, 3)]
    everything = torch.cat([batch.flatten() for batch in batches])
    for axis in (-1, None, -3):
        assert_channels(site_after(*batches, axis=axis), [everything])


@pytest.mark.parametrize(
    "observer", [MinMaxObserver, HistogramObserver, ao.MinMaxObserver, ao.HistogramObserver]
)
def test_only_finite_values_count(observer):
    x = torch.randn(40, 3)
    x[0, 0], x[1, 1], x[2, 1] = math.nan, math.inf, -math.inf
    site = site_after(torch.full((2, 3), math.nan), torch.empty(0, 3), observer=observer, axis=-1)
    assert not site.has_data
    site(x)
    assert_channels(site, [column[column.isfinite()] for column in x.T])
    assert site.qparams() == site_after(x[x.isfinite()], observer=observer).qparams()


def test_a_mask_of_the_least_float_leaves_statistics_finite():
    site = site_after(torch.tensor([[torch.finfo().min, 0.0], [torch.finfo().min, 1.0]]), axis=-1)
    assert site.channels.mean.tolist() == [torch.finfo().min, 0.5]
    assert site.channels.mean_square.isfinite().all()
    assert site.qparams() == ActivationQParams(pytest.approx(torch.finfo().max / 255), 255)


@pytest.mark.parametrize("observer", [HistogramObserver, PercentileObserver.with_args(percentile=99.9)])
@pytest.mark.parametrize("outlier", [0, 500])
def test_sampling_a_large_tensor_gives_nearly_the_range_of_counting_it_all(observer, outlier):
    # 40 channels, so that a careless stride would see only a few of them.
    x = (torch.randn(8, 40, 50, 50) * torch.linspace(0.1, 2, 40)[:, None, None]).relu()
    x[3, 7, 11, 13] = outlier
    exact = observer()
    exact(x)
    for batch in (x, x.contiguous(memory_format=torch.channels_last)):
        scale = site_after(batch, observer=observer).qparams().scale
        assert scale == pytest.approx(float(exact.calculate_qparams()[0]), rel=0.12)


def test_signed_grids_become_uint8():
    signed = MinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, reduce_range=True
    )
    assert site_after(torch.tensor([63.5]), observer=signed).qparams() == ActivationQParams(1.0, 128, 64, 191)


def test_only_a_fixed_observer_has_a_range_without_data():
    for kind in (FixedQParamsObserver, ao.FixedQParamsObserver):
        site = site_after(observer=kind.with_args(scale=0.5, zero_point=3))
        assert site.has_range and not site.has_data
        assert site.qparams() == ActivationQParams(0.5, 3)
    assert not site_after().has_range
    with pytest.raises(FxQuantError, match=r"conv:in.*no data"):
        site_after().qparams()


def test_a_subclass_keeps_its_own_forward_and_its_answer_is_checked():
    class Halving(MinMaxObserver):
        def forward(self, x):
            return super().forward(x / 2)

    class Broken(MinMaxObserver):
        def calculate_qparams(self):
            return torch.tensor([0.0]), torch.tensor([0])

    assert site_after(torch.tensor([510.0]), observer=Halving).qparams().scale == 1
    with pytest.raises(ConfigError, match=r"Broken at 'conv:in'.*positive scale"):
        site_after(torch.ones(1), observer=Broken).qparams()


def test_copies_are_independent_and_casts_lose_no_counts():
    x = torch.randn(2, 4, 70, 70)
    site, fresh = site_after(x), site_after()
    fresh.load_state_dict(site.state_dict())
    for other in (fresh, copy.deepcopy(site), pickle.loads(pickle.dumps(site))):
        other(x * 3)
        torch.testing.assert_close(other.state_dict(), site_after(x, x * 3).state_dict(), rtol=0, atol=0)
    assert site.half().channels.count.tolist() == [9800] * 4


@pytest.mark.parametrize("lengths", [[1] * 40, [5] * 40, [5] * 7 + [3] * 20 + [5] * 13])
def test_looking_at_the_statistics_midway_does_not_change_them(lengths):
    batches = [torch.randn(3, length, 900) * 10 ** (index % 7) for index, length in enumerate(lengths)]
    watched = site_after(axis=-2)
    for batch in batches:
        watched(batch)
        watched.state_dict()
    torch.testing.assert_close(
        watched.state_dict(), site_after(*batches, axis=-2).state_dict(), rtol=0, atol=0
    )
