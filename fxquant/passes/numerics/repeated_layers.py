"""Keeps one int8 weight for a layer that the model calls many times, as in a loop over time.

Each call has its own statistics, and so its own input grid. But a gain is divided out of the weight, and a
bias is corrected by the input's mean, so calls that chose those for themselves would each need a copy.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from fxquant.graph.facts import facts
from fxquant.graph.sharing import checksum
from fxquant.ops.layer import LayerCall
from fxquant.passes.numerics.decisions import LayerChoice
from fxquant.passes.numerics.smoothing import bounded

Gain = torch.Tensor | None
ErrorOf = Callable[[torch.Tensor], torch.Tensor]
"""From (candidates, channels) gains to the error that each is predicted to leave in one input's layers."""

_LEAST_BENEFIT = 2.0
_SECOND_COPY_BENEFIT = 16.0
"""A call gets a weight of its own only for two bits of precision, which are a factor of 4 ** 2 in power."""
_MOST_CANDIDATES = 8
_MOST_BIAS_SHARE = 0.1
"""Each call keeps its own corrected bias while all of those take less than this share of the weight's bytes."""


def repeated_layers(calls: Mapping[str, LayerCall]) -> list[list[str]]:
    """Each group of two or more calls that have one weight.

    Folding a norm or a transpose gives every call a copy, so equal copies at one place in the model count too.
    """
    uses = Counter(call.module.weight.data_ptr() for call in calls.values())
    suspects = defaultdict(list)
    for name, call in calls.items():
        weight, origin = call.module.weight, facts(call.node).origin
        place = weight.data_ptr() if uses[weight.data_ptr()] > 1 or origin is None else origin.path
        layout = weight.shape, call.op.groups(call.module), call.op.transposed_groups(call.module)
        suspects[place, layout].append(name)
    groups = defaultdict(list)
    for key, names in suspects.items():
        for name in names if len(names) > 1 else ():
            groups[key, isinstance(key[0], str) and checksum(calls[name].module.weight)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def linked_inputs(readers: Mapping[str, Sequence[str]], repeated: Sequence[Sequence[str]]) -> list[list[str]]:
    """The groups of inputs that need one gain, given each input's layers: those of an input share its gain too."""
    from networkx.utils import UnionFind

    source = {layer: name for name, layers in readers.items() for layer in layers}
    linked = UnionFind(readers)
    for names in repeated:
        linked.union(*(source[name] for name in names if name in source))
    groups = defaultdict(list)
    for name in readers:
        groups[linked[name]].append(name)
    return [names for names in groups.values() if len(names) > 1]


def common_gains(
    own: Mapping[str, torch.Tensor], errors: Mapping[str, ErrorOf], harmless: float
) -> dict[str, Gain]:
    """As few different gains as will serve these inputs, given the best one for each. Ones stand for no gain.

    The candidates are no gain, some of the inputs' own, and the geometric mean of all of them. The one with the
    least total error goes to every input that it serves: one whose error stays below `harmless`, or within
    `_SECOND_COPY_BENEFIT` of its best. The rest choose again among themselves.
    """
    chosen: dict[str, Gain] = {}
    while pending := [name for name in own if name not in chosen]:
        theirs = torch.stack([own[name] for name in pending])
        some = theirs[:: -(len(theirs) // -_MOST_CANDIDATES)]
        gains = torch.cat((torch.ones_like(theirs[:1]), bounded(theirs.log().mean(0, True).exp()), some))
        table = torch.stack([errors[name](torch.cat((gains, own[name][None]))) for name in pending])
        totals = table[:, :-1].sum(0)
        best = int(totals.argmin()) if totals.min() * _LEAST_BENEFIT < totals[0] else 0
        is_served = table[:, best] <= (_SECOND_COPY_BENEFIT * table[:, -1]).clamp(min=harmless)
        served = [name for name, yes in zip(pending, is_served, strict=True) if yes]
        gain = gains[best] if served else theirs[0]
        chosen.update(dict.fromkeys(served or pending[:1], None if (gain == 1).all() else gain.float()))
    return chosen


def share_means(layers: dict[str, LayerChoice], names: Sequence[str], columns: int) -> None:
    """Let the calls `names`, of a weight with `columns` in a row, be rounded alike and share a bias if it pays."""
    means = [mean for name in names if (mean := layers[name].input_mean) is not None]
    if not means:
        return
    # The mean that all calls reach at least, so that none is corrected by more than it needs.
    low, high = torch.stack(means).aminmax(dim=0)
    least = low.clamp(min=0) + high.clamp(max=0)
    is_costly = len(names) * torch.float32.itemsize > _MOST_BIAS_SHARE * columns
    for name in names:
        if is_costly or layers[name].input_mean is None:
            layers[name] = replace(layers[name], input_mean=least if is_costly else torch.zeros_like(least))
