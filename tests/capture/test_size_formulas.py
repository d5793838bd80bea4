"""Export knows the sizes after pools and slices as formulas, on every version of torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.nets import net

CUTS = {
    "max pool": lambda y: F.max_pool2d(y, 2),
    "dilated": lambda y: F.max_pool2d(y, 2, (1, 3), 1, 2),
    "ceil": lambda y: F.max_pool2d(y, 3, 2, ceil_mode=True),
    "ceil into the padding": lambda y: F.avg_pool2d(y, 2, 3, 1, ceil_mode=True),
    "head": lambda y: y[..., :9],
    "tail": lambda y: y[..., -9:],
    "all but the first": lambda y: y[..., 1:],
    "all but the last": lambda y: y[..., :-1],
    "table": lambda y: torch.arange(10.0)[: y.size(-1)] + y[..., :1],
}


@pytest.mark.parametrize("cut", CUTS)
def test_code_can_branch_on_the_size_and_other_sizes_run(cut):
    def forward(m, x):
        y = CUTS[cut](m.a(x))
        return y / y.size(-1) if y.size(-1) > 1 else y

    model = net(forward, a=nn.Conv2d(2, 2, 1))
    prepared = fxquant.prepare_fx(model, None, (torch.randn(2, 2, 5, 8),), frontend="export")
    for width in range(6, 13):
        x = torch.randn(2, 2, 5, width)
        torch.testing.assert_close(prepared(x), model(x))
