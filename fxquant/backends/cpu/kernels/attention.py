"""Plans scaled dot-product attention. A worker stages a head's keys and values once for all its queries."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fxquant.backends.cpu.blocks import outer_arguments
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.attention_code import CHUNK, PANEL_ROWS, Mask, Variant, attend
from fxquant.backends.cpu.kernels.float_product import TILE_ROWS, panel_product, panel_width
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, readable, token_major, writable
from fxquant.backends.cpu.layers.algorithm import odd_lines, scratch_layout
from fxquant.backends.cpu.memory import View, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.targets import Target
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.program.sizes import Shape
from fxquant.steps import Attention

_BLOCK = 64
"""Queries in a task. They use a chunk of keys and values while it is in the cache."""
_FEWEST_FOR_WORDS = 96
"""With fewer queries or keys, rounding the operands takes as long as the shorter products save."""


class Settings(NamedTuple):
    scale: float
    causal: bool = False
    int16: bool = True
    spelled_out: bool = False
    fill: float = 0.0


def _prefetch_distance(mask: View, target: Target) -> int:
    """A mask is read in short pieces of many rows, which the CPU does not foresee. Best is to ask for the next task's
    rows, if the cache can hold them, and otherwise for the next chunk."""
    task_bytes = _BLOCK * mask.strides[-2]
    return task_bytes if task_bytes <= target.l2_bytes // 4 else CHUNK * mask.itemsize


def _in_groups(view: View, groups: int) -> View:
    """`view` with its heads split into two axes: the group, and the place in it. One head serves them all."""
    if len(view.shape) < 3:
        return view
    heads, pitch = view.shape[-3], view.strides[-3]
    size = max(heads // groups, 1)
    return view.restrided(
        (*view.shape[:-3], heads // size, size, *view.shape[-2:]),
        (*view.strides[:-3], size * pitch, pitch, *view.strides[-2:]),
    )


@implements(Attention)
class AttentionKernel(StepKernel[Attention]):
    name = "attention"

    @classmethod
    def gives_up_on_nan(cls, step: Attention) -> bool:
        return True

    @classmethod
    def supports(cls, step: Attention, program: Program, constants: Constants) -> bool:
        has_rounded_mask = any(name in program.formats for name in step.inputs[3:])
        return not has_rounded_mask and abs(step.scale or 0.0) <= torch.finfo(torch.float32).max

    def channel_axis(self) -> int:
        return -1

    def plan(self, plan: LaunchPlan) -> None:
        step, name = self.step, self.step.output
        inputs = [readable(plan, source, -1) for source in step.inputs[:3]]
        *heads, queries, _ = plan.shapes[name]
        keys, depth = inputs[1].view.shape[-2:]
        masks = [mask_rows(plan, plan.view(mask), (*heads, queries, keys)) for mask in step.inputs[3:]]
        kinds: tuple[Mask, ...] = tuple("bool" if mask.itemsize == 1 else "float" for mask in masks)
        scale = depth**-0.5 if step.scale is None else step.scale
        with attention_result(plan, name) as output:
            operands = [*inputs, output, *(Operand(FLOAT, mask) for mask in masks)]
            if (group := step.value_group(plan.shapes)) > 1:
                heads[-1:] = heads[-1] // group, group
                operands = [x._replace(view=_in_groups(x.view, heads[-2])) for x in operands]
            launch_attention(plan, heads, operands, kinds, Settings(scale, step.causal, step.int16))


@contextmanager
def attention_result(plan: LaunchPlan, name: str) -> Iterator[Operand]:
    if len(plan.shapes[name]) == 4 and plan.gain_axis(name) in (None, -1):
        yield token_major(plan, name)
    else:
        with writable(plan, name, -1) as output:
            yield output


def mask_rows(plan: LaunchPlan, mask: View, scores: Shape) -> View:
    """A mask in the shape of the scores, contiguous along the keys."""
    mask = mask.expanded((*mask.shape[:-1], scores[-1]))
    if mask.strides[-1] != mask.itemsize and scores[-1] > 1:
        strided, mask = mask, plan.temporary(mask.shape, -1, mask.itemsize)
        plan.copy(strided, mask)
    return mask.expanded(scores)


def launch_attention(
    plan: LaunchPlan,
    heads: Sequence[int],
    operands: list[Operand],
    masks: tuple[Mask, ...],
    settings: Settings,
) -> None:
    """`operands` are the query, key, value, result and masks. Their leading axes broadcast to `heads`."""
    width, lanes = panel_width(plan.target), plan.target.lanes
    views = [x.view.expanded((*heads, *x.view.shape[-2:])) for x in operands]
    (queries, features), (keys, depth) = views[3].shape[-2:], views[1].shape[-2:]
    arguments: dict[str, Any] = settings._asdict()
    for role, operand, view in zip(("query", "key", "value", "y"), operands, views, strict=False):
        arguments |= operand.arguments(plan, role) | {f"{role}_pitch": view.strides[-2]}
    for index, view in enumerate(views[4:]):
        arguments |= {f"mask{index}": view.address, f"mask{index}_pitch": view.strides[-2]}
        arguments[f"mask{index}_ahead"] = _prefetch_distance(view, plan.target)

    storages = tuple(operand.storage(plan) for operand in operands[:4])
    may_round = settings.int16 and plan.target.word_products and set(storages[:3]) == {"float"}
    words, half_depth = may_round and min(queries, keys) >= _FEWEST_FOR_WORDS, ceil_div(depth, 2)
    key_pitch = odd_lines(4 * round_up(half_depth if words else depth, lanes))
    value_pitch, row = odd_lines(4 * round_up(features, lanes)), 4 * width
    panel_rows = PANEL_ROWS + features + round_up(depth, lanes) + half_depth * words
    layout = scratch_layout(
        keys=keys * key_pitch,
        values=ceil_div(keys, 1 + words) * value_pitch,
        key_scales=4 * keys * words,
        largest_key_scale=4,
        value_peaks=4 * (keys + 1) * words,
        zeros=row,
        bias=CHUNK * row,
        scores=(CHUNK + 1) * row,
        products=round_up(features, TILE_ROWS) * row,
        panels=_BLOCK // width * panel_rows * row,
    )
    routine = plan.resources.routine
    plan.launch(
        routine(attend, Variant(storages, masks, words)),
        math.prod(heads) * ceil_div(queries, _BLOCK),
        float_product=routine(panel_product, "floats").bind({}),
        word_product=routine(panel_product, "words").bind({}) if words else None,
        queries=queries,
        keys=keys,
        depth=depth,
        half_depth=half_depth,
        features=features,
        block=_BLOCK,
        blocks=ceil_div(queries, _BLOCK),
        panel_rows=panel_rows,
        staged_key_pitch=key_pitch,
        staged_value_pitch=value_pitch,
        **outer_arguments(reversed(list(zip(heads, *(view.strides for view in views), strict=False)))),
        **layout,
        **arguments,
    )
