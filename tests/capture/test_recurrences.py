"""Exporting a recurrent layer leaves its batch and length free."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher

import fxquant
from fxquant.core.torch_private.exporting import rolled_recurrences
from tests.support.nets import net

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, batch_first=True),
    "projected lstm": lambda: nn.LSTM(4, 8, 2, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 3, 2, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(4, 6, batch_first=True),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False),
}


def forward(m, x):
    _, state = m.layer(x)
    y, again = m.layer(x, state)
    last = again[1] if isinstance(again, tuple) else again
    rows = m.fc(y.contiguous().view(-1, y.size(-1)))
    return rows.view(*y.shape[:2], -1), last.view(last.size(0) * last.size(1), last.size(2))


@pytest.mark.parametrize("layer", LAYERS)
def test_other_sizes_give_the_models_answers(layer):
    model = net(forward, layer=LAYERS[layer](), fc=nn.Linear(6, 2))
    prepared = fxquant.prepare_fx(model, None, (torch.randn(2, 5, 4),), frontend="export")
    for sizes in ((2, 5), (3, 8), (1, 7), (6, 1)):
        x = torch.randn(*sizes, 4)
        torch.testing.assert_close(prepared(x), model(x))


def test_other_threads_and_later_calls_still_compute_values():
    layer, x = LAYERS["gru"](), torch.randn(2, 5, 4)

    def as_a_compiler_calls_it():
        with enable_python_dispatcher():
            return layer(x)

    with rolled_recurrences(), ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(as_a_compiler_calls_it).result()
    torch.testing.assert_close(meanwhile, layer(x))
    torch.testing.assert_close(as_a_compiler_calls_it(), layer(x))
