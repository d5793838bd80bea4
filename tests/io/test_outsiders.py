"""Everything that version 0.1 stored gives the answers that it gave, also where an op has gained a kernel since."""

import pickle
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch

import fxquant
from tests.io.outsiders import FRONTENDS, MODELS
from tests.io.samples import FIXTURES
from tests.support.checks import rows_of, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:.*stay.? in float", "ignore:.*without calibration")
_NEEDS_NUMPY_2 = pytest.mark.skipif(np.__version__ < "2", reason="pickled observers hold arrays of NumPy 2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outsiders")
    with tarfile.open(FIXTURES / "outsiders_v1.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


class Stored:
    def __init__(self, folder, name, frontend):
        self.stem, self.frontend, self.model = f"{folder / name}.{frontend}", frontend, MODELS[name]()
        self.model.load_state_dict(safetensors.torch.load_file(folder / f"{name}.float.safetensors"))
        self.runs = safetensors.torch.load_file(f"{self.stem}.runs.safetensors")

    def unpickled(self, kind):
        return torch.load(f"{self.stem}.{kind}.pt", weights_only=False)

    def prepared(self):
        return fxquant.prepare_fx(self.model, None, (self.runs["x"],), frontend=self.frontend)

    @torch.no_grad()
    def check(self, model, kind="converted"):
        # Rounding costs these models 54 dB. Float ops differ in their last bits between CPUs.
        assert sqnr(self.runs[kind], model(self.runs["x"])) > 80


@pytest.fixture(params=[(name, frontend) for name in MODELS for frontend in FRONTENDS], ids="-".join)
def stored(request, folder):
    return Stored(folder, *request.param)


@pytest.mark.parametrize("kind", ["converted", "reference"])
def test_saved_and_pickled_models(stored, kind):
    for model in (fxquant.load(f"{stored.stem}.{kind}.fxq"), stored.unpickled(kind)):
        stored.check(model, kind)
        if kind == "reference":
            stored.check(fxquant.lower_fx(model))


@_NEEDS_NUMPY_2
@pytest.mark.parametrize("kind", ["prepared", "refined", "trained"])
def test_pickled_models_convert_as_they_did(stored, kind):
    stored.check(fxquant.convert_fx(stored.unpickled(kind)), "converted" if kind == "prepared" else kind)


def test_observer_files(stored):
    fxquant.load_observer_state(prepared := stored.prepared(), f"{stored.stem}.observers.safetensors")
    stored.check(fxquant.convert_fx(prepared))


def test_a_converted_state_dict(stored):
    model = fxquant.convert_fx(stored.prepared())
    model.load_state_dict(safetensors.torch.load_file(f"{stored.stem}.state_dict.safetensors"))
    stored.check(model)


def test_a_prepared_state_dict(stored):
    (prepared := stored.prepared()).load_state_dict(stored.unpickled("prepared_state"))
    stored.check(fxquant.convert_fx(prepared))
    (reference := fxquant.convert_to_reference_fx(prepared)).load_state_dict(
        stored.unpickled("reference_state")
    )
    stored.check(reference, "reference")


def test_a_training_checkpoint(stored):
    mapping, example = fxquant.get_default_qat_qconfig_mapping(), (stored.runs["x"],)
    prepared = fxquant.prepare_qat_fx(stored.model.train(), mapping, example, frontend=stored.frontend)
    prepared.load_state_dict(stored.unpickled("trained_state"))
    stored.check(fxquant.convert_fx(prepared), "trained")


def test_mappings(folder):
    stored = Stored(folder, "upscaler", "symbolic")
    for mapping in (
        fxquant.load_qconfig_mapping(folder / "mapping.json"),
        torch.load(folder / "mapping.pt", weights_only=False),
    ):
        rows = rows_of(fxquant.quantize(stored.model, [stored.runs["x"]], mapping, progress=False))
        assert (rows["head"].mode, rows["shuffle"].mode) == ("dynamic", "float")


@pytest.fixture
def upscaler(folder):
    return Stored(folder, "upscaler", "symbolic")


def shuffles_in(model):
    return [row.kernel for row in rows_of(model).values() if "pixel" in row.op.lower()]


def test_a_converted_model_follows_the_borders_of_each_state_that_it_loads(upscaler):
    x, model = upscaler.runs["x"], fxquant.convert_fx(upscaler.prepared())
    recent = fxquant.quantize(upscaler.model, [x], progress=False)
    assert shuffles_in(model) == ["native pixel shuffle"] * 4
    holder = torch.nn.Sequential(pickle.loads(pickle.dumps(model)))
    old = safetensors.torch.load_file(f"{upscaler.stem}.state_dict.safetensors")
    holder.load_state_dict({f"0.{key}": tensor for key, tensor in old.items()})
    upscaler.check(holder)
    assert holder[0].state_dict().keys() == old.keys()
    holder[0].load_state_dict(recent.state_dict())
    assert torch.equal(holder(x), recent(x)) and shuffles_in(holder[0]) == shuffles_in(recent)


@pytest.mark.parametrize("strict", [True, False])
def test_a_damaged_state_with_other_borders_changes_nothing(upscaler, strict):
    x, old = upscaler.runs["x"], safetensors.torch.load_file(f"{upscaler.stem}.state_dict.safetensors")
    model = fxquant.quantize(upscaler.model, [x], progress=False)
    expected = model(x)
    for lost in old:
        with pytest.raises(fxquant.FxQuantError, match="Nothing was changed"):
            model.load_state_dict({key: tensor for key, tensor in old.items() if key != lost}, strict)
        assert torch.equal(model(x), expected)


def test_older_statistics_say_why_an_op_is_in_float_and_are_saved_as_what_they_are(upscaler):
    fxquant.load_observer_state(prepared := upscaler.prepared(), f"{upscaler.stem}.observers.safetensors")
    assert "before it had a kernel" in rows_of(fxquant.convert_fx(prepared))["shuffle"].notes[0]
    older = fxquant.get_observer_state_dict(prepared)
    fxquant.load_observer_state_dict(again := upscaler.prepared(), fxquant.merge_observer_states([older]))
    upscaler.check(fxquant.convert_fx(again))

    (recent := upscaler.prepared())(upscaler.runs["x"])
    newer = fxquant.get_observer_state_dict(recent)
    with pytest.raises(fxquant.FxQuantError, match="kernels for different ops"):
        fxquant.merge_observer_states([older, newer])
    fxquant.load_observer_state_dict(again, newer)
    assert rows_of(fxquant.convert_fx(again)) == rows_of(fxquant.convert_fx(recent))
