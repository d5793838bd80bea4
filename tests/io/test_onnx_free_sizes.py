import torch
from torch import nn

import fxquant
from tests.io.runtimes import in_onnx_runtime
from tests.support.checks import converted_on, sqnr
from tests.support.nets import conv


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.factors = conv(), conv(), nn.Parameter(torch.rand(4, 1, 1))

    def forward(self, x):
        return self.last(self.first(x).relu() * self.factors)


def test_a_batch_as_large_as_a_broadcast_operand_stays_free(tmp_path):
    torch.manual_seed(0)
    example, other = torch.randn(4, 4, 8, 8), torch.randn(3, 4, 8, 8)
    model = converted_on(Scaled().eval(), (example,))
    fxquant.export_onnx(model, (example,), tmp_path / "model.onnx")
    (output,) = in_onnx_runtime(tmp_path / "model.onnx", [other])
    assert sqnr(model(other), output) > 35
