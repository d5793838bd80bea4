"""Convs, transposed convs and linears. A gain on the output goes into the weight's scales and the bias."""

import torch

from fxquant import steps
from fxquant.io.onnx.conv_outputs import output_grid
from fxquant.io.onnx.pointwise import activated, commutes_with_gain
from fxquant.io.onnx.weights import Rows, layer_weight
from fxquant.io.onnx.writer import NO_GAIN, Amounts, StepWriter, onnx_form
from fxquant.program.coefficients import along, spatial_rank
from fxquant.program.program import Quant
from fxquant.program.sizes import Arithmetic, Dim, Size


@onnx_form(steps.Linear, steps.Conv, steps.ConvTranspose)
def _layer(step: steps.Layer, w: StepWriter) -> str:
    rows = Rows.of(step.weight, w, step.groups if isinstance(step, steps.ConvTranspose) else None)
    channels, trailing = len(rows.values), spatial_rank(step)
    if commutes_with_gain(step.activation) and w.gain_of(step.output).shape == (channels, *[1] * trailing):
        w.absorb_gain(step)
    gain = w.gain.flatten().expand(channels)
    bias = None if step.bias is None else w.constants[step.bias] * gain
    y = {"static": _static, "dynamic": _dynamic, "float": _float}[step.mode](step, w, rows.times(gain), bias)
    if (grid := output_grid(step, w)) is not None:
        y = w.rounded(y, grid)
    if len(step.inputs) > 1:
        residual = w.real(step.inputs[1])
        if spatial_rank(step) and w.example_shape(step.inputs[1]) != w.example_shape(step.output):
            # OpenVINO fails on, or misreads, a residual that it fuses into a conv and must broadcast.
            y, residual = w.fenced(y), w.fenced(residual)
        y = w.op("Add", y, residual)
    y = activated(w, step, y, step.activation)
    # OpenVINO fuses a conv's per-channel input shift into a linear just before it, whose channels come last.
    convs = (other for other in w.program.steps if isinstance(other, steps.Conv | steps.ConvTranspose))
    feeds_conv = not trailing and any(conv.inputs[0] == step.output for conv in convs)
    return w.fenced(y) if feeds_conv else y


def _static(step: steps.Layer, w: StepWriter, rows: Rows, bias: torch.Tensor | None) -> str:
    source, quant = step.inputs[0], w.program.formats[step.inputs[0]]
    x = w.real(source, w.gain_of(source), _padding(step, rows))  # its gain is divided out of the weight
    if bias is None or not _takes_bias(step, w):
        return _plus(step, w, _product(step, w, x, rows), bias)
    rows = rows.with_room_for(bias / quant.scale)
    assert rows.scale is not None
    scale = (rows.scale * quant.scale).clamp(min=torch.finfo(torch.float32).tiny)
    whole = (bias / scale).round().clamp(-(2.0**30) * 1.5, 2.0**30 * 1.5).to(torch.int32)
    return _product(step, w, x, rows, w.op("DequantizeLinear", whole, scale, axis=0))


def _dynamic(step: steps.Layer, w: StepWriter, rows: Rows, bias: torch.Tensor | None) -> str:
    """Each row is divided by its own scale, so that the Q node's is 1 and an integer kernel can follow."""
    source, trailing, qmax = step.inputs[0], spatial_rank(step), float(step.input_qmax)
    x = w.real(source, NO_GAIN if step.input_gain is None else along(w.constants[step.input_gain], trailing))
    axes = list(range(w.rank(source) - trailing - 1, w.rank(source)))
    least, most = w.op("Min", w.op("ReduceMin", x, axes), 0.0), w.op("Max", w.op("ReduceMax", x, axes), 0.0)
    scale = w.op("Max", w.op("Div", w.op("Sub", most, least), qmax), torch.finfo(torch.float32).tiny)
    zero_point = w.op("Round", w.op("Div", w.op("Neg", least), scale))
    shifted = w.op("Add", w.op("Div", x, scale), zero_point)
    whole = w.rounded(shifted if qmax == 255 else w.op("Min", shifted, qmax), Quant(1.0, 0))
    if isinstance(step, steps.Linear):
        sums = w.op(
            "Sub", _product(step, w, whole, rows), w.op("Mul", zero_point, rows.floats().double().sum(1))
        )
    else:  # a conv pads with zeros, so its input must be centred first
        centred = w.padded(w.op("Sub", whole, zero_point), w.rank(source), _padding(step, rows))
        # OpenVINO reads that Sub as a zero point, which its transposed conv then gets wrong.
        is_transposed = isinstance(step, steps.ConvTranspose)
        sums = _product(step, w, w.fenced(centred) if is_transposed else centred, rows)
    return _plus(step, w, w.op("Mul", sums, scale), bias)


def _float(step: steps.Layer, w: StepWriter, rows: Rows, bias: torch.Tensor | None) -> str:
    return _plus(
        step, w, _product(step, w, w.real(step.inputs[0], NO_GAIN, _padding(step, rows)), rows), bias
    )


def _plus(step: steps.Layer, w: StepWriter, y: str, bias: torch.Tensor | None) -> str:
    return y if bias is None else w.op("Add", y, along(bias, spatial_rank(step)))


def _takes_bias(step: steps.Layer, w: StepWriter) -> bool:
    if isinstance(step, steps.ConvTranspose):
        return _has_plain_padding(step)
    return isinstance(step, steps.Conv) or w.rank(step.inputs[0]) == 2


def _has_plain_padding(step: steps.ConvTranspose) -> bool:
    return step.output_size is None and all(map(int.__lt__, step.output_padding, step.stride))


def _padding(step: steps.Layer, rows: Rows) -> Amounts:
    """What the layer's input needs before the ONNX op: zeros for its filler, or padding that is no attribute."""
    if isinstance(step, steps.Conv):
        is_attribute = all(isinstance(n, int) and n >= 0 for pair in step.padding for n in pair)
        return () if is_attribute else step.padding
    return [(0, rows.filler)] if isinstance(step, steps.Linear) else ()


def _product(step: steps.Layer, w: StepWriter, x: str, rows: Rows, bias: str | None = None) -> str:
    """The layer's sums. `x` has had its `_padding`."""
    operands = [layer_weight(w, step, rows), *([] if bias is None else [bias])]
    if not isinstance(step, steps.Conv | steps.ConvTranspose):
        if w.rank(step.inputs[0]) == 1:  # ONNX Runtime's integer kernels fail on vectors
            return w.op("Reshape", w.op("MatMul", w.op("Unsqueeze", x, [0]), *operands), [-1])
        return w.op("MatMul" if bias is None else "Gemm", x, *operands)
    source, rank = step.inputs[0], spatial_rank(step)
    window = {"kernel_shape": step.weight.shape[2:], "strides": step.stride, "dilations": step.dilation}

    def convolve(op: str, x: str, **padding: object) -> str:
        return w.with_batch(
            source, rank, x, lambda x: w.op(op, x, *operands, group=step.groups, **window, **padding)
        )

    if isinstance(step, steps.ConvTranspose):
        if _has_plain_padding(step):
            return convolve("ConvTranspose", x, pads=step.padding * 2, output_padding=step.output_padding)
        pairs = [(-cut, _growth(step, axis)) for axis, cut in enumerate(step.padding)]
        return w.padded(convolve("ConvTranspose", x), w.rank(source), pairs)
    if _padding(step, rows):
        return convolve("Conv", x)
    return convolve("Conv", x, pads=[pair[side] for side in (0, 1) for pair in step.padding])


def _growth(step: steps.ConvTranspose, axis: int) -> Size:
    """What to add at the end of one axis of the unpadded result."""
    if step.output_size is None:
        return step.output_padding[axis] - step.padding[axis]
    stride, span = step.stride[axis], step.dilation[axis] * (step.weight.shape[2 + axis] - 1) + 1
    strided = Arithmetic("mul", Dim(step.inputs[0], axis - len(step.stride)), stride)
    return Arithmetic(
        "sub", step.output_size[axis], Arithmetic("add", strided, span - stride - step.padding[axis])
    )
