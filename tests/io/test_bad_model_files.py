"""`load` refuses what is wrong with a clear error, and runs nothing that a file names."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fxquant
from fxquant import FxQuantError
from fxquant.io import container
from fxquant.io.saved import allowed, functions
from tests.io.samples import FIXTURES

SAMPLE = FIXTURES / "model_v1.fxq"
CODE = "x = print('ran')"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.fxq"


def write_edited(path, edit):
    contents = container.read(SAMPLE, "model", 1)
    edit(contents.document, contents.tensors)
    container.write(path, "model", 1, contents.tensors, contents.document)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "folder"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-4] + b"abcd"), "checksum"),
        (lambda path: path.write_text("plain text, and long enough"), "not an fxquant file"),
        (lambda path: torch.save({}, path), "torch.load"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "did not write"),
        (lambda path: container.write(path, "model", 2, {}, {}), "version 2.*Upgrade"),
        (lambda path: container.write(path, "observer_state", 1, {}, {}), "load_observer_state"),
        (lambda path: container.write(path, "model", 1, {}, {}), "missing"),
    ],
)
def test_a_file_of_the_wrong_sort(write, message, path):
    write(path)
    with pytest.raises(FxQuantError, match=f"bad.fxq.*{message}"):
        fxquant.load(path)


def step(document, name):
    regions = (item for item in document["attributes"].values() if "program" in item)
    return next(step for region in regions for step in region["program"]["steps"] if step["name"] == name)


def weight_key(document, tensors):
    return document["attributes"]["region_0"]["constants"][step(document, "stem")["weight"]["values"]]


def adding(**node):
    node = {"name": "added", "kind": "function", "args": [{"node": "x"}]} | node
    return lambda document, _: document["nodes"].insert(-1, node)


def renaming(old, new):
    return lambda document, _: document["attributes"].update({new: document["attributes"].pop(old)})


EDITS = {
    "short weight": (lambda d, t: t.update({weight_key(d, t): t[weight_key(d, t)][1:]}), "stem.*shape"),
    "lost weight": (lambda d, t: t.pop(weight_key(d, t)), "region_0.*missing"),
    "unused tensor": (lambda d, t: t.update(extra=torch.ones(1)), "nothing uses"),
    "zero stride": (lambda d, t: step(d, "stem").update(stride=[0, 1]), "stem.*stride"),
    "unknown step": (lambda d, t: step(d, "stem").update(type="os.system"), "no step"),
    "huge module": (
        lambda d, t: d["attributes"]["recurrent"]["arguments"].update(hidden_size=2**25),
        "recurrent.*fit",
    ),
    "many layers": (
        lambda d, t: d["attributes"]["recurrent"]["arguments"].update(num_layers=10**9),
        "layers",
    ),
    "real device": (
        lambda d, t: d["attributes"]["recurrent"]["arguments"].update(device="cpu"),
        "does not take",
    ),
    "other class": (
        lambda d, t: d["attributes"]["recurrent"].update(module="torch.nn.DataParallel"),
        "allow-list",
    ),
    "no output": (lambda d, t: d["nodes"].pop(), "one output"),
    "cycle": (adding(target="torch.relu", args=[{"node": "added"}]), "before that is computed"),
    "builtin": (adding(target="builtins.eval", args=[CODE]), "allow-list"),
    "torch.load": (adding(target="torch.load"), "allow-list"),
    "file op": (adding(target="aten.from_file.default"), "allow-list"),
    "overload": (adding(target="aten.add.__class__"), "allow-list"),
    "raw program": (adding(target="fxquant.run"), "allow-list"),
    "storage method": (adding(kind="method", target="set_"), "allow-list"),
    "dunder": (adding(target="builtins.getattr", args=[{"node": "x"}, "__class__"]), "attribute"),
    "computed attribute": (
        adding(target="builtins.getattr", args=[{"node": "x"}, {"node": "x"}]),
        "attribute",
    ),
    "in-place name": (adding(target="fxquant.in_place", args=[{"node": "x"}, "mport", 1]), "in-place"),
    "module as value": (adding(kind="attribute", target="recurrent", args=[]), "misuses"),
    "undeclared attribute": (adding(kind="attribute", target="__class__", args=[]), "no attribute"),
    "output as operand": (adding(target="builtins.len", args=[{"node": "assemble_output"}]), "operand"),
    "code as name": (adding(name=CODE, target="torch.relu"), "as a name"),
    "code as keyword": (adding(target="torch.relu", kwargs={CODE: 1}), "as a name"),
    "code as parameter": (lambda d, t: d["nodes"][0].update(target=CODE), "as a name"),
    "self as parameter": (lambda d, t: d["nodes"][0].update(target="self"), "as a name"),
    "code as path": (renaming("recurrent", f'a"); {CODE} #'), "as a path"),
    "method as path": (renaming("recurrent", "forward"), "as a path"),
    "path in a module": (renaming("offset", "recurrent.weight"), "inside another"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_inconsistent_file(name, path, capsys):
    edit, message = EDITS[name]
    write_edited(path, edit)
    with pytest.raises(FxQuantError, match=f"bad.fxq.*{message}"):
        fxquant.load(path)
    assert not capsys.readouterr().out


class Watchful:
    calls = 0

    def __setattr__(self, name, value):
        Watchful.calls += 1

    def __init__(self, *args, **kwargs):
        Watchful.calls += 1


@pytest.mark.parametrize(("module", "name"), [(__name__, "Watchful"), ("subprocess", "Popen"), ("this", "s")])
def test_naming_an_output_class_runs_and_imports_nothing(module, name, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "this", raising=False)
    output = {"from": module, "class": name, "kind": "fields"}
    write_edited(path, lambda document, _: document["attributes"]["assemble_output"].update(output))
    result = fxquant.load(path, backend="portable")(torch.randn(1, 3, 4, 4), torch.tensor([[1, 2]]))
    assert not isinstance(result, subprocess.Popen)
    assert Watchful.calls == 0
    assert "this" not in sys.modules


def test_every_allowed_name_exists():
    def exists(name):
        spellings = (f"{prefix}.{name}" for prefix in ("torch", "torch.nn.functional", "aten"))
        return any(map(functions.find_function, spellings)) or hasattr(torch.Tensor, name)

    assert [name for name in allowed.TENSOR_OPS if not exists(name) and not exists(f"{name}_")] == []


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap reads /proc")
def test_fuzzed_files_load_or_are_refused():
    command = [sys.executable, "-m", "tests.io.fuzzing", "--cases", "250"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-30:] + done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert outcomes["refused"] > 100
    assert outcomes["ran"] > 10
