"""Observer files: resuming in another process, checkpoints from `calibrate`, and the version 1 sample."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxquant
from fxquant import FxQuantError
from fxquant.io import container
from tests.support.calibration import assert_same_state, calibrated, mapping_with, small_batches
from tests.support.nets import TinyResNet, TinyUNet

SAMPLE = Path(__file__).parent / "fixtures" / "observer_state_v1.safetensors"


def images(model):
    return model.eval(), [(torch.randn(2, 3, 32, 32) * (index + 1),) for index in range(4)]


def sentences():
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(vocab_size=50, dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    batches = [
        (torch.randint(50, (2, n)), (torch.arange(n) < torch.tensor([[n], [3]])).long()) for n in range(5, 9)
    ]
    return DistilBertModel(config).eval(), batches


RUNS = {
    "resnet": (lambda: images(TinyResNet()), None),
    "unet": (lambda: images(TinyUNet()), None),
    "distilbert": (sentences, None),
    "minmax": (lambda: images(TinyResNet()), mapping_with(fxquant.MinMaxObserver.with_args(eps=0.02))),
    "average": (lambda: images(TinyResNet()), mapping_with(fxquant.MovingAverageMinMaxObserver)),
    "percentile": (lambda: images(TinyResNet()), mapping_with(fxquant.PercentileObserver)),
}


def fresh(name):
    torch.manual_seed(0)
    build, mapping = RUNS[name]
    model, batches = build()
    return fxquant.prepare_fx(model, mapping, batches[0]), batches


def start_every_run(folder):
    for name in RUNS:
        prepared, batches = fresh(name)
        fxquant.calibrate(prepared, batches[:2], progress=False)
        fxquant.save_observer_state(prepared, Path(folder, name))


@pytest.fixture(scope="module")
def half_done(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("checkpoints")
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_resuming_in_a_new_process_gives_the_model_of_an_unbroken_run(name, half_done):
    (resumed, batches), (unbroken, _) = fresh(name), fresh(name)
    fxquant.load_observer_state(resumed, half_done / name)
    fxquant.calibrate(resumed, batches[2:], progress=False)
    fxquant.calibrate(unbroken, batches, progress=False)
    assert_same_state(resumed, unbroken)
    outputs = [fxquant.convert_fx(each, backend="portable")(*batches[0])[0] for each in (resumed, unbroken)]
    assert torch.equal(*outputs)


def test_calibrate_resumes_from_its_last_checkpoint(tmp_path):
    batches, options = (
        small_batches(7),
        {"checkpoint": tmp_path / "state", "checkpoint_every": 2, "resume": True},
    )

    def interrupted():
        yield from batches[:5]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fxquant.calibrate(calibrated(), interrupted(), **options)
    assert fxquant.load_observer_state(calibrated(), tmp_path / "state").batches == 4
    for _ in range(2):  # the second time, nothing is left to do
        assert_same_state(fxquant.calibrate(calibrated(), batches, **options), calibrated(batches))
    with pytest.raises(FxQuantError, match="covers 7 batches"):
        fxquant.calibrate(calibrated(), batches[:3], **options)
    fxquant.save_observer_state(calibrated(batches), tmp_path / "state")
    with pytest.raises(FxQuantError, match="not written by calibrate"):
        fxquant.calibrate(calibrated(), batches, **options)


def sample_model():
    """The sample file holds this model's statistics for the inputs [-1, 0, 2] and [0.5, 1, 4]."""
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0, 0, 1], [0, -1, 0.5]])
    model[2].weight.data = torch.tensor([[1.0, -1]])
    histogram = fxquant.QConfig(
        fxquant.HistogramObserver.with_args(bins=512), fxquant.default_weight_observer
    )
    mapping = mapping_with(fxquant.MinMaxObserver).set_module_name("0", histogram)
    return fxquant.prepare_fx(model.eval(), mapping, (torch.zeros(2, 3),))


def test_the_version_1_sample_still_loads():
    loaded, expected = sample_model(), sample_model()
    expected(torch.tensor([[-1, 0, 2], [0.5, 1, 4]]))
    assert fxquant.load_observer_state(loaded, SAMPLE).batches == 1
    assert fxquant.get_observer_state_dict(loaded)["1:out/observer.max_val"] == 4.5
    fresh = fxquant.get_observer_state_dict(expected)
    in_version_1 = {key: tensor for key, tensor in fresh.items() if not key.endswith("/samples.counts")}
    torch.testing.assert_close(dict(fxquant.get_observer_state_dict(loaded)), in_version_1)


def spoiled(tensor, generator):
    filled = tensor.clone()
    filled.view(-1)[generator.randrange(tensor.numel())] = generator.choice(
        [torch.nan, torch.inf, -1e30, 0] if tensor.is_floating_point() else [0, 48, 255]
    )
    choices = [
        tensor.flatten()[:0],
        tensor.flatten()[:1],
        tensor[None],
        tensor.half(),
        tensor.bool(),
        -tensor,
    ]
    return generator.choice([filled, filled, filled, *choices])


def test_a_well_formed_file_with_wrong_contents_is_refused_whole_or_converts(tmp_path):
    state, generator = container.read(SAMPLE, "observer_state", 1).tensors, random.Random(0)
    prepared, refused = sample_model(), 0
    for _ in range(300):
        key, before = generator.choice(sorted(state)), fxquant.get_observer_state_dict(prepared)
        edited = state | {key: spoiled(state[key], generator)}
        fxquant.save_observer_state(edited, tmp_path / "state")
        try:
            fxquant.load_observer_state(prepared, tmp_path / "state")
            fxquant.merge_observer_states([state, edited])
        except FxQuantError as error:
            refused += 1
            if "nothing was loaded" in str(error):
                assert_same_state(prepared, before)
        else:
            assert fxquant.convert_to_reference_fx(prepared)(torch.ones(1, 3)).isfinite().all()
    assert refused > 200


if __name__ == "__main__":
    start_every_run(sys.argv[1])
