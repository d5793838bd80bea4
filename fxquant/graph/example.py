"""Runs a graph on the example inputs, to learn what each node gives and does."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Interpreter, Node

from fxquant.core.torch_private.dispatch import write_count
from fxquant.graph.edits import module_of
from fxquant.graph.facts import TensorInfo, record
from fxquant.graph.macs import MacCounter


@dataclass(frozen=True)
class Behaviour:
    """What a node did."""

    views: tuple[Node, ...]
    """Inputs whose memory the result shares."""
    writes: tuple[Node, ...]
    """Inputs that were changed in place."""
    impure: bool
    """It drew random numbers, or returned nothing and so is there for another purpose."""
    is_idle: bool = False
    """It read only the model's own tensors, and any write left them as they were."""
    order: tuple[int, ...] | None = None
    """The result's axes from outermost to innermost in memory, where no memory format describes that."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [x for part in parts for x in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Tensors made in inference mode don't count their writes, and cannot be updated outside it.

    Under autocast the example would make every layer look like one of half precision.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextlib.contextmanager
def trial_run(model: nn.Module) -> Iterator[None]:
    """Run `model` without gradients, and leave its buffers and the random generator as they were."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for buffer, saved in before:
                if buffer.layout == torch.strided and not torch.equal(buffer, saved):
                    buffer.data = saved


def _memory(value: Any) -> set[int]:
    dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
    return {id(tensor.untyped_storage()) for tensor in dense}


def _is_kept(now: torch.Tensor, before: torch.Tensor) -> bool:
    """A constraint such as `renorm` goes on moving the last bit."""
    return now.shape == before.shape and now.layout == torch.strided and now.allclose(before, 3e-7, 0)


def _unusual_order(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    return None if value.is_contiguous() or TensorInfo.of(value).channels_last else value.dim_order()


class _Runner(Interpreter):
    def __init__(self, model: GraphModule, arguments: Mapping[str, Any]) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self.arguments = arguments

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.arguments[target.lstrip("*")]


class _Recorder(_Runner):
    def __init__(self, model: GraphModule, arguments: Mapping[str, Any]) -> None:
        super().__init__(model, arguments)
        self.behaviours: dict[Node, Behaviour] = {}
        self.from_inputs: set[Node] = set()
        self.counter = MacCounter()

    def run_node(self, n: Node) -> Any:
        inputs = {source: self.env[source] for source in n.all_input_nodes}
        counts = {source: list(map(write_count, tensors_in(value))) for source, value in inputs.items()}
        if n.op == "placeholder" or not self.from_inputs.isdisjoint(inputs):
            self.from_inputs.add(n)
        before = [] if n in self.from_inputs else [(x, x.clone()) for x in tensors_in(list(inputs.values()))]
        generator = torch.get_rng_state()
        with self.counter.counting(module_of(n)):
            result = super().run_node(n)
        memory, is_random = _memory(result), not torch.equal(generator, torch.get_rng_state())
        if is_random:
            self.from_inputs.add(n)
        now = {source: list(map(write_count, tensors_in(value))) for source, value in inputs.items()}
        writes = tuple(source for source in inputs if now[source] != counts[source])
        self.behaviours[n] = Behaviour(
            views=tuple(source for source, value in inputs.items() if memory & _memory(value)),
            writes=writes,
            impure=result is None or is_random,
            is_idle=bool(writes) and n not in self.from_inputs and all(itertools.starmap(_is_kept, before)),
            order=_unusual_order(result),
        )
        info = TensorInfo.of(result) if isinstance(result, torch.Tensor) else None
        record(n, tensor=info, macs=self.counter.macs, other_macs=self.counter.other_macs)
        return result


def plain_run(model: GraphModule, arguments: Mapping[str, Any]) -> Any:
    """The output, given a value for each of the graph's parameters."""
    return _Runner(model, arguments).run()


def record_run(model: GraphModule, arguments: Mapping[str, Any]) -> tuple[Any, dict[Node, Behaviour]]:
    """Record each node's tensor; return the output and what each node did. `arguments` may be written to."""
    recorder = _Recorder(model, arguments)
    return recorder.run(), recorder.behaviours


def run_example(model: GraphModule, arguments: Mapping[str, Any]) -> tuple[Any, dict[Node, Behaviour]]:
    """`record_run`, leaving the model's state as it was."""
    with trial_run(model):
        return record_run(model, arguments)
