"""Finds the tensors that a model keeps for the last input size, such as a detector's anchors.

A model that has been run compares each call's sizes with the kept ones, and a graph of it would hold that answer
for ever. With the cache emptied, the graph holds the code that fills it, which is right for every size.

A cache is known by how it acts. Its attributes change when the input's size does, and when the size changes back
they hold what they held before, whatever the input's values. A table that only grows does not come back, and state
that a stream carries has other values, so both are left alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxquant.capture.boundary import Boundary
from fxquant.capture.checks.oracle import agree, varied
from fxquant.capture.copies import sibling
from fxquant.capture.layers import is_layer
from fxquant.capture.structure import cloned, leaves_of, map_leaves
from fxquant.core.torch_private.modules import buffer_table, is_persistent, own_state
from fxquant.graph.example import trial_run

_LARGEST_STRIDE = 64
"""Of a detector's feature maps. Taking this much off an axis changes every one of them."""

Kept = dict[tuple[str, str], Any]
"""Attributes, by their module's path and their name."""
Lengths = dict[tuple[int, int], int]
"""New lengths, by an axis and the length that the example has there."""


def filled_caches(model: nn.Module, boundary: Boundary) -> list[tuple[str, str]]:
    """The attributes to empty, keys included. `model` is not run itself."""
    filled = _kept(model)
    if not boundary.has_example or not any(_may_be_cache(model, *pair) for pair in filled.items()):
        return []
    with contextlib.suppress(Exception):  # the user's code can fail in any way, and then the sizes stay fixed
        probe = sibling(model)
        expected, first = _result(probe, boundary), _kept(probe)
        following = {key for other in _after_other_sizes(probe, boundary) for key in _resized(first, other)}
        if not any(key in filled for key in following):
            return []
        _result(probe, boundary.with_arguments(varied(boundary.arguments)))
        last = _kept(probe)
        stateful = {key[0] for key in following if not agree(last.get(key), first[key])}
        found = [key for key in filled if key in following and key[0] not in stateful]
        with emptied(probe := sibling(model), found):
            return found if agree(_result(probe, boundary), expected) else []
    return []


@contextlib.contextmanager
def emptied(model: nn.Module, attributes: list[tuple[str, str]]) -> Iterator[None]:
    """Each attribute keeps its form, since the model's code will compare it, but matches no input's size."""
    owners = [(model.get_submodule(path), name) for path, name in attributes]
    before = [getattr(module, name) for module, name in owners]
    for (module, name), value in zip(owners, before, strict=True):
        setattr(module, name, map_leaves(value, _of_no_size))
    try:
        yield
    finally:
        for (module, name), value in zip(owners, before, strict=True):
            setattr(module, name, value)


def _may_be_cache(model: nn.Module, key: tuple[str, str], value: Any) -> bool:
    """Finding out takes three runs of the model. Indices that are part of its checkpoint are not worth them."""
    module, tensors = (
        model.get_submodule(key[0]),
        [x for x in leaves_of(value) if isinstance(x, torch.Tensor)],
    )
    is_stored = key[1] in buffer_table(module) and is_persistent(module, key[1])
    return any(x.is_floating_point() or not is_stored for x in tensors)


def _of_no_size(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.new_empty([0] * leaf.dim())
    return torch.Size([0] * len(leaf)) if isinstance(leaf, torch.Size) else 0 if type(leaf) is int else leaf


def _kept(model: nn.Module) -> Kept:
    return {
        (path, name): value.copy() if type(value) in (list, dict) else value
        for path, module in model.named_modules()
        if not is_layer(module)
        for name, value in own_state(module)
        if _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (int, torch.Tensor, torch.Size, torch.dtype, torch.device)


def _resized(before: Kept, after: Kept) -> list[tuple[str, str]]:
    def sizes(value: Any) -> list[Any]:
        return [leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves_of(value)]

    return [key for key, value in before.items() if sizes(value) != sizes(after.get(key))]


def _after_other_sizes(model: nn.Module, boundary: Boundary) -> Iterator[Kept]:
    """For each axis that the model lets vary.

    Shorter lengths are tried first, and the longest axes, and a cut axis stays so. Then all runs cost about two.
    """
    shapes = [leaf.shape for leaf in boundary.leaves()]
    axes = dict.fromkeys(pair for shape in shapes for pair in enumerate(shape) if pair[1])
    cut: Lengths = {}
    for axis, size in sorted(axes, key=lambda pair: -pair[1]):
        shorter = size - _LARGEST_STRIDE if size > 2 * _LARGEST_STRIDE else 0
        for length in filter(None, (size // 2, shorter, size * 2)):
            with contextlib.suppress(Exception):
                lengths = cut | {(axis, size): length}
                _result(model, boundary.with_arguments(_at_lengths(boundary, lengths)))
                cut = lengths if length < size else cut
                yield _kept(model)
                break


def _at_lengths(boundary: Boundary, lengths: Lengths) -> dict[str, Any]:
    def resize(leaf: Any) -> Any:
        for axis, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else ()):
            if length := lengths.get((axis, size)):
                leaf = leaf.index_select(axis, torch.arange(length, device=leaf.device) % size)
        return leaf

    return map_leaves(dict(boundary.arguments), resize)


def _result(model: nn.Module, boundary: Boundary) -> Any:
    call = boundary.with_arguments(cloned(boundary.arguments))
    with trial_run(model):
        return call.call(model, call.leaves())
