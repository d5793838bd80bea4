"""Runs a `WeightedUse` of int8 weights as a program of one step."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fxquant.backends import library
from fxquant.core.torch_private.dispatch import untraced, without_subclasses
from fxquant.core.torch_private.modules import buffer_table
from fxquant.eager.layers.int8 import Int8Layer, result_dtype
from fxquant.eager.layers.uses import EMBEDDING, LINEAR
from fxquant.eager.layers.weighted_uses import WeightedUse
from fxquant.program.formats import Constants
from fxquant.program.program import Program


def run_weighted(use: WeightedUse) -> Any:
    """The call's result, or None to leave it to torch."""
    with without_subclasses():
        if (layers := _layers_of(use)) is None:
            return None
        biases = [bias for bias in use.biases if bias is not None]
        key = use.form, use.settings, len(use.inputs), *(bias is None for bias in use.biases)
        build = functools.partial(_program, use, layers)
        executable = untraced(layers[0].executable, key, layers, biases, build)
        results = library.run(executable, [x.float() if x.is_floating_point() else x for x in use.inputs])
        if use.added is not None:
            results[0] += use.added.detach()
        dtype = result_dtype(use.inputs[0]) if use.form.axes else use.weights[0].dtype
        results = [y if y.dtype == dtype else y.to(dtype) for y in results]
        others = *use.inputs, *biases, use.added
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in others):
            exact = use.with_weights([weight.values_now() for weight in use.weights])
            pairs = zip(results, [exact] if use.outputs == 1 else exact, strict=True)
            results = [y + (z - z.detach()) for y, z in pairs]  # the int8 values, with the float gradients
    return results[0] if use.outputs == 1 else tuple(results)


def _layers_of(use: WeightedUse) -> list[Int8Layer] | None:
    """None unless all the weights are int8, and were rounded for this use."""
    layers: list[Any] = [getattr(weight, "quantizer", None) for weight in use.weights]
    forms = (EMBEDDING, LINEAR) if use.form == EMBEDDING else (use.form,)  # a table may be tied to a head
    for layer, weight in zip(layers, use.weights, strict=True):
        if not isinstance(layer, Int8Layer) or (use.form == EMBEDDING and "gain" in buffer_table(layer)):
            return None
        if (layer.form.transposed() if weight.is_transposed else layer.form) not in forms:
            return None
    return layers if run_together(layers, use.meeting_input) and not use.is_random else None


def run_together(layers: Sequence[Int8Layer], meeting_input: Sequence[int]) -> bool:
    """Whether one step can take them: they round alike, and only those that meet its input have a gain, the same."""
    gains = {
        number: gain
        for number, layer in enumerate(layers)
        if (gain := buffer_table(layer).get("gain")) is not None
    }
    if gains and not (list(gains) == list(meeting_input) and all(map(gains[0].equal, gains.values()))):
        return False
    return len({(layer.description.mode, layer.description.input_qmax) for layer in layers}) == 1


def _program(
    use: WeightedUse, layers: Sequence[Int8Layer], biases: Sequence[torch.Tensor]
) -> tuple[Program, Constants]:
    """`biases` are copies of those that the call has."""
    weights = [layer.weight_named(str(number)) for number, layer in enumerate(layers)]
    constants = {
        f"{key}{number}": tensor
        for number, layer in enumerate(layers)
        for key, tensor in buffer_table(layer).items()
        if key != "bias_shift"
    }
    numbers = (number for number, bias in enumerate(use.biases) if bias is not None)
    constants |= {f"bias{number}": bias.float() for number, bias in zip(numbers, biases, strict=True)}
    given, made = tuple(f"x{i}" for i in range(len(use.inputs))), tuple(f"y{i}" for i in range(use.outputs))
    d = layers[0].description
    fields: dict[str, Any] = {"name": layers[0].name, "inputs": given, "output": made[0]}
    fields["input_qmax"] = d.input_qmax if d.mode == "dynamic" else None
    fields["input_gain"] = "gain0" if "gain0" in constants else None
    if made[1:]:
        fields["other_outputs"] = made[1:]
    return Program(given, made, (use.step(weights, "bias{}".format, **fields),), {}), constants
