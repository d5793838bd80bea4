"""A converted model starts from the float model's state, not from where calibration left it."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import sqnr


class Causal(nn.Module):
    """Keeps its last frames in a buffer, or in a plain tensor."""

    def __init__(self, as_buffer=True):
        super().__init__()
        self.a, self.b, past = nn.Conv1d(8, 16, 5), nn.Conv1d(16, 8, 1), torch.full((1, 8, 4), 0.5)
        self.register_buffer("past", past) if as_buffer else setattr(self, "past", past)
        self.eval()

    def forward(self, x):
        x = torch.cat([self.past, x], 2)
        self.past.copy_(x[..., -4:].detach())
        return self.b(F.relu(self.a(x)))


class Memory(nn.Module):
    """Every way to keep state that tracing could not follow."""

    def __init__(self):
        super().__init__()
        self.last, self.first, self.history, self.calls, self.strength = None, None, [], 0, 1.0
        self.register_buffer("total", torch.zeros(1, 8, 4))

    def forward(self, x):
        self.first = x if self.first is None else self.first
        y = (
            x
            + self.first
            + self.total
            + sum(self.history)
            + (0 if self.last is None else self.last)
            + self.calls % 2
        )
        self.history[:] = [x]
        self.last, self.calls, self.made_later = x, self.calls + 1, x
        self.total.mul_(0.5).add_(x)
        return y * self.strength


def chunks(count=8):
    return [torch.randn(1, 8, 4) for _ in range(count)]


@torch.no_grad()
def assert_streams_alike(model, quantized):
    model = copy.deepcopy(model)
    for x in chunks(3):
        assert sqnr(model(x), quantized(x)) > 25


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_calibration_leaves_no_frames_behind(frontend, as_buffer, tmp_path):
    model = Causal(as_buffer)
    prepared = fxquant.prepare_fx(model, None, chunks(1)[0], frontend=frontend)
    prepared = pickle.loads(pickle.dumps(fxquant.calibrate(prepared, chunks(), progress=False)))
    assert_streams_alike(model, fxquant.convert_to_reference_fx(prepared))
    fxquant.save(quantized := fxquant.convert_fx(prepared), tmp_path / "model.fxq")
    assert_streams_alike(model, quantized)
    assert torch.equal(fxquant.load(tmp_path / "model.fxq").past, model.past)
    assert not torch.equal(prepared.past, model.past)


def test_a_module_that_is_kept_whole_starts_afresh_too():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), Memory(), nn.Conv1d(8, 8, 1)).eval()
    prepared = fxquant.prepare_fx(model, None, chunks(1)[0], {"non_traceable_module_name": ["1"]})
    model[1].strength = prepared.get_submodule("1").strength = 0.5  # a setting is no state
    quantized = fxquant.convert_fx(fxquant.calibrate(prepared, chunks(32), progress=False))
    assert not hasattr(quantized.get_submodule("1"), "made_later")
    assert_streams_alike(model, quantized)


def test_the_recipe_and_tune_leave_no_frames_behind():
    model, batches = Causal(), chunks()
    assert_streams_alike(model, fxquant.quantize(model, batches, recipe="accurate", progress=False))
    tuned = fxquant.tune(model, batches, lambda m: m(batches[0]).mean(), 1.0, progress=False)
    assert model.past.eq(0.5).all()
    assert_streams_alike(model, tuned.model)


def test_looking_at_a_model_leaves_its_state(tmp_path):
    model, batches = Causal(), chunks()
    quantized = fxquant.quantize(model, batches, progress=False)
    fxquant.compare(model, quantized, batches)
    fxquant.profile(quantized, (batches[0],))
    assert model.past.eq(0.5).all() and quantized.past.eq(0.5).all()


def test_the_state_that_training_leaves_is_kept_with_a_warning():
    prepared = fxquant.prepare_qat_fx(
        Causal().train(), fxquant.get_default_qat_qconfig_mapping(), chunks(1)[0]
    )
    prepared(chunks(1)[0])
    with pytest.warns(fxquant.FxQuantWarning, match="past.*where training left it"):
        assert torch.equal(fxquant.convert_fx(prepared).past, prepared.past)
    prepared.past.fill_(0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxquant.FxQuantWarning)
        fxquant.convert_fx(prepared)
