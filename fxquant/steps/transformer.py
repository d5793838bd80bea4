"""Softmax, attention and embeddings."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.mixing import Mixing, by_rows
from fxquant.program.nan_masks import Mask, Reach, any_along, part
from fxquant.program.onnx.attention import additive, attention, for_each_head
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step, Unary
from fxquant.program.shapes import broadcast, normal_axis
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.weights import Weight

__all__ = ["Attention", "Embedding", "Softmax"]


@dataclass(frozen=True, kw_only=True)
class Softmax(Unary):
    axis: int

    @property
    def mixing(self) -> Mixing:
        return by_rows(self.axis)

    def output_shape(self, shapes: Shapes) -> Shape:
        normal_axis(self, self.axis, shapes[self.source])
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).softmax(self.axis)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return any_along(mask, self.axis)

    def write_onnx(self, w: StepWriter) -> str:
        return w.op("Softmax", w.real(self.source), axis=self.axis)


@dataclass(frozen=True, kw_only=True)
class Attention(Step):
    """Scaled dot-product attention of query, key, value and an optional bool or float mask.

    The value may have fewer heads (axis -3) than the query: neighbouring query heads then share one.
    """

    scale: float | None = None
    causal: bool = False
    int16: bool = False
    """Whether a kernel may round the operands of both products to int16, for an error some 60 dB below the result."""

    input_counts = range(3, 5)

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.float32, torch.bool) if position == 3 else (torch.float32,)

    def value_group(self, shapes: Shapes) -> int:
        """How many neighbouring query heads share a value head. It is 1 where broadcasting says as much."""
        query, value = shapes[self.inputs[0]], shapes[self.inputs[2]]
        if min(len(query), len(value)) < 3 or query[-3] == value[-3] or not 1 < value[-3] < query[-3]:
            return 1
        return query[-3] // value[-3]

    def output_shape(self, shapes: Shapes) -> Shape:
        query, key, value, *mask = (shapes[name] for name in self.inputs)
        if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
            raise self.misfit(f"a query {query}, a key {key} and a value {value} do not fit together")
        scores = (*broadcast(self, query[:-2], key[:-2]), query[-2], key[-2])
        if mask and broadcast(self, scores, mask[0]) != scores:
            raise self.misfit(f"a mask of shape {mask[0]} does not fit scores of shape {scores}")
        if (group := self.value_group(shapes)) > 1:
            value = (*value[:-3], value[-3] * group, *value[-2:])
        return (*broadcast(self, scores[:-2], value[:-2]), query[-2], value[-1])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        query, key, value, *rest = (frame.real(name) for name in self.inputs)
        if (group := self.value_group(frame.shapes)) > 1:
            value = value.repeat_interleave(group, -3)
        mask = torch.atleast_2d(rest[0]) if rest else None
        if mask is not None and self.causal:
            past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=mask.device).tril()
            mask = mask & past if mask.dtype == torch.bool else torch.where(past, mask, -math.inf)
        causal = self.causal and mask is None
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=self.scale)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        """A NaN score spoils its query's row, and a NaN value its feature, even under a weight of zero."""
        query, key, value, *masks = map(reach.of, self.inputs)
        if (group := self.value_group(reach.shapes)) > 1 and value.shape[-3] > 1:
            value = value.repeat(group, -3)
        if self.causal and not masks:
            return any_along(query, -1) | self._causally_reached(any_along(key, -1), value, reach)
        masks = [np.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1))) for mask in masks]
        if self.causal:
            past = np.tri(*(reach.shapes[name][-2] for name in self.inputs[:2]), dtype=np.bool_)
            masks = [mask & past for mask in masks]
        rows = [any_along(scored, -1) for scored in (query, *masks)]
        return functools.reduce(np.logical_or, rows, any_along(key, (-2, -1)) | any_along(value, -2))

    def _causally_reached(self, key: Mask, value: Mask, reach: Reach) -> Mask:
        """torch skips whole blocks of the future, so a NaN value reaches some of the earlier queries.

        Which ones depends on its kernel. So it is asked, with operands that take the same kernel and are narrow.
        """
        real = [list(reach.shapes[name]) for name in self.inputs]
        if (group := self.value_group(reach.shapes)) > 1:
            real[2][-3] *= group
        if real[0][:-2] == real[1][:-2] == real[2][:-2]:
            for shape in real:
                shape[:-2] = np.broadcast_shapes(key.shape[:-2], value.shape[:-2])
        depth = value.shape[-1] + (real[0][-1] != real[2][-1])
        widths = zip(real, (depth, depth, value.shape[-1]), strict=True)
        probes = [np.zeros((*shape[:-1], n), np.float32) for shape, n in widths]
        for probe, mask in zip(probes[1:], (key, value), strict=True):
            np.copyto(probe, math.nan, where=mask)
        queries, keys, values = map(torch.from_numpy, probes)
        with torch.autocast("cpu", enabled=False):
            result = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        # On short rows torch turns scores that are all NaN into zeros. The first key is every query's.
        return np.isnan(result.numpy()) | part(key, -2, 0, 1)

    def write_onnx(self, w: StepWriter) -> str:
        query, key, value, *masks = self.inputs
        q, k, v = map(w.real, (query, key, value))
        heads, value_heads = ((1, *w.example_shape(name))[-3] for name in (query, value))
        if 1 < value_heads < heads:
            v = for_each_head(w.op, v, q)
        mask = w.real(masks[0]) if masks else None
        if masks and w.dtype(masks[0]) == torch.bool:
            mask = additive(w.op, mask)
        return attention(w.op, q, k, v, w.rank(key), self.scale, mask, self.causal)


@dataclass(frozen=True, kw_only=True)
class Embedding(Unary):
    """Rows of a quantized table, by int64 or int32 indices."""

    weight: Weight

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.int64, torch.int32)

    def check_fields(self, check: Checker) -> None:
        check.require(self.source in check.inputs, "its indices are not an input")
        check.lengths("table", self.weight.shape, 2, 1)
        self.weight.check(check, self.weight.shape[0], whole_zero_points=False)

    def output_shape(self, shapes: Shapes) -> Shape:
        return (*shapes[self.source], self.weight.shape[1])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        rows = self.weight.look_up(frame.constants, frame.stored[self.source].flatten(), self.name)
        return rows.reshape(frame.shapes[self.output])

    def write_onnx(self, w: StepWriter) -> str:
        return self.weight.write_look_up(w, w.real(self.source), w.rank(self.source))
