"""The rest of the library takes a model that keeps its class."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import fxquant
from fxquant.eager.graphs import templates
from tests.eager.kept import Experts, assert_int8, fused, kept, mlp, tokens
from tests.support import torchscript
from tests.support.checks import rows_of, sqnr
from tests.support.nets import TinyResNet, image

FIXTURES = Path(__file__).parents[1] / "io" / "fixtures"


@pytest.fixture
def model():
    return Experts()


@pytest.fixture
def quantized(model):
    result = kept(model, lambda m: m(tokens(512)))
    result(tokens())
    return result


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_saved_model_serves_without_capturing(quantized, device, tmp_path, monkeypatch):
    fxquant.save(quantized, tmp_path / "model.fxq")
    with torch.device(device):
        empty = Experts()
    captures = []
    monkeypatch.setattr(templates, "capture", lambda *call: captures.append(call))
    loaded, x = fxquant.load(tmp_path / "model.fxq", into=empty), tokens()
    assert loaded is empty and torch.equal(loaded(x), quantized(x))
    assert fused(loaded) == fused(quantized) != [] and not captures


def test_a_file_holds_each_weight_once(tmp_path):
    quantized = fxquant.quantize_dynamic(mlp(512, 512, 512))
    quantized(torch.randn(2, 512))
    quantized(torch.randn(2, 3, 512))
    fxquant.save(quantized, tmp_path / "model.fxq")
    assert (tmp_path / "model.fxq").stat().st_size < 1.1 * 2 * 512**2


def test_a_stored_graph_is_not_used_for_other_settings(tmp_path):
    def build(slope):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(slope), nn.Linear(64, 64)).eval()

    quantized, x = fxquant.quantize_dynamic(build(0.1)), tokens()
    quantized(x)
    fxquant.save(quantized, tmp_path / "model.fxq")
    assert sqnr(build(0.9)(x), fxquant.load(tmp_path / "model.fxq", into=build(0.9))(x)) > 30


def test_a_file_that_does_not_fit_changes_nothing(quantized, tmp_path):
    fxquant.save(quantized, path := tmp_path / "model.fxq")
    with pytest.raises(fxquant.FxQuantError, match="into="):
        fxquant.load(path)
    for last in (mlp(64, 96, 16), mlp(64, 96, 32, 32), nn.Identity()):
        other = Experts()
        other.experts[3] = last
        before = {key: x.clone() for key, x in other.state_dict().items()}
        with pytest.raises(fxquant.FxQuantError, match=r"experts\.3"):
            fxquant.load(path, into=other)
        torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_version_1_opens():
    stored = torch.load(FIXTURES / "kept_v1.pt")
    loaded = fxquant.load(FIXTURES / "kept_v1.fxq", into=Experts())
    restored = fxquant.quantize_dynamic(Experts())
    restored.load_state_dict(stored["state"])
    for each in (loaded, restored, torch.load(FIXTURES / "kept_v1.pickle", weights_only=False)):
        assert sqnr(stored["y"], each(stored["x"])) > 60


def test_a_state_dict_loads_into_an_uncalibrated_conversion(quantized):
    with pytest.warns(fxquant.FxQuantWarning, match="without calibration"):
        other, x = (
            kept(Experts(), lambda m: None, fxquant.get_default_qconfig_mapping(mode="static")),
            tokens(),
        )
    with pytest.raises(fxquant.FxQuantError, match="calibrat"):
        other(x)
    other.load_state_dict(quantized.state_dict())
    assert torch.equal(other(x), quantized(x))


def test_a_float_state_dict_is_refused(model, quantized):
    with pytest.raises(fxquant.FxQuantError, match="float weight"):
        quantized.load_state_dict(model.state_dict(), strict=False)


def test_observer_files_merge_into_a_model_that_was_never_called(model, tmp_path):
    batches, whole, x = [tokens(256), 2 * tokens(256)], fxquant.prepare(model), tokens()
    for number, batch in enumerate(batches):
        shard = fxquant.prepare(model)
        shard(batch), whole(batch)
        fxquant.save_observer_state(shard, tmp_path / f"{number}.safetensors")
    merged = fxquant.prepare(model)
    fxquant.load_observer_state_dict(merged, fxquant.merge_observer_states(sorted(tmp_path.iterdir())))
    assert sqnr(fxquant.convert(whole)(x), fxquant.convert(merged)(x)) > 50


def test_compare_shows_layers_that_clip(model):
    quantized = kept(model, lambda m: m(tokens(512)), fxquant.get_default_qconfig_mapping(mode="static"))
    comparison = fxquant.compare(model, quantized, [4 * tokens()])
    assert len(comparison.rows) == 8 and comparison.worst.own_sqnr < 15 and comparison.worst.clipped > 0.1


def test_profile_report_and_dump(model, quantized, tmp_path):
    assert "experts.2.0" in str(fxquant.profile(quantized, (tokens(),)))
    fxquant.report(model, quantized, [tokens()], tmp_path / "report.html")
    fxquant.dump_graph(quantized, tmp_path / "graph.json")
    assert "experts.2.0" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "experts.2.0" in json.dumps(json.loads((tmp_path / "graph.json").read_text()))


def test_the_summary_of_a_prepared_model_shows_what_calibration_has_reached():
    prepared = fxquant.prepare(TinyResNet(32))
    prepared.stem(image(3))
    assert [name for name, row in rows_of(prepared).items() if not row.notes] == ["stem.0"]


def test_the_accurate_recipe_gains(model):
    mixing = torch.randn(8, 64)
    batches = [torch.randn(256, 8) @ mixing for _ in range(5)]
    usual, accurate = (
        fxquant.quantize(model, batches[1:], recipe=recipe, progress=False)
        for recipe in ("default", "accurate")
    )
    assert sqnr(model(batches[0]), accurate(batches[0])) > sqnr(model(batches[0]), usual(batches[0])) + 0.3
    assert_int8(accurate, model)


def test_tune_moves_the_layer_that_hurts(model):
    batches = [tokens(256)]
    batches[0][0, 0] = 500  # which spoils the range of the first expert
    x, mapping = tokens(256), fxquant.get_default_qconfig_mapping(mode="static")
    mapping.set_global(fxquant.default_qconfig)
    tuned = fxquant.tune(
        model, batches, lambda m: min(sqnr(model(x), m(x)), 25), 0, qconfig_mapping=mapping, progress=False
    )
    assert tuned.met and isinstance(tuned.model, Experts)
    assert "experts.0.0" in tuned.changes and all(name.startswith("experts.0") for name in tuned.changes)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_traced_model_saves_and_loads(tmp_path):
    model, x = mlp(64, 128, 32), tokens(5)
    torchscript.trace(fxquant.quantize_dynamic(model), tokens()).save(tmp_path / "model.pt")
    assert 30 < sqnr(model(x), torch.jit.load(tmp_path / "model.pt")(x)) < 60


def test_a_dropped_model_does_not_wait_for_the_collector():
    quantized = fxquant.quantize_dynamic(mlp(64, 128, 32))
    quantized(tokens())
    layer = weakref.ref(quantized[0].weight_fxq)
    gc.disable()
    try:
        del quantized
        assert layer() is None
    finally:
        gc.enable()


def test_sync_observers_and_distributed_training(model, tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        prepared, x = fxquant.prepare(model), tokens(256)
        prepared(x)
        fxquant.sync_observers(prepared)
        assert sqnr(model(x), fxquant.convert(prepared)(x)) > 30
        trained = nn.parallel.DistributedDataParallel(fxquant.prepare_qat(mlp(64, 128, 32).train()))
        for _ in range(2):
            trained(x).sum().backward()
        assert sqnr(trained.module(x), fxquant.convert(trained)(x)) > 50
    finally:
        torch.distributed.destroy_process_group()
