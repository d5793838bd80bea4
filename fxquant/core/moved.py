"""Where the classes and functions that released pickles name are today.

A pickle names each by its module, which Python imports to find it. A module that has left the package is answered
here by an empty one that looks its names up in their present homes.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOMES: dict[str, tuple[str, ...]] = {
    "fxquant.kernels": (),
    "fxquant.kernels.program": ("fxquant.program.program", "fxquant.program.formats"),
    "fxquant.kernels.sizes": ("fxquant.program.sizes",),
    "fxquant.kernels.steps": ("fxquant.steps",),
    "fxquant.passes.custom_modules": ("fxquant.passes.normalise.custom_modules",),
    "fxquant.passes.decisions": ("fxquant.passes.numerics.decisions",),
    "fxquant.passes.fold_batch_norm": ("fxquant.passes.normalise.fold_batch_norm",),
    "fxquant.passes.plan": ("fxquant.passes.planning.plan",),
    "fxquant.passes.points": ("fxquant.passes.planning.points",),
}
_RENAMED = {"fxquant.passes.decisions.Rounding": "RoundingChoice"}
"""From a released module and name to the present name."""


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        present = _RENAMED.get(f"{self.__name__}.{name}", name)
        for home in () if name.startswith("__") else _HOMES[self.__name__]:
            if hasattr(module := importlib.import_module(home), present):
                return getattr(module, present)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _FormerModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""


# First, because a checkout that was updated in place may keep the former folder for its bytecode.
sys.meta_path.insert(0, _Importer())
