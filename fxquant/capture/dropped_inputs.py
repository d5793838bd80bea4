"""Warns when a part of a batch that is left out as a label may be one of the model's optional inputs.

Trying it on the model would tell, but labels must never reach the model. So this goes by the parameter's name
and default, and by the part's shape.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxquant.capture.structure import leaves_of
from fxquant.core.errors import warn

_LABEL = re.compile(r"(^|_)(labels?|targets?|y|gt|annotations?|(start|end)_positions)($|_)", re.IGNORECASE)
_ONE_PER_SAMPLE = re.compile(
    r"(^|_)(t|n|\w*lens?|\w*lengths?|sizes?|counts?|offsets?|times?|\w*steps?|s?ids?|idx|index|indices|speakers?"
    r"|lang\w*|tasks?|domains?|class\w*|cond\w*|sigmas?|noise|scales?|gains?|weights?|temperature)($|_)",
    re.IGNORECASE,
)
"""Names of inputs that have one number for each sample, and so look just like a classifier's labels."""


def warn_of_dropped_input(
    signature: inspect.Signature, batch: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """`args` and `kwargs` are what the model gets of `batch`. Returns whether there was a warning."""
    unfilled = _unfilled(signature, len(args), kwargs)
    left_out = _left_out(batch, {id(value) for value in (*args, *kwargs.values())}, "batch")
    for index, (where, key, value) in enumerate(left_out if unfilled else ()):
        able = [parameter for parameter in unfilled if _could_take(parameter, value)]
        if isinstance(key, str):
            named = [parameter for parameter in able if parameter.name == key]
            able = [] if _LABEL.search(key) else named or (able if _has_features(value) else [])
            is_suspect = bool(able)
        elif not args and any(_LABEL.search(parameter.name) for parameter in able):
            is_suspect = False  # the inputs went by keyword, so the parameters' order says nothing
        else:
            able = able[index:] or able[-1:]
            is_suspect = bool(able) and _looks_like_input(able[0], value)
        if is_suspect:
            warn(
                f"{where} is taken for a label and left out, so the model runs without its optional argument "
                f"{able[0].name}. Pass to_inputs=, a function from a batch to the model's arguments, to say "
                "which parts are inputs. With prepare_fx, the example inputs must have them too."
            )
            return True
    return False


def _unfilled(
    signature: inspect.Signature, positional: int, kwargs: Mapping[str, Any]
) -> list[inspect.Parameter]:
    return [
        parameter
        for index, parameter in enumerate(signature.parameters.values())
        if parameter.kind != parameter.VAR_KEYWORD and parameter.name not in kwargs
        if index >= positional or parameter.kind == parameter.KEYWORD_ONLY
    ]


def _left_out(value: Any, passed: set[int], where: str, key: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """The parts of the batch itself, and of the dicts in it, each with its place and key."""
    if id(value) in passed or value is None:
        return
    if isinstance(value, Mapping) and not isinstance(key, str):
        parts: Any = value.items()
    elif isinstance(value, tuple | list) and key is None:
        parts = enumerate(value)
    else:
        yield where, key, value
        return
    for inner, part in parts:
        yield from _left_out(part, passed, f"{where}[{inner!r}]", inner)


def _could_take(parameter: inspect.Parameter, value: Any) -> bool:
    """A flag or a name is never a tensor."""
    is_switch = type(parameter.default) in (bool, str)
    return not is_switch or (type(value) is type(parameter.default) and value != parameter.default)


def _has_features(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and math.prod(leaf.shape[1:]) > 1 for leaf in leaves_of(value))


def _looks_like_input(parameter: inspect.Parameter, value: Any) -> bool:
    if _LABEL.search(parameter.name):
        return False
    is_setting = type(value) is type(parameter.default)
    return is_setting or _has_features(value) or bool(_ONE_PER_SAMPLE.search(parameter.name))
