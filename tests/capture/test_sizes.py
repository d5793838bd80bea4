"""Exported graphs take the sizes that the model takes, or say why not. They never give a wrong result."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxquant
from fxquant.core.errors import CaptureError, ConfigError, InputError
from tests.support.checks import assert_matches, converted_on
from tests.support.nets import conv, image, net

SIZES = [(b, 4, h, w) for b, h, w in itertools.product((0, 1, 2, 3), (1, 5, 8), (1, 8, 9))]

FREE = {
    "flatten": lambda y: y.reshape(len(y), -1),
    "tokens": lambda y: y.flatten(2).transpose(1, 2).contiguous().view(y.size(0), -1, 4).mean(1),
    "divide_by_size": lambda y: y / y.shape[2] + y.shape[0],
    "pad_to_multiple": lambda y: F.pad(y, (0, -y.shape[3] % 4, 0, max(6 - y.shape[2], 0))),
    "broadcast": lambda y: y * y.mean((2, 3), keepdim=True) + y[:1],
    "crop": lambda y: (z := y[:, :, :5]) * z.shape[2],
    "resize": lambda y: F.interpolate(y, scale_factor=1.5),
}
BRANCHING = {
    "batch_is_one": lambda y: y * 2 if y.shape[0] == 1 else y,
    "batch_above_one": lambda y: y - y.mean(0) if len(y) > 1 else y,
    "clamps_one": lambda y: y.clamp(max=1e3) if y.shape[0] == 1 else y,
    "empty": lambda y: y.sum(0) if y.shape[0] == 0 else y,
    "divisible": lambda y: y if y.shape[2] % 4 == 0 else -y,
    "taller": lambda y: y if y.shape[2] >= y.shape[3] else y.transpose(2, 3),
    "after_pool": lambda y: -z if (z := F.max_pool2d(y, 2, ceil_mode=True)).shape[2] == 1 else z,
    "after_view": lambda y: -z if (z := y.flatten(2).transpose(1, 2).reshape(-1, 4)).shape[0] > 20 else z,
    "squeeze": lambda y: (z := y.squeeze()) * z.dim(),
    "squeeze_batch": lambda y: (z := y.squeeze(0)) * z.dim(),
    "loop": lambda y: sum(row * index for index, row in enumerate(y)),
    "chunks": lambda y: sum(part.sum() * index for index, part in enumerate(y.chunk(4, 2))),
    "splits": lambda y: y * len(y.split(3, 3)),
    "as_int": lambda y: y * int(y.shape[3]),
    "root": lambda y: y * int((y.shape[2] * y.shape[3]) ** 0.5),
    "lookup": lambda y: y * {8: 2.0}.get(int(y.shape[2]), 3.0),
}
ON_BATCH = ("batch_is_one", "batch_above_one", "clamps_one", "squeeze", "squeeze_batch")


def outcomes(tail, batch, frontend="export"):
    """For each size that the float model takes, whether the captured one takes it too. If so, it must agree."""
    model = net(lambda m, x: tail(m.a(x)), a=conv())
    prepared = fxquant.prepare_fx(model, None, (torch.randn(batch, 4, 8, 8),), frontend=frontend)
    taken = {}
    for size in SIZES:
        x = torch.randn(size) * (1e4 if size[2] == 5 else 1)
        try:
            expected = model(x)
        except (RuntimeError, IndexError):
            continue
        try:
            torch.testing.assert_close(
                prepared(x), expected, rtol=1e-4, atol=1e-2 if size[2] == 5 else 1e-4, equal_nan=True
            )
            taken[size] = True
        except InputError:
            taken[size] = False
    assert taken[batch, 4, 8, 8]
    return taken


@pytest.mark.parametrize("name", FREE)
def test_sizes_stay_free(name):
    assert [size for size, taken in outcomes(FREE[name], 1).items() if size[0] and not taken] == []


@pytest.mark.parametrize(
    ("name", "batch"), [*((name, 2) for name in BRANCHING), *((name, 1) for name in ON_BATCH)]
)
def test_a_call_that_would_take_another_branch_is_refused(name, batch):
    assert not all(outcomes(BRANCHING[name], batch).values())


@pytest.mark.parametrize("name", ["batch_is_one", "empty", "divisible", "taller", "after_pool", "after_view"])
def test_symbolic_tracing_checks_its_branches_too(name):
    assert not all(outcomes(BRANCHING[name], 2, "symbolic").values())


def test_a_branch_on_a_size_that_comes_from_the_data_is_refused():
    model = net(lambda m, x: m.a(y) if (y := x[x[:, 0] > 0]).shape[0] > 0 else y, a=nn.Linear(4, 4))
    with pytest.raises(CaptureError, match=r"test_sizes\.py.*values in a tensor"):
        fxquant.prepare_fx(model, None, (torch.randn(64, 4),))


def test_timm_same_padding_stays_in_one_region_at_any_size():
    layers = pytest.importorskip("timm.layers")
    parts = [layers.Conv2dSame(4, 4, 3, 2), conv(), layers.Conv2dSame(4, 4, 4, 2), conv(), conv()]
    model = nn.Sequential(*parts).eval()
    quantized = converted_on(model, (image(height=16, width=16, batch=8),))
    assert quantized.code.count("self.region") == 1
    assert_matches(model, quantized, (image(height=13, width=10, batch=1),))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_captured_on_one_sample_takes_any_batch_and_length(batch_first):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval() if batch_first else seq_first()

    def inputs(batch, length):
        return tuple(
            torch.randn((batch, n, 16) if batch_first else (n, batch, 16)) for n in (length, length + 2)
        )

    prepared = fxquant.prepare_fx(model, None, inputs(1, 5))
    calls = [inputs(*size) for size in ((1, 1), (3, 1), (1, 12), (2, 2))]
    for x in calls:
        torch.testing.assert_close(prepared(*x), model(*x))
    quantized = fxquant.convert_fx(prepared)
    assert fxquant.summary(quantized).int8_share == 1
    for x in calls:
        assert_matches(model, quantized, x)


def seq_first():
    return nn.TransformerDecoderLayer(16, 2, 32, norm_first=True, activation="gelu").eval()


def test_another_rank_or_dtype_is_refused():
    model = net(lambda m, x: m.fc(x if x.dim() == 2 else x[:, 0]), fc=nn.Linear(4, 4))
    quantized = converted_on(model, (torch.randn(3, 4),))
    for x in (torch.randn(3, 2, 4), torch.ones(3, 4, dtype=torch.int64)):
        with pytest.raises(InputError, match=r"Argument x: .*2-d torch\.float32"):
            quantized(x)


@pytest.mark.parametrize("form", [lambda spec: {"x": spec}, lambda spec: (spec,)])
def test_dynamic_shapes_is_honoured(form):
    model = net(lambda m, x: m.a(x), a=conv())
    shapes = form({0: Dim("batch", min=1, max=4), 2: 2 * Dim("half", min=2, max=9)})
    quantized = converted_on(model, (image(),), dynamic_shapes=shapes)
    assert_matches(model, quantized, (image(batch=1, height=10),))
    for wrong in (image(batch=5), image(height=9), image(height=20), image(width=9)):
        with pytest.raises(InputError, match=r"x\.shape"):
            quantized(wrong)


def test_dynamic_shapes_that_cannot_hold_are_refused():
    model, inputs = net(lambda m, x: m.a(x), a=conv()), (image(),)
    with pytest.raises(CaptureError, match="dynamic_shapes"):
        fxquant.prepare_fx(model, None, inputs, dynamic_shapes={"x": {1: Dim("channels")}})
    with pytest.raises(ConfigError, match=r"arguments \(x\)"):
        fxquant.prepare_fx(model, None, inputs, dynamic_shapes={"image": {0: Dim.AUTO}})
    with pytest.raises(ConfigError, match="export"):
        fxquant.prepare_fx(model, None, inputs, frontend="fx", dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_a_size_that_comes_from_the_data_stays_free(frontend):
    model = net(lambda m, x: m.b(m.a(x)[x[:, 0] > 0]), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    x = torch.randn(64, 4)
    assert_matches(model, converted_on(model, (x,), frontend=frontend), (x[:9],))


def test_swin_is_traced_through_its_branches_on_sizes():
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    model = swin.SwinTransformer([4, 4], 16, [2], [2], [7, 7], block=swin.SwinTransformerBlockV2).eval()
    prepared, x = fxquant.prepare_fx(model, None, (image(3, 32, 32, 1),)), image(3, 40, 60)
    torch.testing.assert_close(prepared(x), model(x))
    assert fxquant.summary(fxquant.convert_fx(prepared)).int8_share == 1
    with pytest.raises(InputError, match=r"another path .* swin_transformer\.py"):
        prepared(image(3, 16, 16))


@pytest.mark.parametrize("frontend", ["auto", "export"])
def test_a_recurrent_layer_leaves_the_length_free(frontend):
    def forward(m, x):
        return m.fc(m.lstm(x.data)[0]).reshape(len(x), -1)

    model = net(forward, lstm=nn.LSTM(4, 4, batch_first=True), fc=nn.Linear(4, 2))
    prepared = fxquant.prepare_fx(model, None, (torch.randn(2, 5, 4),), frontend=frontend)
    assert_matches(model, prepared, (torch.randn(3, 8, 4),), 90)
