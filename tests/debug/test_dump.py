import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import networkx
import pytest
import torch

import fxquant
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def by_name(graph):
    return {data["name"]: data for _, data in graph.nodes(data=True)}


def at_stage(stage, model, x, **options):
    if stage == "float":
        return model
    if stage == "training":
        return fxquant.prepare_qat_fx(model.train(), None, (x,), **options)
    model = prepared_on(model, (x,), **options)
    model = model if stage == "prepared" else fxquant.convert_to_reference_fx(model)
    return fxquant.lower_fx(model) if stage == "lowered" else model


@pytest.mark.parametrize(
    ("stage", "frontend"),
    [
        *((stage, "symbolic") for stage in ("float", "prepared", "training", "reference", "lowered")),
        *((stage, "export") for stage in ("prepared", "lowered")),
    ],
)
def test_every_stage_gives_a_connected_graph_in_every_format(stage, frontend, tmp_path):
    x = image(3)
    model = at_stage(stage, TinyUNet(), x, frontend=frontend)
    for suffix in ("txt", "DOT", "json", "graphml", "html"):
        graph = fxquant.dump_graph(model, tmp_path / f"graph.{suffix}", (x,))
        assert "middle.1" in (tmp_path / f"graph.{suffix}").read_text("utf-8")
    ids = {data["name"]: node for node, data in graph.nodes(data=True)}
    assert networkx.is_directed_acyclic_graph(graph)
    assert {ids[name] for name in ("x", "down.0", "middle.1", "up")} <= networkx.ancestors(graph, ids["head"])
    assert by_name(graph)["up"]["shape"] == [2, 8, 8, 8]
    assert by_name(graph)["up"]["op"] == ("training layer" if stage == "training" else "conv_transpose")
    from_json = networkx.node_link_graph(json.loads((tmp_path / "graph.json").read_text()), edges="edges")
    for read_back in (from_json, networkx.read_graphml(tmp_path / "graph.graphml")):
        assert set(read_back.edges) == set(graph.edges)


def test_a_prepared_graph_shows_pads_observers_and_groups():
    x = image(3)
    nodes = by_name(fxquant.dump_graph(prepared_on(TinyUNet(), (x,))))
    assert "(0, 1, 0, 1)" in nodes["middle.1:pad"]["settings"]
    assert nodes["middle.1"]["fused"] == ["middle.2"]
    observer = nodes["down.0:pad:out"]
    assert (observer["kind"], observer["op"]) == ("observer", "HistogramObserver")
    assert observer["scale"] == pytest.approx(float(x.max() - x.min()) / 255, rel=0.2)


def test_a_loaded_model_shows_its_regions_layers_kernels_and_reasons(tmp_path):
    model = net(lambda self, x: self.c(self.b(self.a(x).relu()).cumsum(1)), a=conv(), b=conv(), c=conv())
    mapping = fxquant.get_default_qconfig_mapping(mode="static").set_module_name("c", None)
    quantized = converted_on(model, (image(),), mapping)
    fxquant.save(quantized, tmp_path / "model.fxq")
    nodes = by_name(fxquant.dump_graph(fxquant.load(tmp_path / "model.fxq")))
    assert nodes == by_name(fxquant.dump_graph(quantized))
    assert [nodes["a"][key] for key in ("dtype", "zero_point", "region")] == ["uint8", 0, "region_0"]
    assert nodes["a"]["kernel"].startswith("native")
    assert (nodes["b"]["dtype"], nodes["b"]["scale"]) == ("float32", None)
    assert nodes["cumsum#0"]["notes"] == ["there is no kernel for it"]
    assert nodes["c"]["notes"] == ["its config is None"]


def test_a_float_model_needs_no_example_and_torchs_own_graphs_work():
    for model in (TinyResNet(), torch.fx.symbolic_trace(TinyResNet())):
        assert by_name(fxquant.dump_graph(model))["fc"]["op"] == "linear"


@pytest.mark.parametrize("stage", ["prepared", "lowered"])
@pytest.mark.parametrize("suffix", ["txt", "json", "graphml", pytest.param("svg", marks=needs_graphviz)])
def test_names_stay_text(oddly_named, stage, suffix, tmp_path):
    (model, names), path = oddly_named, tmp_path / f"graph.{suffix}"
    count = len(fxquant.dump_graph(at_stage(stage, model, image()), path))
    escaped = {name.replace("\n", "\\n").replace("\a", "\\x07") for name in names}
    if suffix == "txt":
        lines = path.read_text("utf-8").splitlines()
        assert len(lines) == count + 2
        assert escaped <= {line.split("  ")[0] for line in lines}
    elif suffix == "json":
        assert set(names) <= {node["name"] for node in json.loads(path.read_text())["nodes"]}
    elif suffix == "graphml":
        assert {name.replace("\a", "\\x07") for name in names} <= set(by_name(networkx.read_graphml(path)))
    else:
        assert escaped <= {text.text for text in ElementTree.parse(path).iterfind(".//{*}text")}


def test_without_graphviz_svg_says_how_to_get_it_and_the_rest_works(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "graph.svg").write_text("earlier")
    with pytest.raises(fxquant.FxQuantError, match="apt install graphviz"):
        fxquant.dump_graph(TinyResNet(), tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").read_text() == "earlier"
    for suffix in ("dot", "html"):
        fxquant.dump_graph(TinyResNet(), tmp_path / f"graph.{suffix}")
    assert len(list(tmp_path.iterdir())) == 3


def test_an_unknown_format_lists_the_known_ones(tmp_path):
    with pytest.raises(fxquant.FxQuantError, match=r"\.graphml"):
        fxquant.dump_graph(TinyResNet(), tmp_path / "graph.png")


def test_every_pass_writes_a_numbered_dump_that_is_the_same_in_every_run(tmp_path, monkeypatch, request):
    script = (
        "import torch, fxquant; from tests.support.nets import TinyResNet, image; torch.manual_seed(0); "
        "fxquant.quantize(TinyResNet(), [image(3)], progress=False)"
    )
    environment = os.environ | {"FXQUANT_DUMP": str(tmp_path / "there" / "new"), "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=request.config.rootpath, check=True)
    monkeypatch.setenv("FXQUANT_DUMP", str(tmp_path / "here"))
    exec(script)
    here, there = (
        {path.name: path.read_text() for path in sorted((tmp_path / folder).iterdir())}
        for folder in ("here", "there/new")
    )
    assert here == there
    assert [name[:3] for name in here] == [f"{number + 1:03}" for number in range(len(here))]
    passes = [name[4:-4] for name in here]
    assert (passes[0], passes[-1]) == ("capture", "lower")
    assert {"same_padding", "fold_batch_norm", "insert_observers", "to_reference"} < set(passes)


def test_a_dump_folder_that_cannot_be_made_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FXQUANT_DUMP", str(tmp_path / "file"))
    with pytest.warns(fxquant.FxQuantWarning, match="FXQUANT_DUMP"):
        fxquant.fuse_fx(TinyResNet())
