import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fxquant.core.errors import ConfigError, InputError
from fxquant.nn import reference
from fxquant.nn.same import SameConv1d, SameConv2d

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*weight_norm. is deprecated")

LAYERS = [
    lambda: nn.Linear(4, 6),
    lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3, bias=False),
    lambda: nn.Conv2d(4, 6, (3, 5), 2, (1, 2), groups=2, padding_mode="reflect"),
    lambda: nn.Conv2d(4, 6, (4, 1), padding="same", padding_mode="circular"),
    lambda: nn.Conv2d(4, 8, 3, padding="valid", groups=4, padding_mode="replicate"),
    lambda: nn.Conv3d(4, 6, 2, padding=(0, 1, 2)),
    lambda: SameConv1d(4, 6, 4, 3, "same_minimal", padding_mode="reflect"),
    lambda: SameConv2d(4, 6, 4, 2),
    lambda: nn.ConvTranspose1d(4, 6, 3, 2, dilation=2),
    lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, (1, 2), groups=2),
    lambda: nn.ConvTranspose3d(4, 4, 2, 2, groups=4),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def from_float(layer, *args, **kwargs):
    return getattr(reference, type(layer).__name__.removeprefix("Same")).from_float(layer, *args, **kwargs)


def input_for(layer):
    return torch.randn(2, 4, *(7, 8, 9)[: layer.weight.dim() - 2])


def with_weight(layer, weight):
    layer = copy.deepcopy(layer)
    layer.weight.data = weight
    return layer


def rounded_by_output_channel(layer):
    weight = layer.weight.detach().clone()
    if getattr(layer, "transposed", False):
        channels = [column for group in weight.chunk(layer.groups) for column in group.unbind(1)]
    else:
        channels = weight.unbind(0)
    for channel in channels:
        scale = channel.abs().max() / 127
        channel.div_(scale).round_().mul_(scale)
    return weight


@pytest.mark.parametrize("build", LAYERS)
def test_it_is_the_float_layer_with_a_rounded_weight(build):
    layer = build()
    before, random_state = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    quantized = from_float(layer)
    assert torch.equal(random_state, torch.get_rng_state())
    x = input_for(layer)
    expected = with_weight(layer, rounded_by_output_channel(layer))(x)
    for each in (quantized, copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))):
        torch.testing.assert_close(each(x), expected)
    assert (quantized.int_weight().dtype, quantized.int_weight().shape) == (torch.int8, layer.weight.shape)
    assert torch.equal(quantized.weight, layer.weight)
    quantized.weight.data.zero_()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("build", LAYERS)
def test_a_gain_is_divided_out_of_the_weight(build):
    layer, gain = build(), torch.tensor([0.25, 1, 8, 64])
    x = input_for(layer)
    quantized = from_float(layer, input_gain=gain)
    integers = with_weight(layer, quantized.int_weight().float())
    integers.bias = None
    spatial = [1] * (x.dim() - 2)
    expected = integers(x * gain.view(-1, *spatial)) * quantized.weight_qparams.scale.view(-1, *spatial)
    bias = 0 if layer.bias is None else layer.bias.view(-1, *spatial)
    torch.testing.assert_close(quantized(x), expected + bias, rtol=1e-4, atol=1e-4)

    plain = from_float(layer)
    without_gain = copy.deepcopy(plain.state_dict())
    plain.load_state_dict(quantized.state_dict())
    assert torch.equal(plain(x), quantized(x))
    plain.load_state_dict(without_gain)
    assert torch.equal(plain(x), from_float(layer)(x))


def test_output_size():
    layer = nn.ConvTranspose2d(4, 6, 3, stride=(2, 3), padding=1)
    quantized, x = from_float(layer), input_for(layer)
    expected = with_weight(layer, rounded_by_output_channel(layer))
    for size in ([13, 22], [14, 24], torch.Size([2, 6, 14, 23])):
        torch.testing.assert_close(quantized(x, output_size=size), expected(x, output_size=size))
    for size in ([15, 22], [13]):
        with pytest.raises(InputError, match="output_size"):
            quantized(x, size)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8])
def test_torch_ao_dicts(dtype):
    low, high = (-128, 127) if dtype == torch.qint8 else (0, 255)
    for layer, axis in ((nn.Conv2d(4, 3, 3), 0), (nn.ConvTranspose2d(4, 6, 3, groups=2), 1)):
        scale, zero_point = torch.tensor([0.001, 0.01, 0.1]), torch.tensor([0, 9, 120], dtype=torch.int32)
        given = {
            "qscheme": torch.per_channel_affine,
            "dtype": dtype,
            "scale": scale,
            "zero_point": zero_point,
        }
        expected = torch.fake_quantize_per_channel_affine(layer.weight, scale, zero_point, axis, low, high)
        torch.testing.assert_close(from_float(layer, given | {"axis": axis}).dequantized_weight(), expected)
        given = {"qscheme": torch.per_tensor_affine, "dtype": dtype, "scale": 0.002, "zero_point": 100}
        expected = torch.fake_quantize_per_tensor_affine(layer.weight, 0.002, 100, low, high)
        torch.testing.assert_close(from_float(layer, given).dequantized_weight(), expected)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_are_read_fresh_and_left_alone(wrap):
    layer = wrap(nn.ConvTranspose1d(4, 6, 3))
    for parameter in layer.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 1)
    before = copy.deepcopy(layer.state_dict())
    quantized = reference.ConvTranspose1d.from_float(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    layer.eval()(input_for(layer))
    torch.testing.assert_close(quantized.weight, layer.weight)


def test_refusals():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = nn.Linear(4, 4)
    for call in (
        lambda: reference.Linear.from_float(Doubling(4, 4)),
        lambda: reference.Conv2d.from_float(layer),
        lambda: from_float(layer, {"scale": torch.ones(4), "axis": 1}),
        lambda: from_float(layer, {"scale": torch.ones(3)}),
        lambda: from_float(layer, {"scale": 0.0}),
        lambda: from_float(layer, input_gain=torch.zeros(4)),
    ):
        with pytest.raises(ConfigError):
            call()
