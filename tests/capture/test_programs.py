"""Models as programs hold them: with closures, handles, converted parts and transforms."""

import functools
import threading

import pytest
import torch
from torch import nn

import fxquant
from fxquant.core.errors import CaptureError, FxQuantWarning
from tests.support import torchscript
from tests.support.checks import assert_matches, converted_on, prepared_on, rows_of
from tests.support.nets import TinyResNet, conv, image, net, norm


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(conv(), nn.ReLU(), conv()), {}
        for name in "02":
            self.body.get_submodule(name).register_forward_hook(self.saving(name))

    def saving(self, name):
        def hook(module, args, output):
            self.features[name] = output

        return hook

    def forward(self, x):
        self.body(x)
        return dict(self.features)


@pytest.mark.filterwarnings("ignore:A hook on")
@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_features_that_closures_collect(frontend):
    model, x = Features().eval(), image(batch=8)
    before = model(x)
    quantized = converted_on(model, (x,), frontend=frontend)
    assert model.features["0"] is before["0"]
    assert_matches(model, quantized, (image(),))


@pytest.mark.filterwarnings("ignore:.*train mode")
def test_a_lambda_that_mentions_the_model_leaves_the_original_alone():
    model = net(lambda m, x: m.steps[0](x), a=conv(), norm=norm(4)).train()
    model.steps = [lambda x, layer=model.a: model.norm(layer(x))]
    before, x = model.norm.running_mean.clone(), image()
    quantized = converted_on(model, (x,))
    assert torch.equal(model.norm.running_mean, before)
    assert rows_of(quantized)["a"].fused == ("norm",)
    assert_matches(model.eval(), quantized, (x,))


def test_handles_that_cannot_be_copied():
    model = net(lambda m, x: m.library.tanh(m.a(x)), a=conv(), library=torch, lock=threading.Lock())
    assert_matches(model, converted_on(model, (x := image(),)), (x,))


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_the_caller_may_write_to_a_constant_output(frontend):
    gain = nn.Parameter(torch.ones(3))
    model = net(lambda m, x: (m.a(x), torch.tensor(1.0), (m.gain * 2).view(1, 3)), a=conv(), gain=gain)
    quantized = converted_on(model, (x := image(),), frontend=frontend)
    with torch.no_grad():
        for output in quantized(x):
            output.add_(5)
    assert_matches(model, quantized, (x,))


def test_a_model_with_a_converted_part(tmp_path):
    x = image(3, batch=16)
    model = nn.Sequential(converted_on(TinyResNet(), (x,)), nn.Linear(10, 4)).eval()
    fxquant.save(quantized := converted_on(model, (x,)), tmp_path / "model")
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, fxquant.load(tmp_path / "model"), (x,))


def test_torchvisions_normalisation_inside_a_model(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")

    model = nn.Sequential(transforms.Normalize([0.4] * 4, [0.2] * 4), conv()).eval()
    fxquant.save(converted_on(model, (image(batch=8),)), tmp_path / "model")
    assert_matches(model, fxquant.load(tmp_path / "model"), (image(height=5),))


def test_quantizing_under_autocast():
    with torch.autocast("cpu"):
        quantized = fxquant.quantize(TinyResNet(), [image(3)], progress=False)
    assert fxquant.summary(quantized).int8_share == 1


def test_a_hook_that_conversion_drops_is_warned_of():
    prepared = prepared_on(nn.Sequential(conv()).eval(), (image(),))
    prepared.get_submodule("0").register_forward_hook(lambda module, args, output: output * 2)
    with pytest.warns(FxQuantWarning, match="A hook on 0 will not run"):
        fxquant.convert_fx(prepared)


def test_a_learned_attention_mask_of_zeros_is_trained():
    def forward(m, x):
        return nn.functional.scaled_dot_product_attention(m.a(x), x, x, m.bias)

    model, x = net(forward, a=nn.Linear(8, 8), bias=nn.Parameter(torch.zeros(5, 5))), torch.randn(4, 5, 8)
    prepared = fxquant.prepare_qat_fx(model.train(), None, (x,))
    prepared(x).square().sum().backward()
    assert prepared.bias.grad.any()


def test_a_fused_model_can_be_scripted():
    model, x = nn.Sequential(conv(), norm(4)).eval(), image()
    torch.testing.assert_close(torchscript.script(fxquant.fuse_fx(model))(x), model(x))


def test_an_exported_pool_of_one_axis_takes_any_length():
    pool = nn.MaxPool1d(3, 2, ceil_mode=True)
    model = net(lambda m, x: nn.functional.max_pool1d(m.pool(m.a(x)), 2), a=nn.Conv1d(2, 2, 1), pool=pool)
    quantized = converted_on(model, (torch.randn(8, 2, 14),), frontend="export")
    assert rows_of(quantized)["pool"].op == "max_pool"
    assert_matches(model, quantized, (torch.randn(3, 2, 21),))


def test_original_weights_are_the_float_ones():
    model = nn.Sequential(conv(3, 8)).eval()
    quantized = fxquant.convert_fx(prepared_on(model, (image(3),)), keep_original_weights=True)
    assert torch.equal(quantized.original_weights_lookup["0"], model[0].weight)


def caching(m, x):
    if m.table is None:
        m.table = torch.arange(x.size(1)).sin()[:, None]
    m.last = m.a(x)
    return m.b(m.drop(m.last + m.table[: x.size(1)]))


def with_cache():
    return net(caching, a=nn.Linear(8, 8), b=nn.Linear(8, 8), drop=nn.Dropout(), table=None)


@pytest.mark.filterwarnings("error::fxquant.core.errors.FxQuantWarning")
def test_training_a_model_that_keeps_tensors_in_attributes():
    x = torch.randn(4, 5, 8)
    prepared = fxquant.prepare_qat_fx(with_cache().train(), None, (x,))
    prepared.apply(fxquant.disable_fake_quant)
    assert not torch.equal(prepared(x), prepared(x))  # dropout is on


def test_comparing_a_model_whose_cache_has_filled():
    model, x = with_cache(), torch.randn(4, 5, 8)
    comparison = fxquant.compare(model, converted_on(model, (x,)), [x])
    assert {row.name for row in comparison.rows} >= {"a", "b"} and comparison.output_sqnr > 30


def test_features_that_a_partial_and_an_object_collect():
    class Tap:
        def keep(self, module, args, output):
            self.value = output

    model = net(lambda m, x: m.body(x) + m.tap.value + m.seen["first"], body=nn.Sequential(conv(), conv()))
    model.tap, model.seen = Tap(), {}
    model.body[0].register_forward_hook(model.tap.keep)
    model.body[0].register_forward_hook(
        functools.partial(lambda key, *call: model.seen.update({key: call[-1]}), "first")
    )
    model(x := image(batch=8))  # leaves tensors with a history behind
    with pytest.warns(FxQuantWarning, match="A hook on"):
        assert_matches(model, converted_on(model, (x,)), (image(),))


def resizing(m, x):
    m.up.size = x.shape[2:]
    return m.up(m.a(x)[..., ::2])


def dilating(m, x):
    total = 0
    for step in (1, 2):
        m.a.dilation = m.a.padding = (step, step)
        total = total + m.a(x)
    return total


@pytest.mark.parametrize("forward", [resizing, dilating])
def test_a_layer_whose_settings_forward_assigns_to(forward):
    model = net(forward, a=conv(), up=nn.Upsample((8, 8)))
    model(image())
    quantized = converted_on(model, (image(batch=8),))
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (image(height=12, width=10),))


def test_noise_of_a_fixed_size_is_drawn_in_each_call():
    model, x = net(lambda m, x: m.a(x) + 1e-5 * torch.randn(8), a=conv()), image()
    generator = torch.get_rng_state()
    prepared = fxquant.prepare_fx(model, None, (x,))
    assert torch.equal(torch.get_rng_state(), generator)
    assert not torch.equal(prepared(x), prepared(x))


def test_state_that_shows_only_after_many_calls_is_refused():
    def forward(m, x):
        m.queue = torch.cat([m.queue[1:], x[None]])
        return m.a(m.queue[0] + x)

    model = net(forward, a=conv())
    model.register_buffer("queue", torch.zeros(5, 2, 4, 8, 8))
    with pytest.raises(CaptureError, match="forward assigns to queue"):
        fxquant.prepare_fx(model, None, (image(),))


def test_an_output_that_is_contiguous_in_float_can_be_viewed():
    model = net(lambda m, x: m.b(m.a(x.permute(0, 3, 1, 2)).contiguous()), a=conv(), b=conv())
    x = torch.randn(2, 8, 8, 4)
    quantized = converted_on(model, (x,))
    assert quantized(x).stride() == model(x).stride()
    assert_matches(model, quantized, (x,))
