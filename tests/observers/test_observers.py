"""The observer classes, against torch.ao's and against brute force."""

import math
import pickle

import pytest
import torch
from torch.ao import quantization as ao

from fxquant import observers
from fxquant.core.errors import ConfigError, FxQuantWarning
from fxquant.observers import HistogramObserver, MinMaxObserver, PercentileObserver, presets

pytestmark = pytest.mark.filterwarnings("ignore:Please use quant_min")

PER_TENSOR = [MinMaxObserver, observers.MovingAverageMinMaxObserver, HistogramObserver, PercentileObserver]
PER_CHANNEL = [observers.PerChannelMinMaxObserver, observers.MovingAveragePerChannelMinMaxObserver]
GRIDS = [
    {},
    {"dtype": torch.qint8},
    {"dtype": torch.qint8, "reduce_range": True},
    {"dtype": torch.qint8, "quant_min": -127, "quant_max": 127, "eps": 0.05},
    {"dtype": torch.int8, "quant_min": -127, "quant_max": 127, "reduce_range": True},
    {"quant_min": 0, "quant_max": 127},
    {"dtype": torch.uint8, "quant_min": 0, "quant_max": 255},
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def fed(observer, *batches):
    for batch in batches:
        assert observer(batch) is batch
    return observer


def squared_error(x, scale, zero_point, qmin=0, qmax=255):
    x, scale = x.double(), float(scale)
    rounded = (((x / scale).round() + zero_point).clamp(qmin, qmax) - zero_point) * scale
    return float((rounded - x).square().sum())


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("MinMaxObserver", {}),
        ("MinMaxObserver", {"qscheme": torch.per_tensor_symmetric}),
        ("MovingAverageMinMaxObserver", {"averaging_constant": 0.3}),
        ("PerChannelMinMaxObserver", {"ch_axis": 1}),
        ("PerChannelMinMaxObserver", {"qscheme": torch.per_channel_symmetric}),
        ("MovingAveragePerChannelMinMaxObserver", {"ch_axis": 2}),
    ],
)
def test_numerics_equal_torch_ao(name, arguments, grid):
    for offset in (0, 20, -20):
        batches = [torch.randn(3, 4, 5) * (i + 1) + offset for i in range(3)]
        ours, theirs = (fed(getattr(m, name)(**arguments, **grid), *batches) for m in (observers, ao))
        assert (ours.quant_min, ours.quant_max) == (theirs.quant_min, theirs.quant_max)
        assert ours.state_dict().keys() == theirs.state_dict().keys()
        for actual, expected in zip(ours.calculate_qparams(), theirs.calculate_qparams(), strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", [name for name in observers.__all__ if name in vars(presets) and name.islower()]
)
def test_presets_mean_what_torch_ao_presets_mean(name):
    ours, theirs = getattr(observers, name)(), getattr(ao.observer, name)()
    assert type(ours).__name__ == type(theirs).__name__
    for setting in ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic", "eps", "scale", "zero_point"):
        assert getattr(ours, setting, None) == getattr(theirs, setting, None), setting
    if "float_qparams" in name:
        weight = torch.randn(5, 9) + 3
        torch.testing.assert_close(*(fed(each, weight).calculate_qparams() for each in (ours, theirs)))


@pytest.mark.parametrize("kind", PER_TENSOR + PER_CHANNEL)
def test_nan_infinity_and_empty_tensors_are_ignored(kind):
    clean = torch.randn(4, 50)
    junk = torch.tensor([math.nan, math.inf, -math.inf]).expand(4, 3)
    dirty = fed(kind(), junk, torch.empty(4, 0), torch.cat([clean, junk], 1), junk)
    torch.testing.assert_close(dirty.calculate_qparams(), fed(kind(), clean).calculate_qparams())


@pytest.mark.parametrize("kind", PER_TENSOR + PER_CHANNEL)
@pytest.mark.parametrize("value", [0.0, 0.7, -3.0, 1e-9, 1e-42, torch.finfo().min, torch.finfo().max])
def test_a_constant_is_represented(kind, value):
    x = torch.full((1, 9), value)
    scale, zero_point = fed(kind(eps=1e-30), x, x).calculate_qparams()
    assert 0 < scale < math.inf
    assert math.sqrt(squared_error(x, scale, zero_point) / 9) <= abs(value) * 1e-6 + 1e-30


@pytest.mark.parametrize("kind", PER_TENSOR + PER_CHANNEL)
def test_the_widest_range_does_not_overflow(kind):
    x = torch.tensor([[torch.finfo().min, 0, 1, torch.finfo().max]])
    scale, zero_point = fed(kind(), x, x).calculate_qparams()
    assert float(scale) == pytest.approx(2 * torch.finfo().max / 255, rel=0.01)
    assert int(zero_point) in (127, 128)


@pytest.mark.parametrize("kind", PER_TENSOR + PER_CHANNEL)
def test_reset_forgets_and_no_data_warns(kind):
    x = torch.randn(3, 20)
    observer = fed(kind(), x * 100)
    observer.reset_min_max_vals()
    with pytest.warns(FxQuantWarning, match="no data"):
        observer.calculate_qparams()
    torch.testing.assert_close(fed(observer, x).calculate_qparams(), fed(kind(), x).calculate_qparams())


@pytest.mark.parametrize("kind", PER_TENSOR + PER_CHANNEL)
def test_state_gathered_under_inference_mode_can_be_continued_and_reloaded(kind):
    x, y = torch.randn(2, 3, 20)
    with torch.inference_mode():
        observer = fed(kind(), x)
    observer.load_state_dict(fed(kind(), x).state_dict())
    fresh = kind()
    fresh.load_state_dict(fed(observer, y).state_dict())
    torch.testing.assert_close(fresh.calculate_qparams(), fed(kind(), x, y).calculate_qparams())


DISTRIBUTIONS = {
    "normal": lambda: torch.randn(40_000),
    "relu": lambda: torch.randn(40_000).relu(),
    "relu6": lambda: (4 * torch.randn(40_000)).clamp(0, 6),
    "heavy": lambda: torch.randn(40_000) * torch.randn(40_000),
    "outlier": lambda: torch.cat([torch.randn(40_000), torch.tensor([200.0])]),
    "negative": lambda: -torch.randn(40_000).exp(),
}


@pytest.mark.parametrize("qmax", [15, 255])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_histogram_range_is_as_good_as_brute_force(name, qmax):
    x = DISTRIBUTIONS[name]()
    shares = [0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95, 1]
    candidates = [torch.stack([x.min() * a, x.max() * b]) for a in shares for b in shares]
    grids = [fed(MinMaxObserver(quant_min=0, quant_max=qmax), c).calculate_qparams() for c in candidates]
    chosen = fed(HistogramObserver(quant_min=0, quant_max=qmax), *x.split(9000)).calculate_qparams()
    best = min(squared_error(x, *grid, qmax=qmax) for grid in grids)
    assert squared_error(x, *chosen, qmax=qmax) < 1.08 * best


def test_symmetric_histogram_range_matches_the_known_optimum():
    # For a unit normal and 15 levels, the least-error limit is close to 2.47.
    observer = HistogramObserver(
        dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, quant_min=-7, quant_max=7
    )
    scale, zero_point = fed(observer, torch.randn(200_000)).calculate_qparams()
    assert (7 * float(scale), int(zero_point)) == (pytest.approx(2.47, rel=0.06), 0)


def test_pixels_stay_exact():
    pixels = torch.randint(256, (100_000,)) / 255
    assert squared_error(pixels, *fed(HistogramObserver(), pixels).calculate_qparams()) < 1e-8


@pytest.mark.parametrize("percentile", [90, 99, 99.9, 100])
def test_percentile_matches_quantile_despite_a_huge_outlier(percentile):
    x = torch.cat([torch.randn(100_000), torch.tensor([1e6])])
    expected = x.quantile(torch.tensor([1 - percentile / 100, percentile / 100]))
    actual = torch.stack(fed(PercentileObserver(percentile), *x.split(7000)).choose_range())
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_histogram_does_not_depend_on_order_or_batching():
    batches = [torch.randn(500) * scale for scale in (1e-20, 1e-9, 0, 1, 300)]
    forward = fed(HistogramObserver(), *batches).state_dict()
    for other in (batches[::-1], [torch.cat(batches)]):
        torch.testing.assert_close(fed(HistogramObserver(), *other).state_dict(), forward, rtol=0, atol=0)


def test_histogram_attribute_has_equal_bins():
    x = torch.randn(50_000)
    torch.testing.assert_close(
        fed(HistogramObserver(bins=2048), x).histogram.view(16, -1).sum(1), x.histc(16), rtol=0.01, atol=15
    )


def test_factories_chain_pickle_and_compare():
    factory = MinMaxObserver.with_args(quant_min=0, quant_max=15).with_args(quant_max=63)
    assert pickle.loads(pickle.dumps(factory)) == factory
    assert repr(factory) == "MinMaxObserver.with_args(quant_min=0, quant_max=63)"
    limits = iter([3, 7])
    counting = factory.with_callable_args(quant_max=lambda: next(limits))
    made = [counting(), counting(quant_max=9), counting.with_args(quant_max=11)(), counting()]
    assert [observer.quant_max for observer in made] == [3, 9, 11, 7]


@pytest.mark.parametrize(
    "build",
    [
        lambda: MinMaxObserver(qscheme=torch.per_channel_affine),
        lambda: MinMaxObserver(dtype=torch.float32),
        lambda: MinMaxObserver(quant_min=5, quant_max=9),
        lambda: MinMaxObserver(quant_min=0, quant_max=1000),
        lambda: MinMaxObserver(eps=0),
        lambda: PercentileObserver(0.999),
        lambda: HistogramObserver(bins=0),
        lambda: observers.MovingAverageMinMaxObserver(2),
        lambda: observers.FixedQParamsObserver(0, 0),
        lambda: observers.FixedQParamsObserver(1, 300),
        lambda: fed(observers.PerChannelMinMaxObserver(), torch.ones(2, 3), torch.ones(3, 3)),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ConfigError):
        build()
