"""Warns of the layers that the config asks to quantize, and that stay in float.

A rule for a layer's name or type always asks. The global rule asks for every conv and linear, and for tables if
it quantizes only weights. It also covers layers of a kind that has no kernel, such as a bilinear one, but only once
they do enough of the work to matter. It does not cover a module that the user had kept whole.
"""

from collections import defaultdict
from collections.abc import Mapping

from torch import nn
from torch.fx import Node

from fxquant.config.scheme import Scheme
from fxquant.core.errors import listed, warn
from fxquant.graph.edits import is_constant, module_of
from fxquant.graph.facts import facts, name_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.ops.base import KernelOp
from fxquant.ops.layer import LayerOp
from fxquant.passes.planning.plan import Plan, is_table
from fxquant.passes.planning.rules import Rules

_MATTERS = 0.1
"""If int8 is three times as fast, a tenth of the work in float is already a quarter of the time."""
_NAMED = 3


def warn_of_float_layers(
    model: Model, plan: Plan, schemes: Mapping[str, Scheme | None], rules: Rules
) -> None:
    asked, without_kernel = [], []
    for node in model.graph.nodes:
        origin = facts(node).origin
        if origin is None or node.name in plan.groups or node.name in plan.tables:
            continue
        scheme, looks_up = schemes.get(origin.name), _is_table(node)
        if scheme is None or scheme.weight_bits is None or not (looks_up or _work(node)):
            continue
        if origin.path in rules.observed or (node.all_input_nodes and is_constant(node)):
            continue
        if looks_up:
            is_asked = scheme.mode == "weight_only" or rules.singles_out(origin, by_ancestors=False)
        else:
            is_asked = rules.singles_out(origin, by_ancestors=True)
            if not (is_asked or scheme.embeddings_only or origin.path in rules.opaque):
                is_asked = _is_layer(node)
                without_kernel += [] if is_asked else [node]
        asked += [node] if is_asked else []
    total = sum(map(_work, model.graph.nodes))
    if sum(map(_work, without_kernel)) >= _MATTERS * total:
        asked += without_kernel
    if asked:
        warn(_message(asked, plan, total))


def _work(node: Node) -> int:
    return facts(node).macs + facts(node).other_macs


def _is_table(node: Node) -> bool:
    call = call_of(node, KernelOp)
    return isinstance(module_of(node), nn.Embedding | nn.EmbeddingBag) or (
        call is not None and is_table(call)
    )


def _is_layer(node: Node) -> bool:
    """A layer whose weight is written to is no longer recognised, but is still one."""
    is_module = isinstance(module := module_of(node), nn.Linear) or hasattr(module, "transposed")
    return is_module or call_of(node, LayerOp) is not None


def _message(nodes: list[Node], plan: Plan, total: int) -> str:
    by_reason = defaultdict(list)
    for node in sorted(nodes, key=_work, reverse=True):
        reason = next(iter(plan.notes.get(node.name, ())), "there is no kernel for it")
        by_reason[reason].append(name_of(node))
    parts = [f"{listed(names, _NAMED)} ({reason})" for reason, names in by_reason.items()]
    work = sum(map(_work, nodes))
    share = f" That is {work / total:.1%} of the multiply-adds with weights." if work else ""
    return (
        f"The config asks to quantize layers that stay in float: {'; '.join(parts)}.{share} "
        "To accept that, give them None with set_module_name."
    )
