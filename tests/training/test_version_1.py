"""Checkpoints that version 0.1 wrote in the middle of training still load, and training goes on as it did there.

For each model, the fixture holds the pickled prepared model and its state_dict after `step(prepared, x)`, and
what the next such step returned.
"""

import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import sqnr
from tests.support.nets import conv, net
from tests.support.training import prepare, step

FIXTURE = Path(__file__).parent / "qat_checkpoints_v1.pt"


def convolutional():
    class Norm(nn.BatchNorm2d):
        def forward(self, x):
            self.num_batches_tracked.add_(1) if self.training else None
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)

    def forward(m, x):
        y = m.body(x)
        return (m.head(y), m.aux(y)) if m.training else m.head(y)

    body = nn.Sequential(conv(2, 2), nn.BatchNorm2d(2), nn.Dropout(), conv(2, 2), Norm(2), nn.Tanh(), Norm(2))
    return net(forward, body=body, head=conv(2, 2), aux=conv(2, 2)).train()


def transformer():
    return nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1, 4, batch_first=True))


def stored(name):
    return torch.load(FIXTURE)[name]


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_training_resumes(form):
    saved = stored("convolutional")
    if form == "pickle":
        pytest.importorskip("numpy._core", reason="NumPy 2 wrote the pickle's arrays")
        prepared = pickle.loads(saved["pickle"].numpy().tobytes())
    else:
        (prepared := prepare(convolutional(), saved["x"])).load_state_dict(saved["state_dict"])
    assert [name for name, _ in prepared.named_parameters()] == saved["parameters"]  # optimizers go by order
    torch.testing.assert_close(step(prepared, saved["x"]), saved["next"])
    prepared.eval().apply(fxquant.disable_observer)
    assert sqnr(prepared(saved["x"]).detach(), fxquant.convert_fx(prepared)(saved["x"])) > 40


def test_a_state_dict_loads_that_held_a_transformer_layer_whole():
    saved = stored("transformer")
    prepared = prepare(transformer(), saved["x"])
    # These sites saw no data then, and are named after ops that differ between versions of torch.
    unused = "observers.1_"
    state = {key: value for key, value in saved["state_dict"].items() if not key.startswith(unused)}
    prepared.load_state_dict(state | {k: v for k, v in prepared.state_dict().items() if k.startswith(unused)})
    assert [name for name, _ in prepared.named_parameters()] == saved["parameters"]
    assert sqnr(saved["next"][0][0], step(prepared, saved["x"])[0][0]) > 25
