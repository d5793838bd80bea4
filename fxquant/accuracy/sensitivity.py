"""How much each layer harms the output when it alone is quantized."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.node import map_aggregate

from fxquant.accuracy.search import Suspect
from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned, leaves_of
from fxquant.core.errors import FxQuantError
from fxquant.graph.facts import facts, name_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.ops.layer import layer_call
from fxquant.ops.weighted import WeightedOp
from fxquant.passes.numerics.decide import decide_layers
from fxquant.passes.numerics.quantize_weights import reference_layer
from fxquant.passes.numerics.to_reference import without_observers
from fxquant.passes.numerics.weighted import replace_weighted_calls
from fxquant.passes.planning.plan import PLAN

_SAMPLES = 16
_MOST_CALLS = 8


def suspects_in(prepared: Model, calls: Iterable[Arguments], shown: Callable[[Any], Any]) -> list[Suspect]:
    """One for each quantized layer of the calibrated `prepared`, judged on the first few samples."""
    model, sites = without_observers(prepared)
    model.recompile()
    plan, nodes = PLAN.of(prepared), {node.name: node for node in model.graph.nodes}
    decisions = decide_layers(plan, nodes, sites)
    roundings = {name: rounding for rounding in decisions.roundings.values() for name in rounding.readers}
    measured, suspects = error_from(model, calls), []
    for name, choice in shown(decisions.layers.items()):
        if choice.mode == "float":
            continue
        call, scheme = layer_call(nodes[name]), plan.groups[name].scheme
        axis = call.op.channel_axis(call.module)
        rounding: nn.Module = nn.Identity()
        if choice.mode == "static":
            rounding = StaticRounding(name, roundings[name].qparams, choice.input_gain, axis)
        elif choice.mode == "dynamic":
            rounding = DynamicRounding(axis, choice.input_qmax(scheme), choice.input_gain)
        hook = functools.partial(_quantized, rounding, reference_layer(call, scheme, choice))
        with call.module.register_forward_hook(hook, with_kwargs=True):
            error = measured()
        is_bytes = choice.mode != "weight_only" and not (choice.wide or scheme.is_wide)
        macs, is_static = facts(call.node).macs, choice.mode == "static" and is_bytes
        suspects.append(Suspect(name_of(call.node), error, macs, is_static, is_bytes))
    for name, scheme in plan.tables.items():
        if (weighted := call_of(nodes[name], WeightedOp)) and not weighted.op.is_table:
            trial, _ = without_observers(prepared)
            regions = replace_weighted_calls(list(trial.graph.nodes), {name: scheme})
            known, error = facts(weighted.node), measured(trial.derive(trial.graph, "reference", regions))
            suspects.append(Suspect(name_of(weighted.node), error, known.macs + known.other_macs, False))
    return suspects


def error_from(model: nn.Module, calls: Iterable[Arguments]) -> Callable[..., float]:
    """A function that says how far the outputs on the first few samples are from what they are now.

    It runs `model`, or another that it is given.
    """
    samples = _first_samples(model, calls)
    expected = _outputs(model, samples)

    def error(other: nn.Module = model) -> float:
        return sum(map(_noise_share, expected, _outputs(other, samples))) / max(len(expected), 1)

    return error


def _quantized(rounding: nn.Module, layer: nn.Module, _: nn.Module, args: Any, kwargs: Any, __: Any) -> Any:
    if args:
        return layer(rounding(args[0]), *args[1:], **kwargs)
    return layer(**{**kwargs, "input": rounding(kwargs["input"])})


def _first_samples(model: nn.Module, calls: Iterable[Arguments]) -> list[Arguments]:
    """The model runs on them once for each layer, so a large batch is cut short if the model allows that."""
    samples, count = [], 0
    for call in calls:
        sizes = {len(leaf) for leaf in leaves_of(call) if isinstance(leaf, torch.Tensor) and leaf.dim()}
        size = sizes.pop() if len(sizes) == 1 else 1
        samples.append(_shortened(model, call) if size > _SAMPLES else call)
        if (count := count + size) >= _SAMPLES or len(samples) == _MOST_CALLS:
            break
    return samples


def _shortened(model: nn.Module, call: Any) -> Arguments:
    short = map_aggregate(call, lambda x: x[:_SAMPLES] if isinstance(x, torch.Tensor) and x.dim() else x)
    try:
        _outputs(model, [short])
    except (FxQuantError, AssertionError, IndexError, RuntimeError, ValueError):
        return call
    return short


def _outputs(model: nn.Module, samples: Sequence[Arguments]) -> list[torch.Tensor]:
    results = [model(*cloned(args), **cloned(kwargs)) for args, kwargs in samples]
    return [leaf for leaf in leaves_of(results) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def _noise_share(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """At most 1. For indices and masks, it is the share that differ."""
    if expected.shape != actual.shape:
        return 1.0
    if not expected.is_floating_point():
        return float((expected != actual).float().mean())
    finite = expected.isfinite()
    signal, noise = (x[finite].double().square().sum() for x in (expected, actual - expected))
    return float((noise / signal).nan_to_num(1).clamp(max=1)) if noise != 0 else 0.0
