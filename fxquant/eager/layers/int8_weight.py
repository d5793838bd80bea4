"""What stands where a converted layer's float weight was."""

import copy
import re
from typing import Any, NoReturn

import torch

from fxquant.backends.library import refuse_torch_onnx
from fxquant.core.errors import ConfigError
from fxquant.core.torch_private.dispatch import hollow_parameter, without_subclasses
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weighted import run_weighted
from fxquant.eager.layers.marked import CASTS, Marked, transposes
from fxquant.eager.layers.weighted_uses import WeightedUse

_T: Any = torch.Tensor
_ABOUT_ITS_FORM = frozenset(
    (
        *(_T.size, _T.dim, _T.ndimension, _T.numel, _T.nelement, _T.element_size, _T.is_floating_point),
        *(torch.is_floating_point, _T.is_complex, torch.is_complex, torch.numel, _T.__len__, _T.__hash__),
        *(_T.__dir__, _T.is_inference, _T.get_device, _T.requires_grad_),
    )
)
_WRITES = re.compile(r"\w*[^_]_|__(set|setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow))__")
_ALIASES = frozenset((_T.detach, torch.detach, _T.data.__get__))
_MAKERS = frozenset((_T.new, _T.new_empty, _T.new_zeros, _T.new_ones, _T.new_full, _T.new_tensor))


class Int8Weight(Marked):
    """It has the weight's shape, dtype and device, and no memory. Reading its values works them out afresh."""

    quantizer: Int8Layer

    @staticmethod
    def __new__(cls: Any, layer: Int8Layer, dtype: torch.dtype, is_transposed: bool = False) -> "Int8Weight":
        shape = layer.description.parameter_shape
        shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        weight = hollow_parameter(cls, shape, dtype, layer.get_buffer("values").device)
        weight.quantizer, weight.is_transposed = layer, is_transposed
        return weight

    @classmethod
    def weighted_call(cls, use: WeightedUse) -> Any:
        return run_weighted(use)

    @classmethod
    def other_call(cls, func: Any, args: Any, kwargs: Any) -> Any:
        with without_subclasses():
            if args and isinstance(args[0], cls):
                answer = args[0]._without_values(func, args, kwargs)
                if answer is not NotImplemented:
                    return answer
            written = kwargs.get("out", kwargs.get("tensor"))  # `tensor` is nn.init's name
            if isinstance(written, cls):
                written._refuse_writing()
            return cls.__torch_dispatch__(func, (), args, kwargs)

    def _without_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call of its own, or NotImplemented if that needs its values."""
        name, layer = getattr(func, "__name__", ""), self.quantizer
        if name == "_is_view":  # torch.export asks this, and then fails, before it calls the model
            refuse_torch_onnx()
        if func in _ALIASES or transposes(func, args):
            return Int8Weight(layer, self.dtype, self.is_transposed == (func in _ALIASES))
        if func in _ABOUT_ITS_FORM or name == "__get__" or (name == "__set__" and func != _T.data.__set__):
            return func(*args, **kwargs)
        if func in (_T.stride, _T.is_contiguous):
            return func(torch.empty(self.shape, device="meta"), *args[1:], **kwargs)
        if func in CASTS or func in _MAKERS:
            blank = torch.empty((0,) * self.dim(), dtype=self.dtype, device=self.device)
            sample = func(blank, *args[1:], **kwargs)
            if func in _MAKERS or not isinstance(sample, torch.Tensor):
                return sample
            if sample.is_floating_point() and sample.device == layer.get_buffer("values").device:
                is_same = (sample.dtype, sample.device) == (self.dtype, self.device)
                return self if is_same else Int8Weight(layer, sample.dtype, self.is_transposed)
        if name in ("__set__", "copy_") and getattr(args[-1], "quantizer", None) is layer:
            return func(*args) if name == "__set__" else self  # as `to` and `load_state_dict` do
        if name == "share_memory_":
            return self
        if _WRITES.fullmatch(name):
            self._refuse_writing()
        return NotImplemented

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def values(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(values, x))
            return x.values_now() if isinstance(x, cls) else x

        return func(*values(args), **{key: values(x) for key, x in (kwargs or {}).items()})

    def values_now(self) -> torch.Tensor:
        weight = self.quantizer.dequantized().to(self.dtype)
        return weight.mT if self.is_transposed else weight

    def _refuse_writing(self) -> NoReturn:
        raise ConfigError(
            f"{self.quantizer.name}: its weight is int8, and cannot be written to. Assign a new nn.Parameter, "
            "change the float model and convert it again, or give this layer the config None."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Int8Weight, (self.quantizer, self.dtype, self.is_transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Weight":
        return Int8Weight(copy.deepcopy(self.quantizer, memo), self.dtype, self.is_transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({self.quantizer.name!r}, shape={tuple(self.shape)}, dtype={self.dtype})"
