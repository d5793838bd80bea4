"""The calls that a `Weighted` step runs: recurrent layers, bags, and products with a stack of weights.

Unlike a `Use`, such a call may have several inputs, weights and results, and none of its inputs is observed.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.core.torch_private.dispatch import untraced
from fxquant.eager.layers.uses import EMBEDDING, RECURRENT, Form
from fxquant.ops.bags import REDUCTIONS, bag_fields
from fxquant.ops.recurrent import FUNCTIONS, Recurrence
from fxquant.ops.stacked import Stacking

IsWeight = Callable[[Any], bool]
_stacking = functools.lru_cache(maxsize=256)(Stacking.of)


class WeightedUse(NamedTuple):
    inputs: Sequence[torch.Tensor]
    """The step's."""
    weights: Sequence[Any]
    form: Form
    """Of each weight as it is passed, which may be transposed."""
    step: Callable[..., steps.Weighted]
    """Takes the stored weights, a function that names the constant for a weight's bias, and the common fields."""
    settings: Hashable
    """All that `step` depends on besides."""
    positions: int = 1
    """About how many rows of one sample meet each weight."""
    biases: Sequence[Any] = ()
    """One or None for each weight, if there are any."""
    outputs: int = 1
    added: Any = None
    """To the step's result."""
    meeting_input: Sequence[int] = (0,)
    """The numbers of the weights that multiply the first input."""
    is_random: bool = False
    """It drops values, which no step does."""
    call: tuple[Any, Sequence[Any], Mapping[str, Any]] = (None, (), {})

    def with_weights(self, weights: Sequence[torch.Tensor]) -> Any:
        """The result of the same call on other weights."""
        (function, args, kwargs), others = self.call, dict(zip(map(id, self.weights), weights, strict=True))

        def swapped(x: Any) -> Any:
            return list(map(swapped, x)) if type(x) in (list, tuple) else others.get(id(x), x)

        return function(*swapped(args), **{key: swapped(x) for key, x in kwargs.items()})


def _recurrent(function: Any, is_weight: IsWeight, *args: Any) -> WeightedUse | None:
    read = Recurrence.of_function(function, args)
    (weights, biases), x = zip(*read.products, strict=True), read.inputs[0]
    if read.form == "packed":
        positions = len(read.inputs[1])
    else:
        positions = 1 if read.form == "cell" else x.shape[read.form == "batch_first"]

    def step(stored: Sequence[steps.Weight], bias_name: Callable[[int], str], **common: Any) -> Any:
        return steps.Recurrent(**common, **read.fields(stored, lambda number, _: bias_name(number)))

    settings = read.kind, read.form, read.layers, read.directions
    use = WeightedUse(read.inputs, weights, RECURRENT, step, settings, positions, biases, read.outputs)
    return (
        use._replace(meeting_input=read.meeting_input, is_random=read.drops)
        if all(weight.dim() == 2 for weight in weights)
        else None
    )


def _bag(
    is_weight: IsWeight,
    input: Any,
    weight: Any,
    *,
    offsets: Any,
    max_norm: Any,
    mode: str,
    per_sample_weights: Any,
    include_last_offset: bool,
    padding_idx: Any,
    **for_training: Any,
) -> WeightedUse | None:
    modes = REDUCTIONS if per_sample_weights is None else ("sum",)
    if max_norm is not None or mode not in modes or weight.dim() != 2:
        return None
    fields = bag_fields(len(weight), mode, offsets is not None, include_last_offset, padding_idx)

    def step(stored: Sequence[steps.Weight], _: object, **common: Any) -> Any:
        common["input_qmax"] = None  # even if the table is a dynamic head's weight
        return steps.EmbeddingBag(**common, **fields, weight=stored[0])

    inputs = [x for x in (input, offsets, per_sample_weights) if x is not None]
    return WeightedUse(inputs, [weight], EMBEDDING, step, tuple(fields.values()))


def _einsum(is_weight: IsWeight, equation: str | None, first: Any, second: Any) -> WeightedUse | None:
    """Without an `equation`, it is a matmul."""
    x, weight = (first, second) if (place := is_weight(second)) else (second, first)
    if is_weight(x) or weight.dim() != 3 or not x.is_floating_point():
        return None
    if (stacking := _stacking(equation, (first.shape, second.shape), int(place), True)) is None:
        return None
    weight_axes, axes, order = stacking
    form = Form("stacked_linear", groups=weight.shape[weight_axes[0]], axes=weight_axes)

    def step(stored: Sequence[steps.Weight], _: object, **common: Any) -> Any:
        return steps.StackedLinear(**common, weight=stored[0], groups=form.groups, axes=axes, order=order)

    positions = math.prod(x.shape[axis - len(axes)] for axis in axes[1:-2])
    return WeightedUse([x], [weight], form, step, stacking, positions)


def _matmul(is_weight: IsWeight, input: Any, other: Any) -> WeightedUse | None:
    return _einsum(is_weight, None, input, other)


def _bmm(is_weight: IsWeight, input: Any, mat2: Any) -> WeightedUse | None:
    is_fit = input.dim() == mat2.dim() == 3 and len(input) == len(mat2)
    return _matmul(is_weight, input, mat2) if is_fit else None


def _baddbmm(
    is_weight: IsWeight, input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1
) -> WeightedUse | None:
    use = _bmm(is_weight, batch1, batch2) if beta == 1 and alpha == 1 else None
    return use and use._replace(added=input)


_T = torch.Tensor
_READERS: dict[Any, Callable[..., WeightedUse | None]] = {
    **{function: functools.partial(_recurrent, function) for function in FUNCTIONS},
    F.embedding_bag: _bag,
    torch.einsum: _einsum,
    **dict.fromkeys((torch.matmul, _T.matmul, _T.__matmul__), _matmul),
    **dict.fromkeys((torch.bmm, _T.bmm), _bmm),
    **dict.fromkeys((torch.baddbmm, _T.baddbmm), _baddbmm),
}


def weighted_use_in(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_weight: IsWeight
) -> WeightedUse | None:
    """None for any other call, and for arguments that torch itself should take or refuse."""
    if (reader := _READERS.get(function)) is None:
        return None
    try:
        use = untraced(functools.partial(reader, is_weight, *args, **kwargs))
        if use is None or not any(map(is_weight, use.weights)) or any(x.is_nested for x in use.inputs):
            return None
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    return use._replace(call=(function, args, kwargs))
