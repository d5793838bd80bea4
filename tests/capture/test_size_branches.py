"""A branch on sizes that symbolic tracing has followed stays a check that torch.export can follow too."""

import pytest
import torch

import fxquant
from tests.support.nets import conv, image, net


@pytest.mark.parametrize("refuses", [lambda size: size % 4 != 0, lambda size: not size % 4 == 0])  # noqa: SIM201
def test_a_converted_model_that_checks_its_input_size_exports_with_free_sizes(refuses):
    def forward(m, x):
        if refuses(x.shape[-1]):
            raise ValueError("The width must be a multiple of 4.")
        return m.conv(x)

    x, wider = image(), image(width=12)
    prepared = fxquant.prepare_fx(net(forward, conv=conv()), None, (x,), frontend="symbolic")
    prepared(x)
    quantized = fxquant.convert_fx(prepared)
    program = torch.export.export(quantized, (x,), dynamic_shapes=({3: torch.export.Dim.AUTO},))
    torch.testing.assert_close(program.module()(wider), quantized(wider))
    with pytest.raises(fxquant.FxQuantError):
        quantized(image(width=10))
