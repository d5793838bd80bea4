"""Names each captured call after its place in the user's model."""

import operator
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Node
from torch.nn.utils import parametrize

from fxquant.capture.flat import FlatGraph
from fxquant.capture.in_place import augmented
from fxquant.core.origin import Origin
from fxquant.graph.facts import facts, record


def record_origins(flat: FlatGraph, model: nn.Module) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    names: Counter[str] = Counter()
    orders: Counter[tuple[str, Any]] = Counter()
    for node in flat.graph.nodes:
        if node.op == "get_attr":
            record(node, name=str(node.target))
        if not node.op.startswith("call_") or facts(node).name:
            continue
        path = flat.scopes.get(node, "")
        module_type = parametrize.type_before_parametrizations(modules[path]) if path else None
        if node.op == "call_module":
            name = f"{path}#{names[path]}" if names[path] else path
            names[path] += 1
            origin = Origin(name, "module", path, module_type, (module_type,))
        else:
            spelling, *others = flat.spellings.get(node) or (_spelling(node),)
            stem = f"{path}:{getattr(spelling, '__name__', spelling)}"
            name = f"{stem.removeprefix(':')}#{names[stem]}"
            names[stem] += 1
            kind: Any = "method" if isinstance(spelling, str) else "function"
            origin = Origin(name, kind, path, module_type, (spelling, *others))
        counted = (origin.scope, origin.spellings[0])
        record(node, name=name, origin=replace(origin, order=orders[counted]))
        orders[counted] += 1


def _spelling(node: Node) -> Any:
    if node.target is augmented:
        return getattr(operator, f"__{node.args[1]}__")
    return getattr(node.target, "overloadpacket", node.target)
