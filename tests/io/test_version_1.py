"""Files that version 1 of each format wrote must open for ever."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch

import fxquant
from fxquant import steps
from fxquant.program import program, sizes
from tests.io.samples import FIXTURES, Windows, small_cnn
from tests.support.checks import sqnr
from tests.support.loops import Cell, Refiner


@pytest.fixture(scope="module")
def runs():
    return safetensors.torch.load_file(FIXTURES / "runs_v1.safetensors")


@pytest.mark.parametrize("name", ["model_v1", "exported_model_v1", "reference_model_v1"])
def test_a_saved_model_gives_what_it_gave(name, runs, backend):
    model = fxquant.load(FIXTURES / f"{name}.fxq", backend=backend)
    output = model(runs["x"], runs["tokens"])
    # Float ops differ in their last bits between CPUs, which can move a later rounding by one step.
    torch.testing.assert_close(output.picture, runs[f"{name}.picture"], rtol=0, atol=0.02)
    torch.testing.assert_close(output.scores, runs[f"{name}.scores"], rtol=0, atol=0.005)
    assert {"stem", "depthwise", "up", "query", "head"} <= {row.name for row in fxquant.summary(model).rows}


def test_a_state_dict_gives_what_it_gave(runs):
    with pytest.warns(fxquant.FxQuantWarning, match="without calibration"):
        model = fxquant.convert_fx(fxquant.prepare_fx(small_cnn(), None, (runs["x"],)))
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "state_dict_v1.safetensors"))
    assert torch.equal(model(runs["x"]), runs["state_dict_v1"])


@pytest.mark.parametrize(("name", "build"), [("cell", lambda: Cell(16, 16)), ("refiner", Refiner)])
def test_compressed_descriptions_and_shared_constants(name, build):
    stored = safetensors.torch.load_file(FIXTURES / "loops_v1.safetensors")
    x, y, prefix = stored[f"{name}.x"], stored[f"{name}.y"], f"{name}.state."
    with pytest.warns(fxquant.FxQuantWarning, match="(?i)calibration"):
        fresh = fxquant.convert_fx(fxquant.prepare_fx(build(), None, (x,)))
    fresh.load_state_dict({k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)})
    for model in (fresh, fxquant.load(FIXTURES / f"{name}_v1.fxq")):
        assert sqnr(y, model(x)) > 50


def test_programs_keep_the_names_that_files_use():
    """Files spell steps by class and field name. A new field needs a default, and none may be renamed."""
    classes = vars(steps) | vars(program) | vars(sizes)
    for name, old_fields in json.loads((FIXTURES / "program_fields_v1.json").read_text()).items():
        fields = dataclasses.fields(classes[name])
        required = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
        assert required <= set(old_fields) <= {f.name for f in fields}, name


@pytest.mark.parametrize("name", ["int16_v1", "int16_reference_v1", "int16_kept_v1"])
def test_16_bit_layers(name):
    """The first layer has a fixed range, and the others find their own."""
    stored = safetensors.torch.load_file(FIXTURES / "int16_v1.safetensors")
    model = fxquant.load(FIXTURES / f"{name}.fxq", **({"into": small_cnn()} if "kept" in name else {}))
    assert sqnr(stored["y"], model(stored["x"]).detach()) > 70
    assert [row.mode for row in fxquant.summary(model).rows if row.op == "conv"] == ["int16"] * 3


def test_observer_state_of_version_2_and_a_model_with_a_rotation():
    runs = safetensors.torch.load_file(FIXTURES / "windows_v1.safetensors")
    prepared = fxquant.prepare_fx(Windows().eval(), None, (runs["x"],))
    fxquant.load_observer_state(prepared, FIXTURES / "observer_state_v2.safetensors")
    for model in (fxquant.convert_fx(prepared), fxquant.load(FIXTURES / "windows_v1.fxq")):
        assert sqnr(runs["y"], model(runs["x"])) > 45
        assert "differ too much" in str(fxquant.summary(model)) and "rotation" in str(fxquant.summary(model))
