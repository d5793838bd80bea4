"""Resizing. ONNX's Resize picks other sources than torch where the ratio is inexact; those cases use Gather."""

from fxquant import steps
from fxquant.io.onnx.builder import DOUBLE, FLOAT, INT64
from fxquant.io.onnx.writer import StepWriter, onnx_form
from fxquant.program.sizes import Dim

_SMALL_OUTPUT = 128
"""As in `kernels.geometry`."""


@onnx_form(steps.Upsample)
def _upsample(step: steps.Upsample, w: StepWriter) -> str:
    axes = range(2, w.rank(step.output))
    w.absorb_gain(step, axes)
    x = w.real(step.inputs[0])
    if step.scale_factor is not None and all(factor in (1, 2, 4, 8) for factor in step.scale_factor):
        scales = [1.0, 1.0, *map(float, step.scale_factor)]
        return w.op(
            "Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    lengths = [_lengths(step, w, axis) for axis in axes]
    by_pixel = _copies_pixels(step, w, [m for _, m in lengths])
    for axis, (n, m) in zip(axes, lengths, strict=True):
        outputs, ratio = w.op("Range", 0.0, m, 1.0), _ratio(step, w, axis, n, m, ())
        if step.exact:
            centres = w.op("Add", outputs, 0.5)
            # The other kernel takes the half off again in a fused multiply-add, which float64 stands in for.
            wide = [w.op("Cast", value, to=DOUBLE) for value in (centres, ratio, 0.5)]
            lagging = w.op("Cast", w.op("Sub", w.op("Mul", *wide[:2]), wide[2]), to=FLOAT)
            places = w.op("Where", by_pixel, w.op("Mul", centres, ratio), w.op("Add", lagging, 0.5))
        else:
            simple = _ratio(step, w, axis, n, m, (n, w.op("Add", n, n)))
            places = w.op("Mul", outputs, w.op("Where", by_pixel, simple, ratio))
        x = _picked(w, x, places, n, axis)
    return x


def _copies_pixels(step: steps.Upsample, w: StepWriter, lengths: list[str]) -> str:
    """Whether torch would take the first of the two kernels that `geometry.nearest_rule` describes."""
    if w.program.channels_last and len(lengths) > 1 and w.example_shape(step.output)[1] > 3:
        return w.constant(True)
    if len(lengths) != 2:
        return w.constant(False)
    return w.op("LessOrEqual", w.op("Add", *lengths), float(_SMALL_OUTPUT))


@onnx_form(steps.Interpolate)
def _interpolate(step: steps.Interpolate, w: StepWriter) -> str:
    source, rank = step.inputs[0], w.rank(step.output)
    w.absorb_gain(step, range(2, rank))
    x = w.real(source)
    if step.align_corners or all(factor == int(factor) for factor in step.scale_factor or ()):
        lengths = (w.op("Unsqueeze", _lengths(step, w, axis)[1], [0]) for axis in range(2, rank))
        sizes = w.lengths([Dim(source, 0), Dim(source, 1), *(w.op("Cast", m, to=INT64) for m in lengths)])
        mapping = "align_corners" if step.align_corners else "half_pixel"
        return w.op("Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode=mapping)
    for axis in range(2, rank):
        n, m = _lengths(step, w, axis)
        centres = w.op("Mul", w.op("Add", w.op("Range", 0.0, m, 1.0), 0.5), _ratio(step, w, axis, n, m, (n,)))
        places = w.op("Relu", w.op("Sub", centres, 0.5))
        share = w.op("Reshape", w.op("Sub", places, w.op("Floor", places)), [-1, *[1] * (rank - axis - 1)])
        before, after = (
            _picked(w, x, at, n, axis) for at in (places, w.op("Add", w.op("Floor", places), 1.0))
        )
        x = w.op("Add", before, w.op("Mul", w.op("Sub", after, before), share))
    return x


def _lengths(step: steps.Upsample | steps.Interpolate, w: StepWriter, axis: int) -> tuple[str, str]:
    """Of one axis, before and after."""
    n = w.float_length(Dim(step.inputs[0], axis))
    if step.scale_factor is None:
        return n, w.float_length((step.size or ())[axis - 2])
    # A little more, so that float32 does not fall short of a product that is whole in float64.
    return n, w.op("Floor", w.op("Mul", n, step.scale_factor[axis - 2] * (1 + 2**-22)))


def _ratio(
    step: steps.Upsample | steps.Interpolate,
    w: StepWriter,
    axis: int,
    n: str,
    m: str,
    simple: tuple[str, ...],
) -> str:
    """As in `kernels.geometry`: torch goes by the scale factor, unless `m` is one of the `simple` lengths."""
    by_lengths = w.op("Div", n, m)
    ratio = by_lengths if step.scale_factor is None else w.constant(1 / step.scale_factor[axis - 2])
    for length in () if step.scale_factor is None else simple:
        ratio = w.op("Where", w.op("Equal", m, length), by_lengths, ratio)
    return ratio


def _picked(w: StepWriter, x: str, places: str, n: str, axis: int) -> str:
    return w.op("Gather", x, w.op("Cast", w.op("Min", places, w.op("Sub", n, 1.0)), to=INT64), axis=axis)
