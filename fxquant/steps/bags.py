"""Sums, means and maxima over bags of a table's rows."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from fxquant.core.errors import InputError
from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.onnx.nodes import END, FLOAT, INT64
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.weighted import Weighted
from fxquant.steps.weights import Weight

__all__ = ["EmbeddingBag"]


@dataclass(frozen=True, kw_only=True)
class EmbeddingBag(Weighted):
    """Its inputs are the indices, the offsets if it has any, and maybe a factor for each index.

    Without offsets, each row of the indices is a bag. An empty bag gives zeros.
    """

    weight: Weight
    reduction: Literal["sum", "mean", "max"]
    offsets: Literal["starts", "bounds"] | None = None
    """With "bounds", a last offset says where the last bag ends."""
    padding_index: int | None = None
    """It counts as if it were not there."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)

    @property
    def integers(self) -> tuple[str, ...]:
        return self.inputs[: 1 if self.offsets is None else 2]

    @property
    def factors(self) -> str | None:
        return next(iter(self.inputs[len(self.integers) :]), None)

    @property
    def input_counts(self) -> range:
        least = 1 if self.offsets is None else 2
        return range(least, least + 1 + (self.reduction == "sum"))

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.int64, torch.int32) if position < len(self.integers) else (torch.float32,)

    def macs(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.inputs[0]]) * self.weight.shape[1]

    def check_fields(self, check: Checker) -> None:
        check.require(all(name in check.inputs for name in self.integers), "its indices are not an input")
        check.lengths("table", self.weight.shape, 2, 1)
        check.require(self.weight.scale is not None and self.input_qmax is None, "it is not weight-only")
        check.require(
            0 <= (self.padding_index or 0) < self.weight.shape[0], "its padding is outside the table"
        )
        self.check_gain(check)
        self.weight.check(check, self.weight.shape[0], whole_zero_points=False)

    def output_shape(self, shapes: Shapes) -> Shape:
        indices, *offsets = (shapes[name] for name in self.integers)
        if self.factors is not None and shapes[self.factors] != indices:
            raise self.misfit(
                f"weights of shape {shapes[self.factors]} do not fit indices of shape {indices}"
            )
        if not offsets:
            if len(indices) != 2:
                raise self.misfit(f"indices without offsets need 2 dimensions, but their shape is {indices}")
            return indices[0], self.weight.shape[1]
        if len(indices) != 1 or len(offsets[0]) != 1 or (self.offsets == "bounds" and offsets[0][0] == 0):
            raise self.misfit(f"indices of shape {indices} and offsets of shape {offsets[0]} are no bags")
        return offsets[0][0] - int(self.offsets == "bounds"), self.weight.shape[1]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        lengths = self._lengths(frame)
        bags = torch.arange(len(lengths), device=lengths.device).repeat_interleave(lengths)
        indices = frame.stored[self.inputs[0]].flatten()[: len(bags)].long()
        rows = self.weight.look_up(frame.constants, indices, self.name)
        if self.factors is not None:
            rows = rows * frame.real(self.factors).flatten()[: len(bags), None]
        if self.padding_index is not None:
            rows, bags = (x[indices != self.padding_index] for x in (rows, bags))
        y = rows.new_zeros(frame.shapes[self.output])
        if self.reduction == "max":
            return y.scatter_reduce_(0, bags[:, None].expand_as(rows), rows, "amax", include_self=False)
        y.index_add_(0, bags, rows)
        return y if self.reduction == "sum" else y / bags.bincount(minlength=len(y)).clamp(min=1)[:, None]

    def _lengths(self, frame: Frame) -> torch.Tensor:
        indices = frame.stored[self.inputs[0]]
        if self.offsets is None:
            return torch.full(indices.shape[:1], indices.shape[1], device=indices.device)
        offsets = frame.stored[self.inputs[1]].long()
        bounds = torch.cat((offsets, offsets.new_tensor([len(indices)])))
        if offsets[0] != 0 or (bounds[1:] < bounds[:-1]).any():
            raise InputError(
                f"{self.name}: its offsets do not rise from 0 to at most {len(indices)}, the number of indices. "
                "Pass the position at which each bag starts."
            )
        return (offsets if self.offsets == "bounds" else bounds).diff()

    def write_onnx(self, w: StepWriter) -> str:
        indices = w.op("Cast", w.real(self.inputs[0]), to=INT64)
        rows = self.weight.write_look_up(w, indices, w.rank(self.inputs[0]))
        if self.factors is not None:
            rows = w.op("Mul", rows, w.op("Unsqueeze", w.real(self.factors), [-1]))
        padding = -1 if self.padding_index is None else self.padding_index
        counts = w.op("Unsqueeze", w.op("Not", w.op("Equal", indices, padding)), [-1])
        is_max = self.reduction == "max"
        least = torch.finfo(torch.float32).min if is_max else 0.0
        y = self._write_reduced(w, w.op("Where", counts, rows, least), is_max, least)
        if self.reduction == "sum":
            return y
        sizes = self._write_reduced(w, w.op("Cast", counts, to=FLOAT), False, 0.0)
        if is_max:
            return w.op("Where", w.op("Greater", sizes, 0.0), y, 0.0)
        return w.op("Div", y, w.op("Max", sizes, 1.0))

    def _write_reduced(self, w: StepWriter, rows: str, is_max: bool, start: float) -> str:
        if self.offsets is None:
            return w.op("ReduceMax" if is_max else "ReduceSum", rows, [1], keepdims=0)
        offsets, count = w.op("Cast", w.real(self.inputs[1]), to=INT64), w.op("Shape", rows, end=1)
        # An index belongs to the last bag that starts at or before it. Counting the starts so far finds that one.
        marks = w.op("Expand", [0], w.op("Add", count, 1))
        marks = w.op(
            "ScatterElements", marks, offsets, w.op("Expand", [1], w.op("Shape", offsets)), reduction="add"
        )
        bags = w.op("Sub", w.op("Slice", w.op("CumSum", marks, 0), [0], count), 1)
        places = w.op("Expand", w.op("Unsqueeze", bags, [1]), w.op("Shape", rows))
        y = w.op(
            "Expand", start, w.op("Concat", w.op("Shape", offsets), w.op("Shape", rows, start=1), axis=0)
        )
        y = w.op("ScatterElements", y, places, rows, reduction="max" if is_max else "add")
        return w.op("Slice", y, [0], [-1 if self.offsets == "bounds" else END], [0])
