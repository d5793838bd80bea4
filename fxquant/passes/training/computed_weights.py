"""Training takes a layer's weight as a plain parameter. This finds those that the model computed from others."""

from torch import nn
from torch.fx import Graph, Node
from torch.nn.utils import parametrize

from fxquant.core.errors import warn
from fxquant.core.torch_private.modules import WEIGHT_HOOKS, hook_tables
from fxquant.graph.edits import is_constant, module_of
from fxquant.graph.facts import name_of, tensor_of
from fxquant.graph.model import Model
from fxquant.nn.qat import TrainingLayer
from fxquant.ops.layer import parameters_behind


class ComputedWeights:
    """Made from the captured graph, before any pass has edited it."""

    def __init__(self, source: nn.Module, graph: Graph) -> None:
        self._hooked = [path or "the model" for path, module in source.named_modules() if _is_hooked(module)]
        self._operands = [
            (user.meta, parameters, _combines_tensors(operand))
            for user in graph.nodes
            for operand in user.all_input_nodes
            if is_constant(operand) and (parameters := parameters_behind(operand))
        ]

    def warn(self, prepared: Model) -> bool:
        """Whether it warned. A parameter that was only transposed or cut up, for one layer, trains as it did."""
        modules = ((node, module_of(node)) for node in prepared.graph.nodes)
        layers = {id(node.meta): (node, layer) for node, layer in modules if isinstance(layer, TrainingLayer)}
        kept = set(map(id, prepared.parameters()))
        names = list(self._hooked)
        for meta, parameters, is_combined in self._operands:
            if id(meta) in layers:
                node, layer = layers[id(meta)]
                elsewhere = kept - {id(layer.weight), id(layer.bias)}
                if is_combined or not elsewhere.isdisjoint(map(id, parameters)):
                    names.append(name_of(node))
        if names:
            warn(
                f"The weights of {', '.join(list(dict.fromkeys(names))[:5])} are computed from other tensors. "
                "They are computed once and then train as plain weights, so a mask, norm or tie no longer holds. "
                "To keep a mask, apply it to the prepared model's weight after each optimizer step."
            )
        return bool(names)


def _is_hooked(module: nn.Module) -> bool:
    hooks = hook_tables(module)[0].values()
    return parametrize.is_parametrized(module) or any(isinstance(hook, WEIGHT_HOOKS) for hook in hooks)


def _combines_tensors(constant: Node) -> bool:
    while sources := [node for node in constant.all_input_nodes if tensor_of(node) or node.op == "get_attr"]:
        if len(sources) > 1:
            return True
        constant = sources[0]
    return False
