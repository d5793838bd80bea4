"""What the defaults do for weights of fewer than 8 bits. It takes no data: all is read off the weights.

Each group's range is searched. In a language model, the layers that lose most for their size also keep 8 bits. With
4 bits, a weight of SmolLM2-135M costs this many times the usual divergence from float's predictions:

- 3 to 30 in the first and the last block, which turn tokens into features and back;
- 4 to 8 in a layer that squeezes the hidden state, such as the keys and values of grouped heads;
- 6 to 17 in a layer that writes a massive activation into the hidden state, which a huge weight gives away;
- 3 in the head, but hundreds in GPT-2's, where the last norm makes a few channels very large.
"""

import functools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxquant.config.qconfig import get_default_qconfig
from fxquant.config.scheme import Scheme
from fxquant.graph.edits import constant_value, is_constant, module_of, upstream
from fxquant.graph.facts import add_notes, name_of
from fxquant.graph.registry import call_of, recognise
from fxquant.observers.range_search import RangeSearch
from fxquant.observers.weights import weight_qparams
from fxquant.ops.embedding import Embedding
from fxquant.ops.layer import LayerOp
from fxquant.passes.planning.plan import Plan

LEAST_NARROW_SHARE = 0.6
"""Of the bytes that the linears take, so much stays at 4 bits: the user has asked for a small model."""
_MOST_LOGIT_NOISE = 0.25
"""A variance v in the logits costs v / 2 nats. The forecast is an upper one: the true cost is a third or less."""
_HUGE = 1.6
"""A layer's largest weight, over its usual one, is huge if that is so many times what it is in other blocks."""
_SMALL_TABLE = 0.05
"""A table of positions is read for every token, and is no more than this share of the linears' weights."""
_UNEVEN = 4.0
"""Up to this excess in a channel, 8 bits serve a head without a search."""
_SAMPLED_ROWS = 256


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear's weight or a table. Tied ones are one matrix."""

    name: str
    rows: torch.Tensor
    scheme: Scheme
    is_linear: bool
    input_sizes: Callable[[], torch.Tensor | None]
    """Finds the `channel_sizes` of the norm whose output the linear reads."""


def is_head(shape: Sequence[int], tables: Collection[Sequence[int]]) -> bool:
    """Whether a linear has an output for each row of one of the model's tables."""
    return shape[0] > shape[1] and shape in tables


def channel_sizes(weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The root mean square of each channel of a norm's output, if all channels of its input are alike."""
    weight = weight.detach().float()
    return weight.abs() if bias is None else weight.hypot(bias.detach().float())


def excess_of(sizes: torch.Tensor) -> torch.Tensor | None:
    """How many times the usual one each is, from 1 up."""
    excess = (sizes / sizes.median()).clamp(min=1)
    return excess if excess.isfinite().all() else None


def has_few_bits(scheme: Scheme) -> bool:
    return scheme.tunable and (scheme.weight_bits or 8) < 8


def searched(scheme: Scheme) -> Scheme:
    return replace(scheme, weight=RangeSearch(scheme.weight)) if _is_packed(scheme) else scheme


def exceptions(matrices: Sequence[Matrix], tables: Collection[Sequence[int]]) -> dict[Matrix, Scheme]:
    """The matrices for which `searched` is not enough, with their schemes.

    `matrices` are those with few bits, in the model's order. `tables` are the shapes of all of its tables.
    """
    heads = [each for each in matrices if each.is_linear and is_head(each.rows.shape, tables)]
    packed = [each for each in matrices if each.is_linear and _is_packed(each.scheme)]
    narrow, wide = sum(map(_packed_bytes, packed)), 0
    found: dict[Matrix, Scheme] = {}

    def widen(matrix: Matrix, reason: str, scheme: Scheme | None = None) -> None:
        nonlocal narrow, wide
        if matrix in packed:
            narrow, wide = narrow - _packed_bytes(matrix), wide + _int8_bytes(matrix)
        found[matrix] = replace(scheme or _in_8_bits(matrix.scheme), notes=(f"it keeps 8 bits, as {reason}",))

    def fits(matrix: Matrix) -> bool:
        left = narrow - _packed_bytes(matrix)
        return left >= LEAST_NARROW_SHARE * (left + wide + _int8_bytes(matrix))

    for head in heads:
        sizes = head.input_sizes() if _is_packed(head.scheme) else None
        if sizes is None or (excess := excess_of(sizes)) is None:
            widen(head, "it is the head")
        elif not fits(head) and _bears(head, scheme := _fitted_to(excess, head.scheme), sizes):
            found[head] = scheme
        else:
            widen(head, "it is the head", _wide_head(head, sizes, excess))
    if heads:
        for matrix, reason in _fragile(
            [each for each in packed if each not in heads], heads[0].rows.shape[1]
        ):
            if matrix not in found and fits(matrix):
                widen(matrix, reason)
        weights = sum(each.rows.numel() for each in packed)
        for table in matrices:
            if not table.is_linear and table.rows.numel() < _SMALL_TABLE * weights:
                widen(table, "it is a small table")
    return found


def _fragile(linears: Sequence[Matrix], width: int) -> Iterator[tuple[Matrix, str]]:
    """The most fragile first. `width` is that of the hidden state."""
    by_role = defaultdict(list)
    for matrix in linears:
        by_role[re.sub(r"\d+(?=\.)", "", matrix.name), matrix.rows.shape].append(matrix)
    series = [alike for alike in by_role.values() if len(alike) > 1]
    yield from ((alike[-1], "it is in the last block") for alike in series)
    yield from ((alike[0], "it is in the first block") for alike in series)
    for matrix in linears:
        if len(matrix.rows) < matrix.rows.shape[1] == width:
            yield matrix, "it has few outputs"
    huge: dict[Matrix, float] = {}
    for alike in series:
        if len(alike[0].rows) == width:
            peaks = {matrix: _relative_peak(matrix.rows) for matrix in alike}
            usual = statistics.median(peaks.values())
            huge |= {matrix: peak for matrix, peak in peaks.items() if peak > _HUGE * usual}
    yield from ((matrix, "it has a huge weight") for matrix in sorted(huge, key=lambda each: -huge[each]))


def _relative_peak(rows: torch.Tensor) -> float:
    usual = _sample(rows).square().mean().sqrt()
    return float((torch.maximum(rows.amax(), -rows.amin()) / usual).nan_to_num(0, 0))


def _sample(rows: torch.Tensor) -> torch.Tensor:
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].float()


def _in_8_bits(scheme: Scheme) -> Scheme:
    return replace(scheme, weight=get_default_qconfig().weight, weight_bits=8, group_size=None)


def _fitted_to(excess: torch.Tensor, scheme: Scheme) -> Scheme:
    # A norm's weight is large where its input is, so a channel's true size goes with the square of its excess.
    return replace(scheme, weight=RangeSearch(scheme.weight, (excess / excess.max()).clamp(min=1e-4) ** 4))


def _wide_head(head: Matrix, sizes: torch.Tensor, excess: torch.Tensor) -> Scheme:
    """Only a dynamic layer takes a gain. That comes last, since a graph then stores a tied table apart."""
    plain = _in_8_bits(head.scheme)
    if excess.max() <= _UNEVEN:
        return plain
    if _bears(head, fitted := _fitted_to(excess, plain), sizes):
        return fitted
    return replace(plain, mode="dynamic", input_gain=tuple((1 / excess).tolist()))


def _bears(head: Matrix, scheme: Scheme, sizes: torch.Tensor) -> bool:
    """Whether the variance that rounding adds to a logit is small enough."""
    rows = _sample(head.rows).nan_to_num(0, 0, 0)  # conversion refuses those by name
    grid = weight_qparams(scheme.weight, rows)
    noise = ((grid.dequantize(grid.quantize(rows)) - rows) * sizes).square().sum(1).mean()
    return bool(noise <= _MOST_LOGIT_NOISE)


def _is_packed(scheme: Scheme) -> bool:
    return scheme.tunable and scheme.group_size is not None and (scheme.weight_bits or 8) <= 4


def _packed_bytes(matrix: Matrix) -> int:
    """Half a byte for a weight, and a float32 scale and zero point for a group."""
    rows, columns = matrix.rows.shape
    return rows * (columns // 2 + 8 * -(columns // -(matrix.scheme.group_size or columns)))


def _int8_bytes(matrix: Matrix) -> int:
    return matrix.rows.numel() + 4 * len(matrix.rows)


def plan_for_few_bits(plan: Plan, nodes: Mapping[str, Node]) -> Plan:
    """`plan` with the schemes that these rules give. `nodes` are those of the graph without its observers."""
    schemes = {name: group.scheme for name, group in plan.groups.items()} | dict(plan.tables)
    if not any(map(has_few_bits, schemes.values())):
        return plan
    weights = {
        name: weight.detach()
        for name, node in nodes.items()
        if (name in plan.groups or call_of(node, Embedding))
        and (weight := getattr(module_of(node), "weight", None)) is not None
        and weight.dim() == 2
    }
    tied = defaultdict(list)
    for name, weight in weights.items():
        if name in schemes and has_few_bits(schemes[name]):
            tied[weight.data_ptr(), weight.shape, schemes[name]].append(name)
    users = {}
    for names in tied.values():
        name = next((name for name in names if name in plan.groups), names[0])
        norm = functools.partial(_norm_before, nodes[name], weights[name].shape[1])
        users[Matrix(name_of(nodes[name]), weights[name], schemes[name], name in plan.groups, norm)] = names
    tables = [weight.shape for name, weight in weights.items() if name not in plan.groups]
    schemes = {name: searched(scheme) for name, scheme in schemes.items()}
    for matrix, scheme in exceptions(list(users), tables).items():
        for name in users[matrix]:
            schemes[name] = scheme
            add_notes(nodes[name], *scheme.notes)
    groups = {name: replace(group, scheme=schemes[name]) for name, group in plan.groups.items()}
    return replace(plan, groups=groups, tables={name: schemes[name] for name in plan.tables})


def _norm_before(layer: Node, width: int) -> torch.Tensor | None:
    """The `channel_sizes` of the last norm between `layer` and the layers before it."""
    for node in sorted(
        upstream(layer.all_input_nodes, lambda each: not call_of(each, LayerOp)), reverse=True
    ):
        call = recognise(node)
        if call is not None and call.op.name == "layer_norm":
            affine = call["weight"], call["bias"]
            weight, bias = constant_value(affine) if is_constant(affine) else (None, None)
            return channel_sizes(weight, bias) if weight is not None and weight.shape == (width,) else None
    return None
