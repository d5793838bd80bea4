"""With rounding off, a prepared model has the float model's gradients, however its code steers them."""

import pickle

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import fxquant
from tests.support.checks import sqnr
from tests.support.nets import net
from tests.support.training import assert_trains_alike, prepare, step, unrounded

both_frontends = pytest.mark.parametrize("frontend", ["symbolic", "export"])


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


reverse = Reverse.apply


class SignAndSize(Function):
    @staticmethod
    def forward(x, limit, rows):
        return x.sign(), x.abs()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.rows = inputs[2]

    @staticmethod
    def backward(ctx, of_sign, of_size):
        x, limit = ctx.saved_tensors
        return of_sign * (x.abs() < limit) + of_size / ctx.rows, of_size.sum(0), None


class OwnLinear(Function):
    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return ctx.factor * gradient @ weight, gradient.T @ x, None


def around(middle):
    """A model whose `middle(model, y)` lies between two layers, and may use a third."""
    layers = {
        "first": nn.Linear(6, 6),
        "inner": nn.Sequential(nn.Linear(6, 6), nn.Tanh()),
        "last": nn.Linear(6, 3),
    }
    return net(
        lambda m, x: m.last(middle(m, m.first(x))), **layers, limit=nn.Parameter(torch.ones(6))
    ).train()


def under(context):
    def middle(m, y):
        with context():
            fixed = m.inner(y)
        return fixed + y

    return middle


def nested(m, y):
    with torch.no_grad():
        fixed = reverse(m.inner(y), 2.0)
        with torch.enable_grad():
            free = m.inner(y.sin())
        gate = y.sigmoid()
    return fixed + free + y * gate


def written_without_gradients(m, y):
    y = y * 3
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
        m.limit.clamp_(0, 0.9)
    return y * m.limit


def through_data(m, y):
    z = y * 3
    z.data.clamp_(-0.5, 0.5)
    return z * y.data + m.inner(y.detach())


def detached_in_place(m, y):
    z = m.inner(y)
    early = z * 2
    z.detach_()
    return early + m.inner(z)


def hooked(m, y):
    y.register_hook(lambda gradient: gradient.flip(1))
    return y.relu()


MIDDLES = {
    "function": lambda m, y: reverse(y, 0.5),
    "function of two results": lambda m, y: torch.add(*SignAndSize.apply(y, m.limit, y.shape[0])),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "set_grad_enabled": lambda m, y: under(lambda: torch.set_grad_enabled(not m.training))(m, y),
    "decorator": lambda m, y: y + torch.no_grad()(lambda: m.inner(y))(),
    "nested": nested,
    "write": written_without_gradients,
    "data": through_data,
    "detached weights": lambda m, y: F.linear(y, m.inner[0].weight.detach(), m.inner[0].bias.data),
    "detach_": detached_in_place,
    "hook": hooked,
}


@both_frontends
@pytest.mark.parametrize("kind", MIDDLES)
def test_forward_steers_gradients_as_in_float(kind, frontend):
    model, x = around(MIDDLES[kind]), torch.randn(5, 6)
    prepared = unrounded(model, x, frontend=frontend)
    for mode in (True, False):
        torch.testing.assert_close(step(prepared.train(mode), x), step(model.train(mode), x))
    untrained = [sum(p.numel() for p in each.parameters() if p.grad is None) for each in (prepared, model)]
    assert untrained[0] <= untrained[1]
    torch.testing.assert_close(step(prepared, x[:3]), step(model, x[:3]))


@both_frontends
def test_hooks_on_modules_and_parameters_and_frozen_parameters_stay(frontend):
    model, x = around(lambda m, y: m.tap(m.inner(y))), torch.randn(5, 6)
    model.tap = nn.Identity()
    model.tap.register_full_backward_pre_hook(lambda m, given: (given[0] + 0.01,))
    model.inner.register_full_backward_hook(lambda m, found, given: (found[0] * len(m) + given[0],))
    model.last.register_full_backward_hook(lambda m, found, given: (-found[0],))
    model.register_full_backward_pre_hook(lambda m, given: (given[0] * 3,))
    model.first.weight.register_hook(lambda gradient: gradient.tril())
    model.inner[0].weight.requires_grad_(False)
    assert_trains_alike(unrounded(model, x, frontend=frontend), model, x)


@both_frontends
def test_a_model_with_a_function_pickles_converts_saves_and_exports(frontend, tmp_path):
    model, x = around(lambda m, y: reverse(under(torch.no_grad)(m, y), 1.0)), torch.randn(64, 6)
    prepared = pickle.loads(pickle.dumps(prepare(model, x, frontend=frontend)))
    assert sqnr(step(model, x, 0)[1], step(prepared, x, 0)[1]) > 20
    quantized = fxquant.convert_fx(prepared)
    assert fxquant.summary(quantized).int8_share == 1
    fxquant.save(quantized, tmp_path / "model.fxq")
    fxquant.export_onnx(quantized, (x,), tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    for result in (fxquant.load(tmp_path / "model.fxq")(x), torch.from_numpy(exported)):
        assert sqnr(model(x).detach(), result) > 30


def test_the_callers_grad_mode_outlasts_a_block_and_an_error_in_it():
    def forward(m, x):
        with torch.no_grad():
            x = m.frozen(x)
        return m.head(x)

    prepared = unrounded(net(forward, frozen=nn.Linear(6, 6), head=nn.Linear(6, 2)), x := torch.randn(5, 6))
    with pytest.raises(fxquant.FxQuantError, match="frozen"):
        prepared(x[:, :4])
    assert prepared(x).requires_grad
    with torch.no_grad():
        assert not prepared(x).requires_grad


@both_frontends
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_warns_and_its_layers_train_and_round(reentrant, frontend):
    def middle(m, y):
        return reverse(checkpoint(m.inner, y, use_reentrant=reentrant) if m.training else m.inner(y), 1.0)

    model, x = around(middle), torch.randn(5, 6)
    with pytest.warns(fxquant.FxQuantWarning, match="checkpointing") as caught:
        prepared = prepare(model, x, frontend=frontend)
    assert sum(warning.category is fxquant.FxQuantWarning for warning in caught) == 1
    assert_trains_alike(prepared.apply(fxquant.disable_fake_quant), model, x)
    assert fxquant.summary(fxquant.convert_fx(prepared)).int8_share == 1


def test_a_function_around_a_layer_is_quantized_and_warns_if_its_backward_is_unusual():
    x = torch.randn(5, 6)
    plain, unusual = (around(lambda m, y, f=f: OwnLinear.apply(y, m.inner[0].weight, f)) for f in (1, -1))
    assert_trains_alike(prepared := unrounded(plain, x), plain, x)
    assert fxquant.summary(fxquant.convert_fx(prepared)).int8_share == 1
    with pytest.warns(fxquant.FxQuantWarning, match="the input's gradient differs"):
        prepare(unusual, x)


def hook_on_a_value(m, y):
    mask = y > 0
    y.register_hook(lambda gradient: gradient * mask)
    return y


def moving_teacher(m, y):
    for teacher, student in zip(m.inner.parameters(), m.first.parameters(), strict=True):
        teacher.data = 0.5 * teacher.data + 0.5 * student.data if m.training else teacher.data
    return m.inner(y)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (hook_on_a_value, "cannot be kept"),
        (lambda m, y: F.linear(y, reverse(m.inner[0].weight, 0.1)), "will not train as the float model does"),
        (moving_teacher, "will not train as the float model does|cannot be captured"),
    ],
)
def test_what_cannot_be_kept_is_warned_of(middle, message):
    with pytest.warns(fxquant.FxQuantWarning, match=message):
        prepare(around(middle), torch.randn(5, 6))


def test_an_old_style_backward_hook_on_a_container_is_warned_of():
    model = around(lambda m, y: m.inner(y))
    model.inner.register_backward_hook(lambda *_: None)
    with pytest.warns(fxquant.FxQuantWarning, match="register_backward_hook on inner"):
        prepare(model, torch.randn(5, 6))


def test_preparing_does_not_move_a_parameter_that_forward_updates():
    def middle(m, y):
        if m.training:
            m.limit.data.mul_(0.5)
        return y * m.limit

    with pytest.warns(fxquant.FxQuantWarning, match="train mode cannot be captured"):
        assert torch.equal(prepare(around(middle), torch.randn(5, 6)).limit, torch.ones(6))
