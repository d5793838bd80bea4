"""What an observer keeps outside its buffers, and how its buffers merge."""

from typing import Any

import torch
from torch import nn

from fxquant.observers.kinds import stock_name

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))

# Stock observers are described by these alone, so that files outlive changes to their other attributes.
_STOCK_SETTINGS = frozenset(
    ("dtype", "qscheme", "quant_min", "quant_max", "ch_axis", "averaging_constant", "bins", "percentile")
)
_STOCK_BUFFERS = ("eps", "scale", "zero_point")


def plain_attributes(observer: nn.Module) -> dict[str, Any]:
    """The attributes that `state_dict` leaves out. A user's observer may keep statistics in them."""
    attributes = {name: value for name, value in vars(observer).items() if name not in _MODULE_ATTRIBUTES}
    if stock_name(type(observer)):
        return {name: value for name, value in attributes.items() if name in _STOCK_SETTINGS}
    return attributes


def as_setting(value: Any) -> str:
    """Text that is equal for equal values, in any process."""
    if isinstance(value, torch.Tensor):
        return repr(value.tolist())
    if callable(value) or type(value).__repr__ is object.__repr__:  # their repr holds an address
        return getattr(value, "__qualname__", type(value).__qualname__)
    return repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)


def settings_of(observer: nn.Module) -> dict[str, str]:
    """The settings of a fresh observer, as text."""
    values = plain_attributes(observer)
    values.update({name: buffer for name, buffer in observer.named_buffers() if name in _STOCK_BUFFERS})
    settings = {name: as_setting(values[name]) for name in sorted(values)}
    for name, child in observer.named_children():
        if hasattr(child, "calculate_qparams"):  # a fake quantizer's observer, say
            settings[name] = type(child).__name__
            settings.update({f"{name}.{key}": value for key, value in settings_of(child).items()})
    return settings


def merge_rules(observer: nn.Module) -> dict[str, str]:
    """For each buffer, how shards combine: "min", "max", "sum", "mean" or "histogram".

    A user's observer states its own in a `merge_rules` attribute, unless it inherits a stock `forward`.
    """
    if (stated := getattr(observer, "merge_rules", None)) is not None:
        return dict(stated)
    if not stock_name(next(kind for kind in type(observer).__mro__ if "forward" in vars(kind))):
        return {}
    if hasattr(observer, "averaging_constant"):
        return {"min_val": "mean", "max_val": "mean"}
    extremes = {"min_val": "min", "max_val": "max"}
    has_linear_bins = "histogram" in dict(observer.named_buffers())  # torch.ao's; ours is a Distribution
    return extremes | {"histogram": "histogram"} if has_linear_bins else extremes
