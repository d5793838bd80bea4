"""A layer that the model calls many times is stored once."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError
from tests.support.checks import sqnr, stored_bytes
from tests.support.loops import Cell, Refiner


def weight_copies(model):
    return sum(tensor.dtype == torch.int8 for tensor in model.buffers())


def quantized(model, shape, **options):
    return fxquant.quantize(model, [torch.randn(shape) for _ in range(4)], progress=False, **options)


def test_a_cell_that_runs_for_32_steps_is_small(tmp_path):
    model, x = Cell(), torch.randn(4, 32, 64)
    int8 = quantized(model, x.shape)
    assert sqnr(model(x), int8(x)) > 30
    assert weight_copies(int8) == 3
    assert stored_bytes(int8) < 0.35 * stored_bytes(model)
    fxquant.save(int8, path := tmp_path / "cell.fxq")
    assert path.stat().st_size < 0.5 * stored_bytes(model)
    assert torch.equal(fxquant.load(path)(x), int8(x))


@pytest.mark.parametrize(
    "options", [{}, {"mode": "static"}, {"mode": "dynamic"}, {"mode": "weight_only"}, {"recipe": "accurate"}]
)
def test_regions_share_a_weight_and_its_gain(options):
    model, x = Refiner(), torch.randn(2, 16, 8, 8)
    int8 = quantized(model, x.shape, **options)
    assert sum(name.startswith("region") for name, _ in int8.named_children()) >= model.rounds
    assert weight_copies(int8) == 2
    if "mode" not in options:
        assert sqnr(model(x), int8(x)) > 30  # without a gain, the uneven channels would cost 15 dB


def test_calls_whose_channels_differ_greatly_keep_their_accuracy():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(16, 16, 3, groups=16, bias=False)
            self.register_buffer("spread", torch.logspace(-1.5, 1.5, 16)[:, None, None])

        def forward(self, x):
            return self.conv(x * self.spread).cumsum(2), self.conv(x / self.spread).cumsum(2)

    model, x = Towers().eval(), torch.randn(4, 16, 12, 12)
    for want, got in zip(model(x), quantized(model, x.shape)(x), strict=True):
        assert min(sqnr(want[:, c], got[:, c]) for c in range(16)) > 25


def test_a_functional_layer_and_a_table_are_stored_once():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.matrix = nn.Embedding(500, 64), nn.Parameter(torch.randn(64, 64) / 8)

        def forward(self, ids):
            h = self.table(ids)
            for step in range(4):
                h = F.softsign(h @ self.matrix + self.table(ids.roll(step, 1)))
            return h

    model, ids = Net().eval(), torch.randint(500, (4, 6))
    for mode, most in (("weight_only", 0.4), ("auto", 1.0)):
        int8 = fxquant.quantize(model, [ids], mode=mode, progress=False)
        assert sqnr(model(ids), int8(ids)) > 30
        assert stored_bytes(int8) < most * stored_bytes(model)


def through_state_dict(model, x, folder, nested=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fresh = fxquant.convert_fx(fxquant.prepare_fx(Refiner(), None, (x,)))
    source, target = (nn.Sequential(each) if nested else each for each in (model, fresh))
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    return fresh


def through_file(model, x, folder):
    fxquant.save(model, folder / "model.fxq")
    return fxquant.load(folder / "model.fxq")


def through_pickle(model, x, folder):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(scope="module")
def refiner():
    torch.manual_seed(0)
    return quantized(Refiner(), (2, 16, 8, 8))


@pytest.mark.parametrize(
    "carry",
    [
        through_state_dict,
        lambda *args: through_state_dict(*args, nested=True),
        through_file,
        through_pickle,
        lambda model, *_: copy.deepcopy(model).to("cpu").share_memory(),
    ],
    ids=["state_dict", "nested", "file", "pickle", "copy"],
)
def test_sharing_survives(carry, refiner, tmp_path):
    x = torch.randn(2, 16, 8, 8)
    carried = carry(refiner, x, tmp_path)
    assert torch.equal(carried(x), refiner(x))
    assert weight_copies(carried) == 2
    assert stored_bytes(carried) == stored_bytes(refiner)


def test_export_takes_shared_constants(refiner):
    x = torch.randn(2, 16, 8, 8)
    assert torch.equal(torch.export.export(refiner, (x,)).module()(x), refiner(x))


@pytest.mark.parametrize("table", [None, b"[]", b"\x78junk", b'{"region_1.x": 3}', b"\xff"])
def test_a_damaged_table_of_shared_constants_is_refused(table, refiner):
    state = refiner.state_dict()
    del state["shared_constants"]
    if table is not None:
        state["shared_constants"] = torch.tensor(list(table), dtype=torch.uint8)
    with pytest.raises(FxQuantError, match="Nothing was changed"):
        refiner.load_state_dict(state)
