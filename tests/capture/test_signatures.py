"""A quantized model is called, and answers, as the float model is and does."""

import collections
import dataclasses
import enum
import pickle
import threading
import types

import pytest
import torch
from torch import nn

import fxquant
from fxquant.core.errors import InputError
from tests.support.checks import assert_matches, converted_on, sqnr
from tests.support.nets import net

pytestmark = pytest.mark.parametrize("frontend", ["auto", "export"])
Pair = collections.namedtuple("Pair", "first second")


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclasses.dataclass(frozen=True)
class Result:
    value: torch.Tensor
    pooling: Pooling
    extra: object = None


def rows():
    return torch.randn(8, 4)


def linear_net(forward):
    return net(forward, fc=nn.Linear(4, 4))


def converted(model, frontend, *args, **kwargs):
    prepared = fxquant.prepare_fx(model, None, args, example_kwargs=kwargs, frontend=frontend)
    prepared(*args, **kwargs)
    return pickle.loads(pickle.dumps(fxquant.convert_fx(prepared)))


def assert_near(expected, actual):
    assert sqnr(expected.detach(), actual.detach()) > 25


def test_arguments_go_by_position_or_by_keyword(frontend):
    model = linear_net(lambda m, x=None, mask=None, other=None: m.fc(x) if mask is None else m.fc(x) * mask)
    x, mask = rows(), rows()
    quantized = converted(model, frontend, mask=mask, x=x)
    for result in (quantized(x, mask), quantized(x, mask=mask, other=None), quantized(mask=mask, x=x)):
        assert_near(model(x, mask), result)
    with pytest.raises(InputError, match=r"Argument mask: .*a tensor, and this call gives None"):
        quantized(x)
    with pytest.raises(InputError, match=r"Argument other: .*None, and this call gives a tensor"):
        quantized(x, mask, x)


def test_star_arguments_and_keyword_only_parameters(frontend):
    def forward(m, x, /, *more, gain, flip=False, **extra):
        y = m.fc(x + sum(more)) * gain + extra["shift"]
        return -y if flip else y

    model, args, kwargs = linear_net(forward), (rows(), rows(), rows()), {"gain": rows(), "shift": rows()}
    quantized = converted(model, frontend, *args, **kwargs)
    assert_near(model(*args, **kwargs), quantized(*args, **kwargs))
    for wrong in ({"flip": True}, {"unknown": 1}):
        with pytest.raises(InputError, match="Argument"):
            quantized(*args, **kwargs, **wrong)


def test_defaults_that_are_not_literals(frontend):
    def forward(m, x, act=lambda y: y.relu(), shift=torch.ones(4), lock=threading.Lock(), axes=[0], more={}):  # noqa: B006, B008
        return act(m.fc(x) + shift).sum(axes) + len(more)

    model, x = linear_net(forward), rows()
    quantized = converted(model, frontend, x)
    assert_near(model(x), quantized(x))
    with pytest.raises(InputError, match="Argument act: the model was captured with its default"):
        quantized(x, torch.tanh)


def test_fixed_arguments_of_any_class(frontend):
    def forward(m, x, pooling, options):
        return (m.fc(x).mean(0) if pooling is Pooling.MEAN else m.fc(x).amax(0)) * options.gain

    model, x = linear_net(forward), rows()
    quantized = converted(model, frontend, x, Pooling.MAX, types.SimpleNamespace(gain=2))
    inputs = (x, Pooling.MAX, types.SimpleNamespace(gain=2))
    assert_near(model(*inputs), quantized(*inputs))
    for wrong in ((Pooling.MEAN, inputs[2]), (Pooling.MAX, types.SimpleNamespace(gain=3))):
        with pytest.raises(InputError, match="Argument"):
            quantized(x, *wrong)


def test_a_number_is_free_or_checked(frontend):
    model, x = linear_net(lambda m, x, gain: m.fc(x) * gain), rows()
    quantized = converted(model, frontend, x, 2.0)
    if frontend == "auto":
        assert_near(model(x, 3.0), quantized(x, 3.0))
    else:
        with pytest.raises(InputError, match=r"captured with 2\.0"):
            quantized(x, 3.0)


def test_tensors_inside_an_object_are_inputs(frontend):
    model = linear_net(lambda m, batch: m.fc(batch.x) + batch.parts[0].second)

    def batch():
        return types.SimpleNamespace(x=rows().clamp(-1, 1), parts=[Pair(None, rows())])

    quantized, other = converted(model, frontend, batch()), batch()
    assert_near(model(other), quantized(other))


def test_outputs_keep_their_classes(frontend):
    def forward(m, x):
        y = m.fc(x)
        ordered = collections.OrderedDict(b=y, a=[y.shape[0], "text"])
        return Pair(Result(y, Pooling.MAX), (ordered, y.max(0).values, x, None))

    model, x = linear_net(forward), rows()
    quantized = converted(model, frontend, x)
    assert_matches(model, quantized, (x[:5],))
    assert quantized(x).first.pooling is Pooling.MAX
    assert type(quantized(x).second[0]) is collections.OrderedDict


def test_a_shape_is_returned_as_a_size(frontend):
    model, x = linear_net(lambda m, x: (m.fc(x), x.shape)), rows()
    assert converted_on(model, (x,), frontend=frontend)(x[:3])[1] == (3, 4)


def test_one_tensor_given_twice_is_two_inputs(frontend):
    model, x = linear_net(lambda m, x, y: m.fc(x) - 2 * y), rows()
    assert_matches(model, converted_on(model, (x, x), frontend=frontend), (x, rows()))
