"""The numbers that `formulas` needs, worked out from a program's formats and constants.

Each is a float32 tensor that broadcasts against the value that it applies to.
"""

from collections.abc import Mapping

import torch

from fxquant.program.formulas import Epilogue, Rounding
from fxquant.program.program import Constants, Quant
from fxquant.steps import Activation, Layer, Linear


def step_of(quant: Quant, constants: Constants) -> torch.Tensor:
    """The real value of one step of a format."""
    return _step(quant, constants).float()


def rounding_of(quant: Quant, constants: Constants) -> Rounding:
    low, high = float(quant.qmin - quant.zero_point), float(quant.qmax - quant.zero_point)
    return Rounding(_step(quant, constants).reciprocal().float(), low, high, quant.zero_point)


def spatial_rank(layer: Layer) -> int:
    """How many axes follow the channel axis of a layer's input and output."""
    return 0 if isinstance(layer, Linear) else len(layer.weight.shape) - 2


def along(per_channel: torch.Tensor, trailing: int) -> torch.Tensor:
    """A vector, shaped to broadcast along the axis that `trailing` more axes follow."""
    return per_channel.reshape(-1, *(1,) * trailing)


def epilogue(layer: Layer, formats: Mapping[str, Quant], constants: Constants) -> Epilogue:
    """A layer's epilogue, with as much as possible folded into its multiplier and offset.

    In "float" mode the sums are taken to be of the dequantized weight.
    """
    trailing = spatial_rank(layer)
    multiplier, offset = _scalar(1.0), _scalar(0.0)
    if layer.mode != "float" and layer.weight.scale is not None:
        multiplier = along(constants[layer.weight.scale].double(), trailing)
    if layer.mode == "static":
        multiplier = multiplier * formats[layer.inputs[0]].scale
    if layer.bias is not None:
        offset = along(constants[layer.bias].double(), trailing)

    residual = None if len(layer.inputs) == 1 else _scalar(1.0)
    if residual is not None and (stored := formats.get(layer.inputs[1])) is not None:
        residual = _step(stored, constants)
        offset = offset - residual * stored.zero_point

    activation, output = layer.activation, formats.get(layer.output)
    rounding = None if output is None else rounding_of(output, constants)
    if output is not None and _commutes_with_scaling(activation, output):
        step = _step(output, constants)
        multiplier, offset = multiplier / step, offset / step
        residual = None if residual is None else residual / step
        if activation is None or activation.kind == "clamp":
            offset = offset + output.zero_point
            activation, rounding = None, Rounding(None, *_limits(activation, output), 0)
        elif rounding is not None:
            rounding = Rounding(None, rounding.low, rounding.high, rounding.zero_point)
    residual = None if residual is None else residual.float()
    return Epilogue(multiplier.float(), offset.float(), residual, activation, rounding)


def _scalar(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _step(quant: Quant, constants: Constants) -> torch.Tensor:
    if quant.gain is None:
        return _scalar(quant.scale)
    return along(quant.scale / constants[quant.gain].double(), -quant.axis - 1)


def _commutes_with_scaling(activation: Activation | None, output: Quant) -> bool:
    if activation is None or activation.kind == "leaky_relu":
        return True
    return activation.kind == "clamp" and (output.gain is None or not (activation.low or activation.high))


def _limits(clamp: Activation | None, output: Quant) -> tuple[float, float]:
    """The least and greatest bytes that a clamp leaves."""

    def byte(limit: float | None, default: int) -> float:
        steps = default - output.zero_point if limit is None else limit / output.scale
        return float(round(min(max(steps + output.zero_point, output.qmin), output.qmax)))

    low, high = (None, None) if clamp is None else (clamp.low, clamp.high)
    return byte(low, output.qmin), byte(high, output.qmax)
