"""Training for the ops whose weights are rounded without statistics.

Only weights are rounded. Their inputs get a range for each row, which adds little noise and never clips, and
leaving that out lets torch's own fused recurrent kernels do the training.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxquant.core.qparams import WeightQParams
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.observers.fake_quant import LastGrid
from fxquant.observers.weights import weight_qparams


class WeightRounding(nn.Module):
    """Rounds a weight whose `axes`, in that order, list its rows and then run along one."""

    def __init__(self, fake_quant: nn.Module, axes: tuple[int, ...]) -> None:
        super().__init__()
        self.weight_fake_quant, self.axes = fake_quant, axes
        self.is_covered = True
        """False after loading a checkpoint from before the op had a kernel, which goes on training in float."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        if not self.is_covered:
            return weight
        if self.axes == (0, 1):  # A bag's gradient may be sparse, which views do not take.
            return self.weight_fake_quant(weight)
        turned = weight.permute(self.axes)
        rounded = self.weight_fake_quant(turned.flatten(0, -2)).reshape(turned.shape)
        return rounded.permute([self.axes.index(axis) for axis in range(weight.dim())])

    def grid(self, rows: torch.Tensor) -> WeightQParams:
        """That of the next call. The last optimizer step has moved the weight since the last."""
        self.weight_fake_quant(rows)
        return weight_qparams(functools.partial(LastGrid, self.weight_fake_quant), rows)


class TrainingModule(nn.Module):
    """Holds the parameters of one of torch's modules under their own names, and calls it with some rounded."""

    def __init__(self, module: nn.Module, roundings: Mapping[str, WeightRounding]) -> None:
        super().__init__()
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)
        self.roundings, self._names = nn.ModuleDict(roundings), list(parameters)
        self.wrapped = (module,)  # in a tuple, so that it is no submodule
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module, own = (
            shallow_module_copy(self.wrapped[0]),
            {name: getattr(self, name) for name in self._names},
        )
        rounded = {name: rounding(own[name]) for name, rounding in self.roundings.items()}
        vars(module).update(own | rounded, training=self.training)
        return module(*args, **kwargs)

    def plain(self) -> nn.Module:
        module = shallow_module_copy(self.wrapped[0])
        for name in self._names:
            setattr(module, name, getattr(self, name))
        return module.eval()

    def extra_repr(self) -> str:
        return repr(self.wrapped[0])


def roundings_of(module: nn.Module | None) -> list[WeightRounding]:
    return [] if module is None else [part for part in module.modules() if isinstance(part, WeightRounding)]
