"""Private torch interfaces stay in `core/torch_private`, and the manual lists each of them."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import fxquant
from fxquant.core.torch_private.operators import renamed_functions

PACKAGE = Path(fxquant.__file__).parent
HOME = PACKAGE / "core" / "torch_private"
OVERRIDES = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}
"""An override has to stand in its class."""

_GRAPH = fx.symbolic_trace(nn.ReLU())
_OBJECTS = (
    _GRAPH,
    _GRAPH.graph,
    next(iter(_GRAPH.graph.nodes)),
    fx.Tracer(),
    torch.Tensor,
    nn.Conv1d(1, 1, 1),
)
_MEMBERS = {name for owner in (*_OBJECTS, torch.ops.aten.add.Tensor) for name in dir(owner)}
_TORCH_ROOTS = ("torch", "nn", "F", "fx", "aten", "dist", "parametrize")


def is_private(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


def private_uses(tree, is_torch_class=lambda name: True):
    """Private names that are imported from torch, read from its modules, or members of its usual objects."""
    found = set()
    for statement in tree.body:
        # In a class that owes nothing to torch, `self._modules` is the class's own.
        is_own = isinstance(statement, ast.ClassDef) and not is_torch_class(statement.name)
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
                found.update(part for path in paths if path.startswith("torch") for part in path.split("."))
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                is_member = node.attr in _MEMBERS and not (is_own and owner in ("self", "super()"))
                if is_member or owner.partition(".")[0] in _TORCH_ROOTS:
                    found.add(node.attr)
            elif isinstance(node, ast.FunctionDef) and node is not statement and not is_own:
                found.update({node.name} & _MEMBERS)
    return set(filter(is_private, found))


def private_uses_in(path):
    def is_torch_class(name):
        dotted = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        bases = getattr(importlib.import_module(dotted), name).__mro__
        return any(base.__module__.startswith("torch.") for base in bases)

    return private_uses(ast.parse(path.read_text(encoding="utf-8")), is_torch_class)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("from torch._dynamo import reset", "_dynamo"),
        ("from torch.utils import _pytree", "_pytree"),
        ("import torch.fx.experimental.symbolic_shapes", "experimental"),
        ("torch.ops.aten._softmax.default", "_softmax"),
        ("layer._forward_hooks.clear()", "_forward_hooks"),
        ("class Layer(nn.Conv2d):\n    def _conv_forward(self): ...", "_conv_forward"),
    ],
)
def test_the_search_finds_each_kind_of_use(code, name):
    assert private_uses(ast.parse(code)) == {name}


def test_no_other_file_uses_one():
    uses = {path: private_uses_in(path) - OVERRIDES for path in PACKAGE.rglob("*.py") if path.parent != HOME}
    assert {str(path.relative_to(PACKAGE)): names for path, names in uses.items() if names} == {}


def test_the_manual_lists_them_all(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "torch-interfaces.md").read_text()
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", page))))
    used = OVERRIDES.union(*map(private_uses_in, HOME.glob("*.py")))
    renamed = {function.__name__.partition(".")[0] for function in renamed_functions().values()}
    assert len(used) > 20
    assert used - renamed - listed == set()
