"""A converted model loads a state_dict rightly, or refuses it whole."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError, FxQuantWarning
from tests.support.checks import converted_on


class Chain(nn.Module):
    """Each op but the convs can be left to torch, which moves a border without touching a layer."""

    def __init__(self):
        super().__init__()
        self.first, self.pad, self.a = nn.Tanh(), nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3)
        self.b, self.pool, self.last = nn.Conv2d(8, 8, 1), nn.MaxPool2d(3, 1, 1), nn.Sigmoid()
        self.eval()

    def forward(self, x):
        return self.last(self.pool(self.b(F.relu(self.a(self.pad(self.first(x)))))))


class Heads(nn.Module):
    """Two inputs and outputs of one shape, so that only their names tell them apart."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.squash_a, self.squash_b = nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh(), nn.Tanh()
        self.eval()

    def forward(self, x):
        return self.squash_a(self.a(x)) + 0, self.squash_b(self.b(x)).cumsum(1)


def in_float(*names, mode="auto"):
    mapping = fxquant.get_default_qconfig_mapping(mode=mode)
    for name in names:
        mapping.set_module_name(name, None)
    return mapping


def blank(model, x, mapping=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FxQuantWarning)
        return fxquant.convert_fx(fxquant.prepare_fx(model, mapping, (x,), **options))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("build", "shape", "borders"),
    [
        (Chain, (2, 3, 8, 8), [(), ("first",), ("pad",), ("pool",), ("last",), ("first", "last")]),
        (Heads, (4, 8), [(), ("squash_a",), ("squash_b",)]),
    ],
)
def test_a_state_with_other_borders_is_right_or_refused(build, shape, borders, strict):
    model, x = build(), torch.randn(shape)
    sources = {names: converted_on(model, (x,), in_float(*names)) for names in borders}
    targets = {names: converted_on(model, (x / 2,), in_float(*names)) for names in borders}
    refused = set()
    for saved, own in itertools.product(borders, repeat=2):
        before = targets[own](x)
        try:
            targets[own].load_state_dict(sources[saved].state_dict(), strict=strict)
            expected = sources[saved](x)
        except FxQuantError:
            refused.add((saved, own))
            expected = before
        torch.testing.assert_close(targets[own](x), expected)
    assert refused and all(saved != own for saved, own in refused)


def test_the_refusal_names_both_ends():
    model, x = Chain(), torch.randn(2, 3, 8, 8)
    with pytest.raises(FxQuantError, match=r"region_0.*ends with 'pool'.*with 'last'"):
        blank(model, x).load_state_dict(converted_on(model, (x,), in_float("last")).state_dict())


@pytest.mark.parametrize("mode", ["auto", "dynamic"])
@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_the_mode_and_the_front_end_move_no_border(mode, frontend):
    model, x = Chain(), torch.randn(2, 3, 8, 8)
    source, target = converted_on(model, (x,), in_float(mode=mode), frontend=frontend), blank(model, x)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stage", ["prepared", "converted"])
@pytest.mark.parametrize("kind", ["packed", "recurrent", "quantized"])
def test_what_torch_ao_converted_is_refused_even_when_not_strict(kind, stage, nested):
    model, x = nn.Sequential(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    target = fxquant.prepare_fx(model, None, (x,)) if stage == "prepared" else converted_on(model, (x,))
    if kind == "quantized":
        try:
            state = {"0.weight": torch.quantize_per_tensor(torch.zeros(4, 4), 1.0, 0, torch.qint8)}
        except (AttributeError, RuntimeError):
            pytest.skip("this torch has no quantized tensors")
    else:
        key = "0._packed_params._packed_params" if kind == "packed" else "0._all_weight_values.0.param"
        state = {key: (torch.zeros(4, 4), None)}
    if nested:
        target, state = nn.Sequential(target), {f"0.{key}": value for key, value in state.items()}
    with pytest.raises(FxQuantError, match=r"torch\.ao.*quantize it again"):
        target.load_state_dict(state, strict=False)


def test_float_weights_that_cannot_reach_an_int8_layer_get_a_warning():
    model, x = Chain(), torch.randn(2, 3, 8, 8)
    with pytest.warns(FxQuantWarning, match=r"a\.weight, are not loaded"):
        converted_on(model, (x,)).load_state_dict(model.state_dict(), strict=False)
