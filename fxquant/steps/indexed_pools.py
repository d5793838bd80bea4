"""Max pools that also say where each maximum was, and the unpools that put values back there."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fxquant.core.errors import InputError
from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.mixing import Mixing, sliding
from fxquant.program.onnx.windows import indexed_max_pool
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step
from fxquant.program.shapes import image_shape, with_lengths
from fxquant.program.sizes import Dim, Shape, Shapes, Size, evaluate
from fxquant.steps.pools import Pool

__all__ = ["IndexedMaxPool", "MaxUnpool"]


@dataclass(frozen=True, kw_only=True)
class IndexedMaxPool(Pool):
    """An index counts from the start of its channel. Of equal values, the first wins."""

    dilation: tuple[int, ...]
    indices: str

    nan_mask = Step.nan_mask
    """A NaN draws the index to itself, which the number in its place would not, so it takes the portable kernel."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.output, self.indices

    @property
    def index_outputs(self) -> tuple[str, ...]:
        return (self.indices,)

    def check_fields(self, check: Checker) -> None:
        super().check_fields(check)
        check.require(self.indices not in check.formats, "its indices are rounded")

    def output_shape(self, shapes: Shapes) -> tuple[Shape, Shape]:  # type: ignore[override]
        shape = super().output_shape(shapes)
        return shape, shape

    def run_portable(self, frame: Frame) -> tuple[torch.Tensor, torch.Tensor]:
        pool, x = getattr(F, f"max_pool{len(self.kernel)}d"), frame.real(self.source).contiguous()
        return pool(x, self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode, True)

    def write_onnx(self, w: StepWriter) -> list[str]:
        def max_pool(x: str, **attributes: object) -> list[str]:
            return w.op_with_results("MaxPool", 2, x, **attributes)

        x = w.real(self.source)
        if w.rank(self.source) == len(self.kernel) + 2:
            return indexed_max_pool(w.op, max_pool, x, self.window)
        batched = indexed_max_pool(w.op, max_pool, w.op("Unsqueeze", x, [0]), self.window)
        return [w.op("Squeeze", result, [0]) for result in batched]


@dataclass(frozen=True, kw_only=True)
class MaxUnpool(Step):
    """Zeros, with each value at its index within the channel. Where indices repeat, the last value stays.

    The inputs are the values and the indices. These may lack the values' last axis, if its length is 1.
    Their values decide where a NaN goes, so there is no `nan_mask`.
    """

    size: tuple[Size, ...]
    """Of the output's spatial axes."""

    @property
    def input_counts(self) -> range:
        return range(2, 3)

    @property
    def mixing(self) -> Mixing:
        return sliding(len(self.size))

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.int64,) if position else (torch.float32,)

    def check_fields(self, check: Checker) -> None:
        check.require(1 <= len(self.size) <= 3, "it needs 1 to 3 axes")
        check.require(self.inputs[1] not in check.formats, "its indices are rounded")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape, indices = image_shape(self, shapes, len(self.size)), shapes[self.inputs[1]]
        if shape != (indices if len(indices) == len(shape) else (*indices, 1)):
            raise self.misfit(f"its values have the shape {shape}, and its indices {indices}")
        return with_lengths(self, shape, [evaluate(size, shapes) for size in self.size])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        shape, rank = frame.shapes[self.output], len(self.size)
        values, places = frame.real(self.inputs[0]).flatten(-rank), math.prod(shape[-rank:])
        indices = frame.stored[self.inputs[1]].reshape(values.shape)
        if not indices.is_meta and ((indices < 0) | (indices >= places)).any():
            raise InputError(
                f"{self.name}: an index lies outside its output of size {shape[-rank:]}. Pass the indices that "
                "the pool gave, and the size of the pool's input as output_size."
            )
        return values.new_zeros((*shape[:-rank], places)).scatter_(-1, indices, values).reshape(shape)

    def write_onnx(self, w: StepWriter) -> str:
        """ONNX's MaxUnpool counts from the start of the tensor, and OpenVINO lacks it."""
        w.absorb_gain(self)
        values, indices = self.inputs
        outer = [Dim(values, axis) for axis in range(w.rank(values) - len(self.size))]
        rows, size = w.lengths([*outer, -1]), w.lengths(self.size)
        zeros = w.op("Expand", 0.0, w.lengths([*outer, w.op("ReduceProd", size)]))
        flat = (w.op("Reshape", x, rows) for x in (w.real(indices, w.gain_of(indices)), w.real(values)))
        scattered = w.op("ScatterElements", zeros, *flat, axis=-1)
        return w.op("Reshape", scattered, w.lengths([*outer, size]))
