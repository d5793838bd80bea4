"""A preserved method runs on the graph, and never on the float model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError, FxQuantWarning


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 256)
        self.register_buffer("past", torch.zeros(1, 64))

    def forward(self, x):
        y = self.fc(x + self.past)
        self.past.copy_(x[-1:].detach())
        return y

    def clear(self):
        self.past.zero_()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm, self.head = Block(), nn.LayerNorm(256), nn.Linear(256, 3)
        self.unused, self.labels, self.temperature, self.calls = nn.Linear(3, 2), ["a", "b", "c"], 2.0, 0
        self.score = lambda x: self(x).amax(1)
        self.eval()

    def forward(self, x):
        return self.head(self.norm(F.relu(self.block(x)))) / self.temperature

    @torch.no_grad()
    def predict(self, x):
        """From a clean start."""
        self.eval().reset()
        self.calls += 1
        return self.forward(x.to(next(self.parameters()).device).view(-1, self.block.fc.weight.shape[1]))

    def tags(self, x):
        return [self.labels[index] for index in self.predict(x).argmax(1)]

    def reset(self):
        for module in self.modules():
            if hasattr(module, "clear"):
                module.clear()

    def start_from(self, x, past):
        self.block.past = past.clone()
        return self(x)

    def project(self, x):
        return self.unused(self.predict(x))

    def encode(self, x):
        return self.block(x)

    def cool(self):
        self.temperature = 1.0

    def count(self):
        return self.calls


NAMES = ["predict", "tags", "reset", "start_from", "project", "encode", "cool", "count", "labels"]


def converted(model, x, names=NAMES, **options):
    prepared = fxquant.prepare_fx(model, None, (x,), {"preserved_attributes": names}, **options)
    prepared.predict(x)  # this calibrates
    return fxquant.convert_fx(prepared, {"preserved_attributes": names})


def from_zero(graph, x):
    graph.block.past.zero_()
    return graph(x)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_methods_run_the_graph_and_reach_its_state(frontend):
    model, x = Tagger(), torch.randn(16, 64)
    model.block.past.fill_(3)
    quantized = converted(model, x, [*NAMES, "score"], frontend=frontend)
    expected = from_zero(quantized, x)
    assert fxquant.summary(quantized).int8_share == 1
    assert torch.equal(quantized.predict(x), expected)
    assert torch.equal(quantized.start_from(x, torch.zeros(1, 64)), expected)
    assert torch.equal(quantized.project(x), model.unused(expected))
    quantized.reset()
    assert torch.equal(quantized.score(x), expected.amax(1))
    quantized.labels = ["x", "y", "z"]
    assert quantized.tags(x) == ["xyz"[index] for index in expected.argmax(1)]
    assert quantized.predict.__doc__ == "From a clean start."
    assert model.block.past.eq(3).all() and model.calls == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_methods_of_its_own_and_no_float_weights(duplicate):
    model, x = Tagger(), torch.randn(16, 64)
    del model.score
    quantized = converted(model, x)
    other = duplicate(quantized)
    quantized.block.past.fill_(1)
    assert torch.equal(other.predict(x), from_zero(other, x))
    assert quantized.block.past.eq(1).all()
    assert other.count() == quantized.count() + 1
    assert len(pickle.dumps(quantized)) < 0.75 * len(pickle.dumps(model))


def test_what_a_method_cannot_do_is_not_silent():
    quantized = converted(Tagger(), x := torch.randn(16, 64))
    with pytest.raises(FxQuantError, match=r"block\.fc\.weight.*self\(\.\.\.\)"):
        quantized.encode(x)
    with pytest.warns(FxQuantWarning, match="cool changes temperature"):
        quantized.cool()


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
def test_methods_follow_training():
    x, config = torch.randn(16, 64), {"preserved_attributes": NAMES}
    prepared = fxquant.prepare_qat_fx(
        Tagger().train(), fxquant.get_default_qat_qconfig_mapping(), (x,), config
    )
    prepared(x).square().mean().backward()
    torch.optim.SGD(prepared.parameters(), 0.01).step()
    prepared.apply(fxquant.disable_observer)
    result = prepared.predict(x)
    assert not prepared.training
    assert torch.equal(result, from_zero(prepared, x))
    quantized = fxquant.convert_fx(prepared)
    assert torch.equal(quantized.predict(x), from_zero(quantized, x))


def test_a_hook_on_the_model_runs_once():
    model, x = Tagger(), torch.randn(16, 64)
    model.register_forward_hook(lambda _, inputs, output: output + 1)
    quantized = converted(model, x)
    assert torch.equal(quantized.start_from(x, torch.zeros(1, 64)), from_zero(quantized, x))


def test_methods_keep_no_model_alive():
    model, x = Tagger(), torch.randn(16, 64)
    del model.score
    quantized = converted(model, x)
    source, weights = weakref.ref(model), weakref.ref(next(quantized.region_0.buffers()))
    del model
    gc.collect()
    assert source() is None
    gc.disable()
    try:
        quantized.predict(x)
        del quantized
        assert weights() is None
    finally:
        gc.enable()
