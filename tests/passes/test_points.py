import pytest
import torch
from torch import nn

import fxquant
from fxquant.nn.region import Region
from fxquant.steps import Binary
from tests.support.checks import assert_matches, converted_on, prepared_on
from tests.support.nets import conv, image


class PooledSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = conv(), conv()

    def forward(self, x):
        y = self.first(x).relu()
        return self.last(torch.relu(y + nn.functional.max_pool2d(y, 3, 1, 1)))


def test_a_lone_add_with_an_activation_reads_rounded_operands():
    torch.manual_seed(0)
    model, x = PooledSum().eval(), image()
    quantized = converted_on(model, (x,))
    (program,) = (module.program for module in quantized.modules() if isinstance(module, Region))
    (add,) = (step for step in program.steps if isinstance(step, Binary))
    assert add.activation is not None and all(name in program.formats for name in add.inputs)
    assert_matches(model, quantized, (x,))


def test_a_batch_that_the_first_layer_refuses_leaves_the_statistics_alone():
    prepared = prepared_on(PooledSum().eval(), (image(),))
    before = fxquant.get_observer_state_dict(prepared)
    for wrong in (image(3) * 100, torch.full((2, 4, 8, 8), 255, dtype=torch.uint8), torch.ones(4, 8)):
        with pytest.raises(fxquant.FxQuantError):
            prepared(wrong)
    torch.testing.assert_close(fxquant.get_observer_state_dict(prepared), before, rtol=0, atol=0)
