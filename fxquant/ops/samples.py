"""Small uses of an op, from which one test checks its spellings, front ends, backends, files and ONNX form."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxquant.core.torch_private.graphs import is_overload
from fxquant.graph.registry import Spelling


class Sample:
    """`target(x, *args, **kwargs)`. A class is built from the arguments instead, and a string names a method.

    An argument that is a function is applied to `x` first, which gives a second operand.
    `shape` is that of `x` without its batch axis. With `indices`, `x` holds integers below that number.
    `in_float` says that the call has no kernel. `result` picks one of several results.
    """

    def __init__(
        self,
        target: Any,
        *args: Any,
        shape: tuple[int, ...] = (4, 6, 6),
        indices: int | None = None,
        in_float: bool = False,
        result: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.shape, self.indices, self.in_float, self.result = shape, indices, in_float, result


def each(targets: Spelling | Iterable[Any], *args: Any, **kwargs: Any) -> list[Sample]:
    """The same sample for each target. Operators are left out: the export front end makes them."""
    targets = targets.targets if isinstance(targets, Spelling) else targets
    return [Sample(target, *args, **kwargs) for target in targets if not is_overload(target)]


def random_weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape))


def spatial(rank: int) -> tuple[int, ...]:
    """A sample's shape with four channels and `rank` axes of different lengths."""
    return (4, *(5, 6, 7)[-rank:])
