"""Calls that pass a transformers key-value cache, to a block that uses one layer of it.

The graph is a pure function: it takes that layer's tensors, and gives the new keys and values beside the block's
result. They are stored afterwards. Nothing here knows a model, only the cache's classes and the attribute `layer_idx`.
What it assumes of them is checked against the real ones before each graph is made.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.capture.half import widened
from fxquant.capture.structure import cloned, is_literal, leaves_of
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.modules import plain_call
from fxquant.eager.graphs.cache_room import appended
from fxquant.eager.graphs.cache_view import LayerForm, LayerView, PairView, changes_to
from fxquant.eager.graphs.forms import TENSORS, Formless, Request, cast_leaves, check_tensor, half_dtypes
from fxquant.eager.graphs.reach import Reach
from fxquant.eager.graphs.stand_in import int8_copy

_LIBRARY = "transformers.cache_utils"
_PAIR, _SINGLE = "EncoderDecoderCache", "DynamicCache"
_SLIDES = {"DynamicLayer": False, "DynamicSlidingWindowLayer": True}
_PLAIN_FIELDS = frozenset(("keys", "values", "is_initialized", "dtype", "device"))
"""A layer with no others has nothing to keep up but its tensors."""
_SIMPLE = (type(None), bool, int, float, str)


def layer_index(module: nn.Module) -> int | None:
    """Which layer of a cache is the module's, if its parts agree on one."""
    found = {index for part in module.modules() if type(index := vars(part).get("layer_idx")) is int}
    return found.pop() if len(found) == 1 and min(found) >= 0 else None


def cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for value in (*kwargs.values(), *args):
        if type(value).__module__ == _LIBRARY:
            return value
    return None


def _layer_of(cache: Any, index: int) -> Any:
    """None if the cache is still to add it."""
    if type(cache).__name__ != _SINGLE or type(cache).__module__ != _LIBRARY or cache.offloading:
        raise Formless(f"it is given a {type(cache).__name__}")
    layer = cache.layers[index] if index < len(cache.layers) else None
    kind = cache.layer_class_to_replicate if layer is None else type(layer)
    if kind is None or kind.__module__ != _LIBRARY or kind.__name__ not in _SLIDES:
        raise Formless(f"its layer of the cache is a {getattr(kind, '__name__', None)}")
    if getattr(layer, "record_past", False):
        raise Formless("its layer of the cache records more than its window")
    return layer


@dataclass(frozen=True)
class _Place:
    """Stands for one of the graph's inputs, or with None for the cache."""

    number: int | None


class CachedRequest(Request):
    """Its `arguments` are the call's distinct tensors, and then those of the cache."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any, index: int) -> None:
        self._call, self._cache, self._index = (args, kwargs), cache, index
        self._places: dict[int, int] = {}
        self._tensors: list[torch.Tensor] = []
        is_pair = type(cache).__name__ == _PAIR
        self._caches = (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,)
        self._flag = cache.is_updated.get(index) if is_pair else None
        self._layers = [_layer_of(each, index) for each in self._caches]
        form = [*map(self._form_of, args), tuple(kwargs), *map(self._form_of, kwargs.values()), self._flag]
        self._first_past = len(self._tensors)
        for layer in self._layers:
            form.append(type(layer))
            if layer is not None and layer.is_initialized:
                for past in (layer.keys, layer.values):
                    if type(past) is not torch.Tensor or past.dim() != 4 or not past.numel():
                        raise Formless("its cache holds no plain keys and values")
                    check_tensor(past)
                    form.append(past.dtype)
                    self._tensors.append(past)
        self.form, self.arguments = tuple(form), (tuple(self._tensors), {})

    def _form_of(self, value: Any) -> Any:
        """Code treats a lone token or sample apart, so a size of 1 is part of the form."""
        kind = type(value)
        if kind in TENSORS:
            check_tensor(value)
            place = self._places.setdefault(id(value), len(self._places))
            if place == len(self._tensors):
                self._tensors.append(value)
            return value.dtype, place, *[size == 1 for size in value.shape]
        if kind in _SIMPLE:
            return kind, value
        if value is self._cache:
            return kind
        if kind in (tuple, list):
            return kind, *map(self._form_of, value)
        raise Formless(f"it is given a {kind.__name__}")

    def finish(self, output: Any) -> Any:
        result, added, flag = output
        for cache, layer, new in zip(self._caches, self._layers, added, strict=True):
            if new is None:
                continue
            if layer is not None and layer.is_initialized and vars(layer).keys() <= _PLAIN_FIELDS:
                layer.keys, layer.values = appended(layer.keys, new[0]), appended(layer.values, new[1])
            else:
                is_filled = layer is not None and layer.is_initialized
                new = (new[0].to(layer.keys.dtype), new[1].to(layer.values.dtype)) if is_filled else new
                cache.update(*new, self._index)
        if flag is not self._flag:
            self._cache.is_updated[self._index] = flag
        return result

    def is_fit_example(self) -> bool:
        """A graph that was captured with one cached position would hold for no more."""
        return all(past.shape[2] > 1 for past in self._tensors[self._first_past :])

    def rehearse(self, module: nn.Module, reach: Reach) -> None:
        with torch.random.fork_rng(devices=[]):
            self._foreseen = self.callee(int8_copy(module, reach))(*cloned(self.arguments[0]))
        if not all(torch.is_tensor(leaf) or is_literal(leaf) for leaf in leaves_of(self._foreseen)):
            raise CaptureError("it returns its key-value cache, or another object")
        self._before = [
            (len(cache.layers), dict(getattr(layer, "__dict__", {}))) for cache, layer in self._parts()
        ]

    def run(self, module: nn.Module) -> Any:
        return plain_call(module, *self._call)

    def rewind(self, result: Any) -> None:
        real = result, self._contents()
        self._restore()
        foreseen = self.finish(self._foreseen), self._contents()
        self._restore()
        try:
            torch.testing.assert_close(leaves_of(foreseen), leaves_of(real), rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError):
            raise CaptureError("it does more with its key-value cache than append to it") from None

    def _parts(self) -> list[tuple[Any, Any]]:
        return list(zip(self._caches, self._layers, strict=True))

    def _contents(self) -> list[Any]:
        layers = (layer for cache in self._caches for layer in cache.layers[self._index : self._index + 1])
        flag = self._cache.is_updated.get(self._index) if len(self._caches) > 1 else None
        return [flag, *((layer.keys, layer.values, layer.get_seq_length()) for layer in layers)]

    def _restore(self) -> None:
        for (cache, layer), (count, fields) in zip(self._parts(), self._before, strict=True):
            del cache.layers[count:]
            if layer is not None:
                layer.__dict__ = dict(fields)
        if len(self._caches) > 1:
            self._cache.is_updated.pop(self._index, None)
            self._cache.is_updated.update({} if self._flag is None else {self._index: self._flag})

    def result_in(self, output: Any) -> Any:
        return output[0]

    def callee(self, module: nn.Module) -> nn.Module:
        def placed(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(placed, value))
            is_place = type(value) in TENSORS or value is self._cache
            return _Place(self._places.get(id(value))) if is_place else value

        forms = [
            LayerForm(type(cache), True, _SLIDES[type(layer).__name__], layer.is_initialized)
            if layer is not None
            else LayerForm(type(cache), False, False, False)
            for cache, layer in self._parts()
        ]
        args, kwargs = self._call
        call = placed(args), {name: placed(value) for name, value in kwargs.items()}
        return _OnTensors(
            module, _Layout(call, type(self._cache), forms, self._index, self._flag, self._first_past)
        )

    def float_callee(self, module: nn.Module) -> nn.Module:
        callee = self.callee(module)
        callee.dtypes = half_dtypes(self._foreseen)  # type: ignore[assignment]
        return callee

    def example(self, arguments: Arguments) -> tuple[Arguments, Any]:
        def free_axes(x: torch.Tensor) -> dict[int, Any]:
            has_features = x.dim() == 3 and x.is_floating_point() and len(x) in (1, len(self._tensors[0]))
            sizes = x.shape[:-1] if has_features else x.shape
            return {axis: torch.export.Dim.AUTO for axis, size in enumerate(sizes) if size > 1}

        return arguments, (tuple(map(free_axes, arguments[0])),)

    def output_dtypes(self, module: nn.Module, result: Any) -> tuple[torch.dtype | None, ...]:
        return ()  # the graph holds its casts


@dataclass(frozen=True)
class _Layout:
    call: Arguments
    cache_class: type
    layers: list[LayerForm]
    index: int
    flag: bool | None
    first_past: int

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Layout":
        return self


class _OnTensors(nn.Module):
    dtypes: tuple[torch.dtype | None, ...] | None = None
    """Set for a float32 copy of the block: what the leaves of its output are cast to."""

    def __init__(self, block: nn.Module, layout: _Layout) -> None:
        super().__init__()
        self.block, self.layout, self.training = block, layout, False

    def forward(self, *tensors: torch.Tensor) -> Any:
        layout = self.layout
        tensors = tensors if self.dtypes is None else tuple(map(widened, tensors))
        pasts = iter(tensors[layout.first_past :])
        views = [
            LayerView(form, layout.index, (next(pasts), next(pasts)) if form.is_filled else None)
            for form in layout.layers
        ]
        whole = PairView(layout.cache_class, views, layout.flag) if len(views) > 1 else views[0]

        def filled(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(filled, value))
            return (
                (whole if value.number is None else tensors[value.number]) if type(value) is _Place else value
            )

        args, kwargs = layout.call
        result = self.block(*filled(args), **{name: filled(value) for name, value in kwargs.items()})
        output = result, *changes_to(views, whole)
        if self.dtypes is None:
            return output
        result, added, flag = cast_leaves(output, self.dtypes)
        # Appending casts by itself.
        pairs = zip(layout.layers, output[1], added, strict=True)
        return result, [wide if form.is_filled else cast for form, wide, cast in pairs], flag
