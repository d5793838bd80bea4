"""`calibrate` resumes only on the data that its checkpoint covers, and fails early if it cannot save."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fxquant
from fxquant import FxQuantError, FxQuantWarning
from fxquant.io import container
from fxquant.io.data_digest import DataDigest
from tests.support.calibration import PeakObserver, assert_same_state, calibrated, mapping_with, small_batches
from tests.support.processes import run_python

BATCHES = small_batches(4)


def run(prepared, batches, path, **options):
    return fxquant.calibrate(prepared, batches, checkpoint=path, progress=False, **{"resume": True} | options)


@pytest.fixture
def path(tmp_path):
    run(calibrated(), BATCHES[:3], tmp_path / "state")
    return tmp_path / "state"


def one_value_changed():
    batches = [batch.clone() for batch in BATCHES]
    batches[1][1, 2, 17, 5] += 1
    return batches


@pytest.mark.parametrize(
    ("batches", "to_inputs", "cause"),
    [
        (one_value_changed, None, "other values"),
        (lambda: BATCHES, lambda batch: batch / 2, "other values"),
        (lambda: iter(BATCHES[1:]), None, "other values"),
        (lambda: BATCHES[2::-1], None, "another order"),
        (lambda: torch.cat(BATCHES).split(1), None, "other shapes"),
        (lambda: iter(BATCHES[:2]), None, "only 2"),
        (lambda: [], None, "only 0"),
    ],
)
def test_other_data_is_refused_and_nothing_changes(batches, to_inputs, cause, path):
    prepared, written = calibrated(BATCHES[3:]), path.read_bytes()
    with pytest.raises(FxQuantError, match=f"state covers 3 batches.*{cause}.*resume=False"):
        run(prepared, batches(), path, to_inputs=to_inputs)
    assert_same_state(prepared, calibrated(BATCHES[3:]))
    assert path.read_bytes() == written


def test_the_same_inputs_resume_in_any_wrapping_and_may_go_on(path):
    skipped = [x.to(memory_format=torch.channels_last) for x in BATCHES[:3]]
    labelled = ({"x": x, "y": torch.rand(2)} for x in [*skipped, BATCHES[3]])
    assert_same_state(
        run(calibrated(), labelled, path, to_inputs=lambda item: item["x"]), calibrated(BATCHES)
    )
    assert_same_state(run(calibrated(), BATCHES, path), calibrated(BATCHES))


def test_another_models_checkpoint_is_refused_before_any_data_is_read(path):
    batches = iter(BATCHES)
    with pytest.raises(FxQuantError, match="other weights"):
        run(calibrated(seed=1), batches, path)
    assert next(batches) is BATCHES[0]


def test_a_failure_after_resuming_counts_the_skipped_batches(path):
    with pytest.raises(FxQuantError, match="batch 3"):
        run(calibrated(), [*BATCHES[:3], torch.zeros(2, 5, 30, 30)], path)


def test_the_record_of_the_data_is_only_hashes(path):
    document = container.read(path, "observer_state", 2).document
    assert document.keys() == {"batches", "data"}
    assert [len(bytes.fromhex(value)) for value in document["data"].values()] == [32] * 3


def digest_of(batch):
    digest = DataDigest()
    digest.add(batch)
    return digest.to_json()["ordered"]


def odd_batch():
    x = torch.arange(6.0).view(2, 3)
    tensors = [x.bfloat16(), x.bool(), x[0, 1], x[:0], x[:1, :1].expand(2, 2), x.to_sparse(), (x * 1j).conj()]
    return {"tensors": tensors, "names": {"a", "b", "c", "d"}, "opaque": object(), "array": x.numpy()}


def test_digests_agree_between_processes_and_tell_values_apart():
    code = "from tests.io.test_resuming import *; print(digest_of(odd_batch()))"
    assert run_python(code, PYTHONHASHSEED="7").strip() == digest_of(dict(reversed(odd_batch().items())))
    values = [
        1,
        True,
        "1",
        None,
        [1],
        {"a": 1},
        {"b": 1},
        torch.zeros(2),
        torch.zeros(2).int(),
        torch.zeros(1, 2),
    ]
    assert len(set(map(digest_of, values))) == len(values)


def test_a_checkpoint_with_no_record_of_its_data_resumes_with_a_warning(tmp_path):
    """Version 0.1.0 wrote the fixture, after the first two of these batches."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False)).eval()
    model[0].weight.data = torch.tensor([[1.0, 2], [0, -1]])
    batches = list(torch.tensor([[[-4.0, 1]], [[2, 3]], [[0.5, 8]]]))
    resumed, unbroken = (
        fxquant.prepare_fx(model, mapping_with(fxquant.MinMaxObserver), (batches[0],)) for _ in "ab"
    )
    path = shutil.copyfile(
        Path(__file__).parent / "fixtures/checkpoint_without_digests.safetensors", tmp_path / "a"
    )
    with pytest.warns(FxQuantWarning, match="no record of its data"):
        run(resumed, batches, path)
    fxquant.calibrate(unbroken, batches, progress=False)
    states = [dict(fxquant.get_observer_state_dict(each)) for each in (resumed, unbroken)]
    # That version did not count the sizes of samples.
    assert [int(state.pop("input:out/samples.counts").sum()) for state in states] == [1, 3]
    assert_same_state(*states)
    with pytest.raises(FxQuantError, match="another order"):
        run(resumed, batches[::-1], path)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["missing/state", "state/state", ".", "state", "n" * 300])
def test_an_unwritable_checkpoint_fails_before_the_first_batch(name, resume, path):
    path.chmod(0o444)
    prepared = calibrated()
    with pytest.raises(FxQuantError, match=r"Cannot (write|read)"):
        run(prepared, BATCHES, path.parent / name, resume=resume)
    assert_same_state(prepared, calibrated())
    assert list(path.parent.iterdir()) == [path]


def test_a_finished_checkpoint_may_be_read_only(path):
    path.chmod(0o444)
    assert_same_state(run(calibrated(), BATCHES[:3], path), calibrated(BATCHES[:3]))


class ListingObserver(PeakObserver):
    def forward(self, x):
        self.seen = [*getattr(self, "seen", ()), x.max()]
        return super().forward(x)


def test_statistics_that_cannot_be_saved_fail_after_one_batch(tmp_path):
    batches = iter(BATCHES)
    with pytest.raises(FxQuantError, match="cannot be saved"):
        run(calibrated(mapping=mapping_with(ListingObserver)), batches, tmp_path / "state")
    assert next(batches) is BATCHES[1]
