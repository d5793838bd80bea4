import copy
import weakref

import pytest
import torch
from torch import nn

import fxquant
from fxquant import compensate_rounding, equalise_channels, measure_layers, search_ranges, smooth_activations
from fxquant.accuracy import records
from fxquant.core.layouts import to_rows
from tests.support.checks import rows_of
from tests.support.nets import TinyUNet
from tests.support.planted import correlated, images, mlp, quality, unbalanced
from tests.support.traps import CASES

LAYERS = [
    (nn.Linear(32, 24), (8, 30), -1),
    (nn.Conv1d(32, 24, 3, stride=2, padding=2, dilation=2), (8, 40), 1),
    (nn.Conv2d(32, 24, (3, 2), padding=(1, 0), groups=2), (8, 7, 9), 1),
    (nn.Conv3d(32, 8, (1, 2, 2), stride=(1, 2, 1)), (4, 4, 6, 5), 1),
    (nn.ConvTranspose1d(32, 24, 4, 3, 1, 2, dilation=2), (8, 20), 1),
    (nn.ConvTranspose2d(32, 24, 3, 2, 1, groups=2), (8, 5, 6), 1),
]


def quantize(model, batches, mapping=None, recipe="accurate", **options):
    return fxquant.quantize(model, batches, mapping, recipe=recipe, progress=False, **options)


@pytest.mark.parametrize(("layer", "shape", "axis"), LAYERS)
@torch.no_grad()
def test_patches_times_rows_give_the_layers_output(layer, shape, axis):
    x, groups = correlated(*shape, axis=axis), getattr(layer, "groups", 1)
    y = layer(x)
    expected = y.movedim(axis, -1).flatten(0, -2)
    patches = records.patches_at(layer, x, y.shape, torch.arange(len(expected)))
    rows = to_rows(layer.weight, groups if getattr(layer, "transposed", False) else None)
    actual = torch.einsum(
        "pgk,gok->pgo", patches.reshape(len(expected), groups, -1), rows.unflatten(0, (groups, -1))
    )
    torch.testing.assert_close(actual.flatten(1) + layer.bias, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("layer", "shape", "axis"), LAYERS)
@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_compensated_rounding_wins_on_unseen_data(layer, shape, axis, mode):
    model, mapping = nn.Sequential(layer), fxquant.get_default_qconfig_mapping(mode=mode, weight_bits=4)
    *batches, unseen = (correlated(*shape, axis=axis) for _ in range(7))
    accurate, default = (quantize(model, batches, mapping, recipe) for recipe in ("accurate", "default"))
    assert quality(model, accurate, unseen) > quality(model, default, unseen) + 3
    assert rows_of(accurate)["0"].mode == mode and "compensated rounding" in rows_of(accurate)["0"].notes[-1]


def test_wide_layers_are_fitted_in_blocks(monkeypatch):
    monkeypatch.setattr(records, "_WIDEST_BLOCK", 50)
    test_compensated_rounding_wins_on_unseen_data(*LAYERS[2], "static")


def test_silu_outlier_channel(backend):
    model, (x,) = CASES["silu_outlier_channel"]()
    quantized = quantize(model, [x], backend=backend)
    assert quality(model, quantized, x) >= 20 and fxquant.summary(quantized).int8_share == 1


@pytest.mark.parametrize("step", [equalise_channels, smooth_activations, search_ranges, compensate_rounding])
def test_each_pass_alone_keeps_only_what_helps(step):
    model, batches, unseen = unbalanced(groups=1), images(), images(1)[0]
    prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(mode="dynamic"), (unseen,))
    if step is search_ranges:
        prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(mode="static"), (unseen,))
    refinement = measure_layers(prepared, batches, progress=False)
    before = quality(model, fxquant.convert_fx(refinement.model), unseen)
    step(refinement)
    after = quality(model, fxquant.convert_fx(copy.deepcopy(refinement.model)), unseen)
    assert after > before + (15 if step in (equalise_channels, smooth_activations) else -0.3)
    assert all(fall > 0 for _, _, fall in refinement.changes)
    assert quality(model, fxquant.convert_fx(prepared), unseen) == before


def test_nothing_is_kept_where_nothing_helps():
    model, x = mlp(8, 8), torch.randint(0, 256, (512, 8)).float()
    model[0].weight.data = torch.randint(-127, 128, (8, 8)).float().index_fill_(1, torch.tensor(0), 127)
    assert quality(model, quantize(model, [x]), x) > 100


def test_batches_are_read_once_and_not_kept():
    model, alive = TinyUNet().eval(), weakref.WeakSet()

    def batches(count):
        for _ in range(count):
            assert len(alive) <= 3
            alive.add(x := torch.randn(2, 3, 16, 16))
            yield x

    def bytes_held(count):
        prepared = fxquant.prepare_fx(model, None, (torch.randn(2, 3, 16, 16),))
        layers = measure_layers(prepared, batches(count), progress=False).layers("size")
        return sum(t.nbytes for layer in layers for t in vars(layer.record).values() if torch.is_tensor(t))

    assert bytes_held(2) == bytes_held(20) > 0
    assert quality(model, quantize(model, batches(8)), torch.randn(2, 3, 16, 16)) > 25


def test_it_is_repeatable_and_leaves_the_model_and_the_seed_alone():
    model, batches = unbalanced(), images(2)
    weights, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert torch.equal(quantize(model, batches)(batches[0]), quantize(model, batches)(batches[0]))
    assert torch.equal(seed, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_scant_or_spoilt_data(rows):
    model, x = mlp(16, 16, 4), torch.randn(rows, 16)
    batches, unseen = [x, torch.full((2, 16), torch.nan), x[:0]], torch.randn(64, 16)
    default = quality(model, quantize(model, batches, recipe="default"), unseen)
    assert quality(model, quantize(model, batches), unseen) > default - 1.5
