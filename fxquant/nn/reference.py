"""Layers that run in float with a quantize-dequantize on the weight. They define the numerics."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from fxquant.core.errors import ConfigError, InputError
from fxquant.core.layouts import from_rows, per_column, to_rows
from fxquant.core.qparams import WeightQParams
from fxquant.core.rotation import rotated, unrotated
from fxquant.nn.same import SameConv1d, SameConv2d, SameConv3d, SamePadding
from fxquant.observers import weights
from fxquant.observers.presets import int8_weight_observer

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Linear"]

QParamsLike = WeightQParams | Mapping[str, Any] | None


class ReferenceLayer(nn.Module):
    """Keeps a float weight and its grid, and computes with the weight rounded to that grid.

    With `input_gain`, one positive factor per input channel, the grid applies to weight / gain. A linear may then
    undo an `input_rotation` of that size.
    """

    float_types: ClassVar[tuple[Any, ...]]
    constructor_arguments: ClassVar[tuple[str, ...]]

    weight: torch.Tensor
    bias: Any
    weight_scale: torch.Tensor
    weight_zero_point: torch.Tensor
    input_gain: torch.Tensor | None
    input_rotation: torch.Tensor | None

    def __init__(self, *args: Any, weight_qparams: QParamsLike = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("weight_scale", "weight_zero_point", "input_gain", "input_rotation"):
            self.register_buffer(name, None)
        self.register_load_state_dict_pre_hook(_follow_saved_gain)
        if not self.weight.is_meta:
            self.set_weight_qparams(weight_qparams)

    @classmethod
    def from_float(
        cls, module: nn.Module, weight_qparams: QParamsLike = None, *, input_gain: torch.Tensor | None = None
    ) -> Self:
        """A reference copy of `module`. Without `weight_qparams`, weights are per-channel symmetric int8."""
        kinds = (*cls.float_types, cls)
        if not any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds):
            raise ConfigError(
                f"reference.{cls.__name__}.from_float got a {type(module).__name__}, which does not compute "
                f"what nn.{cls.__name__} does. Use the matching reference class, or prepare_fx for a layer "
                "with a forward of its own."
            )
        # On the meta device, construction neither allocates nor draws random numbers.
        arguments = {name: getattr(module, name) for name in cls.constructor_arguments}
        layer = cls(**arguments, bias=False, device="meta")
        for name in ("weight", "bias"):
            if (value := _current_value(module, name)) is not None:
                setattr(layer, name, nn.Parameter(value.detach().clone(), value.requires_grad))
        if hasattr(module, "padding_rule"):
            layer.padding_rule = module.padding_rule
        layer.set_weight_qparams(weight_qparams, input_gain)
        return layer.train(module.training)

    @property
    def transposed_groups(self) -> int | None:
        """What `core.layouts` needs to know about this layer's weight."""
        return None

    @property
    def rotation(self) -> int:
        size = getattr(self, "input_rotation", None)  # Older pickles lack it.
        return 1 if size is None else int(size)

    def set_rotation(self, size: int) -> None:
        self.register_buffer(
            "input_rotation", None if size == 1 else torch.tensor(size, device=self.weight.device)
        )

    @property
    def weight_qparams(self) -> WeightQParams:
        scale, zero_point = self.weight_scale.float(), self.weight_zero_point.float()
        return WeightQParams(scale, zero_point, self.weight_qmin, self.weight_qmax, self.group_size)

    def set_weight_qparams(self, qparams: QParamsLike, input_gain: torch.Tensor | None = None) -> None:
        """Replace the grid and the gain."""
        rows = to_rows(self.weight.detach().float(), self.transposed_groups)
        if input_gain is not None:
            input_gain = input_gain.detach().to(rows, copy=True)
            inputs = getattr(self, "in_channels", rows.shape[1])
            if input_gain.shape != (inputs,) or not (input_gain.isfinite() & (input_gain > 0)).all():
                raise ConfigError(f"input_gain must hold {inputs} positive numbers, one per input channel.")
            rows = rows / per_column(input_gain, rows, getattr(self, "groups", 1))
        if qparams is None:
            qparams = weights.weight_qparams(int8_weight_observer, rows)
        elif isinstance(qparams, Mapping):
            qparams = weights.qparams_from_dict(qparams, self.weight.shape, self.transposed_groups)
        weights.check_qparams(qparams, rows)
        self.input_gain = input_gain
        self.set_rotation(1)
        self.weight_scale = qparams.scale.detach().to(rows, copy=True)
        self.weight_zero_point = qparams.zero_point.detach().to(rows, copy=True)
        self.weight_qmin, self.weight_qmax, self.group_size = qparams.qmin, qparams.qmax, qparams.group_size

    def int_weight(self) -> torch.Tensor:
        """The rounded weight (over the gain, if any) as int8, in torch's layout."""
        return from_rows(self._int_rows(), self.weight.shape, self.transposed_groups)

    def dequantized_weight(self) -> torch.Tensor:
        """The weight that `forward` computes with."""
        rows = rotated(self.weight_qparams.dequantize(self._int_rows()), self.rotation)
        if self.input_gain is not None:
            rows = rows * per_column(self.input_gain, rows, getattr(self, "groups", 1))
        return from_rows(rows, self.weight.shape, self.transposed_groups).to(self.weight.dtype)

    def _int_rows(self) -> torch.Tensor:
        rows = to_rows(self.weight.detach().float(), self.transposed_groups)
        if self.input_gain is not None:
            rows = rows / per_column(self.input_gain, rows, getattr(self, "groups", 1))
        return self.weight_qparams.quantize(unrotated(rows, self.rotation))


def _follow_saved_gain(layer: ReferenceLayer, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    """A saved grid is only right with the gain and rotation that it was chosen for, or with none if it had none."""
    if prefix + "weight_scale" in state:
        gain = state.get(prefix + "input_gain")
        layer.input_gain = None if gain is None else gain.to(layer.weight.device, copy=True)
        layer.set_rotation(int(state.get(prefix + "input_rotation", 1)))


def _current_value(module: Any, name: str) -> torch.Tensor | None:
    """A parameter as the module's next call in eval mode would see it, read without side effects."""
    if parametrize.is_parametrized(module, name):
        return copy.deepcopy(module.parametrizations[name]).eval()()  # spectral norm iterates when training
    # The hook-based tools leave a stale attribute between calls.
    original, direction = getattr(module, f"{name}_orig", None), getattr(module, f"{name}_v", None)
    if original is not None and hasattr(module, f"{name}_mask"):
        return original * getattr(module, f"{name}_mask")
    if original is not None and direction is not None:
        matrix = original.movedim(int(getattr(module, "transposed", False)), 0).flatten(1)
        return original / (getattr(module, f"{name}_u") @ matrix @ direction)
    if direction is not None and (length := getattr(module, f"{name}_g", None)) is not None:
        return direction * length / direction.square().sum_to_size(length.shape).sqrt()
    return getattr(module, name)


class Linear(ReferenceLayer, nn.Linear):
    float_types = (nn.Linear,)
    constructor_arguments = ("in_features", "out_features")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input, self.dequantized_weight(), self.bias)


_GEOMETRY = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")


class ReferenceConv(ReferenceLayer, SamePadding):
    """A convolution of any rank."""

    constructor_arguments = (*_GEOMETRY, "padding_mode")
    convolve: ClassVar[Callable[..., torch.Tensor]]
    padding_rule: Any = None
    """Set when the source was a SameConv."""

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        padding = 0
        if self.padding_rule is not None or self.padding == "same":
            input = self.pad_same(input, self.padding_rule or "same")
        elif self.padding_mode == "zeros" or self.padding == "valid":
            padding = self.padding
        else:
            input = F.pad(input, [n for n in reversed(self.padding) for _ in range(2)], self.padding_mode)
        weight = self.dequantized_weight()
        return self.convolve(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class ReferenceConvTranspose(ReferenceLayer):
    """A transposed convolution of any rank."""

    constructor_arguments = (*_GEOMETRY, "output_padding")
    convolve: ClassVar[Callable[..., torch.Tensor]]

    @property
    def transposed_groups(self: Any) -> int:
        return self.groups

    def forward(self: Any, input: torch.Tensor, output_size: Sequence[int] | None = None) -> torch.Tensor:
        extra = self.output_padding if output_size is None else self._padding_for_size(input, output_size)
        weight = self.dequantized_weight()
        return self.convolve(
            input, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _padding_for_size(self: Any, input: torch.Tensor, output_size: Sequence[int]) -> list[int]:
        rank = len(self.kernel_size)
        if len(output_size) not in (rank, input.dim()):
            raise InputError(f"output_size needs {rank} or {input.dim()} numbers, not {len(output_size)}.")
        extra = []
        for axis in range(-rank, 0):
            span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            least = (input.shape[axis] - 1) * self.stride[axis] + span - 2 * self.padding[axis]
            if not least <= output_size[axis] < least + self.stride[axis]:
                raise InputError(
                    f"output_size {list(output_size)} cannot come from an input of {list(input.shape)}: "
                    f"axis {axis} must be from {least} to {least + self.stride[axis] - 1}."
                )
            extra.append(output_size[axis] - least)
        return extra


class Conv1d(ReferenceConv, nn.Conv1d):
    float_types = (nn.Conv1d, SameConv1d)
    convolve = staticmethod(F.conv1d)


class Conv2d(ReferenceConv, nn.Conv2d):
    float_types = (nn.Conv2d, SameConv2d)
    convolve = staticmethod(F.conv2d)


class Conv3d(ReferenceConv, nn.Conv3d):
    float_types = (nn.Conv3d, SameConv3d)
    convolve = staticmethod(F.conv3d)


class ConvTranspose1d(ReferenceConvTranspose, nn.ConvTranspose1d):
    float_types = (nn.ConvTranspose1d,)
    convolve = staticmethod(F.conv_transpose1d)


class ConvTranspose2d(ReferenceConvTranspose, nn.ConvTranspose2d):
    float_types = (nn.ConvTranspose2d,)
    convolve = staticmethod(F.conv_transpose2d)


class ConvTranspose3d(ReferenceConvTranspose, nn.ConvTranspose3d):
    float_types = (nn.ConvTranspose3d,)
    convolve = staticmethod(F.conv_transpose3d)
