"""Files of models that keep their class: the tensors and the fused graphs, for a new instance of the float class."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.capture.copies import settle_weights, sibling
from fxquant.core.errors import ConfigError, listed
from fxquant.core.torch_private.modules import buffer_table, is_persistent
from fxquant.core.typed_json import Unfit, at, expect, require, typed
from fxquant.eager import state
from fxquant.eager.graphs.fused import Fused
from fxquant.eager.graphs.gate import gate_of
from fxquant.eager.graphs.templates import Likeness
from fxquant.eager.layers.int8 import DESCRIPTION, Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.marked import Quantizer, quantizers_in
from fxquant.eager.settings import Settings, settings_of
from fxquant.graph.model import Model
from fxquant.io.saved.values import TensorReader, TensorWriter, read_literal, write_literal
from fxquant.nn.rounding import uncalibrated_error

STAGE = "kept"


def write_kept(
    model: nn.Module, tensors: TensorWriter, write_graph: Callable[[Model, TensorWriter], dict[str, Any]]
) -> dict[str, Any]:
    layers, graphs = {}, []
    for path, module in model.named_modules():
        require(type(module).get_extra_state is nn.Module.get_extra_state, f"{path or 'it'} has extra state")
        if isinstance(module, Quantizer):
            if not isinstance(module, Int8Layer):
                raise ConfigError(
                    "save needs a converted model. For a prepared one, use save_observer_state."
                )
            if module.description.mode == "static" and module.description.input is None:
                raise uncalibrated_error(module.name)
            for key, tensor in module.state_dict(prefix=f"{path}.", keep_vars=True).items():
                layers[key] = tensors.key_for(tensor, key)
    floats = {key: tensors.write(tensor, key) for key, tensor in _float_tensors(model)}
    gates = {path: gate for path, module in model.named_modules() if (gate := gate_of(module))}
    for path, gate in gates.items():
        for fused in gate.graphs:
            with contextlib.suppress(Unfit):  # the loaded model captures that one again
                write_graph(fused.graph, TensorWriter())
                about = {"likeness": dataclasses.asdict(fused.likeness), "weights": fused.weights}
                graph = write_graph(fused.graph, tensors)
                graphs.append({"path": path, **about, "dtypes": write_literal(fused.dtypes), "graph": graph})
    known = settings_of(model) or Settings("converted")
    settings = {
        "portable": known.backend == "portable",
        "fuses": known.graphs,
        "reasons": dict(known.float_reasons),
    }
    return {
        "stage": STAGE,
        "class": type(model).__qualname__,
        "layers": layers,
        "floats": floats,
        "graphs": graphs,
        "refusals": {path: gate.refusals for path, gate in gates.items() if gate.refusals},
        **settings,
    }


def _float_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Buffers that a `state_dict` leaves out are among them, since a model on the meta device lacks those too."""
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, Quantizer):
            own = (*module.named_parameters(path, False, False), *module.named_buffers(path, False, False))
            yield from ((key, tensor) for key, tensor in own if not isinstance(tensor, Int8Weight))


def read_kept(
    document: dict[str, Any],
    tensors: TensorReader,
    into: nn.Module,
    backend: str | None,
    read_graph: Callable[[dict[str, Any], TensorReader, str | None], Model],
) -> None:
    """Everything is read and checked before `into` changes."""
    if quantizers_in(into):
        raise ConfigError("into= is prepared or converted already. Pass a new instance of the float model.")
    with at("its top level"):
        backend = backend or ("portable" if expect(bool, document["portable"]) else "auto")
        reasons = typed(Mapping[str, str], document["reasons"])
        refusals = typed(Mapping[str, Mapping[str, str]], document["refusals"])
        settings = Settings("converted", False, backend, expect(bool, document["fuses"]), reasons)
        layers = {key: tensors.constant(name) for key, name in expect(dict, document["layers"]).items()}
        floats = {key: tensors.read(data) for key, data in expect(dict, document["floats"]).items()}
        graphs = [
            (
                expect(str, data["path"]),
                Fused(
                    read_graph(expect(dict, data["graph"]), tensors, backend),
                    typed(Likeness, data["likeness"]),
                    expect(int, data["weights"]),
                    tuple(dtype and expect(torch.dtype, dtype) for dtype in read_literal(data["dtypes"])),
                ),
            )
            for data in expect(list, document["graphs"])
        ]
    settle_weights(trial := sibling(into))
    state.apply(state.changes_for(trial, layers, "", backend, tensors.pool))
    _check_fit(trial, layers, floats, str(document.get("class"))[:80])

    settle_weights(into)
    state.apply(state.changes_for(into, layers, "", backend, tensors.pool))
    for key, tensor in floats.items():
        path, _, name = key.rpartition(".")
        old = getattr(module := into.get_submodule(path), name)
        if isinstance(old, nn.Parameter) and old.is_cpu:
            old.requires_grad_(False).data = tensor.data  # the model may hold it in other places too
        else:
            is_buffer = name in buffer_table(module)
            setattr(module, name, tensor.data if is_buffer else nn.Parameter(tensor.data, False))
    state.finish(into, settings)
    for path, module in into.named_modules():
        if gate := gate_of(module):
            gate.stored = [fused for place, fused in graphs if place == path]
            gate.stored_refusals = dict(refusals.get(path, {}))


def _check_fit(
    model: nn.Module, layers: Mapping[str, Any], floats: Mapping[str, torch.Tensor], saved: str
) -> None:
    """`model` has had the file's layers installed."""
    own, modules = dict(_float_tensors(model)), dict(model.named_modules(remove_duplicate=False))

    def is_cache(key: str) -> bool:
        """A buffer outside the `state_dict` may have any shape, or be None until the first call."""
        path, _, name = key.rpartition(".")
        return (
            path in modules and name in buffer_table(modules[path]) and not is_persistent(modules[path], name)
        )

    int8 = [key.removesuffix(f".{DESCRIPTION}") for key in layers if key.endswith(DESCRIPTION)]
    problems = {
        "the file lacks": [key for key in own if key not in floats and not is_cache(key)],
        "the model has no": [key for key in floats if key not in own and not is_cache(key)]
        + [key for key in int8 if key not in modules],
        "there is another shape for": [
            key
            for key in own.keys() & floats.keys()
            if own[key].shape != floats[key].shape and not is_cache(key)
        ],
    }
    for cause, keys in problems.items():
        if keys:
            raise ConfigError(
                f"The file is of a {saved}, and does not fit into this {type(model).__name__}: {cause} "
                f"{listed(sorted(keys), 5)}. Nothing was changed. Build the model just as the float one was built."
            )
