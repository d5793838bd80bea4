"""`save` and `load`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxquant.backends.executor import check_backend
from fxquant.capture.batches import CALL_FORM, CallForm
from fxquant.core.errors import ConfigError
from fxquant.core.torch_private.graphs import has_forward_hooks
from fxquant.core.typed_json import Unfit, at, expect, expect_all, require, typed
from fxquant.eager.layers.marked import quantizers_in
from fxquant.eager.settings import settings_of
from fxquant.graph.edits import attribute, safe_name
from fxquant.graph.facts import name_of
from fxquant.graph.frozen import NodeRecord
from fxquant.graph.meta import FRONTEND, PRESERVED, STAGE
from fxquant.graph.model import Model
from fxquant.io import container
from fxquant.io.files import FileError, FileLike, file_name
from fxquant.io.saved import kept
from fxquant.io.saved.attributes import read_attribute, write_attribute
from fxquant.io.saved.nodes import read_graph, write_node
from fxquant.io.saved.values import TensorReader, TensorWriter
from fxquant.nn.region import Region
from fxquant.nn.rounding import StaticRounding, uncalibrated_error

VERSION = 1
MAX_PATH_PARTS = 64

_STAGES = {"lowered": "converted", "reference": "reference"}


def save(model: nn.Module, path: FileLike) -> None:
    """Write a converted or reference model to one file with no code in it, which `load` opens.

    In both calls, `path` may also be a binary file object.
    """
    is_kept = (
        isinstance(model, nn.Module)
        and not isinstance(model, Model)
        and bool(quantizers_in(model) or settings_of(model))
    )
    if not is_kept and (not isinstance(model, Model) or model.stage not in _STAGES):
        got = f"a {model.stage} model" if isinstance(model, Model) else f"a {type(model).__name__}"
        raise ConfigError(
            f"save needs a model from quantize, convert, convert_fx or convert_to_reference_fx, but got {got}. "
            "To keep a prepared model's statistics, use save_observer_state."
        )
    tensors = TensorWriter(joins_aliases=is_kept)
    try:
        if isinstance(model, Model):
            _check_ready(model)
            document = _write_model(model, tensors)
        else:
            document = kept.write_kept(model, tensors, _write_model)
    except Unfit as error:
        raise ConfigError(
            f"The model cannot be saved, as a file holds no code: {error}. Write that part with torch's own "
            "ops and modules, or use torch.save, which needs the source code to load."
        ) from error.__cause__
    container.write(path, "model", VERSION, tensors.stored, document)


def load(path: FileLike, *, backend: str | None = None, into: nn.Module | None = None) -> Any:
    """The model that `save` wrote, on the CPU. Nothing in the file is run or imported.

    `backend` is "auto", "native" or "portable". By default it is "portable" if the saved model's was.
    A model that kept its class is loaded `into` a new instance of the float class, which may be on the meta device.
    """
    if backend is not None:
        check_backend(backend)
    # Tensors made in inference mode could not be updated outside it.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        contents = container.read(path, "model", VERSION)
        document, tensors = contents.document, TensorReader(contents.tensors)
        if (is_kept := document.get("stage") == kept.STAGE) != isinstance(into, nn.Module) or (
            into is not None and not is_kept
        ):
            name = str(document.get("class"))[:80]
            raise ConfigError(
                f"{file_name(path)} holds the tensors of a {name}, and no code. Pass a new instance of the "
                "float class as into=."
                if is_kept
                else f"{file_name(path)} holds a whole graph. Leave out into=."
            )
        try:
            if into is None:
                model = _read_model(document, tensors, backend)
                require(not tensors.unread, f"nothing uses the tensor {min(tensors.unread, default='')!r}")
                return model
            kept.read_kept(document, tensors, into, backend, _read_model)
            return into
        except Unfit as error:
            raise FileError(
                f"{file_name(path)} cannot be loaded: {str(error)[:400]}. If a newer fxquant saved it, upgrade; "
                "if not, it is damaged, so save it again."
            ) from error.__cause__


def _check_ready(model: Model) -> None:
    for path, module in model.named_modules():
        if isinstance(module, Region) and module.missing_range is not None:
            raise uncalibrated_error(module.missing_range)
        if isinstance(module, StaticRounding) and not module.has_range:
            raise uncalibrated_error(module.name)
        if module.training:
            raise ConfigError(f"{path or 'The model'} is in train mode, which files lack. Call model.eval().")


def _write_model(model: Model, tensors: TensorWriter) -> dict[str, Any]:
    require(not has_forward_hooks(model), "the model has a forward hook")
    nodes, attributes = [], {}
    values = {name: getattr(model, name) for name in PRESERVED.get(model) or ()}
    for name, value in values.items():
        with at(f"attribute {name!r}"):
            attributes[name] = write_attribute(value, name, tensors)
    for node in model.graph.nodes:
        with at(f"node {name_of(node)!r}"):
            nodes.append(write_node(NodeRecord.of(node)))
            if node.op in ("call_module", "get_attr") and (path := str(node.target)) not in values:
                values[path] = attribute(model, path)
                attributes[path] = write_attribute(values[path], path, tensors)
    # The reader's own checks, so that what is written can be read.
    _check_paths(values)
    read_graph(nodes, values)
    document = {"stage": _STAGES[model.stage], "nodes": nodes, "attributes": attributes}
    return document | _write_meta(model)


def _read_model(document: dict[str, Any], tensors: TensorReader, backend: str | None) -> Model:
    with at("its top level"):
        meta, items = _read_meta(document), expect(list, document["nodes"])
        _check_paths(expect(dict, document["attributes"]))
        require(document["attributes"].keys() >= set(meta[PRESERVED.key]), "a preserved attribute is missing")
    attributes = {}
    for path, data in document["attributes"].items():
        with at(f"attribute {path!r}"):
            attributes[path] = read_attribute(data, tensors, backend)
    graph = read_graph(items, attributes)
    with at("its graph"):
        return Model.build(graph, attributes, meta, training=False).eval()


def _check_paths(paths: Iterable[str]) -> None:
    parents: set[str] = set()
    for path in paths:
        parts = path.split(".")
        is_plain = len(parts) <= MAX_PATH_PARTS and all(part == safe_name(part) for part in parts)
        require(is_plain and not hasattr(Model, parts[0]), f"{path!r} cannot be used as a path")
        parents.update(".".join(parts[:end]) for end in range(1, len(parts)))
    require(parents.isdisjoint(paths), "one attribute lies inside another")


def _write_meta(model: Model) -> dict[str, Any]:
    data: dict[str, Any] = {"preserved": list(PRESERVED.get(model) or ())}
    if form := CALL_FORM.get(model):
        data["example"] = {"positional": form.positional, "keywords": form.keywords, "first": form.first_kind}
    if frontend := FRONTEND.get(model):
        data["frontend"] = frontend
    return data


def _read_meta(document: dict[str, Any]) -> dict[str, Any]:
    stage = {written: stage for stage, written in _STAGES.items()}[document["stage"]]
    meta: dict[str, Any] = {STAGE.key: stage, PRESERVED.key: expect_all(str, document["preserved"])}
    if (form := document.get("example")) is not None:
        fields = expect(int, form["positional"]), expect_all(str, form["keywords"])
        meta[CALL_FORM.key] = CallForm(*fields, typed(str | None, form["first"]))
    if "frontend" in document:
        meta[FRONTEND.key] = expect(str, document["frontend"])
    return meta
