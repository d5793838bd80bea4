"""What a loaded model returns in place of a class that is not imported."""

from typing import Any

from fxquant.core.torch_private.operators import register_dict_subclass


class Output(dict[Any, Any]):
    """Stands in for an output class that is not imported. Read a field by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in vars(self).get("_unset", ()):
            return None
        raise AttributeError(f"The output has no field {name!r}, only {list(self)}.")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice) and not (isinstance(key, int) and key in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)


register_dict_subclass(Output, "fxquant.Output")
