"""Follows how a model's code steers autograd while it runs, on tensors or on a front end's stand-ins."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from fxquant.core.torch_private.autograd import SET_GRAD_ENABLED

_TORCHS_FOR_USERS = ("torch.utils.checkpoint", "torch.distributed.nn")
"""torch's other Functions are parts of its layers and of its tracers."""


class AutogradWatch(TorchFunctionMode):
    """Subclasses override `on_call` and `on_function`."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._depth = 0

    @property
    def tracks_gradients(self) -> bool:
        """The grad mode that the model's code chose. Inside a Function, the one in which that was applied."""
        return self._is_enabled and not torch.is_inference_mode_enabled()

    def on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A call of one of torch's functions or of a tensor's methods."""
        return func(*args, **kwargs)

    def on_function(self, function: Any, forward: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """`function.apply(*args, **kwargs)`, whose result `forward()` computes."""
        return forward()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run with gradients on. Hold `ONE_TRACER_AT_A_TIME`, since classes are changed meanwhile.

        `apply` is written in C and is often bound to a name long before, so it is `forward` that is wrapped.
        """
        self._is_enabled, self._depth = True, 0
        wrappers = {function: self._wrappers(function) for function in _subclasses(Function)}
        with contextlib.ExitStack() as stack:
            for function, methods in wrappers.items():
                for name, method in methods.items():
                    stack.enter_context(_replaced(function, name, staticmethod(method)))
            with torch.enable_grad(), self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not SET_GRAD_ENABLED:
            return self.on_call(func, args, kwargs or {})
        if not self._depth:
            self._is_enabled = bool(args[0])
        return func(*args, **(kwargs or {}))

    def _wrappers(self, function: Any) -> dict[str, Any]:
        original, setup, thread = function.forward, function.setup_context, threading.get_ident()
        takes_context = setup is Function.setup_context

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            if threading.get_ident() != thread:
                return run()
            self._depth += 1
            try:
                return self.on_function(function, run, args[1:] if takes_context else args, kwargs)
            finally:
                self._depth -= 1

        def setup_context(*args: Any) -> None:
            if threading.get_ident() != thread:  # no backward pass follows a watched call
                setup(*args)

        return {"forward": forward} if takes_context else {"forward": forward, "setup_context": setup_context}


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        home = subclass.__module__
        if home.startswith(_TORCHS_FOR_USERS) or not home.startswith(("torch.", "fxquant.")):
            yield subclass
        yield from _subclasses(subclass)


@contextlib.contextmanager
def _replaced(kind: type, name: str, value: Any) -> Iterator[None]:
    own = vars(kind).get(name)
    setattr(kind, name, value)
    try:
        yield
    finally:
        delattr(kind, name) if own is None else setattr(kind, name, own)


class SkippingTensorHooks(TorchFunctionMode):
    """Capture runs models without gradients, where `x.register_hook` raises."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_idle = func in (torch.Tensor.register_hook, torch.Tensor.retain_grad) and not args[0].requires_grad
        return None if is_idle else func(*args, **(kwargs or {}))
