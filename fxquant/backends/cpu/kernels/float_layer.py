"""Weight-only convs, transposed convs and linears: float arithmetic on weights that stay small."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen.jit import Routine, Words
from fxquant.backends.cpu.kernel import implements
from fxquant.backends.cpu.kernels import float_layer_code as code
from fxquant.backends.cpu.kernels.float_product import TILE_ROWS, panel_product, panel_width
from fxquant.backends.cpu.kernels.layer_kernel import BaseLayerKernel, gains_follow_channels
from fxquant.backends.cpu.kernels.operands import as_rows
from fxquant.backends.cpu.kernels.weight_panels import Matrix, pack
from fxquant.backends.cpu.layers.algorithm import odd_lines, scratch_layout
from fxquant.backends.cpu.layers.problem import AXES, filter_arguments, filters_of, triple, with_taps
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Conv, ConvTranspose, Layer, Linear

_STAGED_BYTES = 384 << 10
_MOST_ROWS = 32 * TILE_ROWS
_LEAST_ROWS = 4 * TILE_ROWS
_FEW_ROWS = 3


@implements(Linear, Conv, ConvTranspose)
class FloatLayerKernel(BaseLayerKernel):
    name = "weight-only"

    @classmethod
    def supports(cls, step: Layer, program: Program, constants: Constants) -> bool:
        return step.mode == "float" and gains_follow_channels(step, program)

    def __init__(self, step: Layer, resources: Resources) -> None:
        super().__init__(step, resources)
        self._filters: list[dict[str, Any]] = []
        groups = getattr(step, "groups", 1)
        inputs, self._outputs = step.channels
        self._depthwise = groups > 1 and groups == inputs == self._outputs
        self._groups = 1 if self._depthwise else groups
        self._group_inputs = inputs // self._groups

    def _packed_filters(self) -> Iterator[dict[str, Any]]:
        step, stored = self.step, self.step.rows(self.resources.constants)
        weight, rows, columns = step.weight, stored.values, stored.values.shape[1]
        self._bits = 4 if weight.bits == 4 else 8 * rows.element_size()
        zero_points = stored.zero_point
        scales = torch.ones_like(zero_points) if stored.scale is None else stored.scale
        # Grid 0 has a scale of zero. It is that of the filler in a stride phase that no tap reaches.
        scales, zero_points = (F.pad(self._by_group(part), (1, 0)) for part in (scales, zero_points))
        numbers = 1 + torch.arange(columns, device="cpu")[None] // (weight.group_size or columns)
        filters = (filters_of(step, with_taps(step, matrix)) for matrix in (rows, numbers))
        for filter, numbered in zip(*filters, strict=True):
            values, order = (part.weights.movedim(1, -1) for part in (filter, numbered))
            matrix = Matrix(self._by_group(values), scales, zero_points, order.flatten(), self._bits)
            starts = {f"start_{axis}": start for axis, start in zip(AXES, filter.start, strict=True)}
            yield pack(matrix, self.resources) | filter_arguments(filter) | starts

    @functools.cached_property
    def _coefficients(self) -> dict[str, Any]:
        epilogue = self.step.epilogue(self.resources.program.formats, self.resources.constants)
        fields = vars(epilogue) | ({} if epilogue.rounding is None else vars(epilogue.rounding))
        return {
            name: self.resources.constant(x.flatten().expand(self._outputs)) if torch.is_tensor(x) else x
            for name, x in fields.items()
        }

    def _by_group(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.reshape(self._groups, self._outputs // self._groups, -1)

    def plan(self, plan: LaunchPlan) -> None:
        if not self._filters:
            with self.resources.packing(self.step.weight):
                self._filters = list(self._packed_filters())
        step, axis = self.step, self.axis
        x = as_rows(plan, step.inputs[0], axis)
        epilogue, y_shape = self._epilogue_code(plan), plan.shapes[step.output]
        sizes, outputs = (triple(shape[len(shape) - self.rank :], 1) for shape in (x.view.shape, y_shape))
        padding = step.margins(plan.shapes)
        for filter in self._filters:
            arguments: dict[str, Any] = filter | x.arguments(plan, "x") | {"x_pitch": x.view.pitch(axis)}
            windows = math.prod(x.view.shape[:axis])
            leading = triple([before for before, _ in padding], 0)
            for name, size, output, before in zip(AXES, sizes, outputs, leading, strict=True):
                count = max(0, ceil_div(output - filter[f"first_{name}"], filter[f"step_{name}"]))
                arguments |= {f"input_{name}": size, f"output_{name}": output, f"windows_{name}": count}
                arguments[f"start_{name}"] -= before
                windows *= count
            if windows:
                gather = plan.resources.routine(code.gather_windows, x.storage(plan))
                self._launch(plan, gather, epilogue, windows, arguments)

    def _epilogue_code(self, plan: LaunchPlan) -> Words:
        step, arguments = self.step, self._coefficients | self.result_arguments(plan)
        residual_itemsize = plan.view(step.inputs[1]).itemsize if len(step.inputs) > 1 else 0
        rounds, rescales = step.output in plan.formats, arguments.get("inverse") is not None
        carries_nan = self.resources.carries_nan
        ending = code.Ending(arguments["activation"], residual_itemsize, rounds, rescales, carries_nan)
        return plan.resources.routine(code.epilogue_rows, ending).bind(arguments)

    def _launch(
        self, plan: LaunchPlan, gather: Routine, epilogue: Words, windows: int, arguments: dict[str, Any]
    ) -> None:
        width, routine = panel_width(plan.target), plan.resources.routine
        row_floats = arguments["columns"] * (self._group_inputs if self._depthwise else 1)
        staged_pitch = odd_lines(4 * (row_floats + width))
        most = min(max(_STAGED_BYTES // staged_pitch, _LEAST_ROWS), _MOST_ROWS)
        block = round_up(ceil_div(windows, ceil_div(windows, most)), TILE_ROWS)
        method: code.Method = "depthwise" if self._depthwise else "rows" if windows <= _FEW_ROWS else "tiles"
        group_outputs = self._outputs // self._groups
        panels = ceil_div(group_outputs, width)
        arguments |= {"group_inputs": self._group_inputs, "staged_pitch": staged_pitch}
        plan.launch(
            routine(code.float_layer, method, self._bits),
            ceil_div(windows, block) * self._groups * panels,
            gather=gather.bind(arguments),
            epilogue=epilogue,
            product=routine(panel_product, "added floats").bind({}) if method == "tiles" else None,
            windows=windows,
            block=block,
            groups=self._groups,
            panels=panels,
            group_outputs=group_outputs,
            **scratch_layout(
                staged=block * staged_pitch,
                pixels=8 * block,
                sums=4 * block * width,
                floats=4 * code.SPAN * width,
            ),
            **arguments,
        )
