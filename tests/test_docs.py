"""The code in the README and in every page runs as printed, and their links lead somewhere."""

import re
import shlex
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
from torch import nn

import fxquant
from fxquant.backends.cpu.codegen import Builder
from fxquant.backends.cpu.codegen.jit import assembly
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.targets import current_target
from fxquant.cli.arguments import parse
from tests.support.nets import Block, conv, image

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
GIVEN_A_MODEL = ("checkpoints.md", "configuration.md", "debugging.md", "saving.md")
"""These pages say which names they take as given. The others stand on their own."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.S)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def given():
    stages = {"conv1": conv(3, 8), "layer1": nn.Sequential(Block(8)), "layer4": nn.Sequential(Block(8))}
    model = nn.Sequential(OrderedDict(stages, fc=nn.Linear(8, 4))).eval()
    batches = [image(3) for _ in range(4)]
    quantized = fxquant.quantize(model, batches)
    return {"model": model, "batches": batches, "example_inputs": (batches[0],), "quantized": quantized}


def run(page, names):
    for code in blocks(page, "python"):
        if "torchvision" in code:
            pytest.importorskip("torchvision")
        if ".svg" in code and shutil.which("dot") is None:
            pytest.skip("Graphviz is not installed")
        exec(compile(code, page, "exec"), names)
    return names


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != "kernels.md"])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = given() if page in GIVEN_A_MODEL else {}
    names = run(page, dict(before))
    made = [value for name, value in names.items() if value is not before.get(name) and name != "model"]
    assert any(fxquant.summary(value).int8_share > 0 for value in made if isinstance(value, nn.Module))


def test_the_sample_kernel_compiles():
    names = run("kernels.md", {"Builder": Builder, "Storage": Storage, "Stored": Stored})
    assert "ret" in assembly(current_target(), names["double"], "uint8", "float")


def test_the_imports_after_migration_work():
    (diff,), names = blocks("migrating.md", "diff"), {}
    exec("\n".join(line[1:] for line in diff.splitlines() if line.startswith("+")), names)
    assert names["prepare_fx"] is fxquant.prepare_fx


@pytest.mark.parametrize("page", pages_with("json"))
def test_the_configs_apply(page):
    names = given()
    for text in blocks(page, "json"):
        quantized = fxquant.quantize(names["model"], names["batches"], fxquant.QConfigMapping.from_json(text))
        assert 0 < fxquant.summary(quantized).int8_share < 1


def test_the_commands_are_understood():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = {parse(shlex.split(line)[1:]).command for line in lines if line.startswith("fxquant ")}
    assert commands == {"quantize", "inspect", "bench"}


@pytest.mark.parametrize("page", PAGES)
def test_links_scripts_and_make_targets_exist(page):
    path = PAGES[page]
    text = path.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()
    for file in re.findall(r"(?<![\w/])(?:examples|fxquant|tests)/[\w/.]*\w", text):
        assert (ROOT / file).exists()
    rules = re.findall(r"^([\w%-]+):", (ROOT / "Makefile").read_text(), re.M)
    for name in re.findall(r"(?:^|`)make ([\w.-]+)", text, re.M):
        assert any(re.fullmatch(rule.replace("%", r"[\d.]+"), name) for rule in rules)
