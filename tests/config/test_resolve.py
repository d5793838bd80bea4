import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao

from fxquant import observers
from fxquant.config import QConfig, QConfigMapping, get_default_qconfig, get_default_qconfig_mapping
from fxquant.config.resolve import resolve
from fxquant.config.scheme import scheme_of
from fxquant.core.errors import ConfigError
from fxquant.core.origin import Origin


class Block(nn.Module):
    pass


ADD = (operator.add, torch.add, "add")
ORIGINS = [
    Origin("stem", "module", "stem", nn.Conv2d, (nn.Conv2d,)),
    Origin("body.0.conv1", "module", "body.0.conv1", nn.Conv2d, (nn.Conv2d,)),
    Origin("body.0.conv2", "module", "body.0.conv2", nn.Conv2d, (nn.Conv2d,), 1),
    Origin("body.0:add#0", "function", "body.0", Block, ADD),
    Origin("body.0:add#1", "function", "body.0", Block, (torch.add, operator.add, "add")),
    Origin(":linear#0", "function", "", None, (F.linear,)),
]
PATHS = ["", "stem", "body", "body.0", "body.0.conv1", "body.0.conv2", "unused"]


def tagged(tag):
    return QConfig(
        observers.MinMaxObserver.with_args(quant_min=0, quant_max=tag), observers.default_weight_observer
    )


def tags(mapping):
    schemes = resolve(mapping, ORIGINS, PATHS)
    return [scheme and scheme.activation().quant_max for scheme in schemes.values()]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"object_type": [(nn.Conv2d, 2), (F.linear, None)]}, [2, 2, 2, 1, 1, None]),
        ({"object_type": [(nn.Module, 2), (nn.Linear, 2)]}, [1, 1, 1, 1, 1, 1]),
        ({"object_type": [(Block, 2), (operator.add, 3)]}, [1, 1, 1, 2, 2, 1]),
        ({"object_type": [(torch.add, 2), (operator.add, 3)]}, [1, 1, 1, 3, 2, 1]),
        (
            {"object_type": [(nn.Conv2d, 2)], "module_name_regex": [(".*conv1", 3), ("body", 4)]},
            [2, 3, 4, 4, 4, 1],
        ),
        ({"module_name_regex": [(".*conv1", 2)], "module_name": [("body", 3)]}, [1, 3, 3, 3, 3, 1]),
        ({"module_name": [("body.0.conv2", 2), ("body", None), ("unused", 3)]}, [1, None, 2, None, None, 1]),
        ({"module_name": [("body.0:add#1", 2), ("body.0", 3)]}, [1, 3, 3, 3, 2, 1]),
        (
            {
                "module_name": [("body.0.conv2", 2)],
                "module_name_object_type_order": [("body.0", nn.Conv2d, 1, 3), ("body.0", torch.add, 0, 4)],
            },
            [1, 1, 3, 1, 4, 1],
        ),
    ],
)
def test_precedence(rules, expected):
    given = {kind: [(*rule[:-1], rule[-1] and tagged(rule[-1])) for rule in rules[kind]] for kind in rules}
    given[""] = tagged(1)
    ours = QConfigMapping.from_dict(given)
    assert QConfigMapping.from_dict(ours.to_dict()) == pickle.loads(pickle.dumps(ours)) == ours
    assert tags(ours) == tags(given) == tags(ao.QConfigMapping.from_dict(given)) == expected


def test_an_empty_mapping_is_float_and_none_is_the_default():
    assert tags(QConfigMapping()) == [None] * 6
    default = resolve(None, ORIGINS, PATHS)
    assert default == resolve(get_default_qconfig_mapping("qnnpack"), ORIGINS, PATHS)
    scheme = pickle.loads(pickle.dumps(default["stem"]))
    assert (scheme.mode, scheme.tunable) == ("auto", True)
    assert (scheme.activation().quant_max, scheme.weight().quant_min) == (255, -127)


@pytest.mark.parametrize(
    ("setter", "arguments", "hint"),
    [
        ("set_module_name", ["body.0.cnov1"], "'body.0.conv1'"),
        ("set_module_name", [""], "set_global"),
        ("set_module_name_regex", ["conv1"], "'body.0.conv1'"),
        ("set_module_name_regex", ["body$"], "'body.0'"),
        ("set_module_name_object_type_order", ["body.0", nn.Conv2d, 2], "'body.0', Conv2d, 1"),
    ],
)
def test_a_rule_that_matches_nothing(setter, arguments, hint):
    mapping = getattr(QConfigMapping().set_global(tagged(1)), setter)(*arguments, None)
    with pytest.raises(ConfigError, match="allow_unmatched") as raised:
        tags(mapping)
    assert hint in str(raised.value)
    assert tags(mapping.allow_unmatched().to_dict()) == [1] * 6


def test_only_untouched_defaults_are_tunable():
    default = get_default_qconfig()
    assert scheme_of(pickle.loads(pickle.dumps(default))).tunable
    for own in (QConfig(*default), default._replace(weight=observers.default_weight_observer)):
        assert (scheme_of(own).mode, scheme_of(own).tunable) == ("static", False)
        assert own != default


@pytest.mark.parametrize(
    ("arguments", "bits", "group_size"),
    [
        ({"mode": "static"}, 8, None),
        ({"mode": "static", "weight_bits": 3}, 3, None),
        ({"mode": "dynamic"}, 8, None),
        ({"mode": "weight_only"}, 8, None),
        ({"mode": "weight_only", "weight_bits": 4}, 4, 32),
        ({"mode": "weight_only", "weight_bits": 4, "group_size": 128}, 4, 128),
    ],
)
def test_modes(arguments, bits, group_size):
    qconfig = get_default_qconfig(**arguments)
    scheme = scheme_of(qconfig)
    assert (scheme.mode, scheme.weight_bits, scheme.group_size) == (arguments["mode"], bits, group_size)
    assert (scheme.activation is None) == (scheme.mode != "static")
    assert eval(repr(qconfig)) == qconfig


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QConfig(observers.MinMaxObserver(), None), "with_args"),
        (lambda: QConfigMapping().set_global(observers.MinMaxObserver), "Expected a QConfig"),
        (lambda: QConfigMapping().set_module_name_regex("(", None), "regular expression"),
        (lambda: QConfigMapping().set_object_type(nn.ReLU(), None), "set_module_name"),
        (lambda: QConfigMapping.from_dict({"module_nmae": []}), "Nearest: 'module_name'"),
        (lambda: QConfigMapping.from_dict({"module_name": ("stem", None)}), "list of"),
        (lambda: get_default_qconfig(mode="fast"), "weight_only"),
        (lambda: get_default_qconfig(group_size=8), "weight_only"),
        (lambda: tags(tagged(1)), "set_global"),
        (
            lambda: tags({"": tagged(1)._replace(activation=observers.PerChannelMinMaxObserver)}),
            "'stem'.*per channel",
        ),
        (lambda: scheme_of(tagged(1)._replace(weight=observers.GroupedMinMaxObserver)), "float activations"),
        (lambda: scheme_of(tagged(1)._replace(weight=observers.MinMaxObserver.with_args(bit=3))), "bit"),
        (lambda: scheme_of(tagged(1)._replace(weight=nn.ReLU)), "not an observer"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_rule_may_name_a_shared_module_by_its_other_path():
    for mapping in (
        get_default_qconfig_mapping().set_module_name("unused", None),
        get_default_qconfig_mapping().set_module_name_regex("unu", None),
    ):
        schemes = resolve(mapping, ORIGINS, PATHS, {"unused": "stem"})
        assert [name for name, scheme in schemes.items() if scheme is None] == ["stem"]


def test_fractional_zero_points_are_marked_for_embeddings_alone():
    schemes = resolve({"": ao.float_qparams_weight_only_qconfig}, ORIGINS, PATHS)
    assert {scheme.embeddings_only for scheme in schemes.values()} == {True}
