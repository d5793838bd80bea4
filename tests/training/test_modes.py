"""A prepared model's modules are in the modes that the float model's would be in, after the same calls."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.observers.fake_quant import FakeQuantSite
from tests.support.checks import sqnr
from tests.support.nets import conv, image, net, norm
from tests.support.training import assert_trains_alike, prepare, step, unrounded

both_frontends = pytest.mark.parametrize("frontend", ["symbolic", "export"])


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x) if self.training else x


class NormAndAct(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *statistics, self.training, self.momentum, self.eps).relu()


class Backbone(nn.Sequential):
    """Keeps its first stage frozen, as detection libraries do."""

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        self[0].requires_grad_(False)
        return self


def staged(backbone=nn.Sequential, *more):
    stages = conv(3), norm(4), nn.ReLU(), nn.Dropout(0.3), conv(), norm(4), *more
    return net(lambda m, x: m.head(m.backbone(x)), backbone=backbone(*stages), head=conv()).train()


def set_each(kind, mode):
    return lambda model: [m.train(mode) for m in model.modules() if isinstance(m, kind)]


def assert_alike_after(calls, prepared, model, x):
    for call in calls:
        call(prepared), call(model)
        assert_trains_alike(prepared, model, x)


def as_given(model):
    pass


TRAIN, EVAL = (lambda model: model.train()), (lambda model: model.eval())


@both_frontends
def test_the_models_own_train_and_its_childrens_are_repeated(frontend):
    model, x = staged(Backbone, Noisy()), image(3)
    model.backbone[0].requires_grad_(True)
    prepared = pickle.loads(pickle.dumps(unrounded(model, x, frontend=frontend)))
    calls = as_given, EVAL, TRAIN, EVAL, lambda m: m.backbone.train(), lambda m: m.requires_grad_().train()
    assert_alike_after(calls, prepared, model, x)


def test_a_child_whose_train_is_disabled_and_a_model_with_its_own_eval():
    class Sampling(nn.Sequential):
        def eval(self):
            return super().eval().apply(lambda m: isinstance(m, nn.Dropout) and m.train())

    model, x = Sampling(staged().eval(), nn.Dropout(), conv()), image(3)
    model[0].train = lambda mode=True: None
    prepared = unrounded(model, x)
    for call in (TRAIN, lambda m: m.train(False), lambda m: m.train()):
        call(prepared), call(model)
        torch.testing.assert_close(step(prepared, x), step(model, x))
    model = Sampling(conv(3), nn.Dropout(), conv())
    torch.testing.assert_close(step(unrounded(model, x).eval(), x), step(model.eval(), x))


@both_frontends
def test_modes_that_were_set_before_preparing_last_until_the_next_train(frontend):
    model, x = staged(nn.Sequential, Noisy()), image(3)
    model.backbone.eval()
    calls = as_given, TRAIN, lambda m: m.backbone.eval()
    assert_alike_after(calls, unrounded(model, x, frontend=frontend), model, x)


@both_frontends
def test_norms_and_dropouts_are_found_by_class_afterwards(frontend):
    model, x = staged(nn.Sequential, conv(), NormAndAct(4), NormAndAct(4)), image(3)
    norms, dropouts = set_each(nn.BatchNorm2d, False), set_each(nn.Dropout, False)
    calls = as_given, norms, dropouts, TRAIN, lambda m: m.backbone.eval(), EVAL, set_each(nn.Dropout, True)
    assert_alike_after(calls, prepared := unrounded(model, x, frontend=frontend), model, x)
    assert sqnr(model.eval()(x).detach(), fxquant.convert_fx(prepared)(x)) > 15


@both_frontends
def test_a_forward_that_freezes_its_backbone_on_each_call(frontend):
    def forward(m, x):
        m.backbone.eval()
        with torch.no_grad():
            features = m.backbone(x)
        return m.head(features)

    backbone = staged(nn.Sequential, Noisy()).backbone
    model, x = net(forward, backbone=backbone, head=nn.Sequential(conv(), norm(4))).train(), image(3)
    assert_alike_after((as_given, TRAIN), unrounded(model, x, frontend=frontend), model, x)


def test_a_mix_of_modes_that_was_not_captured_warns():
    model, x = nn.Sequential(staged(nn.Sequential, Noisy()), Noisy()).train(), image(3)
    prepared = unrounded(model, x)
    prepared.get_submodule("0").eval()
    with pytest.warns(
        fxquant.FxQuantWarning, match=r"0\.backbone\.6 is in eval mode, but runs its code for train"
    ):
        prepared(x)


def test_a_train_that_computes_from_the_weights_warns():
    class Merging(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.bias = conv(3), nn.Parameter(torch.zeros(4, 1, 1))

        def train(self, mode=True):
            self.ready = None if mode else self.bias.detach() * 2
            return super().train(mode)

        def forward(self, x):
            return self.layer(x) + (self.bias * 2 if self.training else self.ready)

    with pytest.warns(fxquant.FxQuantWarning, match="in eval mode, the output differs"):
        prepare(Merging().train(), image(3))


@both_frontends
@pytest.mark.parametrize("has_run", [False, True])
def test_a_head_that_caches_its_anchors_trains_and_converts(frontend, has_run):
    def forward(m, x):
        y = m.conv(x)
        if not m.training and m.shape != y.shape:
            m.anchors, m.shape = torch.arange(y.shape[-1]).float(), y.shape
        return y if m.training else y + m.anchors

    model, x = net(forward, conv=conv(3), shape=None), image(3)
    expected = (model if has_run else copy.deepcopy(model))(x).detach()
    prepared = unrounded(model.train(), x, frontend=frontend)
    torch.testing.assert_close(prepared(x), model(x))
    assert sqnr(expected, fxquant.convert_fx(prepared)(x)) > 35


def test_torchs_transformer_layers_round_while_they_train():
    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    model, x = net(lambda m, x: m.layer(x, x.sin()), layer=layer).train(), torch.randn(2, 5, 8)
    assert_trains_alike(prepared := unrounded(model, x), model, x)
    rounded = [m for m in prepared.modules() if isinstance(m, FakeQuantSite)]
    assert len(rounded) > 4 and all(site.has_data for site in rounded)
