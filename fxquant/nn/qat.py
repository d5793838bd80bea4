"""A conv, transposed conv or linear that trains as it will run: with its batch norm folded in, and rounded."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.core.layouts import from_rows, to_rows
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.nn.rounding import DynamicRounding
from fxquant.observers.fake_quant import flag_like
from fxquant.observers.torch_switches import PassesForConvBn, Switchable


class FunctionalNorm(nn.Module):
    """A batch norm that the model spelled as a function, around the model's own tensors.

    `scope` is the path of the float module whose code that was.
    """

    def __init__(
        self, tensors: Mapping[str, torch.Tensor | None], eps: float, momentum: float | None, scope: str
    ) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)
        self.eps, self.momentum, self.scope = eps, momentum or 0.1, scope
        self.learns_statistics = False
        """Whether the model's own code uses each batch's statistics in train mode."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _normalise(self, x, self.training and self.learns_statistics)


def _normalise(bn: Any, x: torch.Tensor, by_batch: bool) -> torch.Tensor:
    tensors = bn.running_mean, bn.running_var, bn.weight, bn.bias
    return F.batch_norm(x, *tensors, by_batch, bn.momentum or 0, bn.eps)


class TrainingLayer(Switchable, metaclass=PassesForConvBn):
    """Holds `layer`'s parameters as `weight` and `bias`, and the batch norm after it, if any, as `bn`."""

    bn_frozen: torch.Tensor

    def __init__(
        self,
        layer: Any,
        transposed_groups: int | None,
        weight_fake_quant: nn.Module,
        bn: Any = None,
        input_rounding: DynamicRounding | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.bn, self.weight_fake_quant, self.input_rounding = bn, weight_fake_quant, input_rounding
        self.transposed_groups = transposed_groups
        self.register_buffer("bn_frozen", torch.zeros((), dtype=torch.uint8, device=layer.weight.device))
        geometry = shallow_module_copy(layer)
        geometry.weight = geometry.bias = None
        self._geometry = (geometry,)  # in a tuple, so that it is no submodule

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.input_rounding is not None and self._rounds:
            input = input + (self.input_rounding(input) - input).detach()
        layer = shallow_module_copy(self._geometry[0])
        vars(layer).update(weight=self.rounded_weight(), bias=self.bias)
        output, bn = layer(input, *args, **kwargs), self.bn
        if bn is None:
            return output
        return _normalise(bn, output, by_batch=False) if self.bn_frozen else bn(output)

    def rounded_weight(self) -> torch.Tensor:
        """The weight rounded as it will be once folded, and then unfolded, since the norm still runs."""
        rows = to_rows(self.weight, self.transposed_groups)
        factor = self._norm_factor()[:, None]
        # A norm that starts at zero hides its channel. The channel must stay alive for the norm to learn.
        is_hidden = factor.abs() < torch.finfo(torch.float32).eps ** 2
        rounded = self.weight_fake_quant(rows * factor)
        if not self._rounds:
            return self.weight
        rows = torch.where(is_hidden, rows, rounded / factor.masked_fill(is_hidden, 1))
        return from_rows(rows, self.weight.shape, self.transposed_groups)

    def folded(self) -> nn.Module:
        """The float torch layer that computes what this one does in eval mode, apart from rounding."""
        layer, factor, bias = shallow_module_copy(self._geometry[0]), self._norm_factor(), self.bias
        rows = to_rows(self.weight, self.transposed_groups) * factor[:, None]
        if self.bn is not None:
            bias = ((0 if bias is None else bias) - self.bn.running_mean) * factor
            bias = bias if self.bn.bias is None else bias + self.bn.bias
        layer.weight = nn.Parameter(from_rows(rows, self.weight.shape, self.transposed_groups).detach())
        layer.bias = None if bias is None else nn.Parameter(bias.detach())
        return layer.eval()

    @property
    def _rounds(self) -> bool:
        return bool(getattr(self.weight_fake_quant, "fake_quant_enabled", True))

    def _norm_factor(self) -> torch.Tensor:
        if self.bn is None:
            return self.weight.new_ones(1)
        factor = (self.bn.running_var + self.bn.eps).rsqrt()
        return factor if self.bn.weight is None else factor * self.bn.weight.detach()

    def freeze_bn_stats(self) -> None:
        self.bn_frozen = flag_like(self.bn_frozen, True)

    def update_bn_stats(self) -> None:
        self.bn_frozen = flag_like(self.bn_frozen, False)

    def extra_repr(self) -> str:
        return f"{type(self._geometry[0]).__name__}, weight {tuple(self.weight.shape)}"


def freeze_bn_stats(mod: nn.Module) -> None:
    """For `model.apply`: folded batch norms use their running statistics, and stop updating them."""
    if isinstance(mod, Switchable) and (freeze := getattr(mod, "freeze_bn_stats", None)):
        freeze()


def update_bn_stats(mod: nn.Module) -> None:
    """For `model.apply`: undo `freeze_bn_stats`."""
    if isinstance(mod, Switchable) and (update := getattr(mod, "update_bn_stats", None)):
        update()
