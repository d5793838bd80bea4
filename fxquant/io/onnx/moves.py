"""Steps that move elements and compute nothing."""

from fxquant import steps
from fxquant.io.onnx.builder import END
from fxquant.io.onnx.writer import StepWriter, onnx_form
from fxquant.program import geometry
from fxquant.program.sizes import Dim


@onnx_form(steps.Cat)
def _cat(step: steps.Cat, w: StepWriter) -> str:
    w.absorb_gain(step)
    axis = step.axis % w.rank(step.output) - w.rank(step.output)
    parts = [name for name in step.inputs if w.rank(name) == w.rank(step.output)]  # not torch's bare empties
    gains = [w.gain] * len(parts)
    if w.gain.dim() == -axis:
        gains = list(w.gain.split([w.example_shape(name)[axis] for name in parts]))
    return w.op("Concat", *map(w.real, parts, gains), axis=axis + w.rank(step.output))


@onnx_form(steps.Pad)
def _pad(step: steps.Pad, w: StepWriter) -> str:
    axes = [w.rank(step.output) - 1 - back for back in range(len(step.amounts) // 2)]
    if step.value == 0:
        w.absorb_gain(step, axes)
    pairs = list(zip(step.amounts[0::2], step.amounts[1::2], strict=True))[::-1]
    source, rank = step.inputs[0], w.rank(step.output)
    if step.mode != "constant":
        return w.padded(w.real(source), rank, pairs, step.mode)
    if step.value == 0:
        return w.real(source, zeros=pairs)
    x = w.fenced(w.real(source)) if source in w.program.formats else w.real(source)
    return w.padded(x, rank, pairs, fill=float(step.value))


@onnx_form(steps.Reshape)
def _reshape(step: steps.Reshape, w: StepWriter) -> str:
    return w.op("Reshape", w.real(step.inputs[0]), w.lengths(step.shape), allowzero=int(-1 not in step.shape))


@onnx_form(steps.Flatten)
def _flatten(step: steps.Flatten, w: StepWriter) -> str:
    source, rank = step.inputs[0], max(w.rank(step.inputs[0]), 1)
    start, end = step.start % rank, step.end % rank
    if (start, end) == (1, rank - 1):
        return w.op("Flatten", w.real(source))
    shape = [*[0] * start, -1, *(Dim(source, axis) for axis in range(end + 1, rank))]
    return w.op("Reshape", w.real(source), w.lengths(shape))  # type: ignore[arg-type]


@onnx_form(steps.Permute, steps.Transpose)
def _permute(step: steps.Permute | steps.Transpose, w: StepWriter) -> str:
    order = geometry.axis_order(step, w.example_shape(step.inputs[0]))
    return w.op("Transpose", w.real(step.inputs[0]), perm=order)


@onnx_form(steps.Slice)
def _slice(step: steps.Slice, w: StepWriter) -> str:
    w.absorb_gain(step, [step.axis])
    start, stop = w.lengths([step.start or 0]), w.lengths([END if step.stop is None else step.stop])
    return w.op("Slice", w.real(step.inputs[0]), start, stop, [step.axis % w.rank(step.output)], [step.step])


@onnx_form(steps.Select)
def _select(step: steps.Select, w: StepWriter) -> str:
    # With a scalar index, OpenVINO's Gather of a value with a gain keeps the axis.
    source, axis = step.inputs[0], step.axis % w.rank(step.inputs[0])
    return w.op("Squeeze", w.op("Gather", w.real(source), [step.index], axis=axis), [axis])
