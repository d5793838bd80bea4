import gc

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fxquant.backends import library
from fxquant.backends.executor import Executable
from tests.kernels.programs import classifier
from tests.support import torchscript


class Region(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.executable = Executable(*classifier())

    def forward(self, x):
        features, logits = library.run(self.executable, [x])
        return features + 1, logits


def in_dispatch_mode(model, example):
    def call(x):
        with FlopCounterMode(display=False):
            return model(x)

    return call


def exported(model, example):
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    return torch.export.export(model, (example,), dynamic_shapes=(free,)).module()


def compiled(model, example):
    return torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("capture", [torchscript.trace, exported, compiled, in_dispatch_mode])
def test_captured_programs_follow_new_inputs(capture):
    model = Region()
    captured = capture(model, torch.randn(2, 3, 8, 8))
    for x in (torch.randn(2, 3, 8, 8), torch.randn(3, 3, 11, 6)):
        torch.testing.assert_close(captured(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fake_outputs_match_real_ones(layout):
    executable = Executable(*classifier())
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
    header = (executable.text, "auto", executable.constant_names)
    arguments = (*header, [x], list(executable.constants.values()))
    torch.library.opcheck(
        torch.ops.fxquant.run.default, arguments, test_utils=["test_schema", "test_faketensor"]
    )


def test_the_op_sees_changed_constants_and_forgets_dead_ones():
    gc.collect()
    model, x, before = Region(), torch.randn(1, 3, 8, 8), len(library._executables)
    first = in_dispatch_mode(model, x)(x)[1]
    model.executable.constants["fc.s"].mul_(2)
    assert torch.equal(in_dispatch_mode(model, x)(x)[1], 2 * first)
    del model
    gc.collect()
    assert len(library._executables) == before
