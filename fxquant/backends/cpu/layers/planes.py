"""A 16-bit input as two passes of any algorithm: one over its high bytes, and one over its low bytes.

Each plane has its own byte of the zero point, so each pass is an ordinary dynamic layer whose sums fit int32. The
first keeps its sums in place of an epilogue. The second adds 256 times those to its own, in float64, which holds
the total exactly, and hands that to the layer's epilogue.
"""

import torch

from fxquant.backends.cpu.codegen import F32, I32, I64, PTR, Builder
from fxquant.backends.cpu.codegen.jit import Words
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.layers.algorithm import Algorithm
from fxquant.backends.cpu.layers.epilogue import GRID_AT, PLACE, block_widths
from fxquant.backends.cpu.layers.problem import BLOCK
from fxquant.backends.cpu.memory import View


def finish_plane(k: Builder, is_high: bool, vectors: int, ragged: bool) -> None:
    """Called as `epilogue` is."""
    sums, rows, places, channel = k.parameters(PTR, I64, PTR, I64)
    vector = I32.x(k.lanes)
    valid = [*[None] * (vectors - 1), k.integer("last_lanes") if ragged else None]
    offsets = [column * vector.size for column in range(vectors)]
    weight_sums = [k.load(vector, k.pointer("weight_sums") + channel * 4 + at) for at in offsets]
    with k.loop(0, rows) as row:
        pixel, zero_point = k.load(I64, places + row * PLACE), k.load(I32, places + row * PLACE + GRID_AT)
        own, kept = sums + row * (BLOCK * vector.size), k.pointer("high") + pixel * k.integer("high_pitch")
        with k.when(pixel >= 0):
            for column, at in enumerate(offsets):
                total = k.load(vector, own + at) - weight_sums[column] * zero_point
                if is_high:
                    k.store_first(total, kept + channel * 4 + at, valid[column])
                else:
                    high = k.load_first(vector, kept + channel * 4 + at, valid[column])
                    k.store((high.to(F64) * 256.0 + total.to(F64)).to(F32), own + at)
    if not is_high:
        k.routine("epilogue")(sums, rows, places, channel)


class Planes:
    def __init__(self, algorithm: Algorithm) -> None:
        resources, channels, lanes = algorithm.resources, algorithm.group_channels, algorithm.target.lanes
        weight_sums = resources.constant(algorithm.weight_sums.to(torch.int32))
        arguments = {"weight_sums": weight_sums, "last_lanes": channels % lanes}
        widths = block_widths(channels, lanes)
        self._high, self._low = (
            [resources.routine(finish_plane, is_high, *width).partial(arguments) for width in widths]
            for is_high in (True, False)
        )

    def epilogues(self, own: list[Words], high_sums: View) -> list[list[Words]]:
        """For each pass, what stands in for the layer's `own`. `high_sums` has a row of int32 for each pixel."""
        kept = {"high": high_sums.address, "high_pitch": 4 * high_sums.shape[1]}
        low = zip(self._low, own, strict=True)
        return [
            [routine.bind(kept) for routine in self._high],
            [routine.bind(kept | {"epilogue": epilogue}) for routine, epilogue in low],
        ]
