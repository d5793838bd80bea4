"""Attention over a key-value cache, and the rotary position embedding. Both may read bfloat16 where it lies."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.nan_masks import Mask, Reach, any_along
from fxquant.program.onnx.attention import additive, attention, for_each_head
from fxquant.program.onnx.nodes import FLOAT
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step
from fxquant.program.shapes import broadcast
from fxquant.program.sizes import Shape, Shapes

__all__ = ["CachedAttention", "Rotary"]


def attend_to_cache(
    query: torch.Tensor,
    keys: Sequence[torch.Tensor],
    values: Sequence[torch.Tensor],
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    """Attention to `keys` and `values`, which are in parts: the cached ones, and maybe this call's own."""
    key, value = (torch.cat([part.float() for part in parts], 2) for parts in (keys, values))
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


@dataclass(frozen=True, kw_only=True)
class CachedAttention(Step):
    """Its inputs are the query, the cached keys and values, the new ones if it `appends`, and maybe a mask.

    All are (batch, heads, positions, features). Neighbouring query heads may share a head of the cache.
    """

    appends: bool
    scale: float | None = None

    @property
    def input_counts(self) -> range:
        return range(3 + 2 * self.appends, 5 + 2 * self.appends)

    @property
    def keys(self) -> tuple[str, ...]:
        return self.inputs[1 : 3 + 2 * self.appends : 2]

    @property
    def values(self) -> tuple[str, ...]:
        return self.inputs[2 : 3 + 2 * self.appends : 2]

    @property
    def masks(self) -> tuple[str, ...]:
        return self.inputs[3 + 2 * self.appends :]

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        if position == 3 + 2 * self.appends:
            return (torch.float32, torch.bool)
        return (torch.float32, torch.bfloat16) if position in (1, 2) else (torch.float32,)

    def check_fields(self, check: Checker) -> None:
        check.require(abs(self.scale or 0.0) <= torch.finfo(torch.float32).max, "its scale is out of range")

    def output_shape(self, shapes: Shapes) -> Shape:
        query, key, value, *_ = every = [shapes[name] for name in self.inputs]
        parts = [(shapes[k], shapes[v]) for k, v in zip(self.keys, self.values, strict=True)]
        if not (
            all(len(shape) == 4 for shape in every)
            and key[1] > 0
            and query[1] % key[1] == 0
            and all(k[:3] == v[:3] and k[:2] == (query[0], key[1]) for k, v in parts)
            and all((k[3], v[3]) == (query[3], value[3]) for k, v in parts)
        ):
            raise self.misfit(f"a query {query} does not fit the keys and values {parts}")
        scores = (*query[:3], sum(k[2] for k, _ in parts))
        if self.masks and broadcast(self, scores, every[-1]) != scores:
            raise self.misfit(f"a mask of shape {every[-1]} does not fit scores of shape {scores}")
        return (*query[:3], value[3])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        keys, values = (tuple(map(frame.real, names)) for names in (self.keys, self.values))
        mask = frame.real(self.masks[0]) if self.masks else None
        return attend_to_cache(frame.real(self.inputs[0]), keys, values, mask, self.scale)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        """A NaN score spoils its query's row, and a NaN value its feature."""
        group = reach.shapes[self.inputs[0]][1] // reach.shapes[self.keys[0]][1]
        shared = [any_along(reach.of(name), (2, 3)) for name in self.keys]
        shared += [any_along(reach.of(name), 2) for name in self.values]
        parts = [part.repeat(group, 1) if part.shape[1] > 1 else part for part in shared]
        parts += [any_along(reach.of(name), 3) for name in (self.inputs[0], *self.masks)]
        return functools.reduce(np.logical_or, parts)

    def write_onnx(self, w: StepWriter) -> str:
        query = w.real(self.inputs[0])
        key, value = (
            for_each_head(w.op, w.op("Concat", *(_widened(w, name) for name in names), axis=2), query)
            for names in (self.keys, self.values)
        )
        mask = w.real(self.masks[0]) if self.masks else None
        if self.masks and w.dtype(self.masks[0]) == torch.bool:
            mask = additive(w.op, mask)
        return attention(w.op, query, key, value, 4, self.scale, mask, False)


def _widened(w: StepWriter, name: str) -> str:
    return w.op("Cast", w.real(name), to=FLOAT) if w.dtype(name) == torch.bfloat16 else w.real(name)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Turns each pair of features that lie half the width apart."""
    first, second = x.chunk(2, -1)
    return x * cos.float().unsqueeze(1) + torch.cat((-second, first), -1) * sin.float().unsqueeze(1)


@dataclass(frozen=True, kw_only=True)
class Rotary(Step):
    """Of (batch, heads, positions, features), by a cosine and a sine that lack the heads' axis."""

    half: int
    """Of the number of features."""

    input_counts = range(3, 4)

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.float32, torch.bfloat16) if position else (torch.float32,)

    def check_fields(self, check: Checker) -> None:
        check.lengths("half", (self.half,), 1, 1)

    def output_shape(self, shapes: Shapes) -> Shape:
        x, *angles = (shapes[name] for name in self.inputs)
        rows = x[:1] + x[2:]
        if (
            len(x) != 4
            or x[3] != 2 * self.half
            or any(
                len(shape) != 3 or shape[2] != x[3] or broadcast(self, rows, shape) != rows
                for shape in angles
            )
        ):
            raise self.misfit(f"angles of shapes {angles} do not fit an input of shape {x}")
        return x

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return rotate(*map(frame.real, self.inputs))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        cos, sin = (reach.of(name)[:, None] for name in self.inputs[1:])
        return mask | np.roll(mask, self.half, -1) | cos | sin

    def write_onnx(self, w: StepWriter) -> str:
        x, features = w.real(self.inputs[0]), torch.arange(2 * self.half)
        cos, sin = (w.op("Unsqueeze", _widened(w, name), [1]) for name in self.inputs[1:])
        turned = w.op("Gather", x, features.roll(self.half), axis=-1)
        signed = w.op("Mul", sin, torch.where(features < self.half, -1.0, 1.0))
        return w.op("Add", w.op("Mul", x, cos), w.op("Mul", turned, signed))
