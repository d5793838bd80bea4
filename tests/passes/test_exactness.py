"""Rewrites must keep the float model's meaning, also away from the example."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.core.errors import InputError
from tests.support.checks import assert_matches, converted_on, prepared_on, rows_of, sqnr
from tests.support.nets import conv, image, net, norm


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_a_quotient_of_exact_values_stays_exact(frontend, backend):
    def forward(m, x, positions):
        rows = positions.type_as(y := m.a(x)) / 41
        return y, rows.long(), (positions / 47).floor().long(), m.b(rows)

    model = net(forward, a=nn.Linear(4, 4), b=nn.Linear(1000, 4))
    inputs = (torch.randn(4, 4), torch.arange(4000.0).view(4, -1))
    assert_matches(model, converted_on(model, inputs, backend=backend, frontend=frontend), inputs)


@pytest.mark.parametrize("is_added", [False, True])
def test_spelled_out_attention_gives_nan_where_a_row_hides_every_key(is_added, backend):
    def forward(m, x, hidden):
        scores = m.a(x) @ m.b(x).transpose(1, 2) / 3
        scores = scores + hidden if is_added else scores.masked_fill(hidden, -math.inf)
        return m.c(scores.softmax(-1) @ x)

    def mask(hidden):
        return torch.where(hidden, -math.inf, 0.0) if is_added else hidden

    model, x = net(forward, **{name: nn.Linear(8, 8) for name in "abc"}), torch.randn(3, 6, 8)
    hidden = torch.ones(3, 6, 6, dtype=torch.bool).triu(1)
    quantized = converted_on(model, (x, mask(hidden)), backend=backend)
    assert "attention" in {row.op for row in rows_of(quantized).values()}
    assert_matches(model, quantized, (x, mask(hidden)), 30)
    hidden[1, 2] = True
    expected, actual = model(x, mask(hidden)), quantized(x, mask(hidden))
    assert expected.isnan().any() and torch.equal(actual.isnan(), expected.isnan())
    assert sqnr(expected.nan_to_num(), actual.nan_to_num()) > 30


def test_a_norm_folded_into_a_linear_refuses_a_third_axis():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), norm(8, nn.BatchNorm1d)).eval()
    with pytest.raises(InputError, match="2-d"):
        converted_on(model, (torch.randn(16, 8),))(torch.randn(2, 8, 8))
    flat = nn.Sequential(nn.Flatten(), model).eval()
    assert_matches(flat, converted_on(flat, (torch.randn(64, 8),)), (torch.randn(3, 2, 4),))


def test_a_pool_over_the_whole_input_takes_any_size():
    def forward(m, x):
        y = m.a(x)
        return m.b(F.avg_pool2d(y, y.shape[2:])), F.max_pool1d(z := y.flatten(2), z.size(2))

    model = net(forward, a=conv(), b=conv())
    quantized = converted_on(model, (image(batch=16),))
    assert "adaptive_avg_pool" in {row.op for row in rows_of(quantized).values()}
    assert_matches(model, quantized, (image(height=7, width=10),))


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize(("stack", "share"), [((3,), 1.0), ((2, 3), 0.5)])
def test_an_einsum_with_a_weight_per_head_is_counted(frontend, stack, share):
    """A stack along one axis has a kernel, and one along two has none."""
    weight, equation = nn.Parameter(torch.randn(*stack, 8, 8)), f"bhd,{'bh'[-len(stack) :]}de->bhe"
    model = net(lambda m, x: torch.einsum(equation, m.a(x), m.w), a=nn.Linear(8, 8), w=weight)
    assert (
        fxquant.summary(converted_on(model, (torch.randn(2, 3, 8),), frontend=frontend)).int8_share == share
    )


WRONG = {
    "rank": torch.randn(8),
    "channels": image(channels=3),
    "one_channel": image(channels=1),
    "double": image().double(),
    "bytes": image().to(torch.uint8),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_input_names_the_layer_at_every_stage(kind, capfd):
    spread = torch.tensor([1.0, 30, 900, 1]).view(4, 1, 1)  # so that the input gets a gain per channel
    model = net(lambda m, x: m.first(x), first=conv(groups=4))
    prepared = prepared_on(model, (image(batch=16) * spread,))
    reference = fxquant.convert_to_reference_fx(prepared)
    in_float = converted_on(model, (image(),), fxquant.QConfigMapping())
    for stage in (reference, fxquant.lower_fx(reference), in_float, prepared):
        with pytest.raises(InputError, match="first"):
            stage(WRONG[kind])
    assert capfd.readouterr().err == ""


def test_the_models_own_errors_stay_as_they_are():
    class Picky(nn.Module):
        def forward(self, x):
            if len(x) > 2:
                raise ValueError("too many")
            return x

    config = fxquant.PrepareCustomConfig().set_non_traceable_module_classes([Picky])
    quantized = converted_on(nn.Sequential(Picky(), conv()).eval(), (image(),), prepare_custom_config=config)
    with pytest.raises(ValueError, match=r"^too many$"):
        quantized(image(batch=3))


@pytest.mark.parametrize(
    "middle",
    [
        lambda y: (y @ y.transpose(-1, -2)).softmax(2) @ y,
        lambda y: (y @ y.transpose(1, 2)).softmax(-1) @ y,
        lambda y: y * torch.rsqrt(y.pow(2).mean(2, keepdim=True) + 1e-6),
    ],
)
def test_an_axis_that_was_taken_for_the_last_one_stays_the_last(middle):
    model = net(lambda m, x: m.b(middle(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    quantized = converted_on(model, (x := torch.randn(3, 8, 8),))
    assert_matches(model, quantized, (x,))
    with pytest.raises(InputError, match="3-d"):
        quantized(torch.randn(2, 8, 8, 8))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("changes", [{"stride": 2, "padding": (2, 1), "dilation": [2, 1]}, {"stride": (2,)}])
def test_layers_after_model_surgery(kind, changes, tmp_path):
    layer = kind(3, 8, 3, bias=False)
    layer.weight = nn.Parameter(torch.randn(4, 4, 2, 5))
    vars(layer).update(changes)
    model, x = nn.Sequential(layer, norm(4), conv()).eval(), image(batch=8)
    for mapping in (None, fxquant.get_default_qconfig_mapping().set_module_name("0", None)):
        fxquant.save(converted_on(model, (x,), mapping), tmp_path / "model")
        assert_matches(model, fxquant.load(tmp_path / "model"), (x,))


def test_settings_that_are_numpy_numbers():
    two = np.int64(2)
    middle = (nn.MaxPool2d(two), nn.ZeroPad2d(two), nn.GroupNorm(two, 4), nn.AdaptiveAvgPool2d((two, two)))
    model, x = nn.Sequential(conv(stride=two), *middle, conv()).eval(), image(batch=8)
    quantized = converted_on(model, (x,))
    assert "torch" not in {row.kernel for row in rows_of(quantized).values()}
    assert_matches(model, quantized, (x,))
