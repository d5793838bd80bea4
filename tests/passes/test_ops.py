"""Each op between two layers: it runs in a kernel, agrees with the reference graph, and takes a new size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import assert_matches, prepared_on, sqnr
from tests.support.nets import conv, image, net, norm

MIDDLES = {
    "max_pool": nn.MaxPool2d(3, 2, 1, dilation=1, ceil_mode=True),
    "max_pool_dilated": lambda y: F.max_pool2d(y, kernel_size=2, dilation=2),
    "max_pool_unused_indices": lambda y: F.max_pool2d(y, 2, return_indices=True)[0],
    "max_pool1d": lambda y: F.max_pool1d(y.flatten(2), 2).reshape(y.size(0), 4, -1, 2),
    "avg_pool": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool": nn.AdaptiveAvgPool2d((3, None)),
    "mean": lambda y: y.mean((2, 3), keepdim=True),
    "upsample": nn.Upsample(scale_factor=2),
    "upsample_to_size": lambda y: F.interpolate(F.max_pool2d(y, 2), size=y.shape[2:]),
    "pad": nn.ConstantPad2d((1, 0, 2, 1), 0.5),
    "pad_reflect": nn.ReflectionPad2d(2),
    "crop": lambda y: F.pad(y, (-1, 2, 0, -2)),
    "add": lambda y: y + F.max_pool2d(y, 3, 1, 1),
    "sub": lambda y: y - F.max_pool2d(y, 3, 1, 1),
    "gate": lambda y: y * y.mean((2, 3), True).sigmoid(),
    "scalars": lambda y: 2 * y - 0.5,
    "cat": lambda y: torch.cat([y, y.tanh()], dim=-1),
    "batch_norm": nn.Sequential(nn.ReLU(), norm(4)),
    "chunk": lambda y: torch.cat((y.chunk(2, 1)[1], y.chunk(2, 1)[0]), 1),
    "split": lambda y: torch.cat((y.split([1, 3], 1)[1], y[:, :1]), 1),
    "slice": lambda y: y[..., 1::2],
    "shuffle": lambda y: y.view(y.size(0), 2, 2, y.size(2), -1).transpose(1, 2).contiguous().view(y.shape),
    "layer_norm": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2),
    "dropout": nn.Dropout(0.5),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_op_between_layers(name, backend):
    model = net(lambda m, x: m.b(m.middle(m.a(x))), a=conv(), middle=MIDDLES[name], b=conv())
    x, other = image(batch=16), image(height=10, width=6, batch=3) * 0.8
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,)))
    quantized = fxquant.lower_fx(reference, backend=backend)
    assert [row.name for row in fxquant.summary(quantized).rows if row.kernel == "torch"] == []
    assert sqnr(reference(x), quantized(x)) > 50
    assert_matches(model, quantized, (x,), 28)
    assert_matches(model, quantized, (other,), 20)


def test_used_pool_indices_are_those_of_the_unrounded_values():
    def forward(m, x):
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        return m.a(y), m.b(x), indices

    model, x = net(forward, a=conv(), b=conv()), image() * 1e-3
    x[0, 0, 0, 0] = 50  # on this range every other value rounds to zero
    quantized = fxquant.convert_fx(prepared_on(model, (x,)))
    assert torch.equal(quantized(x)[2], model(x)[2])


def test_output_size_may_come_from_another_tensor(backend):
    up = nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1)
    model = net(lambda m, x: m.up(m.down(x), output_size=x.size()), down=conv(stride=2), up=up)
    quantized = fxquant.convert_fx(prepared_on(model, (image(batch=8),)), backend=backend)
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (image(height=7, width=10),))


def test_an_operand_with_a_far_wider_range_than_the_sum_stays_float():
    def forward(m, x):
        y = m.a(x)
        return m.b(F.avg_pool2d(y, 1) + m.c(x))

    model, inputs = net(forward, a=conv(), b=conv(), c=conv()), (image(),)
    model.a.bias.data += 200
    model.c.bias.data -= 200
    assert_matches(model, fxquant.convert_fx(prepared_on(model, inputs)), inputs, 28)


def test_a_size_may_come_from_a_tensor_that_is_written_in_place():
    def forward(m, x):
        y = m.a(x)
        y[:, :2].mul_(-2)
        return m.up(m.down(y), output_size=y.size())

    model = net(forward, a=conv(), down=conv(stride=2), up=nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1))
    quantized = fxquant.convert_fx(prepared_on(model, (image(batch=8),)))
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (image(height=7, width=10),))
