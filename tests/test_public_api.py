"""Pins the public names, signatures and flags to `public_api.txt`.

A line that changes or goes is a break for users. The fixture also says which members of a class are public.
"""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

import fxquant
from fxquant.cli.arguments import build_parsers
from fxquant.graph.registry import Call
from fxquant.io.onnx.builder import GraphBuilder
from fxquant.ops.builder import StepBuilder
from fxquant.program.frame import Frame
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Program
from tests.support.nets import conv, image

MODULES = ["fxquant", "fxquant.nn", "fxquant.nn.reference", "fxquant.extend"]
COMMANDS = {"fxquant": build_parsers()[0]} | {parser.prog: parser for parser in build_parsers()[1].values()}


def pinned(title):
    """The lines under `[title]`."""
    text = Path(__file__).with_name("public_api.txt").read_text()
    return re.search(rf"^\[{re.escape(title)}\]\n(.*?)(?:\n\n|\n\Z)", text, re.M | re.S)[1].splitlines()


def name_in(line):
    return re.match(r"\s*(\w+)", line)[1]


def described(name, value):
    """`name`, with the parameters and their defaults if `value` is a function or a class that takes any."""
    is_plain_class = inspect.isclass(value) and (
        issubclass(value, Exception) or hasattr(value, "__members__")
    )
    if (
        is_plain_class
        or name.startswith("default_")
        or not (inspect.isroutine(value) or inspect.isclass(value))
    ):
        return name
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    signature = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return name + re.sub(r"<class '[\w.]+\.(\w+)'>", r"\1", signature)


def as_it_is(lines, find):
    """The fixture's lines, each written anew from the code. An indented one is a member of the one above."""
    for line in lines:
        name = name_in(line)
        if not line.startswith(" "):
            owner = find(name)
            yield described(name, owner)
        else:
            holder = owner() if inspect.isclass(owner) and not hasattr(owner, name) else owner
            yield f"    {described(name, getattr(holder, name))}"


def flags_of(parser):
    for action in parser._actions:
        words = [" ".join(action.option_strings) or action.dest.upper()]
        if action.option_strings and action.nargs != 0:
            words.append("VALUE..." if action.nargs == "+" else "VALUE")
        if action.choices:
            words.append(f"{{{','.join(action.choices)}}}")
        if action.default not in (None, False, argparse.SUPPRESS):
            words.append("repeatable" if action.default == [] else f"default={action.default}")
        yield " ".join(words + ["required"] * action.required)


def handed_out():
    """An instance of each class that users are given, and never name."""
    model, x = torch.nn.Sequential(conv()).eval(), image()
    prepared, quantized = fxquant.prepare_fx(model, None, (x,)), fxquant.quantize(model, [x])
    found = {
        "summary": fxquant.summary(quantized),
        "compare": fxquant.compare(model, quantized, [x]),
        "profile": fxquant.profile(quantized, (x,), repeats=1),
    }
    found |= {f"{name}_row": result.rows[0] for name, result in found.items()}
    program = Program(inputs=(), outputs=(), steps=(), formats={})
    return found | {
        "tune": fxquant.tune(model, [x], lambda _: 0, 1),
        "measure_layers": fxquant.measure_layers(prepared, [x]),
        "load_observer_state": fxquant.load_observer_state_dict(
            prepared, fxquant.get_observer_state_dict(prepared)
        ),
        "call": Call(*[None] * len(inspect.signature(Call).parameters)),
        "build": StepBuilder(next(iter(prepared.graph.nodes))),
        "frame": Frame(*[{}] * len(inspect.signature(Frame).parameters)),
        "writer": StepWriter(GraphBuilder(ir.Graph([], [], nodes=[])), program, {}, []),
    }


@pytest.mark.parametrize("name", MODULES)
def test_names_and_signatures(name):
    module, lines = importlib.import_module(name), pinned(name)
    assert sorted(module.__all__) == [name_in(line) for line in lines if not line.startswith(" ")]
    assert list(as_it_is(lines, lambda name: getattr(module, name))) == lines


def test_members_of_the_objects_that_users_are_given():
    lines = pinned("objects")
    assert list(as_it_is(lines, handed_out().__getitem__)) == lines


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    assert list(flags_of(COMMANDS[command])) == pinned(f"$ {command}")


def test_the_manual_has_every_name(pytestconfig):
    words = set(re.findall(r"\w+", (pytestconfig.rootpath / "docs" / "api.md").read_text()))
    assert {name for module in MODULES for name in importlib.import_module(module).__all__} - words == set()
