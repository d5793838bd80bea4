"""An outline as a text table, DOT, SVG, JSON, GraphML or a networkx graph."""

import io
import itertools
import shutil
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fxquant.core.errors import FxQuantError
from fxquant.debug.outline import Entry
from fxquant.debug.tables import Column, plain, printable, text_table, to_json

if TYPE_CHECKING:
    import networkx

JSON_VERSION = 1
_TITLES = "name op inputs result scale zero mode kernel region fused settings notes"
_FILLS = {"observer": "#fdf0c8", "rounding": "#fdf0c8", "int8": "#d5ecdc", "float": "#dde6f5"}
_OTHER_FILL = "#f1f1f1"
_LABEL_WIDTH = 70


def to_text(entries: Sequence[Entry]) -> str:
    names = {entry.id: entry.name for entry in entries}
    cells = [
        (
            e.name,
            e.op,
            ", ".join(names[source] for source in e.inputs),
            _result(e),
            "" if e.scale is None else f"{e.scale:.4g}",
            "" if e.zero_point is None else str(e.zero_point),
            e.mode,
            e.kernel,
            e.region,
            ", ".join(e.fused) if e.fused_into is None else f"into {names[e.fused_into]}",
            e.settings,
            "; ".join(e.notes),
        )
        for e in entries
    ]
    columns = [Column(title, title in ("scale", "zero")) for title in _TITLES.split()]
    return text_table(columns, cells) + "\n"


def _result(entry: Entry) -> str:
    return (entry.dtype or "") + ("" if entry.shape is None else str(list(entry.shape)))


def to_json_graph(entries: Sequence[Entry]) -> str:
    """networkx's node-link form."""
    edges = [{"source": source, "target": entry.id} for entry in entries for source in entry.inputs]
    graph = {"directed": True, "multigraph": False, "graph": {"version": JSON_VERSION}}
    return to_json(graph | {"nodes": entries, "edges": edges}, indent=1) + "\n"


def to_networkx(entries: Sequence[Entry]) -> "networkx.DiGraph[str]":
    import networkx

    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from((entry.id, plain(entry)) for entry in entries)
    graph.add_edges_from((source, entry.id) for entry in entries for source in entry.inputs)
    return graph


def to_graphml(entries: Sequence[Entry]) -> str:
    import networkx

    # GraphML has only scalars, and XML cannot hold most control characters.
    graph = networkx.relabel_nodes(to_networkx(entries), printable)
    for _, attributes in graph.nodes(data=True):
        for key, value in list(attributes.items()):
            if value is None or key in ("id", "inputs"):
                del attributes[key]
            elif isinstance(value, list | str):
                text = value if isinstance(value, str) else ", ".join(map(str, value))
                attributes[key] = "\n".join(map(printable, text.split("\n")))
    written = io.BytesIO()
    networkx.write_graphml_xml(graph, written, named_key_ids=True)
    return written.getvalue().decode()


def to_dot(entries: Sequence[Entry]) -> str:
    numbers = {entry.id: number for number, entry in enumerate(entries)}
    lines = [
        "digraph model {",
        "  graph [fontname=Helvetica, fontsize=10, ranksep=0.3, labeljust=l, style=rounded, color=gray60]",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10, color=gray50]',
        "  edge [color=gray40, arrowsize=0.6]",
    ]
    for index, (region, members) in enumerate(itertools.groupby(entries, lambda entry: entry.region)):
        nodes = [f'  n{numbers[e.id]} [label={_quoted(_label(e))}, fillcolor="{_fill(e)}"]' for e in members]
        cluster = [f"  subgraph cluster_{index} {{", f"  label={_quoted([region])}", *nodes, "  }"]
        lines += cluster if region else nodes
    for entry in entries:
        for source in entry.inputs:
            hosts = source, entries[numbers[source]].fused_into
            is_fused = entry.fused_into is not None and entry.fused_into in hosts
            lines.append(f"  n{numbers[source]} -> n{numbers[entry.id]}" + " [penwidth=3]" * is_fused)
    return "\n".join([*lines, "}", ""])


def _label(entry: Entry) -> list[str]:
    grid = "" if entry.scale is None else f"  scale {entry.scale:.4g}, zero {entry.zero_point}"
    details = [
        "  ".join(filter(None, (entry.op, entry.mode, entry.kernel))),
        _result(entry) + grid,
        f"+ {', '.join(entry.fused)}" if entry.fused else "",
        entry.settings,
    ]
    short = [
        line if len(line) <= _LABEL_WIDTH else f"{line[: _LABEL_WIDTH - 3]}..." for line in details if line
    ]
    return [entry.name, *short, *entry.notes]


def _fill(entry: Entry) -> str:
    if entry.kind == "op":
        # A prepared graph has yet to decide, and an op that it will fuse follows its layer.
        is_open = entry.mode in ("auto", "fused")
        return _OTHER_FILL if is_open else _FILLS["float" if entry.mode == "float" else "int8"]
    return _FILLS.get(entry.kind, _OTHER_FILL)


def _quoted(lines: Sequence[str]) -> str:
    # Graphviz reads backslash escapes and HTML entities in a label.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def to_svg(entries: Sequence[Entry]) -> str:
    program = shutil.which("dot")
    if program is None:
        raise FxQuantError(
            "An .svg is drawn by Graphviz, and its `dot` is not on PATH. Install it (apt install graphviz, "
            "brew install graphviz or winget install graphviz), or dump to .html, which needs nothing."
        )
    # Without these limits, placing the long edges of a large graph takes minutes.
    effort = ["-Gnslimit=2", "-Gnslimit1=2", "-Gmclimit=0.2"] if len(entries) > 300 else []
    drawn = subprocess.run([program, "-Tsvg", *effort], input=to_dot(entries).encode(), capture_output=True)
    if drawn.returncode != 0:
        cause = drawn.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise FxQuantError(f"Graphviz could not draw the graph ({cause}). Dump to .html instead.")
    return drawn.stdout.decode()
