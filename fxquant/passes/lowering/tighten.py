"""Rewrites of a kernel program that save work and leave every integer as it was."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxquant.graph.sharing import checksum
from fxquant.program.formats import Quant
from fxquant.program.program import Step
from fxquant.program.sizes import Size
from fxquant.steps import Conv, Convert, Layer, Pad


@dataclass
class Draft:
    """A program in the making."""

    outputs: set[str]
    steps: list[Step] = field(default_factory=list)
    formats: dict[str, Quant] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    commuting: set[str] = field(default_factory=set)
    """The results of steps that commute with rounding."""
    measured: set[str] = field(default_factory=set)
    """Values whose shapes are read."""
    folded: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a step's name, the names of the pads that it took in."""

    def private_values(self) -> dict[str, Step]:
        """The values that are made here and read just once, each with the step that makes it."""
        reads = Counter(name for step in self.steps for name in step.inputs)
        return {s.output: s for s in self.steps if reads[s.output] == 1 and s.output not in self.outputs}


def tighten(draft: Draft) -> None:
    _round_early(draft)
    _drop_idle_converts(draft)
    _fold_zero_padding(draft)
    _share_equal_weights(draft)


def _round_early(draft: Draft) -> None:
    """Move each rounding up through the steps that commute with it, into the step that computes the value."""
    private = draft.private_values()
    for step in reversed(draft.steps):
        quant = draft.formats.get(step.output)
        if quant is None or not (isinstance(step, Convert) or step.output in draft.commuting):
            continue
        if quant.gain is None or step.mixing.keeps_channels(quant.axis):
            for name in step.inputs:
                if name in private:
                    draft.formats.setdefault(name, quant)


def _drop_idle_converts(draft: Draft) -> None:
    same_as: dict[str, str] = {}
    kept = []
    for step in draft.steps:
        step = replace(step, inputs=tuple(same_as.get(name, name) for name in step.inputs))
        is_needed = step.output in draft.outputs or step.output in draft.measured
        if isinstance(step, Convert) and not is_needed and _same_format(draft, step):
            same_as[step.output] = step.inputs[0]
            draft.formats.pop(step.output, None)
        else:
            kept.append(step)
    draft.steps = kept


def _same_format(draft: Draft, step: Step) -> bool:
    return draft.formats.get(step.inputs[0]) == draft.formats.get(step.output)


def _fold_zero_padding(draft: Draft) -> None:
    private = draft.private_values()
    kept: dict[str, Step] = {}
    for step in draft.steps:
        pad = private.get(step.inputs[0]) if isinstance(step, Conv) else None
        if isinstance(step, Conv) and isinstance(pad, Pad) and _can_fold(pad, step, draft):
            pairs = [(0, 0)] * (len(step.stride) - len(pad.pairs)) + pad.pairs
            padding = tuple(
                (_sum(a, c), _sum(b, d)) for (a, b), (c, d) in zip(pairs, step.padding, strict=True)
            )
            step = replace(step, inputs=(pad.inputs[0], *step.inputs[1:]), padding=padding)
            draft.folded[step.name] = (pad.name,)
            if _same_format(draft, pad):
                del kept[pad.output]
                draft.formats.pop(pad.output, None)
            else:
                kept[pad.output] = Convert(name=f"{step.name}:in", inputs=pad.inputs, output=pad.output)
                step = replace(step, inputs=(pad.output, *step.inputs[1:]))
        kept[step.output] = step
    draft.steps = list(kept.values())


def _can_fold(pad: Pad, conv: Conv, draft: Draft) -> bool:
    is_zeros = pad.mode == "constant" and pad.value == 0 and len(pad.amounts) <= 2 * len(conv.stride)
    # A crop does not commute with the conv's own padding, and it changes the range that a dynamic conv sees.
    never_crops = all(isinstance(amount, int) and amount >= 0 for amount in pad.amounts)
    is_unpadded = conv.mode != "dynamic" and all(pair == (0, 0) for pair in conv.padding)
    return is_zeros and pad.output not in draft.measured and (never_crops or is_unpadded)


def _sum(amount: Size, own: Size) -> Size:
    return amount + own if isinstance(amount, int) and isinstance(own, int) else amount


def _share_equal_weights(draft: Draft) -> None:
    """The calls of one layer name the same constants wherever theirs are equal, so each is stored once."""
    seen: dict[tuple[object, ...], str] = {}

    def shared(name: Any, *scope: str) -> Any:
        if name is None:
            return None
        tensor = draft.constants[name]
        first = seen.setdefault((*scope, tensor.shape, tensor.dtype, checksum(tensor)), name)
        if first == name or not torch.equal(draft.constants[first], tensor):
            return name
        del draft.constants[name]
        return first

    for index, step in enumerate(draft.steps):
        if isinstance(step, Layer):
            values = shared(step.weight.values)
            scale, zero_point = (shared(name, values) for name in (step.weight.scale, step.weight.zero_point))
            weight = replace(step.weight, values=values, scale=scale, zero_point=zero_point)
            bias, gain = shared(step.bias, values, "bias"), shared(step.input_gain, values, "gain")
            draft.steps[index] = replace(step, weight=weight, bias=bias, input_gain=gain)
