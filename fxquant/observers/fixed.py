"""Observers that gather no statistics: a fixed grid, and the markers that torch.ao's configs use."""

import math

import torch

from fxquant.core.errors import ConfigError
from fxquant.observers.base import ObserverBase
from fxquant.observers.grids import EPS, integer_limits


class FixedQParamsObserver(ObserverBase):
    """A grid that is known beforehand, and needs no calibration."""

    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(
        self,
        scale: float,
        zero_point: int,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        quant_min: int | None = None,
        quant_max: int | None = None,
        is_dynamic: bool = False,
    ) -> None:
        super().__init__(dtype)
        self.qscheme = qscheme
        self.quant_min, self.quant_max = integer_limits(dtype, quant_min, quant_max)
        if is_dynamic:
            raise ConfigError("A fixed grid cannot be dynamic. Use default_dynamic_quant_observer.")
        if not (0 < scale < math.inf and self.quant_min <= zero_point <= self.quant_max):
            raise ConfigError(
                f"FixedQParamsObserver needs a positive scale and a zero point in {self.quant_min}.."
                f"{self.quant_max}, not {scale} and {zero_point}."
            )
        self.register_buffer("scale", torch.tensor([scale], dtype=torch.float32))
        self.register_buffer("zero_point", torch.tensor([zero_point], dtype=torch.int32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.scale, self.zero_point


class Marker(ObserverBase):
    """An observer that only says something by its presence in a QConfig."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        raise ConfigError(f"{type(self).__name__} has no grid. Use one that does, such as MinMaxObserver.")


class PlaceholderObserver(Marker):
    """Leaves a tensor in float or, with `is_dynamic`, has it quantized afresh in each call."""

    def __init__(
        self,
        dtype: torch.dtype = torch.float32,
        custom_op_name: str = "",
        compute_dtype: torch.dtype | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        qscheme: torch.qscheme | None = None,
        eps: float | None = None,
        is_dynamic: bool = False,
    ) -> None:
        # compute_dtype is the older way to ask for dynamic quantization.
        super().__init__(compute_dtype or dtype, is_dynamic or compute_dtype is not None)
        self.custom_op = custom_op_name
        self.quant_min, self.quant_max = quant_min, quant_max
        self.qscheme = qscheme or torch.per_tensor_affine
        self.eps = EPS if eps is None else eps


class NoopObserver(Marker):
    """Leaves a tensor in float."""

    def __init__(self, dtype: torch.dtype = torch.float16, custom_op_name: str = "") -> None:
        super().__init__(dtype)
        self.custom_op = custom_op_name


class ReuseInputObserver(Marker):
    """Says that an op's output keeps its input's grid."""

    def __init__(self) -> None:
        super().__init__(torch.quint8)


class RecordingObserver(Marker):
    """Keeps a copy of every tensor, for debugging. A model that has one cannot be converted."""

    def __init__(self, dtype: torch.dtype = torch.quint8) -> None:
        super().__init__(dtype)
        self.tensor_val: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.tensor_val.append(x.detach().clone())
        return x

    def get_tensor_value(self) -> list[torch.Tensor]:
        return self.tensor_val
