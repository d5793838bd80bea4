"""Python that a tracer can miss or get wrong without an error."""

import builtins
import contextlib
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fxquant
from fxquant.core.errors import CaptureError, FxQuantWarning, InputError
from tests.support.checks import assert_matches, converted_on
from tests.support.nets import conv, image, net


def around(middle, **parts):
    return net(lambda m, x: m.b(middle(m, m.a(x))), a=conv(), b=conv(), **parts)


def in_swallowed_branch(m, y):
    with contextlib.suppress(Exception):
        if y.size(2) > 10:
            return y * 3
    return y


@pytest.mark.parametrize(
    "middle",
    [
        in_swallowed_branch,
        lambda m, y: y * 3 if y.size(2) in {12, 16} else y,
        lambda m, y: y * {(12, 8): 3}.get((y.size(2), y.size(3)), 1),
        lambda m, y: y * {(12, 8): 3}.get(y.shape[2:], 1),
    ],
)
def test_a_size_that_would_take_another_path_is_refused(middle):
    model = around(middle)
    quantized = converted_on(model, (image(),))
    assert_matches(model, quantized, (image(batch=3),))
    with pytest.raises(InputError, match=r"test_python_code\.py"):
        quantized(image(height=12))


@functools.lru_cache
def ramp(length):
    return torch.arange(length).sin()


def from_own_cache(m, y):
    width = y.size(3)
    if width not in m.cache:
        m.cache[width] = torch.arange(width).sin()
    return y + m.cache[width]


@pytest.mark.parametrize("middle", [lambda m, y: y + ramp(y.size(3)), from_own_cache])
def test_a_cache_by_size_leaves_the_size_free(middle):
    model = around(middle, cache={})
    assert_matches(model, converted_on(model, (image(batch=8),)), (image(width=11),))


def padding_for(y):
    return max(9 - y.size(3), 0) if isinstance(y, torch.Tensor) else 0


def test_builtins_are_followed_into_helpers():
    model = around(lambda m, y: F.pad(y, (0, padding_for(y))).view(len(y), 4, 8, -1))
    quantized = converted_on(model, (image(batch=8),), frontend="symbolic")
    assert_matches(model, quantized, (image(width=12, batch=3),))
    assert not {"isinstance", "len", "max", "min"} & globals().keys()


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_other_threads_go_on_running_models_while_one_is_traced(frontend):
    other, x = around(lambda m, y: y * m.gain, gain=nn.Parameter(torch.ones(1))), image()
    served, seen = converted_on(other, (x,)), []
    expected = (other(x), served(x), isinstance, max if frontend == "symbolic" else None)

    def serve():
        seen.append(
            (other(x), served(x), builtins.isinstance, builtins.max if frontend == "symbolic" else None)
        )

    def middle(m, y):
        (thread := threading.Thread(target=serve)).start()
        thread.join()
        calls.append(None)
        return y

    calls = []
    fxquant.prepare_fx(around(middle), None, (x,), frontend=frontend)
    assert len(seen) == len(calls) > 2
    for floats, integers, *functions in seen:
        assert torch.allclose(floats, expected[0], atol=1e-5) and torch.equal(integers, expected[1])
        assert tuple(functions) == expected[2:]


def with_buffer(middle, value):
    model = around(middle)
    model.register_buffer("own", torch.tensor(value))
    return model


def initialising(m, y):
    if m.own.item() == 0:
        m.own.fill_(1)
    return y


@pytest.mark.parametrize(
    "middle",
    [initialising, lambda m, y: y * 2 if m.own else y, lambda m, y: y.roll(int(m.own), 1) * float(m.own)],
)
def test_code_may_depend_on_a_buffer_that_never_changes(middle, tmp_path):
    model = with_buffer(middle, 2)
    fxquant.save(converted_on(model, (image(batch=8),)), tmp_path / "model")
    assert_matches(model, fxquant.load(tmp_path / "model"), (image(height=5),))


def test_code_that_depends_on_a_buffer_that_it_updates_is_refused():
    def counting(m, y):
        m.own.add_(1)
        return y * 2 if m.own > 100 else y

    with pytest.raises(CaptureError, match="a buffer that it also updates"):
        fxquant.prepare_fx(with_buffer(counting, 0), None, (image(),), frontend="symbolic")


def test_a_check_of_values_that_only_raises_is_kept(tmp_path):
    def forward(m, x):
        if x.isnan().any() or x.min() < -50:
            raise ValueError(f"bad input of shape {x.shape}")
        return m.a(x)

    model, x = net(forward, a=conv()), image()
    quantized = converted_on(model, (x,))
    assert_matches(model, quantized, (x,))
    with pytest.raises(InputError, match="isnan"):
        quantized(x - 100)
    with pytest.warns(FxQuantWarning, match="takes the example's path at test_python_code"):
        fxquant.export_onnx(quantized, (x,), tmp_path / "model.onnx")


@pytest.mark.parametrize("is_imported", [False, True])
def test_packed_sequences(is_imported, tmp_path):
    def forward(m, x, lengths):
        pack = pack_padded_sequence if is_imported else nn.utils.rnn.pack_padded_sequence
        y, _ = m.lstm(pack(m.a(x), lengths, batch_first=True, enforce_sorted=False))
        return m.b(nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0])

    model = net(forward, a=nn.Linear(8, 8), lstm=nn.LSTM(8, 8, batch_first=True), b=nn.Linear(8, 8))
    quantized = converted_on(model, (torch.randn(8, 6, 8), torch.randint(3, 7, (8,))))
    assert fxquant.summary(quantized).int8_share == 1
    fxquant.save(quantized, tmp_path / "model")
    assert_matches(model, fxquant.load(tmp_path / "model"), (torch.randn(2, 9, 8), torch.tensor([2, 7])))


def test_a_state_dict_with_other_numbers_in_the_code_is_refused():
    def converted(value):
        return converted_on(with_buffer(lambda m, y: y.sin() * m.own.item() + int(m.own), value), (image(),))

    converted(2.0).load_state_dict(converted(2.0).state_dict())
    with pytest.raises(fxquant.FxQuantError, match="reads numbers out of its own tensors"):
        converted(2.0).load_state_dict(converted(3.0).state_dict())
