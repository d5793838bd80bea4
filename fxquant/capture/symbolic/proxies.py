"""The stand-ins for values on which symbolic tracing runs the model's code."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Proxy
from torch.fx.proxy import Attribute
from torch.nn.utils import rnn

from fxquant.capture.in_place import AUGMENTED, augmented
from fxquant.core.user_code import is_users


class StandIn(Proxy):
    """Records what torch's proxy loses: `y += x`, `y[i] = x` and `y.data = x` as the writes they are.

    It also tells its tracer of the questions to which a proxy gives a wrong answer, and no error.
    """

    tracer: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device") and self.tracer.fixes_types:
            return self.tracer.fixed_attribute(self, name)
        return _AttributeStandIn(self, name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.call(operator.setitem, self, index, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.tracer.create_proxy("call_method", "copy_", (self.data, value), {})
        else:
            super().__setattr__(name, value)

    def __bool__(self) -> bool:
        return self.tracer.decide(self, sys._getframe(1))

    def __float__(self) -> float:
        return self.tracer.number(self, float)

    def __int__(self) -> int:
        return self.tracer.number(self, int)

    def __hash__(self) -> int:
        if is_users((caller := sys._getframe(1)).f_code.co_filename):
            self.tracer.note_key(self, caller)
        return object.__hash__(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` asks this. It must not claim to be a tensor to torch's C code, which would crash.
        caller = sys._getframe(1)
        if caller.f_code is torch.is_tensor.__code__:
            return self.tracer.class_of(self)
        is_builtin = "isinstance" in caller.f_code.co_names and "isinstance" not in caller.f_globals
        if is_builtin and is_users(caller.f_code.co_filename):
            self.tracer.saw_proxies = True
        return type(self)


class _AttributeStandIn(Attribute, StandIn):
    pass


def _recording(operation: str) -> Callable[[StandIn, Any], Proxy]:
    return lambda self, other: self.tracer.call(augmented, self, operation, other)


for _operation in AUGMENTED:
    setattr(StandIn, f"__i{_operation}__", _recording(_operation))


def traceable_isinstance(value: Any, kinds: Any, /) -> bool:
    if isinstance(value, kinds):
        return True
    return issubclass(type(value), StandIn) and issubclass(value.tracer.class_of(value), kinds)


def traceable_len(value: Any, /) -> Any:
    """Python's must give an int, which would fix the batch size."""
    return value.tracer.length(value) if issubclass(type(value), StandIn) else len(value)


def _first_stand_in(values: Iterable[Any]) -> StandIn | None:
    return next((value for value in values if issubclass(type(value), StandIn)), None)


def _traceable(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """Python's own would branch on `max(size, 0)`."""

    def pick(*args: Any, **kwargs: Any) -> Any:
        proxy = _first_stand_in(args)
        if proxy is None or len(args) != 2 or kwargs:
            return plain(*args, **kwargs)
        return proxy.tracer.call(symbolic, *args)

    return pick


TRACEABLE_BUILTINS: dict[str, Callable[..., Any]] = {
    "isinstance": traceable_isinstance,
    "len": traceable_len,
    "max": _traceable(max, torch.sym_max),
    "min": _traceable(min, torch.sym_min),
}


PACKING = (rnn.pack_padded_sequence, rnn.pad_packed_sequence)
"""Their results' sizes depend on values, so a graph calls them whole."""


@contextlib.contextmanager
def packing_kept_whole() -> Iterator[None]:
    """For calls through `torch.nn.utils.rnn`. fx itself sees to the names that a file has imported."""

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            proxy = _first_stand_in((*args, *kwargs.values()))
            if proxy is None:
                return function(*args, **kwargs)
            return proxy.tracer.create_proxy("call_function", function, args, kwargs)

        return call

    vars(rnn).update({function.__name__: recorded(function) for function in PACKING})
    try:
        yield
    finally:
        vars(rnn).update({function.__name__: function for function in PACKING})
