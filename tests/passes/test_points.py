import torch
from torch import nn

from fxquant.kernels.steps import Binary
from fxquant.nn.region import Region
from tests.support.checks import assert_matches, converted_on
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
