"""Charges what a counter (of seconds, or of multiply-adds) advances to the layer that is running."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule, Node

from fxquant.debug.outline import op_name, picked_result
from fxquant.debug.parts import graphs_in, inside
from fxquant.eager.graphs.gate import fused_parts
from fxquant.graph.edits import bypass, module_of
from fxquant.graph.facts import name_of
from fxquant.nn.region import Region

RegionRunner = Callable[[str, Region, tuple[torch.Tensor, ...]], Any]


class Account(NamedTuple):
    name: str
    op: str
    kind: Literal["module", "node", "region"]


class Meter:
    """Runs a model with bookkeeping between its layers. The model is changed only inside `attached`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.accounts: dict[str, Account] = {"": Account("", type(model).__name__, "module")}
        self.regions: dict[str, tuple[str, Region]] = {}
        """By name, each with the path of its graph."""
        self.start(float, None)
        fused = fused_parts(model)
        self.graphs = graphs_in(model) | fused
        self._forwards = {graph: self._metered(path, graph) for path, graph in self.graphs.items()}
        # A hook inside a fused module would keep its graph from running.
        wholes = (*self.graphs.values(), *map(model.get_submodule, fused))
        in_graphs = {module for whole in wholes for module in whole.modules()}
        self._modules = {
            module: path
            for path, module in (*model.named_modules(), *fused.items())
            if path and not isinstance(module, torch.jit.ScriptModule)
            if module in self._forwards or module not in in_graphs
        }
        for module, path in self._modules.items():
            self.accounts.setdefault(path, Account(path, type(module).__name__, "module"))

    def start(self, read: Callable[[], float], run_region: RegionRunner | None) -> None:
        """Begin a call. `run_region`, if given, is called in place of each region."""
        self.spent: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter({"": 1})
        self._read, self._run_region, self._running = read, run_region, [""]
        self._last = read()

    def switch(self, name: str) -> None:
        """Close the running account, and open `name` in its place."""
        now = self._read()
        self.spent[self._running[-1]] += now - self._last
        self._running[-1], self._last = name, now

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in self._modules:
                undo.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                undo.enter_context(module.register_forward_hook(self._leave))
            for graph, forward in self._forwards.items():
                vars(graph)["forward"] = forward
                undo.callback(vars(graph).pop, "forward")
            yield

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._running.append(self._running[-1])
        self.switch(self._modules[module])
        self.calls[self._modules[module]] += 1

    def _leave(self, *_: Any) -> None:
        self.switch(self._running[-2])
        self._running.pop()

    def _metered(self, path: str, model: GraphModule) -> Callable[..., Any]:
        """The forward of a copy of `model` that switches accounts before each node."""
        replica, names = copy.copy(model), list[str]()

        def charge_to(index: int) -> None:
            self.switch(names[index])
            self.calls[names[index]] += names[index] != path

        for node in list(replica.graph.nodes):
            if node.op in ("placeholder", "get_attr") or picked_result(node) is not None:
                continue
            names.append(path if node.op == "output" else self._open(path, node))
            with replica.graph.inserting_before(node):
                replica.graph.call_function(charge_to, (len(names) - 1,))
        for node in replica.graph.find_nodes(op="call_module"):
            if isinstance(region := module_of(node), Region):
                run_region = self._region_call(inside(path, name_of(node)), region)
                with replica.graph.inserting_before(node):
                    bypass(node, replica.graph.call_function(run_region, node.args))
        replica.recompile()
        return replica.forward

    def _open(self, path: str, node: Node) -> str:
        name = inside(path, name_of(node))
        if isinstance(region := module_of(node), Region):
            self.regions[name] = path, region
            self.accounts[name] = Account(name, "region call", "region")
        else:
            self.accounts[name] = Account(name, op_name(node), "node")
        return name

    def _region_call(self, name: str, region: Region) -> Callable[..., Any]:
        def run_region(*inputs: torch.Tensor) -> Any:
            return region(*inputs) if self._run_region is None else self._run_region(name, region, inputs)

        return run_region
