"""Finds RMS norm where it is spelled out, as in T5 and Llama: `weight * x * rsqrt(mean(x ** 2) + eps)`."""

import itertools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant.graph.edits import is_constant
from fxquant.graph.facts import facts, is_float32, shape_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of, calls_of
from fxquant.ops.arithmetic import Add, Mul
from fxquant.ops.pooling import Mean
from fxquant.ops.rewriting import rewrite
from fxquant.ops.views import Copy
from fxquant.passes.normalise.rank_checks import rely_on_ranks

_POWERS = (operator.pow, torch.pow, "pow", torch.ops.aten.pow.Tensor_Scalar)
_ROOTS = (torch.rsqrt, "rsqrt", torch.ops.aten.rsqrt.default)


def name_rms_norms(model: Model) -> None:
    for product in calls_of(model.graph, Mul):
        for x, factor in itertools.permutations((product["input"], product["other"])):
            if is_float32(x) and (eps := _eps_of(factor, _uncopied(x))) is not None:
                width = shape_of(x)[-1:]
                result, weight = _scaled(product.node, width)
                rewrite(result, F.rms_norm, x, width, weight, eps)
                break


def _eps_of(factor: Any, x: Node) -> float | None:
    """The `eps` in `factor`, if it is one over the root of the mean square of `x` along its last axis."""
    if not _calls(factor, _ROOTS) or (add := call_of(factor.args[0], Add)) is None or add["alpha"] != 1:
        return None
    mean = call_of(add["input"], Mean)
    if mean is None or type(add["other"]) is not float or mean["keepdim"] is not True:
        return None
    axes, square = mean["dim"] if isinstance(mean["dim"], tuple | list) else [mean["dim"]], mean["input"]
    is_square = _calls(square, _POWERS) and square.args[1:] == (2,) and _uncopied(square.args[0]) is x
    if not is_square or list(axes) not in ([-1], [len(shape_of(x)) - 1]):
        return None
    rely_on_ranks([x] if axes[0] != -1 else [])
    return add["other"]


def _scaled(norm: Node, width: tuple[int, ...]) -> tuple[Node, Node | None]:
    """The product of `norm` and a weight, and that weight, if this is its only use."""
    product = call_of(next(iter(norm.users)), Mul) if len(norm.users) == 1 else None
    if product is not None:
        weight = product["other"] if product["input"] is norm else product["input"]
        if is_float32(weight) and shape_of(weight) == width and is_constant(weight):
            return product.node, weight
    return norm, None


def _calls(value: Any, targets: tuple[Any, ...]) -> bool:
    return (
        isinstance(value, Node) and value.target in targets and bool(value.args) and not facts(value).effect
    )


def _uncopied(value: Any) -> Any:
    while (copy := call_of(value, Copy)) and is_float32(value) and is_float32(copy["input"]):
        value = copy["input"]
    return value
