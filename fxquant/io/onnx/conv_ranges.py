"""The ranges of convs' sums, for the Q nodes that `quantize_outputs` adds."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fxquant.backends.executor import Executable
from fxquant.program.formats import Constants, along
from fxquant.program.onnx.writer import Range
from fxquant.program.program import Program
from fxquant.steps import Conv


class RangeMeter:
    """Measures each channel's range straight after the convs of a program."""

    def __init__(self, program: Program, constants: Constants) -> None:
        self.ranges: dict[str, Range] = {}
        self._convs = [step for step in program.steps if isinstance(step, Conv) and step.mode == "static"]
        probes = [
            replace(conv, inputs=conv.inputs[:1], output=f"{conv.output} sums", activation=None)
            for conv in self._convs
        ]
        outputs = (*(probe.output for probe in probes), *program.outputs)
        probed = replace(program, steps=(*program.steps, *probes), outputs=outputs)
        self._probed = Executable(probed, constants)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The program's outputs."""
        results = self._probed(inputs)
        for conv, sums in zip(self._convs, results, strict=False):
            if sums.numel():
                channels = sums.nan_to_num(0.0).movedim(-conv.rank - 1, 0).flatten(1).cpu()
                low, high = along(channels.amin(1), conv.rank), along(channels.amax(1), conv.rank)
                least, most = self.ranges.get(conv.output, (low, high))
                self.ranges[conv.output] = torch.minimum(least, low), torch.maximum(most, high)
        return results[len(self._convs) :]
