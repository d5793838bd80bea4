"""What a block sees of a transformers key-value cache while it is captured: its own layer, as plain tensors.

`update` joins the new keys to the old ones as the real class would, but stores nothing. Any other use of the cache
raises, and the block then runs its own code.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fxquant.core.errors import CaptureError

Pair = tuple[torch.Tensor, torch.Tensor]
"""Keys and values."""


@dataclass(frozen=True)
class LayerForm:
    cache_class: type
    exists: bool
    """A cache that was made without a config adds each layer at its first update."""
    slides: bool
    """It keeps only the last keys, and counts the others."""
    is_filled: bool


def _refuse(what: str) -> NoReturn:
    raise CaptureError(f"it uses {what} of its key-value cache")


class _Posing:
    """`isinstance` sees the class of the real object."""

    def __init__(self, real_class: type, index: int) -> None:
        self._real_class, self._index = real_class, index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._real_class

    def _check(self, index: object) -> None:
        # Anything but a number stands for the block's own index, in the trials of `Likeness.covers`.
        if type(index) is int and index != self._index:
            _refuse("another layer")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(f".{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            _refuse(f".{name}")
        object.__setattr__(self, name, value)


class LayerView(_Posing):
    """Stands for a `DynamicCache`."""

    def __init__(self, form: LayerForm, index: int, past: Pair | None) -> None:
        super().__init__(form.cache_class, index)
        self._form, self._held = form, past
        self._added: Pair | None = None

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Pair:
        self._check(layer_idx)
        if self._added is not None:
            _refuse("two updates")
        self._added = keys, values
        if self._held is not None:
            keys, values = torch.cat((self._held[0], keys), -2), torch.cat((self._held[1], values), -2)
        self._held = keys, values
        return self._held

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._check(layer_idx)
        return 0 if self._held is None and not self._form.slides else self._whole()[0].shape[-2]

    @property
    def layers(self) -> "_Layers":
        return _Layers(self)

    def _whole(self) -> Pair:
        return self._held if self._held and not self._form.slides else _refuse("the inside")

    def __bool__(self) -> bool:
        return self._form.exists or _refuse("the length")


class _Layers(_Posing):
    """Stands for the list of layers, and for the one in it."""

    def __init__(self, view: LayerView) -> None:
        super().__init__(object, view._index)
        self._view = view

    def __getitem__(self, index: int) -> "_Layers":
        self._check(index)
        return self

    @property
    def keys(self) -> torch.Tensor:
        return self._view._whole()[0]

    @property
    def values(self) -> torch.Tensor:
        return self._view._whole()[1]


class _Flags(_Posing):
    """Stands for the dict that says which layers' cross-attention keys are there."""

    def __init__(self, index: int, flag: bool | None) -> None:
        super().__init__(object, index)
        self._flag = flag

    def get(self, index: int) -> bool | None:
        self._check(index)
        return self._flag

    def __setitem__(self, index: int, flag: bool) -> None:
        self._check(index)
        self._flag = flag


class PairView(_Posing):
    """Stands for an `EncoderDecoderCache`."""

    def __init__(self, real_class: type, views: list[LayerView], flag: bool | None) -> None:
        super().__init__(real_class, views[0]._index)
        self._flags = _Flags(self._index, flag)
        vars(self).update(
            self_attention_cache=views[0],
            cross_attention_cache=views[1],
            is_updated=self._flags,
            get_seq_length=views[0].get_seq_length,
        )

    def __bool__(self) -> bool:
        return bool(self.self_attention_cache)


def changes_to(views: list[LayerView], whole: LayerView | PairView) -> tuple[list[Pair | None], bool | None]:
    """What each layer was given, and the flag of a pair."""
    return [view._added for view in views], vars(whole)["_flags"]._flag if len(views) > 1 else None
