"""The code in the pages on configuration and checkpoints runs as printed."""

import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import fxquant
from tests.support.calibration import small_batches, small_model
from tests.support.nets import Block, conv


def blocks(pytestconfig, page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (pytestconfig.rootpath / "docs" / page).read_text(), re.S)
    assert found
    return found


@pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")
def test_configuration(pytestconfig):
    stages = {"conv1": conv(3, 8), "layer1": nn.Sequential(Block(8)), "layer4": nn.Sequential(Block(8))}
    model, x = nn.Sequential(OrderedDict(stages, fc=nn.Linear(8, 4))).eval(), torch.randn(1, 3, 8, 8)
    names, prepared = {"model": model, "example_inputs": (x,)}, []
    for code in blocks(pytestconfig, "configuration.md", "python"):
        exec(code, names)
        prepared.append(names["prepared"])
    for text in blocks(pytestconfig, "configuration.md", "json"):
        prepared.append(fxquant.prepare_fx(model, fxquant.QConfigMapping.from_json(text), (x,)))
    for each in prepared:
        expected = each(x)
        assert (fxquant.convert_to_reference_fx(each)(x) - expected).norm() < 0.2 * expected.norm()


def test_checkpoints(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = small_batches()
    names = {"model": small_model(), "example_inputs": (batches[0],), "batches": batches}
    for code in blocks(pytestconfig, "checkpoints.md", "python"):
        exec(code, names)
        torch.testing.assert_close(
            fxquant.convert_fx(names["prepared"])(batches[0]), names["quantized"](batches[0])
        )
