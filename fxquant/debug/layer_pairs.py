"""The error at each layer of a model that keeps its class, from the products that it and the float model take."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.debug.histograms import Histogram
from fxquant.debug.layer_errors import Change, LayerError, LayerErrors
from fxquant.eager.graphs.gate import without_graphs
from fxquant.eager.layers.attention import multi_head_attention
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import Marked, Slot, slots_in
from fxquant.eager.layers.uses import Use, use_in
from fxquant.eager.layers.weighted_uses import IsWeight, WeightedUse, weighted_use_in
from fxquant.graph.example import tensors_in
from fxquant.program.formats import Quant, along


class _Products(TorchFunctionMode):
    """Shows `note` each product and its result. If that returns something, the model gets it in the result's place."""

    def __init__(self, note: Callable[[Use | WeightedUse, Any], Any], is_weight: IsWeight) -> None:
        super().__init__()
        self._note, self._is_weight = note, is_weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return multi_head_attention(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        use = use_in(func, args, kwargs or {}) or weighted_use_in(func, args, kwargs or {}, self._is_weight)
        other = self._note(use, result) if use else None
        return result if other is None else other


def _first(result: Any) -> torch.Tensor:
    """A recurrent layer is judged by its first result."""
    return result[0] if isinstance(result, tuple) else result


def _first_weight(use: Use | WeightedUse) -> Any:
    return use.weight if isinstance(use, Use) else use.weights[0]


class LayerPairs:
    """Run the float model in `noting_float`, and then the converted one on the same input in `noting_int8`."""

    def __init__(self, float_model: nn.Module, quantized: nn.Module) -> None:
        self.layers = LayerErrors()
        weights = dict(float_model.named_parameters(remove_duplicate=False))
        slots = [slot for slot in slots_in(quantized) if isinstance(slot.quantizer, Int8Layer)]
        self._names = {slot.quantizer: slot.row_name for slot in slots}
        self._by_address = {weights[slot.key].data_ptr(): slot for slot in slots if slot.key in weights}
        self._expected: dict[str, deque[torch.Tensor]] = defaultdict(deque)

    def noting_float(self) -> _Products:
        self._expected.clear()
        return _Products(self._note_float, lambda x: x.data_ptr() in self._by_address)

    def changing(self, change: Change) -> _Products:
        """For the float model, or a copy with the same parameters. Each layer's result passes through `change`."""

        def note(use: Use | WeightedUse, result: Any) -> Any:
            slot = self._by_address.get(_first_weight(use).data_ptr())
            return None if slot is None else change(slot.row_name, result)

        return _Products(note, lambda x: x.data_ptr() in self._by_address)

    @contextlib.contextmanager
    def noting_int8(self) -> Iterator[None]:
        with without_graphs(), _Products(self._note_int8, lambda x: isinstance(x, Marked)):
            yield

    def _note_float(self, use: Use | WeightedUse, result: Any) -> None:
        expected = _first(result)
        if isinstance(use, WeightedUse):
            self._note_weighted(use, expected)
            return
        if (slot := self._by_address.get(use.weight.data_ptr())) is None:
            return
        layer, d = slot.quantizer, slot.quantizer.description
        if (
            use.weight.dim() == 2 and not isinstance(use.weight, nn.Parameter) and use.weight.stride(1) > 1
        ):  # transposed
            use = use._replace(form=use.form.transposed())
        if (alone := layer.run(use._replace(weight=slot.weight))) is None:
            return
        error = self._add(slot, expected, alone)
        if d.input is not None and use.form.kind != "embedding":
            histogram = Histogram.around(f"{slot.name}:in", Quant(**vars(d.input)))
            gain = along(layer.gain, len(d.shape) - 2) if hasattr(layer, "gain") else 1.0
            error.inputs.setdefault("", histogram).add(use.x.float() * gain)

    def _note_weighted(self, use: WeightedUse, expected: torch.Tensor) -> None:
        slots: list[Any] = [self._by_address.get(weight.data_ptr()) for weight in use.weights]
        if not all(slots):
            return
        pairs = zip(slots, use.weights, strict=True)
        weights = [slot.weight if isinstance(own, nn.Parameter) else slot.weight.mT for slot, own in pairs]
        if all(weight.shape == own.shape for weight, own in zip(weights, use.weights, strict=True)):
            self._add(slots[0], expected, use.with_weights(weights))

    def _add(self, slot: Slot, expected: torch.Tensor, alone: Any) -> LayerError:
        d = slot.quantizer.description
        error = self.layers.of(slot.row_name, d.kind, d.label)
        error.add_own(expected, tensors_in(alone))
        self._expected[slot.row_name].append(expected.clone())
        return error

    def _note_int8(self, use: Use | WeightedUse, result: Any) -> None:
        """Where values steer the model, its calls may no longer match the float model's. Those are left out."""
        name, actual = self._names.get(getattr(_first_weight(use), "quantizer", None), ""), _first(result)
        if self._expected[name] and (expected := self._expected[name].popleft()).shape == actual.shape:
            self.layers[name].accumulated.add(expected, actual)
