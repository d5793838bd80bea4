"""Convs, transposed convs and linears on integers."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from fxquant.backends.cpu.codegen.jit import Binding
from fxquant.backends.cpu.kernel import implements
from fxquant.backends.cpu.kernels.layer_kernel import BaseLayerKernel, gains_follow_channels
from fxquant.backends.cpu.layers import problem
from fxquant.backends.cpu.layers.algorithm import Algorithm
from fxquant.backends.cpu.layers.boxed import Boxed
from fxquant.backends.cpu.layers.depthwise import Depthwise
from fxquant.backends.cpu.layers.direct import Direct
from fxquant.backends.cpu.layers.dynamic import DynamicInput, Levels
from fxquant.backends.cpu.layers.epilogue import EpilogueCode, Variant
from fxquant.backends.cpu.layers.merging import merged, pixels_to_merge
from fxquant.backends.cpu.layers.planes import Planes
from fxquant.backends.cpu.layers.problem import Filter, Sizes, Triple, sizes_of, triple
from fxquant.backends.cpu.layers.winograd import Winograd, best_forms
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.core.qparams import WORD_MAX
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.program.sizes import Shape
from fxquant.steps import Conv, ConvTranspose, Layer, Linear

_LARGEST_TERM = 255 * 255


@implements(Linear, Conv, ConvTranspose)
class LayerKernel(BaseLayerKernel):
    name = "direct"

    @classmethod
    def supports(cls, step: Layer, program: Program, constants: Constants) -> bool:
        weight = step.weight
        if step.mode == "float" or weight.scale is None or weight.bits != 8 or weight.group_size is not None:
            return False
        if not gains_follow_channels(step, program):
            return False
        terms = math.prod(weight.shape) // len(constants[weight.scale])
        if terms * _LARGEST_TERM < 2**31:
            return True
        weights = problem.centred_weights(step, constants)
        # Sums of bytes must fit int32. Those of 16-bit inputs are taken in chunks, so only the weights' must.
        return bool((1 if step.is_wide else 255) * problem.channel_sums(weights, absolute=True).max() < 2**31)

    def __init__(self, step: Layer, resources: Resources) -> None:
        super().__init__(step, resources)
        padding = step.padding if isinstance(step, Conv) else ()
        fixed = all(isinstance(amount, int) for pair in padding for amount in pair)
        self._padding = _leading_padding(step, {}) if fixed else None
        self._pixels = 1
        self._routines: list[tuple[Algorithm, list[Binding]]] = []
        """Each filter's algorithm and epilogues."""
        self._levels: Levels = "bytes"
        self._dynamic: DynamicInput | None = None
        self._planes: list[Planes] = []
        """Each filter's, where a 16-bit input is taken byte by byte."""
        self._zero_point = None if step.rounds_input else resources.program.formats[step.inputs[0]].zero_point
        grid = torch.tensor([self._zero_point or 0], dtype=torch.int32, device="cpu")
        self._grid = resources.constant(grid)

    def _pack(self, batch: int, output: Triple) -> None:
        """Algorithms are chosen at the first call's size and kept, so a new size packs and compiles nothing."""
        weights = problem.centred_weights(self.step, self.resources.constants)
        filters = problem.filters_of(self.step, weights)
        if self.rank and len(self.step.inputs) == 1:
            self._pixels = pixels_to_merge(filters, self.resources.target)
        if self._pixels > 1:
            filters = merged(filters, self._pixels)
        largest_sums = 255 * problem.channel_sums(weights, absolute=True)
        output = (*output[:2], ceil_div(output[2], self._pixels))
        shaped = [(f, sizes_of(batch, output, output, (0, 0, 0), f.placement).windows) for f in filters]
        # A sum of 16-bit inputs that ends within int32 is exact, however it wraps around on the way.
        is_large = self.step.is_wide and bool(largest_sums.max() * (WORD_MAX // 255) >= 2**31)
        if self.step.is_wide:
            in_planes = bool(largest_sums.max() < 2**31) and all(
                self._suits_planes(filter, batch, own, is_large) for filter, own in shaped
            )
            self._levels = "planes" if in_planes else "words"
        if self.step.rounds_input:
            self._dynamic = DynamicInput(self.step, self.axis, self.resources, self._levels)
        float_sums = is_large or self._levels == "planes"
        epilogue_code = EpilogueCode(self.step, self.resources, largest_sums, self._pixels, float_sums)
        algorithms = [self._choose(filter, epilogue_code.variant, batch, own) for filter, own in shaped]
        self._planes = [Planes(algorithm) for algorithm in algorithms if self._levels == "planes"]
        self._routines = [(a, epilogue_code.routines(a.group_channels, a.weight_sums)) for a in algorithms]
        self.name = algorithms[0].name + ", dynamic" * (self.step.mode == "dynamic")
        self.name += "" if self._levels == "bytes" else f", {self._levels}"

    def _suits_planes(self, filter: Filter, batch: int, windows: Triple, is_large: bool) -> bool:
        """Whether two passes over bytes are faster than one over int16."""
        target = self.resources.target
        if not target.word_products or (is_large and Depthwise.takes(filter)):
            return True
        return best_forms(filter, batch, windows, target, is_wide=True) is not None

    def _choose(self, filter: Filter, epilogue: Variant, batch: int, windows: Triple) -> Algorithm:
        resources, zero_point, is_wide = self.resources, self._zero_point, self._levels == "words"
        if is_wide and epilogue.float_sums:
            return Direct(filter, resources, zero_point, epilogue, is_wide)
        if Depthwise.takes(filter):
            return Depthwise(filter, resources, zero_point, windows, is_wide)
        if not is_wide and (forms := best_forms(filter, batch, windows, resources.target)):
            return Winograd(filter, resources, zero_point, forms)
        if Boxed.takes(filter, windows, resources.target, is_wide):
            return Boxed(filter, resources, zero_point, is_wide)
        return Direct(filter, resources, zero_point, epilogue, is_wide)

    def plan(self, plan: LaunchPlan) -> None:
        step, axis = self.step, self.axis
        x_shape, y_shape = plan.shapes[step.inputs[0]], plan.shapes[step.output]
        if not self._routines:
            with self.resources.packing(step.weight):
                self._pack(math.prod(x_shape[:axis]), triple(y_shape[axis:][1:], 1))
        sources = self._dynamic.plan(plan) if self._dynamic else [self._static_input(plan)]
        if self._pixels == 1:
            results = self.result_arguments(plan)
        else:
            y = plan.padded_output(step.output, axis, self._pixels)
            results = {"y": y.address, "y_pitch": self._pixels * y_shape[axis] * y.itemsize}
            y_shape = (*y_shape[:-1], ceil_div(y_shape[-1], self._pixels))
        before, is_dynamic = self._padding or _leading_padding(step, plan.shapes), self._dynamic is not None
        high_sums = plan.temporary(self._sums_shape(y_shape), itemsize=4) if self._planes else None

        for index, (algorithm, epilogues) in enumerate(self._routines):
            sizes = _sizes(
                x_shape, y_shape, axis, before, algorithm.placement, algorithm.pointwise, is_dynamic
            )
            if sizes is None:
                continue
            bound = [epilogue.bind(results) for epilogue in epilogues]
            passes = [bound] if high_sums is None else self._planes[index].epilogues(bound, high_sums)
            for source, own in zip(sources, passes, strict=True):
                algorithm.plan(
                    plan, sizes, {**sizes.arguments, **source, "epilogue": own[0], "epilogue_last": own[-1]}
                )

    def _sums_shape(self, y_shape: Shape) -> Shape:
        """Pixels and channels, as the epilogue counts them."""
        return math.prod(y_shape) // y_shape[self.axis], self._pixels * y_shape[self.axis]

    def _static_input(self, plan: LaunchPlan) -> dict[str, Any]:
        x, pitch = plan.pitched_rows(self.step.inputs[0], self.axis)
        return {"x": x.address, "x_pitch": pitch, "grids": self._grid, "grid_pitch": 0}


@functools.lru_cache(maxsize=64)
def _sizes(
    x: Shape,
    y: Shape,
    axis: int,
    before: Triple,
    placement: tuple[Triple, Triple, Triple],
    pointwise: bool,
    is_dynamic: bool,
) -> Sizes | None:
    """One filter's, or None if it has no window. A pointwise one takes all pixels on one grid as one line."""
    batch, size, output = math.prod(x[:axis]), triple(x[axis:][1:], 1), triple(y[axis:][1:], 1)
    if pointwise and size == output and placement[0] == before:
        samples = batch if is_dynamic else 1
        size = output = (1, 1, batch * math.prod(size) // samples)
        batch = samples
    sizes = sizes_of(batch, size, output, before, placement)
    return sizes if min(sizes.windows) > 0 else None


def _leading_padding(step: Layer, shapes: Mapping[str, Shape]) -> Triple:
    return triple([before for before, _ in step.margins(shapes)], 0)
