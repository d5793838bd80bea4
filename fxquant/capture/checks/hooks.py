"""Tells hooks that take part in the model's result from those that only look on.

The first kind is captured like any other code. The second would be handed stand-ins for tensors while the
model is traced, and has nothing to run on afterwards, so it is left out.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.dispatch import write_count
from fxquant.core.torch_private.modules import HookTable, global_hook_tables, hook_tables, own_state
from fxquant.graph.example import tensors_in


class HookWatch:
    """Hooks are known by their keys, which copies of a model share."""

    def __init__(self) -> None:
        self.called: set[int] = set()
        self.active: set[int] = set()

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        tables = [*_tables(model).values(), global_hook_tables()]
        originals = [(table, key, hook) for pair in tables for table in pair for key, hook in table.items()]
        for table, key, hook in originals:
            table[key] = self._watched(key, hook)
        try:
            yield
        finally:
            for table, key, hook in originals:
                if key in table:
                    table[key] = hook
        if any(key in self.active for table in global_hook_tables() for key in table):
            raise CaptureError(
                "A global module hook changes what modules take or give, and it would act on the quantized "
                "model's own modules too. Remove it, and register it on the modules that it is meant for."
            )

    def _watched(self, key: int, hook: Any) -> Any:
        def watched(module: nn.Module, *values: Any) -> Any:
            before = _marks(module, values)
            result = hook(module, *values)
            self.called.add(key)
            if not (result is None or result is values[-1]) or _marks(module, values) != before:
                self.active.add(key)
            return result

        return watched

    def onlookers(self, model: nn.Module) -> list[str]:
        """The paths of the modules with a hook that ran and changed nothing."""
        idle = self.called - self.active
        return [path for path, pair in _tables(model).items() if any(idle & table.keys() for table in pair)]

    def remove_onlookers(self, model: nn.Module) -> None:
        for table in (table for pair in _tables(model).values() for table in pair):
            for key in (self.called - self.active) & table.keys():
                del table[key]


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    saved = [(table, dict(table)) for table in global_hook_tables()]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def _tables(model: nn.Module) -> dict[str, tuple[HookTable, HookTable]]:
    return {path: hook_tables(module) for path, module in model.named_modules()}


def _marks(module: nn.Module, values: Any) -> list[tuple[int, int]]:
    """Changes when a hook writes to a tensor, or replaces one that the call may go on to use."""
    state = dict(own_state(module))
    weights = [state.get(name) for name in ("weight", "bias")] + list(module.parameters(recurse=False))
    return [(id(tensor), write_count(tensor)) for tensor in tensors_in([values, weights])]
