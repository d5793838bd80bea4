import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import fxquant
from tests.support.nets import conv, image, net


class Stream(IterableDataset):
    def __iter__(self):
        return iter(image(batch=6))


@pytest.mark.parametrize(
    ("batches", "shown"),
    [([image()] * 3, "3/3"), (DataLoader(image(batch=6), 2), "3/3"), (DataLoader(Stream(), 2), "3batch")],
)
def test_the_progress_bar_has_a_total_where_the_batches_have_a_length(batches, shown, capsys):
    fxquant.quantize(conv().eval(), batches)
    assert shown in capsys.readouterr().err


def linear_net(forward):
    return net(forward, fc=nn.Linear(4, 4))


def rows():
    return torch.randn(6, 4)


def classes():
    return torch.randint(3, (6,))


def takes_state(m, x, flip=False, state=None):
    assert state is None
    return m.fc(x)


def takes_lengths(m, x, lengths=None):
    assert lengths is None
    return m.fc(x)


def takes_targets(m, x, targets=None):
    assert targets is None
    return m.fc(x)


def takes_a_dict(m, batch, state=None):
    assert state is None
    return m.fc(batch["x"])


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize(
    ("forward", "batch", "named"),
    [
        (takes_state, lambda: (rows(), rows()), r"batch\[1\] .* argument state"),
        (takes_state, lambda: (rows(), (rows(), rows())), r"batch\[1\] .* argument state"),
        (takes_state, lambda: (rows(), {"state": classes()}), r"batch\[1\]\['state'\] .* argument state"),
        (takes_state, lambda: {"x": rows(), "hidden": rows()}, r"batch\['hidden'\] .* argument state"),
        (takes_lengths, lambda: (rows(), classes()), r"batch\[1\] .* argument lengths"),
        (takes_a_dict, lambda: ({"x": rows()}, rows()), r"batch\[1\] .* argument state"),
    ],
)
def test_what_may_be_an_optional_input_is_not_dropped_silently(forward, batch, named, mode):
    with pytest.warns(fxquant.FxQuantWarning, match=f"{named}.*to_inputs=") as caught:
        fxquant.quantize(linear_net(forward), [batch(), batch()], mode=mode, progress=False)
    assert len(caught) == 1


def test_calibrate_warns_of_an_input_that_the_example_lacked():
    prepared = fxquant.prepare_fx(linear_net(takes_state), None, (rows(),))
    with pytest.warns(fxquant.FxQuantWarning, match="argument state"):
        fxquant.calibrate(prepared, [(rows(),), (rows(), rows())], progress=False)


@pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")
@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (takes_state, lambda: (rows(), classes())),
        (takes_state, lambda: (rows(), torch.randn(6, 1))),
        (takes_state, lambda: (rows(), ["a.png"] * 6)),
        (takes_state, lambda: {"x": rows(), "labels": rows(), "index": classes()}),
        (takes_targets, lambda: (rows(), rows())),
        (takes_targets, lambda: (rows(), [{"boxes": rows()}] * 6)),
        (lambda m, x, flip=False: m.fc(x), lambda: (rows(), rows())),
        (lambda m, x, *args, **kwargs: m.fc(x), lambda: (rows(), classes())),
        (lambda m, x: m.fc(x), lambda: (rows(), rows())),
    ],
)
def test_labels_are_dropped_quietly(forward, batch):
    assert fxquant.summary(fxquant.quantize(linear_net(forward), [batch()], progress=False)).int8_share == 1
