import copy
import io

import pytest
import torch
from torch.ao import quantization as ao

import fxquant
from fxquant import FxQuantError, get_observer_state_dict, load_observer_state_dict
from tests.support.calibration import (
    PeakObserver,
    assert_same_state,
    calibrated,
    mapping_with,
    small_batches,
    small_model,
)

BATCHES = small_batches()
OBSERVERS = [
    fxquant.MinMaxObserver.with_args(eps=0.05),
    fxquant.MovingAverageMinMaxObserver.with_args(averaging_constant=0.3),
    fxquant.HistogramObserver.with_args(bins=512),
    fxquant.PercentileObserver.with_args(percentile=99),
    fxquant.FixedQParamsObserver.with_args(scale=0.1, zero_point=100),
    ao.MinMaxObserver.with_args(eps=0.05),
    ao.HistogramObserver.with_args(bins=64),
    PeakObserver,
]


def through_torch_save(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def outputs(prepared):
    return fxquant.convert_to_reference_fx(prepared)(BATCHES[0])


@pytest.mark.parametrize("mapping", [None, *map(mapping_with, OBSERVERS)])
def test_loading_and_going_on_equals_an_unbroken_run(mapping):
    first_half, resumed = calibrated(BATCHES[:3], mapping), calibrated(BATCHES[5:], mapping)
    load_observer_state_dict(resumed, through_torch_save(get_observer_state_dict(first_half)))
    assert torch.equal(outputs(resumed), outputs(first_half))
    for batch in BATCHES[3:]:
        resumed(batch)
    assert_same_state(resumed, calibrated(BATCHES, mapping))


def test_a_fresh_model_converts_to_the_same_integers_with_no_data():
    source, by_observers, by_state_dict = calibrated(BATCHES), calibrated(), calibrated()
    load_observer_state_dict(by_observers, get_observer_state_dict(source))
    by_state_dict.load_state_dict(through_torch_save(source.state_dict()))
    expected = fxquant.convert_fx(source)(BATCHES[0])
    for prepared in (by_observers, by_state_dict):
        assert torch.equal(fxquant.convert_fx(prepared)(BATCHES[0]), expected)


def test_keys_say_where_the_observer_stands_and_values_are_a_snapshot():
    prepared = calibrated(BATCHES[:1])
    state = get_observer_state_dict(prepared)
    assert state["1:out/observer.max_val"] == small_model()[:2](BATCHES[0]).max()
    before = copy.deepcopy(state)
    load_observer_state_dict(prepared, state)
    prepared(BATCHES[3])
    assert_same_state(state, before)


def edited(key, value):
    def edit(state):
        state.pop(key, None)
        return state if value is None else state | {key: value}

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: {}, "missing from the state: .*'1:out'"),
        (
            lambda state: {k.replace("1:out", "9:out"): v for k, v in state.items()},
            "not in the model: '9:out'",
        ),
        (lambda state: get_observer_state_dict(calibrated(BATCHES, seed=1)), "other weights"),
        (lambda state: get_observer_state_dict(calibrated([], mapping_with(OBSERVERS[0]))), "MinMaxObserver"),
        (lambda state: get_observer_state_dict(calibrated([], mapping_with(OBSERVERS[2]))), "bins=512"),
        (lambda state: calibrated().state_dict(), "load_state_dict"),
        (lambda state: {"activation_post_process_0.eps": torch.ones(1)}, "torch.ao's observer state"),
        (lambda state: "stats.safetensors", "load_observer_state"),
        (edited("1:out/observer.min_val", None), "min_val.*'1:out'"),
        (edited("1:out/observer.min_val", torch.zeros(3)), "min_val.*'1:out'"),
        (edited("1:out/observer.min_val", torch.tensor(torch.nan)), "range.*'1:out'"),
        (edited("1:out/observer.extra", torch.zeros(1)), "extra.*'1:out'"),
        (edited("1:out/attribute.forward.int", torch.tensor(1)), "forward.*'1:out'"),
        (edited("1:out/channels.total", torch.zeros(3).double()), "contradict.*'1:out'"),
        (edited("1:out/observer.distribution.counts", -torch.ones(2, 2048).long()), "contradict.*'1:out'"),
        (edited("1:out/description", None), "description.*'1:out'"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(edit, message):
    target = calibrated(BATCHES[:1])
    with pytest.raises(FxQuantError, match=message):
        load_observer_state_dict(target, edit(get_observer_state_dict(calibrated(BATCHES))))
    assert_same_state(target, calibrated(BATCHES[:1]))


def test_after_a_config_change_what_still_fits_can_be_loaded():
    state = get_observer_state_dict(calibrated(BATCHES))
    own = fxquant.QConfig(fxquant.MinMaxObserver, fxquant.default_weight_observer)
    target = calibrated(
        [], fxquant.get_default_qconfig_mapping().set_module_name("0", None).set_module_name("2", own)
    )
    with pytest.warns(fxquant.FxQuantWarning, match="1:out"):
        report = load_observer_state_dict(target, state, strict=False)
    assert (list(report.mismatched), len(report.unexpected), report.missing) == (["1:out"], 1, [])
    after = get_observer_state_dict(target)
    assert report.loaded and after["1:out/channels.count"].numel() == 0
    assert all(torch.equal(after[key], state[key]) for key in after if key.split("/")[0] in report.loaded)


def test_a_users_settings_are_compared_and_unsavable_statistics_refused():
    class Hoarder(PeakObserver):
        def forward(self, x):
            self.means.append(x)
            return x

    state = get_observer_state_dict(calibrated(BATCHES, mapping_with(PeakObserver)))
    with pytest.raises(FxQuantError, match="headroom"):
        load_observer_state_dict(calibrated([], mapping_with(PeakObserver.with_args(headroom=2))), state)
    with pytest.raises(FxQuantError, match="register_buffer"):
        get_observer_state_dict(calibrated(BATCHES[:1], mapping_with(Hoarder)))


def test_only_a_prepared_model_has_observer_state():
    for model in (small_model(), fxquant.convert_fx(calibrated(BATCHES[:1])), None):
        with pytest.raises(FxQuantError, match="prepare_fx"):
            get_observer_state_dict(model)
