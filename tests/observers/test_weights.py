import math

import pytest
import torch
from torch.ao import quantization as ao

from fxquant import observers
from fxquant.core.errors import ConfigError
from fxquant.observers.presets import int8_weight_observer
from fxquant.observers.weights import weight_qparams


@pytest.fixture
def rows():
    torch.manual_seed(0)
    return (torch.randn(6, 70) + 1) * torch.logspace(-3, 1, 6)[:, None]


def rounded(factory, rows):
    qparams = weight_qparams(factory, rows)
    return qparams.dequantize(qparams.quantize(rows))


def test_the_default_uses_all_of_127_in_every_row(rows):
    rows[0] *= 1e-6
    rows[1] = 0
    assert weight_qparams(int8_weight_observer, rows).quantize(rows).abs().amax(1).tolist() == [
        127,
        0,
        *[127] * 4,
    ]


@pytest.mark.parametrize("source", [observers, ao.observer])
@pytest.mark.parametrize(
    "name",
    [
        "default_weight_observer",
        "default_per_channel_weight_observer",
        "MinMaxObserver",
        "PerChannelMinMaxObserver",
    ],
)
def test_rounding_equals_torch_fake_quantization(source, name, rows):
    peer = getattr(ao.observer, name)()
    peer(rows)
    scale, zero_point = (value.expand(6).contiguous() for value in peer.calculate_qparams())
    expected = torch.fake_quantize_per_channel_affine(
        rows, scale, zero_point.int(), 0, peer.quant_min, peer.quant_max
    )
    # The greatest weight of a symmetric row lies on a tie, which torch may break the other way.
    off_tie = ((rows / scale[:, None]).abs() - 127.5).abs() > 1e-3
    torch.testing.assert_close(rounded(getattr(source, name), rows)[off_tie], expected[off_tie])


@pytest.mark.parametrize("name", ["default_float_qparams_observer", "default_float_qparams_observer_4bit"])
def test_fractional_zero_points_keep_both_ends_exact(name, rows):
    torch.testing.assert_close(rounded(getattr(observers, name), rows).aminmax(dim=1), rows.aminmax(dim=1))


@pytest.mark.parametrize("size", [16, 35, 1000])
def test_each_group_has_its_own_grid(size, rows):
    result = rounded(observers.GroupedMinMaxObserver.with_args(group_size=size), rows)
    for original, group in zip(rows.split(size, 1), result.split(size, 1), strict=True):
        step = (original.amax(1).clamp(min=0) - original.amin(1).clamp(max=0)) / 15
        assert ((original - group).abs().amax(1) <= 0.5001 * step).all()
        assert all(len(row.unique()) <= 16 for row in group)


def test_a_user_observer_needs_only_a_dtype(rows):
    class PowerOfTwo(observers.ObserverBase):
        def __init__(self):
            super().__init__(torch.qint8)

        def forward(self, x):
            return x

        def calculate_qparams(self):
            return torch.tensor(0.25), torch.tensor(0)

    torch.testing.assert_close(rounded(PowerOfTwo, rows), (rows * 4).round().clamp(-128, 127) / 4)


def test_axis_one_means_output_channels_only_when_transposed(rows):
    factory = int8_weight_observer.with_args(ch_axis=1)
    torch.testing.assert_close(weight_qparams(factory, rows, transposed=True).scale, rows.abs().amax(1) / 127)
    with pytest.raises(ConfigError, match="ch_axis=0"):
        weight_qparams(factory, rows)


def test_what_no_byte_can_hold_is_refused(rows):
    with pytest.raises(ConfigError, match="8 bits"):
        weight_qparams(observers.MinMaxObserver.with_args(dtype=torch.int16), rows)
    rows[2, 3] = math.nan
    with pytest.raises(ConfigError, match="NaN"):
        weight_qparams(int8_weight_observer, rows)
