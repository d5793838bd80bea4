"""Models under copy, pickle, state_dict, torch.compile, torch.export and torch.jit."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError
from tests.support import torchscript
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, image


class Mixed(nn.Module):
    """Two regions with float parameters between them, channels that call for gains, and an idle layer."""

    def __init__(self, width=8):
        super().__init__()
        self.a, self.depthwise = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, groups=width)
        self.norm, self.fc, self.idle = nn.GroupNorm(2, width), nn.Linear(width, 5), nn.Linear(3, 2)
        spread = torch.logspace(-1.5, 1.5, width)
        self.a.weight.data *= spread[:, None, None, None]
        self.a.bias.data *= spread
        self.depthwise.weight.data /= spread[:, None, None, None]
        self.norm.weight.data.uniform_(0.5, 2)
        self.eval()

    def forward(self, x, rows):
        y = self.norm(self.depthwise(F.relu(self.a(x))))
        return self.fc(y.mean((2, 3))), self.idle(rows)


def float_norm():
    return fxquant.get_default_qconfig_mapping().set_module_name("norm", None)


def mixed_inputs(batch=2, size=8, rows=3):
    return image(3, size, size, batch), torch.randn(rows, 3)


def calibrated(model, backend="portable"):
    with pytest.warns(fxquant.FxQuantWarning, match="never reached idle"):
        return converted_on(model, mixed_inputs(rows=0), float_norm(), backend)


def uncalibrated(model):
    with pytest.warns(fxquant.FxQuantWarning, match="without calibration"):
        return fxquant.convert_fx(
            fxquant.prepare_fx(model, float_norm(), mixed_inputs(rows=0)), backend="portable"
        )


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(1)
    return calibrated(Mixed(), "native")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: through_torch_save(model, weights_only=False),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_every_stage_survives_copying(how, frontend):
    duplicate, x = COPIES[how], image(3)
    prepared = prepared_on(TinyResNet(), (x,), frontend=frontend)
    reference = fxquant.convert_to_reference_fx(prepared)
    converted = fxquant.lower_fx(reference, backend="portable")
    expected = converted(x)
    assert_equal(fxquant.convert_fx(duplicate(prepared), backend="portable")(x), expected)
    assert_equal(duplicate(reference)(x), reference(x))
    assert_equal(fxquant.lower_fx(duplicate(reference), backend="portable")(x), expected)
    twin = duplicate(converted)
    assert fxquant.summary(twin) == fxquant.summary(converted)
    assert_equal(twin(x), expected)
    for buffer in twin.buffers():
        buffer.mul_(2)
    assert not torch.equal(twin(x), expected)
    assert_equal(converted(x), expected)


CARRIERS = {
    "as it is": lambda state: state,
    "torch.save": lambda state: through_torch_save(state, weights_only=True),
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
}


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_state_dict_carries_the_choices_made_from_statistics(carrier, nested):
    source, fresh, inputs = calibrated(Mixed()), uncalibrated(Mixed()), mixed_inputs()
    assert any(quant.gain for quant in source.region_0.program.formats.values())
    with pytest.raises(FxQuantError, match="without calibration"):
        fresh(*inputs)
    wrap = (lambda model: nn.ModuleDict({"part": model})) if nested else (lambda model: model)
    wrap(fresh).load_state_dict(CARRIERS[carrier](wrap(source).state_dict()))
    assert_equal(fresh(*inputs), source(*inputs))
    assert fxquant.summary(fresh) == fxquant.summary(source)
    assert {row.name: row.mode for row in fxquant.summary(fresh).rows}["idle"] == "dynamic"


def last_scale(state):
    return [key for key in state if "region_1" in key and "scale" in key][-1]


DAMAGE = {
    "empty region": lambda s: [s.pop(key) for key in list(s) if "region_1" in key],
    "lost constant": lambda s: s.pop(last_scale(s)),
    "NaN scale": lambda s: s[last_scale(s)].fill_(torch.nan),
    "half precision": lambda s: s.update({last_scale(s): s[last_scale(s)].half()}),
    "lost float weight": lambda s: s.pop(next(key for key in s if "norm.weight" in key)),
    "other float shape": lambda s: s.update({next(key for key in s if "norm.bias" in key): torch.zeros(3)}),
    "garbled description": lambda s: [s[key].fill_(7) for key in s if key.endswith("1.description")],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("nested", [False, True])
def test_loading_a_state_dict_is_all_or_nothing(damage, nested, quantized):
    target, inputs = calibrated(Mixed()), mixed_inputs()
    before = target(*inputs)
    wrap = (lambda model: nn.ModuleDict({"part": model})) if nested else (lambda model: model)
    state = copy.deepcopy(wrap(quantized).state_dict())
    DAMAGE[damage](state)
    with pytest.raises(FxQuantError, match=r"region_1|norm"):
        wrap(target).load_state_dict(state)
    assert_equal(target(*inputs), before)


def test_the_state_of_another_model_is_refused(quantized):
    target, inputs = calibrated(Mixed()), mixed_inputs()
    before = target(*inputs)
    extra = quantized.state_dict() | {"extra": torch.zeros(1)}
    for state in ({}, Mixed().state_dict(), calibrated(Mixed(width=4)).state_dict(), extra):
        with pytest.raises(RuntimeError, match="same model"):
            target.load_state_dict(state)
    assert_equal(target(*inputs), before)
    target.load_state_dict({"norm.bias": torch.ones(8)}, strict=False)
    assert target.norm.bias.eq(1).all()


def test_compile_follows_new_sizes_and_new_state(quantized):
    model = calibrated(Mixed(), "native")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for inputs in (mixed_inputs(), mixed_inputs(5, 11)):
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
        model.load_state_dict(quantized.state_dict())
        torch.testing.assert_close(compiled(*inputs), quantized(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_batch_free_and_can_be_saved(quantized, strict):
    free = ({0: torch.export.Dim("batch")}, None)
    program = torch.export.export(quantized, mixed_inputs(), dynamic_shapes=free, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    for module in (program.module(), torch.export.load(file).module()):
        for batch in (1, 5):
            inputs = mixed_inputs(batch)
            assert_equal(module(*inputs), quantized(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_jit_trace_is_right_and_scripting_raises(quantized):
    traced, inputs = torchscript.trace(quantized, mixed_inputs()), mixed_inputs(3, 10)
    torch.jit.save(traced, file := io.BytesIO())
    file.seek(0)
    for module in (traced, torch.jit.load(file)):
        assert_equal(module(*inputs), quantized(*inputs))
    with pytest.raises(FxQuantError, match=r"torch\.jit\.trace"):
        torchscript.script(quantized)


def test_casts_and_moves_leave_the_integers_alone():
    x = image(3)
    model = converted_on(TinyResNet(), (x,), backend="native")
    expected = model(x)
    assert_equal(model.half().to(memory_format=torch.channels_last).to("cpu").float()(x), expected)
    with pytest.raises(FxQuantError, match="float16"):
        model.half()(x.half())
    assert all(buffer.is_shared() for buffer in model.share_memory().buffers())
    assert_equal(model(x), expected)
    state = model.state_dict()
    assert all(buffer.is_meta for buffer in model.to("meta").buffers())
    model.load_state_dict(state, assign=True)
    assert_equal(model(x), expected)
