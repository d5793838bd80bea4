"""Private copies of the user's model, without what only gets in the way of capturing it."""

import contextlib
import copy
import functools
import io
import operator
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fxquant.core.errors import CaptureError, ConfigError
from fxquant.core.torch_private import modules as private
from fxquant.core.torch_private.graphs import shallow_module_copy

_DEEPEST = 5
_TABLES = (dict, OrderedDict, set)
_HANDLES = (types.ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
"""They cannot be copied, and are no part of a model's state."""
_NOT_COPIED = (*_HANDLES, type, types.FunctionType)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any DataParallel, DistributedDataParallel and torch.compile wrappers."""
    while (name := private.wrapped_child(model)) is not None:
        model = private.children_table(model)[name]
    return model


def paths_and_aliases(model: nn.Module) -> tuple[list[str], dict[str, str]]:
    """Every path by which a rule may name a module; and for those that graphs don't use, the one they do.

    Graphs use a shared module's first path, and leave out the wrappers' own levels, such as `module.`.
    """

    def walk(module: nn.Module, full: str, short: str) -> Iterator[tuple[nn.Module, str, str]]:
        yield unwrapped(module), full, short
        skipped = private.wrapped_child(module)
        for name, child in private.children_table(module).items():
            if child is not None:
                inner = short if name == skipped else f"{short}.{name}".lstrip(".")
                yield from walk(child, f"{full}.{name}".lstrip("."), inner)

    first: dict[nn.Module, str] = {}
    used: dict[str, str] = {}
    for module, full, short in walk(model, "", ""):
        used[short] = first.setdefault(module, short)
        used.setdefault(full, used[short])
    return list(used), {path: target for path, target in used.items() if path != target}


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy without wrappers."""
    for path, module in model.named_modules():
        if private.is_scripted(module):
            raise CaptureError(
                f"{path or 'The model'} is a TorchScript module, whose Python code is gone. "
                "Pass the nn.Module that it was made from."
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(
                f"{name} is lazy and has no values yet. Run the model once, or load its weights."
            )
    handles = {id(value): value for value in _behind(model) if isinstance(value, _HANDLES)}
    return copy_with(_without_wrappers(model, {}), handles)


def modules_behind(model: nn.Module) -> list[nn.Module]:
    """Those that are not its children but lie in its plain attributes, as a cached predictor's model does."""
    return [value for value in _behind(model) if isinstance(value, nn.Module)]


def _behind(model: nn.Module) -> Iterator[Any]:
    """The attributes of its modules, those of the attributes, and so on."""
    holders: list[Any] = list(model.modules())
    seen = set(map(id, holders))
    for _ in range(_DEEPEST):
        found = {id(x): x for each in holders for x in vars(each).values() if id(x) not in seen}
        seen.update(found)
        yield from found.values()
        holders = [x for x in found.values() if hasattr(x, "__dict__") and not isinstance(x, _NOT_COPIED)]


def sibling(model: nn.Module) -> nn.Module:
    """A copy with state of its own, which shares `model`'s parameters."""
    return copy_with(model, {id(parameter): parameter for parameter in model.parameters()})


@contextlib.contextmanager
def attributes_restored(model: nn.Module) -> Iterator[Callable[[], None]]:
    """`forward` may leave a front end's stand-ins in its modules, and a model for training is captured again.

    Gives a function that restores the attributes at once.
    """
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in (dict, list)]
    saved = [(table, table.copy()) for table in tables]

    def restore() -> None:
        for table, before in saved:
            if isinstance(table, list):
                table[:] = before
                continue
            constants = {
                key: value for key, value in table.items() if str(key).startswith("_tensor_constant")
            }
            table.clear()
            table.update(before | constants)

    try:
        yield restore
    finally:
        restore()


def _without_wrappers(module: nn.Module, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """`module` itself if it has no wrappers; otherwise shallow copies stand in for what had to change."""
    if module in done:
        return done[module]
    done[module], children = module, private.children_table(module)
    if (name := private.wrapped_child(module)) is not None:
        done[module] = _without_wrappers(children[name], done)
        if any(private.hook_tables(module)):
            done[module] = shallow_module_copy(done[module])
            private.move_hooks(module, done[module])
        return done[module]
    new = {name: _without_wrappers(child, done) for name, child in children.items() if child is not None}
    if any(new[name] is not children[name] for name in new):
        done[module] = shallow_module_copy(module)
        private.children_table(done[module]).update(new)
    return done[module]


class _DroppingHistory(TorchFunctionMode):
    """deepcopy rejects tensors with a history, such as the `weight` that hook-based weight norm leaves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_with(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy, but for the objects whose ids `memo` has."""
    for module in model.modules():
        empty = (value for value in vars(module).values() if type(value) in _TABLES and not value)
        memo.update({id(table): type(table)() for table in empty})  # for speed
        memo.update({id(value): value for value in vars(module).values() if isinstance(value, _HANDLES)})
    try:
        with _DroppingHistory():
            replica = copy.deepcopy(model, memo)
    except Exception as error:
        raise CaptureError(
            f"{type(model).__name__} cannot be copied, and fxquant never changes the original: {error}. "
            "Remove the attribute that copy.deepcopy fails on."
        ) from error
    for module in replica.modules():
        if "forward" in vars(module):
            module.forward = private.uncompiled(module.forward)
        tables: list[Any] = [vars(module), *(v for v in vars(module).values() if isinstance(v, dict | list))]
        for table in tables:
            for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
                    table[key] = _rebound(value, memo)
    return replica


def _rebound(value: Any, memo: dict[int, Any], outer: tuple[Any, ...] = ()) -> Any:
    """deepcopy shares functions, so a hook or a lambda that mentions `self` would go on using the original."""
    if isinstance(value, types.MethodType):
        owner = memo.get(id(value.__self__), value.__self__)
        return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
    if type(value) is functools.partial and (function := _rebound(value.func, memo, outer)) is not value.func:
        copied = memo.get(id(value), value)
        return functools.partial(function, *copied.args, **copied.keywords)
    if not isinstance(value, types.FunctionType) or value in outer:
        return memo.get(id(value), value)
    cells = list(value.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if (new := _rebound(cell.cell_contents, memo, (*outer, value))) is not cell.cell_contents:
                cells[index] = types.CellType(new)
    defaults = tuple(_rebound(default, memo, (*outer, value)) for default in value.__defaults__ or ())
    if all(map(operator.is_, (*cells, *defaults), (*(value.__closure__ or ()), *(value.__defaults__ or ())))):
        return value
    replica = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, tuple(cells))
    replica.__kwdefaults__ = value.__kwdefaults__
    vars(replica).update(vars(value))
    return replica


def settle_weights(model: nn.Module) -> None:
    """In a private copy, make each weight that is computed from others a plain parameter with that value."""
    for module in list(model.modules()):
        hooks = private.hook_tables(module)[0]
        for key, hook in list(hooks.items()):
            if isinstance(hook, private.WEIGHT_HOOKS):
                hook.remove(module)
                del hooks[key]
        if parametrize.is_parametrized(module):
            # torch's own removal edits the module's class, which the copy shares with the original.
            values = {name: getattr(module, name).detach().clone() for name in module.parametrizations}  # type: ignore[union-attr]
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for name, value in values.items():
                module.register_parameter(name, nn.Parameter(value, value.is_floating_point()))
