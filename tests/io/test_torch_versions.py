"""Saved models and pickles that the oldest and the newest torch wrote open on every version.

`python -m tests.io.test_torch_versions` writes the fixture for the torch that runs it.
"""

import pickle
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.io.samples import FIXTURES
from tests.support.checks import prepared_on, sqnr

FRONTENDS = ("symbolic", "export")


class Sequences(nn.Module):
    """Leaves float modules and functions in the graph, whose arguments vary between versions of torch."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc, self.lstm = nn.Conv1d(2, 4, 3), nn.Linear(4, 2), nn.LSTM(4, 4, batch_first=True)
        self.norms = nn.Sequential(nn.InstanceNorm1d(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4, affine=False))

    def forward(self, x):
        y = F.interpolate(self.norms(self.conv(x)), scale_factor=2, mode="linear")
        return self.fc(self.lstm(y.transpose(1, 2))[0])


def write(path):
    torch.manual_seed(0)
    model, example, x = Sequences().eval(), torch.randn(64, 2, 9), torch.randn(3, 2, 7)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, TemporaryDirectory() as folder:
        for frontend in FRONTENDS:
            prepared = prepared_on(model, (example,), frontend=frontend)
            converted = fxquant.convert_fx(prepared)
            fxquant.save(converted, Path(folder, "model.fxq"))
            archive.write(Path(folder, "model.fxq"), f"{frontend}.fxq")
            case = prepared, converted, x, model(x).detach(), converted(x).detach()
            archive.writestr(f"{frontend}.pickle", pickle.dumps(case))


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("version", ["2.10", "2.16"])
def test_models_from_another_torch_give_the_same_answers(version, frontend, tmp_path):
    with zipfile.ZipFile(FIXTURES / f"torch_{version}.zip") as archive:
        loaded = fxquant.load(archive.extract(f"{frontend}.fxq", tmp_path))
        prepared, converted, x, in_float, in_int8 = pickle.loads(archive.read(f"{frontend}.pickle"))
    # Float ops differ in their last bits between versions, which can move a value to the next integer.
    for model in (loaded, converted, fxquant.convert_fx(prepared)):
        assert sqnr(in_int8, model(x)) > 50
        assert sqnr(in_float, model(x)) > 30
    torch.testing.assert_close(prepared(x), in_float)


if __name__ == "__main__":
    write(FIXTURES / f"torch_{'.'.join(torch.__version__.split('.')[:2])}.zip")
