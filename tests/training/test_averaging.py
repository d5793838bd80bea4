"""Copies of a prepared model that average its state from outside convert to a right model."""

import copy
import warnings

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fxquant
from tests.support.checks import sqnr
from tests.support.nets import image
from tests.support.training import block, prepare, step


def as_detectors_do(model, decay=0.8):
    average = copy.deepcopy(model).eval()

    def update(live):
        state = live.state_dict()
        for name, value in average.state_dict().items():
            if value.is_floating_point():
                value.mul_(decay).add_(state[name], alpha=1 - decay)

    return average, update


def of_timm(name, **options):
    def start(model):
        average = getattr(pytest.importorskip("timm.utils"), name)(model, decay=0.99, **options)
        return average.module, average.update

    return start


def of_torch(**options):
    def start(model):
        average = AveragedModel(model, **options)
        return average.module, average.update_parameters

    return start


AVERAGES = {
    "floats": as_detectors_do,
    "floats, slowly": lambda model: as_detectors_do(model, 0.9999),
    "timm 2": of_timm("ModelEmaV2"),
    "timm 3": of_timm("ModelEmaV3"),
    "timm 3, parameters": of_timm("ModelEmaV3", exclude_buffers=True),
    "swa": of_torch(),
    "swa, buffers": of_torch(use_buffers=True),
    "ema, buffers": of_torch(use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
}


def averaged(start, mapping=None):
    model = block()
    with torch.no_grad():  # as in a trained model, the norms' statistics suit the data
        for _ in range(30):
            model(image(3, batch=8))
    live = prepare(model, image(3), mapping=mapping)
    average, update = start(live)
    for _ in range(8):
        step(live, image(3, batch=8))
        update(live)
    return live, average, update


def assert_converts(average):
    x = image(3)
    with warnings.catch_warnings(action="error", category=fxquant.FxQuantWarning):
        quantized = fxquant.convert_fx(average)
    average.eval().apply(fxquant.disable_observer).apply(fxquant.enable_fake_quant)
    assert fxquant.summary(quantized).int8_share == 1
    assert sqnr(average(x), quantized(x)) > 35
    assert sqnr(average.apply(fxquant.disable_fake_quant)(x), quantized(x)) > 28


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_from_before_the_first_batch_converts(kind):
    assert_converts(averaged(AVERAGES[kind])[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["floats", "timm 3"])
def test_so_does_one_with_torch_aos_fake_quantizers(kind):
    mapping = pytest.importorskip("torch.ao.quantization").get_default_qat_qconfig_mapping("qnnpack")
    assert_converts(averaged(AVERAGES[kind], mapping)[1])


def test_averaging_goes_on_after_validation_in_inference_mode():
    live, average, update = averaged(as_detectors_do)
    with torch.inference_mode():
        average.apply(fxquant.enable_observer)(image(3))
    update(live)
    resumed = prepare(block(), image(3))
    resumed.load_state_dict(average.state_dict())
    assert_converts(resumed)
