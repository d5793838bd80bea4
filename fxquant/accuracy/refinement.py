"""The state that the accurate recipe's passes work on."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxquant.accuracy.records import InputRecord
from fxquant.accuracy.replays import GraphRoute, KeptCalls, Replays, Route
from fxquant.accuracy.trials import RecordedLayer, Trial
from fxquant.core.qparams import ActivationQParams
from fxquant.graph.facts import name_of, shape_of
from fxquant.graph.model import Model
from fxquant.observers.presets import uint8_activation_observer
from fxquant.observers.site import ObserverSite
from fxquant.ops.layer import LayerCall, layer_call
from fxquant.passes.numerics.decide import decide_layers
from fxquant.passes.numerics.decisions import DECIDED, LayerChoice, RoundingChoice
from fxquant.passes.numerics.few_bits import plan_for_few_bits
from fxquant.passes.numerics.noise import Channels, channels_of
from fxquant.passes.numerics.repeated_layers import linked_inputs, repeated_layers, share_means
from fxquant.passes.numerics.to_reference import without_observers
from fxquant.passes.planning.plan import PLAN

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups", "transposed", "output_padding")
_LEAST_IMPROVEMENT = 0.03
"""A smaller change in a measured error may be chance."""

Setting = tuple[torch.Tensor | None, ActivationQParams | None]
"""A gain, and the grid if the layers are static."""
Snapshot = tuple[dict[str, LayerChoice], dict[str, RoundingChoice], list[tuple[str, str, float]]]


class Recorder:
    """Records what a prepared model's layers read, while it is being calibrated."""

    def __init__(self, prepared: Model) -> None:
        self.prepared = prepared
        self.plain, self.observers = without_observers(prepared)
        self.nodes = {node.name: node for node in self.plain.graph.nodes}
        self.plan = plan_for_few_bits(PLAN.of(prepared), self.nodes)
        self.layers: dict[str, RecordedLayer] = {}
        self.sites = {name: self.observers[point.name] for point in self.plan.points for name in point.layers}
        self.kept = KeptCalls()
        self._hooks: list[tuple[nn.Module, Any]] = []
        records: dict[tuple[object, ...], InputRecord] = {}
        for name, group in self.plan.groups.items():
            call = layer_call(self.nodes[name])
            settings = (getattr(call.module, setting, None) for setting in _GEOMETRY)
            key = (call["input"], call.args.get("output_size") and name, *settings)
            if key not in records:
                records[key] = InputRecord(call.op.groups(call.module), call.op.rows(call.module).shape[1])
                self._hooks.append((call.module, functools.partial(_record, records[key])))
            self.layers[name] = RecordedLayer(name, call, group.scheme, records[key])
        self._observe_dynamic_layers()

    def _observe_dynamic_layers(self) -> None:
        added: dict[tuple[object, ...], ObserverSite] = {}
        for name, layer in self.layers.items():
            if layer.scheme.mode == "dynamic":
                key = (layer.call["input"], axis := layer.call.op.channel_axis(layer.call.module))
                if key not in added:
                    added[key] = ObserverSite(name, uint8_activation_observer(), axis)
                    self._hooks.append((layer.call.module, functools.partial(_observe, added[key])))
                self.sites[name] = added[key]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.prepared.register_forward_pre_hook(self.kept, with_kwargs=True))
            for module, hook in self._hooks:
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield


def _record(record: InputRecord, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
    record.add(layer, args[0] if args else kwargs["input"], output)


def _observe(site: ObserverSite, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
    site(args[0] if args else kwargs["input"])


@dataclass(frozen=True)
class SharedInput:
    """Layers that round one value alike, so that a gain or a range is chosen for all of them."""

    layers: list[RecordedLayer]
    site: ObserverSite
    channels: Channels
    point: str | None
    """None for dynamic layers."""

    @property
    def call(self) -> LayerCall:
        return self.layers[0].call


class Refinement:
    """Choices for a calibrated model, and the measurements with which passes improve them.

    `model` is the prepared model with those choices, for `convert_fx`. `changes` lists what the passes kept,
    as (layer, step, dB by which its error fell).
    """

    def __init__(self, recorder: Recorder, progress: bool, route: Route | None = None) -> None:
        self.changes: list[tuple[str, str, float]] = []
        self._recorder, self._progress = recorder, progress
        self._decisions = decide_layers(recorder.plan, recorder.nodes, recorder.observers)
        self._repeated = repeated_layers({layer.name: layer.call for layer in self.measured_layers()})
        self._weight_share = 1.0
        self.model = copy.copy(recorder.prepared)
        DECIDED.set(self.model, self._decisions)
        self._route = route or GraphRoute(recorder.plain, recorder.layers, self.model)

    def replays(self) -> Replays:
        return Replays(self._route, self._recorder.kept.calls, self._recorder.layers)

    def snapshot(self) -> Snapshot:
        return dict(self._decisions.layers), dict(self._decisions.roundings), list(self.changes)

    def restore(self, snapshot: Snapshot) -> None:
        self._decisions.layers, self._decisions.roundings, self.changes = map(copy.copy, snapshot)  # type: ignore[assignment]

    def choice(self, layer: RecordedLayer) -> LayerChoice:
        return self._decisions.layers[layer.name]

    def layers(self, step: str) -> Iterable[RecordedLayer]:
        """The quantized layers that calibration reached."""
        return self.shown(self.measured_layers(), step)

    def calls_like(self, layer: RecordedLayer) -> list[RecordedLayer]:
        """The calls, `layer` among them, that have its weight, gain and config."""
        names = next((names for names in self._repeated if layer.name in names), [layer.name])
        gain = self.choice(layer).input_gain
        calls = (self._recorder.layers[name] for name in names)
        return [
            c for c in calls if self.choice(c).input_gain is gain and c.scheme.weight == layer.scheme.weight
        ]

    def inputs(self, step: str) -> Iterable[SharedInput]:
        """The rounded inputs, but for those of layers whose QConfig is the user's own."""
        return self.shown(self._inputs(), step)

    def inputs_by_gain(self, step: str) -> Iterable[list[SharedInput]]:
        """`inputs`, in groups that have to keep one gain, as their layers have a weight in common."""
        inputs = {shared.layers[0].name: shared for shared in self._inputs()}
        readers = {name: [layer.name for layer in shared.layers] for name, shared in inputs.items()}
        first = {name: names[0] for names in linked_inputs(readers, self._repeated) for name in names}
        groups: dict[tuple[str, int], list[SharedInput]] = {}
        for name, shared in inputs.items():
            groups.setdefault((first.get(name, name), id(self.setting(shared)[0])), []).append(shared)
        return self.shown(list(groups.values()), step)

    def _inputs(self) -> list[SharedInput]:
        sharing: dict[tuple[ObserverSite, str], list[RecordedLayer]] = {}
        for name, site in self._recorder.sites.items():
            sharing.setdefault((site, self._decisions.layers[name].mode), []).append(
                self._recorder.layers[name]
            )
        inputs = []
        for (site, mode), layers in sharing.items():
            if all(layer.scheme.tunable and layer.record.is_usable for layer in layers):
                headroom = self._decisions.headroom.get(site.name, 1.0)
                channels = channels_of(site, shape_of(layers[0].call["input"]), None, headroom)
                if channels is not None:
                    channels = channels.read_by([layer.call for layer in layers], headroom)
                    inputs.append(
                        SharedInput(layers, site, channels, site.name if mode == "static" else None)
                    )
        return inputs

    def setting(self, shared: SharedInput) -> Setting:
        return self.choice(shared.layers[0]).input_gain, self.grid(shared.layers[0])

    @contextlib.contextmanager
    def expecting_weight_errors_at(self, share: float) -> Iterator[None]:
        """Let settings be judged as they will do once the weights' rounding has been compensated."""
        self._weight_share = share
        try:
            yield
        finally:
            self._weight_share = 1.0

    def try_settings(
        self,
        step: str,
        inputs: Sequence[SharedInput],
        trials: Sequence[list[Trial]],
        candidates: Sequence[Sequence[Setting]],
        least_improvement: float,
    ) -> None:
        """Adopt the best candidate, if it beats the present one. Each has a setting for each of `inputs`."""

        def error_of(shared: SharedInput, trials: list[Trial], setting: Setting) -> float:
            gain, grid = setting
            total = sum(
                trial.error(self._with_gain(trial.layer, gain), grid, self._weight_share) for trial in trials
            )
            if grid is not None:
                total += sum(trial.clipping_risk(shared.site.channels, gain, grid) for trial in trials)
            return total

        before = sum(map(error_of, inputs, trials, map(self.setting, inputs)))
        after, index = min((sum(map(error_of, inputs, trials, each)), i) for i, each in enumerate(candidates))
        if after < (1 - least_improvement) * before:
            self.adopt_settings(step, inputs, candidates[index], before, after)

    def adopt_settings(
        self,
        step: str,
        inputs: Sequence[SharedInput],
        settings: Sequence[Setting],
        before: float,
        after: float,
    ) -> None:
        for shared, (gain, grid) in zip(inputs, settings, strict=True):
            if shared.point is not None:
                roundings = self._decisions.roundings
                roundings[shared.point] = replace(roundings[shared.point], qparams=grid, gain=gain)
        layers = [layer for shared in inputs for layer in shared.layers]
        self.adopt_choices(step, layers, [self._with_gain(layer, settings[0][0]) for layer in layers])
        self._note(step, layers, before, after)

    def widen(self, step: str, inputs: Sequence[SharedInput]) -> None:
        """Make these layers dynamic, with 16 bits of input."""
        layers = [layer for shared in inputs for layer in shared.layers]
        choices = [replace(self.choice(layer), mode="dynamic", wide=True, reason=None) for layer in layers]
        self.adopt_choices(step, layers, choices)
        for shared in inputs:
            if shared.point is not None:
                del self._decisions.roundings[shared.point]

    def _with_gain(self, layer: RecordedLayer, gain: torch.Tensor | None) -> LayerChoice:
        if gain is (choice := self.choice(layer)).input_gain:
            return choice
        mean = layer.record.mean if choice.input_mean is None else choice.input_mean
        return replace(choice, input_gain=gain, input_mean=mean, rounded=None)

    def grid(self, layer: RecordedLayer) -> ActivationQParams | None:
        """That of a static layer's input."""
        rounding = self._rounding(layer)
        return None if rounding is None else rounding.qparams

    def try_choices(self, step: str, layers: Sequence[RecordedLayer], choices: Sequence[LayerChoice]) -> None:
        """Adopt all of `choices` if together they beat the present ones. They must have the same gains."""
        before = after = 0.0
        for layer, choice in zip(layers, choices, strict=True):
            trial, grid = Trial(layer), self.grid(layer)
            before, after = before + trial.error(self.choice(layer), grid), after + trial.error(choice, grid)
        if after < (1 - _LEAST_IMPROVEMENT) * before:
            self.adopt_choices(step, layers, choices)
            self._note(step, layers, before, after)

    def adopt_choices(
        self, step: str, layers: Sequence[RecordedLayer], choices: Sequence[LayerChoice]
    ) -> None:
        for layer, choice in zip(layers, choices, strict=True):
            self._decisions.layers[layer.name] = replace(choice, refined_by=(*choice.refined_by, step))
        self._share_means(layers)

    def _share_means(self, changed: Sequence[RecordedLayer]) -> None:
        columns = {layer.name: layer.record.columns for layer in changed}
        for names in self._repeated:
            if names := [name for name in names if name in columns]:
                share_means(self._decisions.layers, names, columns[names[0]])

    def _note(self, step: str, layers: Sequence[RecordedLayer], before: float, after: float) -> None:
        fall = float(10 * torch.tensor(before, dtype=torch.float64).div(after).log10())
        self.changes += [(name_of(layer.call.node), step, fall) for layer in layers]

    def _rounding(self, layer: RecordedLayer) -> RoundingChoice | None:
        is_static = self.choice(layer).mode == "static"
        return self._decisions.roundings[self._recorder.sites[layer.name].name] if is_static else None

    def measured_layers(self) -> list[RecordedLayer]:
        layers = self._recorder.layers.values()
        return [layer for layer in layers if layer.record.is_usable and self.choice(layer).mode != "float"]

    def shown(self, items: list[Any], step: str, unit: str = "layer") -> Iterable[Any]:
        from tqdm.auto import tqdm

        return tqdm(items, step.capitalize(), disable=not self._progress, unit=unit)
