"""Writing a model's graph to a file, on request or after every pass."""

import collections
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.fx import GraphModule

from fxquant.capture import capture
from fxquant.capture.batches import as_arguments
from fxquant.core.errors import ConfigError, FxQuantError, warn
from fxquant.debug import formats
from fxquant.debug.outline import Entry, outline
from fxquant.debug.parts import checked_module, graphs_in, is_kept
from fxquant.debug.report import graph_page, write_text
from fxquant.graph.edits import safe_name
from fxquant.graph.watch import watch
from fxquant.io.files import PathLike, as_path

if TYPE_CHECKING:
    import networkx

_WRITERS: dict[str, Callable[[Sequence[Entry]], str]] = {
    ".txt": formats.to_text,
    ".dot": formats.to_dot,
    ".svg": formats.to_svg,
    ".json": formats.to_json_graph,
    ".graphml": formats.to_graphml,
}
SUFFIXES = (*_WRITERS, ".html")

_dumps_in: collections.Counter[str] = collections.Counter()


def dump_graph(
    model: nn.Module, path: PathLike | None = None, example_inputs: Any = None
) -> "networkx.DiGraph[str]":
    """Write the graph of a float, prepared, reference or converted model, and return it as networkx's.

    The suffix picks the format: .txt, .dot, .svg, .json, .graphml or .html. A float model is captured
    first, and shows shapes only with `example_inputs`.
    """
    suffix = None if path is None else format_of(path)
    model = as_graph(checked_module(model, "dump_graph"), example_inputs)
    entries = outline(model)
    if path is not None and suffix is not None:
        write_text(path, render(model, entries, suffix))
    return formats.to_networkx(entries)


def format_of(path: PathLike) -> str:
    suffix = as_path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ConfigError(f"The format of {path} is not known. End its name in one of {', '.join(SUFFIXES)}.")
    return suffix


def as_graph(model: nn.Module, example_inputs: Any) -> nn.Module:
    if graphs_in(model) or is_kept(model) or (isinstance(model, GraphModule) and example_inputs is None):
        return model
    args, kwargs = (None, None) if example_inputs is None else as_arguments(example_inputs)
    return capture(model, args, kwargs).model


def render(model: nn.Module, entries: Sequence[Entry], suffix: str) -> str:
    return graph_page(model, entries) if suffix == ".html" else _WRITERS[suffix](entries)


def _dump_after_pass(name: str, model: GraphModule) -> None:
    folder = os.environ.get("FXQUANT_DUMP")
    if not folder:
        return
    _dumps_in[folder] += 1
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder, f"{_dumps_in[folder]:03}_{safe_name(name)}.txt")
        write_text(path, formats.to_text(outline(model)))
    except (FxQuantError, OSError) as error:  # a lost dump is no reason to lose a calibration
        warn(f"FXQUANT_DUMP={folder}: nothing was written. {error}")


watch(_dump_after_pass)
