import json
import operator
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization as ao

import fxquant
from fxquant import FxQuantError, QConfig, QConfigMapping, get_default_qconfig
from fxquant.config import presets
from fxquant.config.mapping import as_mapping
from fxquant.config.scheme import reuses_input, scheme_of
from fxquant.io.mapping_file import load_qconfig_mapping, save_qconfig_mapping
from tests.support.calibration import PeakObserver

pytestmark = pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore:.*asks for float16")

OWN = QConfig(fxquant.PercentileObserver.with_args(percentile=99.9), fxquant.default_weight_observer)
MAPPING = (
    fxquant.get_default_qconfig_mapping(mode="static")
    .set_object_type(nn.Linear, get_default_qconfig(mode="weight_only", weight_bits=4, group_size=64))
    .set_object_type(F.conv2d, OWN)
    .set_object_type(operator.add, None)
    .set_object_type("reshape", fxquant.default_reuse_input_qconfig)
    .set_object_type(fxquant.nn.SameConv2d, None)
    .set_module_name_regex(r"z\.\d", None)
    .set_module_name_regex("a.*", QConfig(PeakObserver.with_args(headroom=2.0), fxquant.MinMaxObserver))
    .set_module_name('größe."x"\n', get_default_qconfig(mode="dynamic"))
    .set_module_name_object_type_order("", torch.cat, 1, None)
    .allow_unmatched()
)


def meanings(mapping):
    rules = as_mapping(mapping).to_dict()
    rows = [(rules.pop(""),), *(row for kind in rules.values() if isinstance(kind, list) for row in kind)]
    return [(row[:-1], reuses_input(row[-1]) or scheme_of(row[-1])) for row in rows]


@pytest.mark.parametrize(
    "mapping",
    [
        MAPPING,
        QConfigMapping(),
        fxquant.get_default_qat_qconfig_mapping(weight_bits=4),
        ao.get_default_qconfig_mapping("x86"),
        ao.get_default_qat_qconfig_mapping("x86"),
    ],
)
def test_round_trip(mapping, tmp_path):
    save_qconfig_mapping(mapping, tmp_path / "config.json")
    loaded = load_qconfig_mapping(tmp_path / "config.json")
    assert loaded.to_json() == (tmp_path / "config.json").read_text()
    for (key, before), (loaded_key, after) in zip(meanings(mapping), meanings(loaded), strict=True):
        assert key == loaded_key
        assert before == after or before.means(after)
    if isinstance(mapping, QConfigMapping):
        assert loaded == mapping


@pytest.mark.parametrize(
    "name", [name for name, value in vars(presets).items() if isinstance(value, QConfig)]
)
def test_presets_mean_what_torch_aos_do_and_go_by_name(name):
    mapping = QConfigMapping.from_json(json.dumps({"global": name}))
    assert (
        mapping
        == QConfigMapping.from_json(mapping.to_json())
        == QConfigMapping().set_global(getattr(fxquant, name))
    )
    for ours, theirs in zip(mapping.global_qconfig, getattr(ao.qconfig, name), strict=True):
        for setting in ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic", "eps"):
            assert getattr(ours(), setting, None) == getattr(theirs(), setting, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_a_person_types_it(encoding, tmp_path):
    text = '\r\n{"module_name": {"größe": null,\r\n "fc": {"weight": "default_weight_observer",\r\n'
    text += '"activation": {"class": "PercentileObserver", "percentile": 99.9}}}}\r\n\r\n'
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    expected = fxquant.get_default_qconfig_mapping().set_module_name("größe", None).set_module_name("fc", OWN)
    assert load_qconfig_mapping(tmp_path / "config.json") == expected


def with_observer(**observer):
    return {"global": {"activation": {"class": "MinMaxObserver", **observer}, "weight": "MinMaxObserver"}}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"module_nmae": {}}, "Nearest: 'module_name'"),
        ({"global": "dinamic"}, "Nearest: 'dynamic'"),
        ({"module_name": {"fc": {"wieght_bits": 4}}}, "'fc'.*Nearest: 'weight_bits'"),
        ({"module_name": ["fc"]}, r"each rule is \[module_name, qconfig\]"),
        ({"module_name": {"fc": False}}, "null"),
        ({"object_type": {"Linear": None}}, "'torch.nn.Linear'"),
        ({"object_type": {"this:s": None}}, "imports nothing"),
        ({"global": {"activation": "MinMaxObserver"}}, "weight"),
        ({"version": 2}, "Upgrade"),
        (with_observer(**{"class": "MinmaxObserver"}), "Nearest: 'MinMaxObserver'"),
        (with_observer(**{"class": "builtins:print"}), "ObserverBase"),
        (with_observer(reduce_rang=True), "Nearest: 'reduce_range'"),
        (with_observer(reduce_range="false"), "true or false"),
        (with_observer(quant_max="127"), "number"),
        (with_observer(dtype="qint7"), "'torch.qint8'"),
        ('{"global": null, "global": "auto"}', "twice"),
        ("{'global': None}", "line 1 column 2"),
        ("[" * 100_000, "nested"),
        ("", "JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(document, message):
    with pytest.raises(FxQuantError, match=message):
        QConfigMapping.from_json(document if isinstance(document, str) else json.dumps(document))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "factory",
    [lambda: fxquant.MinMaxObserver(), fxquant.MinMaxObserver.with_callable_args(eps=lambda: 0.1)],
)
def test_code_is_refused_at_save_and_the_earlier_file_stays(factory, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FxQuantError, match="JSON"):
        save_qconfig_mapping({"": OWN._replace(activation=factory)}, tmp_path / "config.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 999),
    st.sampled_from([None, True, -1, 10**400, 0.5, "", "x:y", "auto", [], [[]], {}, {"class": 1}]),
)
def test_any_wrong_value_gives_our_error_or_a_mapping_that_round_trips(index, value):
    document = json.loads(MAPPING.to_json())
    places = list(places_in(document))
    node, key = places[index % len(places)]
    node[key] = value
    try:
        mapping = QConfigMapping.from_json(json.dumps(document))
    except FxQuantError:
        return
    assert QConfigMapping.from_json(mapping.to_json()) == mapping
