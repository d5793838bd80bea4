"""The last guard of training: with rounding off, a prepared model must do what the float model does.

Copies of both take the example forward and backward, in each mode. Their weights are moved first, as training
will move them, which shows up a graph that holds a value computed from them.
"""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.capture.checks.hooks import without_global_hooks
from fxquant.capture.checks.survey import tracked
from fxquant.capture.copies import copy_model
from fxquant.capture.structure import cloned, leaves_of, map_leaves
from fxquant.observers.fake_quant import disable_fake_quant, disable_observer

_TOLERANCE = 0.02
"""Of a tensor's norm. Fused ops round differently, and a deep net amplifies that; a lost step changes far more."""
_NOISE = 1e-4
"""Of the largest norm among tensors of a kind. The gradient of a bias before a norm is nothing but noise."""


class _Step(NamedTuple):
    outputs: list[torch.Tensor]
    input_gradients: list[torch.Tensor | None]
    gradients: dict[str, torch.Tensor | None]
    state: dict[str, torch.Tensor]


def first_difference(
    prepared: nn.Module, source: nn.Module, example: Arguments, modes: list[bool], plain_weights: bool
) -> str | None:
    """What differs, in words. `prepared` holds tensors of `source`, the float model; neither is changed.

    Without `plain_weights`, some weights are known to train differently, and are not compared.
    """
    own = {id(tensor): name for name, tensor in _tensors(prepared).items()}
    names = {name: own[id(tensor)] for name, tensor in _tensors(source).items() if id(tensor) in own}
    theirs = copy_model(source)
    ours = copy.deepcopy(prepared).apply(disable_fake_quant).apply(disable_observer)
    if plain_weights:
        _move_weights(theirs, set(names))
        _move_weights(ours, set(names.values()))
    for mode in modes:
        where = f"in {'train' if mode else 'eval'} mode"
        try:
            expected = _step(theirs.train(mode), example)
        except Exception:  # then the float model cannot train on the example either
            return None
        try:
            actual = _step(ours.train(mode), example)
        except Exception as error:
            return f"{where}, it fails: {error}"
        for what, pairs in _comparisons(actual, expected, names, plain_weights):
            if (name := _first_unlike(pairs)) is not None:
                return f"{where}, {what.format(name)} differs"
    return None


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    every = (*model.named_parameters(), *model.named_buffers())
    return {name: x for name, x in every if x.is_floating_point() and x.layout == torch.strided}


def _move_weights(model: nn.Module, names: set[str]) -> None:
    """Zeros, as in the last norm of a residual block, would hide the gradients of all that lies before them."""
    for name, parameter in model.named_parameters():
        if name in names and parameter.requires_grad:
            parameter.copy_(1.125 * parameter if parameter.any() else 0.05 * _pattern(parameter))


def _pattern(like: torch.Tensor) -> torch.Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _step(model: nn.Module, example: Arguments) -> _Step:
    model.zero_grad()
    with _as_in_training(model):
        inputs = cloned(example)
        args, kwargs = map_leaves(inputs, tracked)
        outputs = _floats(model(*args, **kwargs))
        if losses := [(y * _pattern(y)).sum() for y in outputs if y.requires_grad]:
            torch.autograd.backward(losses)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return _Step(outputs, [x.grad for x in _floats(inputs)], gradients, _tensors(model))


def _floats(value: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of(value) if isinstance(x, torch.Tensor) and x.is_floating_point()]


@contextlib.contextmanager
def _as_in_training(model: nn.Module) -> Iterator[None]:
    """Both models draw the same random numbers, as they start from the generators' present state."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with (
        torch.random.fork_rng(devices=gpus),
        torch.enable_grad(),
        without_global_hooks(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _comparisons(
    actual: _Step, expected: _Step, names: Mapping[str, str], plain_weights: bool
) -> Iterator[tuple[str, dict[Any, tuple[Any, Any]]]]:
    yield "the output", dict(enumerate(zip(actual.outputs, expected.outputs, strict=False)))
    gradients = zip(actual.input_gradients, expected.input_gradients, strict=True)
    yield "the input's gradient", dict(enumerate(gradients))
    if not plain_weights:
        return
    shared = {name: own for name, own in names.items() if name in expected.gradients}
    pairs = {name: (actual.gradients[own], expected.gradients[name]) for name, own in shared.items()}
    # What was transposed or cut up for a layer has the same elements, in another order.
    rest = _total(actual.gradients, set(shared.values())), _total(expected.gradients, set(shared))
    yield "the gradient of {}", pairs | {"a weight": rest}
    kept = sorted(names.keys() & expected.state.keys())
    yield "{} after the call", {name: (actual.state[names[name]], expected.state[name]) for name in kept}


def _total(gradients: Mapping[str, torch.Tensor | None], but: set[str]) -> torch.Tensor:
    norms = [float(_dense(gradient).norm()) for name, gradient in gradients.items() if name not in but]
    return torch.tensor(norms).norm()


def _dense(x: torch.Tensor | None) -> torch.Tensor:
    """Masks hold huge numbers and infinities, which must not set the tolerance for the rest."""
    values = torch.zeros(()) if x is None else x.detach().to_dense()
    return values.where(values.abs() < 1e30, 0).double()


def _first_unlike(pairs: Mapping[Any, tuple[Any, Any]]) -> Any:
    floor = _NOISE * max((float(_dense(wanted).norm()) for _, wanted in pairs.values()), default=0)
    for name, (got, wanted) in pairs.items():
        if got is not None and wanted is not None and got.shape != wanted.shape:
            return name
        if (_dense(got) - _dense(wanted)).norm() > _TOLERANCE * _dense(wanted).norm() + floor:
            return name
    return None
