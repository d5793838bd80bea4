"""Pools and reductions. Integers are averaged exactly and scaled afterwards, so no order of summing shows."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.backends.portable.frame import Frame, portable_kernel
from fxquant.program import coefficients
from fxquant.program.program import Step

_MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_ADAPTIVE_POOLS: tuple[Callable[..., torch.Tensor], ...] = (
    F.adaptive_avg_pool1d,
    F.adaptive_avg_pool2d,
    F.adaptive_avg_pool3d,
)


@portable_kernel(steps.MaxPool)
def _max_pool(step: steps.MaxPool, frame: Frame) -> torch.Tensor:
    # Some of torch's pools refuse unusual strides.
    pool, x = _MAX_POOLS[len(step.kernel) - 1], frame.real(step.inputs[0]).contiguous()
    return pool(x, step.kernel, step.stride, step.padding, step.dilation, step.ceil_mode)


@portable_kernel(steps.AvgPool)
def _avg_pool(step: steps.AvgPool, frame: Frame) -> torch.Tensor:
    def pool(x: torch.Tensor) -> torch.Tensor:
        options = (step.ceil_mode, step.count_include_pad, step.divisor)
        if len(step.kernel) == 1:
            window = ((1, *step.kernel), (1, *step.stride), (0, *step.padding))
            return F.avg_pool2d(x.unsqueeze(-2), *window, *options).squeeze(-2)
        pool = F.avg_pool2d if len(step.kernel) == 2 else F.avg_pool3d
        return pool(x, step.kernel, step.stride, step.padding, *options)

    return _average(step, frame, range(-len(step.kernel), 0), pool)


@portable_kernel(steps.AdaptiveAvgPool)
def _adaptive_avg_pool(step: steps.AdaptiveAvgPool, frame: Frame) -> torch.Tensor:
    rank = len(step.size)
    size = frame.shapes[step.output][-rank:]
    return _average(step, frame, range(-rank, 0), lambda x: _ADAPTIVE_POOLS[rank - 1](x, size))


@portable_kernel(steps.Mean)
def _mean(step: steps.Mean, frame: Frame) -> torch.Tensor:
    rank = len(frame.shapes[step.inputs[0]])
    axes = [axis % rank - rank for axis in step.axes]
    return _average(step, frame, axes, lambda x: x.mean(axes, keepdim=True)).reshape(
        frame.shapes[step.output]
    )


@portable_kernel(steps.Reduce)
def _reduce(step: steps.Reduce, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0])
    if step.op == "max":
        return x.amax(step.axes, step.keepdim)
    if step.op == "sum":
        return x.double().sum(step.axes, step.keepdim).float()
    return x.double().square().sum(step.axes, step.keepdim).sqrt().float()


def _average(
    step: Step, frame: Frame, axes: Iterable[int], average: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Apply `average`, which works along `axes` (counted from the end) and keeps the rank."""
    source = step.inputs[0]
    quant = frame.formats.get(source)
    if quant is None or (quant.gain is not None and quant.axis in axes):
        return average(frame.real(source).contiguous().double()).float()
    mean = average(frame.stored[source].contiguous().double() - quant.zero_point).float()
    return mean * coefficients.step_of(quant, frame.constants)
