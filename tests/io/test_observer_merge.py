import pytest
import torch
from torch.ao import quantization as ao

import fxquant
from fxquant import FxQuantError, get_observer_state_dict, load_observer_state_dict, merge_observer_states
from fxquant.io.observer_state import sites_of
from tests.support.calibration import (
    PeakObserver,
    assert_same_state,
    calibrated,
    mapping_with,
    small_batches,
    small_model,
)

BATCHES = [batch * scale for batch, scale in zip(small_batches(), (1e-9, 1e-9, 1, 1, 30, 1), strict=True)]
SHARDS = [BATCHES[:2], [], BATCHES[2:3], BATCHES[3:]]


class DeclaredPeak(fxquant.ObserverBase):
    merge_rules = {"peak": "max", "calls": "sum"}  # noqa: RUF012

    def __init__(self):
        super().__init__(torch.qint8)
        self.register_buffer("peak", torch.tensor(0.0))
        self.calls = 0

    def forward(self, x):
        self.peak, self.calls = self.peak.maximum(x.abs().max()), self.calls + 1
        return x

    def calculate_qparams(self):
        return self.peak / 127, torch.tensor(0)


def states_of(mapping=None, shards=SHARDS):
    return [get_observer_state_dict(calibrated(shard, mapping)) for shard in shards]


@pytest.mark.parametrize(
    "observer",
    [
        fxquant.MinMaxObserver,
        fxquant.HistogramObserver,
        fxquant.PercentileObserver,
        ao.MinMaxObserver,
        DeclaredPeak,
    ],
)
def test_merged_shards_equal_one_run_in_any_order(observer):
    mapping = mapping_with(observer)
    states, whole = states_of(mapping), get_observer_state_dict(calibrated(BATCHES, mapping))
    for parts in (
        states,
        states[::-1],
        [merge_observer_states(states[:2]), merge_observer_states(states[2:])],
    ):
        merged = calibrated([], mapping)
        load_observer_state_dict(merged, merge_observer_states(parts))
        for key, value in get_observer_state_dict(merged).items():
            torch.testing.assert_close(value, whole[key], rtol=1e-12 if "total" in key else 0, atol=0)
    assert_same_state(states[0], states_of(mapping, SHARDS[:1])[0])


def test_moving_averages_are_weighted_by_their_data():
    states = states_of(mapping_with(fxquant.MovingAverageMinMaxObserver))
    key = "1:out/observer.max_val"
    expected = (2 * states[0][key] + states[2][key] + 3 * states[3][key]) / 6
    torch.testing.assert_close(merge_observer_states(states)[key], expected)


def test_torch_ao_histograms_merge_to_within_a_bin():
    mapping = mapping_with(ao.HistogramObserver.with_args(bins=128))
    batches = small_batches(3)
    merged = calibrated([], mapping)
    load_observer_state_dict(
        merged, merge_observer_states(states_of(mapping, [[batch] for batch in batches]))
    )
    actual = next(iter(sites_of(merged).values())).observer.histogram.cumsum(0)
    exact = torch.cat(batches).histc(128).cumsum(0)
    assert actual[-1] == pytest.approx(float(exact[-1]))
    assert (exact[:-2] - 0.1 <= actual[1:-1]).all() and (actual[1:-1] <= exact[2:] + 0.1).all()


def test_files_merge_and_the_result_can_be_saved(tmp_path):
    states = states_of()
    for index, state in enumerate(states):
        fxquant.save_observer_state(state, tmp_path / f"{index}.safetensors")
    assert_same_state(merge_observer_states(sorted(tmp_path.iterdir())), merge_observer_states(states))


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (lambda: [], "no states"),
        (lambda: states_of()[0], "list"),
        (lambda: [states_of()[0], {}], "'1:out': it is missing from shard 1"),
        (lambda: [get_observer_state_dict(calibrated(seed=seed)) for seed in (0, 1)], "other weights"),
        (lambda: states_of(mapping_with(PeakObserver)), "merge_rules"),
    ],
)
def test_refusals(states, message):
    with pytest.raises(FxQuantError, match=message):
        merge_observer_states(states())


def test_ranges_from_training_are_not_passed_off_as_merged():
    states = []
    for batch in BATCHES[2:4]:
        training = fxquant.prepare_qat_fx(small_model().train(), None, (batch,))
        training(batch)
        states.append(get_observer_state_dict(training))
    with pytest.raises(FxQuantError, match="DistributedDataParallel"):
        merge_observer_states(states)


def test_syncing_needs_a_process_group():
    with pytest.raises(FxQuantError, match="init_process_group"):
        fxquant.sync_observers(calibrated())
