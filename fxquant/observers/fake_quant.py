"""Rounding that gradients pass through, for quantization-aware training."""

import contextlib
from typing import Any, Self

import torch
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.core.qparams import ActivationQParams
from fxquant.core.torch_private.autograd import is_in_backward
from fxquant.observers import grids
from fxquant.observers.averaging import MovingAverageMinMaxObserver
from fxquant.observers.base import Factory, ObserverBase, take_saved_shapes
from fxquant.observers.kinds import is_a
from fxquant.observers.site import ObserverSite
from fxquant.observers.torch_switches import Switchable, register_fake_quantizer


@torch.inference_mode(False)
def flag_like(flag: torch.Tensor, value: bool) -> torch.Tensor:
    """A new value for a buffer that holds a switch, which stays writable wherever it was made."""
    return torch.full_like(flag, value)


class _StraightThrough(torch.autograd.Function):
    """Rounds to a grid. The gradient passes unchanged, except where the value was clipped."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> Any:
        steps = (x / scale).round()
        clipped = steps.clamp(low, high)
        ctx.save_for_backward(clipped == steps)
        return (clipped * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient * ctx.saved_tensors[0], None, None, None


class FakeQuantize(Switchable, ObserverBase):
    """Shows each tensor to an observer, and returns it rounded to the observer's grid.

    Observing and rounding are switched separately, and whatever `train()` and `eval()` say.
    """

    scale: torch.Tensor
    zero_point: torch.Tensor
    observer_enabled: torch.Tensor
    fake_quant_enabled: torch.Tensor
    has_grid: torch.Tensor

    def __init__(
        self,
        observer: Factory = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        is_dynamic: bool = False,
        **observer_kwargs: Any,
    ) -> None:
        given = {"quant_min": quant_min, "quant_max": quant_max, "is_dynamic": is_dynamic or None}
        inner: Any = observer(**{name: v for name, v in given.items() if v is not None}, **observer_kwargs)
        super().__init__(inner.dtype, getattr(inner, "is_dynamic", False))
        self.activation_post_process = inner
        self.quant_min, self.quant_max = grids.word_limits(inner)
        self.qscheme = getattr(inner, "qscheme", torch.per_tensor_affine)
        self.ch_axis = getattr(inner, "ch_axis", 0)
        self.group_size: int | None = getattr(inner, "group_size", None)
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("zero_point", torch.zeros(1))
        for name, value in (("observer_enabled", 1), ("fake_quant_enabled", 1), ("has_grid", 0)):
            self.register_buffer(name, torch.tensor([value], dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(take_saved_shapes)
        if is_a(inner, "FixedQParamsObserver"):
            self._take_grid()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # A checkpointed block runs again in backward, and has to round as it did.
        if self.observer_enabled[0] and not is_in_backward():
            self.observe(x)
        if not (self.fake_quant_enabled[0] and self.has_grid[0]):
            return x
        scale, zero_point = (self._per_element(part, x) for part in (self.scale, self._zero_point()))
        offset = (zero_point - zero_point.round()) * scale if zero_point.frac().any() else None
        limits = self.quant_min - zero_point.round(), self.quant_max - zero_point.round()
        if offset is None:
            return _StraightThrough.apply(x, scale, *limits)
        return _StraightThrough.apply(x + offset, scale, *limits) - offset

    @torch.inference_mode(False)  # or the new buffers could not be loaded into, or averaged, outside it
    def observe(self, x: torch.Tensor) -> None:
        values = x.detach().float()
        if not values.sum().isfinite() and self.qscheme in grids.PER_TENSOR:
            values = values[values.isfinite()]
        if values.numel():
            self.activation_post_process(values)
            self._take_grid()

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The grid that `forward` last rounded to."""
        is_fractional = self.qscheme == torch.per_channel_affine_float_qparams
        return self.scale, self.zero_point if is_fractional else self._zero_point().int()

    def enable_fake_quant(self, enabled: bool = True) -> Self:
        self.fake_quant_enabled = flag_like(self.fake_quant_enabled, enabled)
        return self

    def disable_fake_quant(self) -> Self:
        return self.enable_fake_quant(False)

    def enable_observer(self, enabled: bool = True) -> Self:
        self.observer_enabled = flag_like(self.observer_enabled, enabled)
        return self

    def disable_observer(self) -> Self:
        return self.enable_observer(False)

    def extra_repr(self) -> str:
        return f"{self.quant_min}..{self.quant_max}, observing={bool(self.observer_enabled)}"

    def _zero_point(self) -> torch.Tensor:
        """In an averaged copy of the model, the buffer lies between whole numbers."""
        is_fractional = self.qscheme == torch.per_channel_affine_float_qparams
        return self.zero_point if is_fractional else self.zero_point.round()

    def _take_grid(self) -> None:
        grid = self.activation_post_process.calculate_qparams()
        self.scale, self.zero_point = (torch.as_tensor(t).detach().to(self.scale, copy=True) for t in grid)
        self.has_grid = torch.ones_like(self.has_grid)

    def _per_element(self, values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if self.group_size is not None:
            return values.repeat_interleave(self.group_size, 1)[:, : x.shape[1]]
        if values.numel() == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * (x.dim() - 1 - self.ch_axis % x.dim()))


register_fake_quantizer(FakeQuantize)


class FusedMovingAvgObsFakeQuantize(FakeQuantize):
    """`FakeQuantize` with the defaults of torch.ao's class of this name."""

    def __init__(
        self,
        observer: Factory = MovingAverageMinMaxObserver,
        quant_min: int = 0,
        quant_max: int = 255,
        **observer_kwargs: Any,
    ) -> None:
        super().__init__(observer, quant_min, quant_max, **observer_kwargs)


class FixedQParamsFakeQuantize(FakeQuantize):
    """`FakeQuantize` on a grid that is known beforehand."""

    def __init__(self, observer: Factory) -> None:
        super().__init__(observer)
        if not is_a(self.activation_post_process, "FixedQParamsObserver"):
            raise ConfigError(
                "FixedQParamsFakeQuantize needs FixedQParamsObserver.with_args(...) as observer."
            )


def fake_quantizer(factory: Factory) -> Any:
    """What `factory` makes if that rounds, as ours and torch.ao's fake quantizers do; else that, wrapped."""
    made = factory()
    return made if hasattr(made, "enable_fake_quant") else FakeQuantize(lambda: made)


def row_fake_quantizer(factory: Factory) -> Any:
    """For a weight, which is rounded as rows, one per output channel."""
    made = fake_quantizer(factory)
    for part in made.modules():
        if hasattr(part, "ch_axis"):
            part.ch_axis = 0
    return made


class LastGrid(ObserverBase):
    """The grid that a fake quantizer last rounded to. torch.ao's would work out a slightly different one."""

    def __init__(self, source: Any) -> None:
        super().__init__(source.dtype)
        self.quant_min, self.quant_max = grids.word_limits(source)
        self.group_size = getattr(source, "group_size", None)
        is_foreign = hasattr(source, "scale") and not isinstance(source, FakeQuantize)
        self.grid = (source.scale, source.zero_point) if is_foreign else source.calculate_qparams()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.grid


class FakeQuantSite(ObserverSite):
    """A site whose observer is a fake quantizer, and whose readers get the rounded tensor.

    An EMA copy of the model averages the buffers from outside, often from before the first batch. That ruins
    the fake quantizer's: its range starts at infinity, its scale at 1, and its integer flags are skipped or
    truncated. So the site also keeps `weighted_grid`, which is zero until there is a grid, and from then on
    (1, scale, scale * zero point). Any average of such vectors, divided by its first element, is the average
    of the grids alone. The site restores the fake quantizer from it before that is used.
    """

    observed: torch.Tensor
    weighted_grid: torch.Tensor

    def __init__(self, name: str, observer: nn.Module) -> None:
        super().__init__(name, observer)
        self.register_buffer("observed", torch.zeros((), dtype=torch.uint8))
        self.register_buffer("weighted_grid", torch.zeros(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() == 0:
            return x
        self._recover_from_averaging()
        if not self.observed and self.observer.observer_enabled[0] and x.detach().isfinite().any():
            self.observed = flag_like(self.observed, True)
        if not self.has_range:
            return x
        rounded = self.observer(x)
        self._note_grid()
        return rounded

    def qparams(self) -> ActivationQParams:
        if not self.has_range:
            return super().qparams()  # which raises
        self._recover_from_averaging()
        last = LastGrid(self.observer)
        scale, zero_point = last.calculate_qparams()
        return grids.unsigned_grid(float(scale), int(zero_point), last.quant_min, last.quant_max)

    @property
    def has_data(self) -> bool:
        return bool(self.observed or self.weighted_grid[0] > 0)

    @property
    def has_range(self) -> bool:
        inner = getattr(self.observer, "activation_post_process", None)
        return self.has_data or is_a(inner, "FixedQParamsObserver")

    @torch.inference_mode(False)
    def _note_grid(self) -> None:
        if self.observed and hasattr(self.observer, "scale") and self.observer.scale.numel() == 1:
            scale, zero_point = (part.detach().float().reshape(()) for part in LastGrid(self.observer).grid)
            self.weighted_grid = torch.stack((torch.ones_like(scale), scale, scale * zero_point))

    @torch.inference_mode(False)
    def _recover_from_averaging(self) -> None:
        weight, scale, offset = self.weighted_grid.tolist()
        inner: Any = getattr(self.observer, "activation_post_process", None)
        has_limits = not hasattr(inner, "min_val") or inner.min_val.isfinite().all()
        if not (weight > 0 and scale > 0) or (weight == 1 and self.observed and has_limits):
            return
        scale, zero_point = scale / weight, round(offset / scale)
        if hasattr(inner, "reset_min_max_vals"):
            with contextlib.suppress(NotImplementedError):  # as torch.ao's histogram says
                inner.reset_min_max_vals()
                inner((self.weighted_grid.new_tensor(grids.word_limits(self.observer)) - zero_point) * scale)
        self.observer.scale.detach().fill_(scale)
        self.observer.zero_point.detach().fill_(zero_point)
        if isinstance(self.observer, FakeQuantize):
            self.observer.has_grid = flag_like(self.observer.has_grid, True)
        self.observed = flag_like(self.observed, True)
        self._note_grid()

    # Version 0.1 stored no `weighted_grid`. The next batch fills it.
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "weighted_grid"):
            self.register_buffer("weighted_grid", torch.zeros(3, device=self.observed.device))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}observed" in state_dict:
            state_dict.setdefault(f"{prefix}weighted_grid", torch.zeros(3))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _switch(module: nn.Module, method: str, enabled: bool) -> None:
    if hasattr(module, "enable_fake_quant") and hasattr(module, "enable_observer"):
        getattr(module, method)(enabled)


def enable_fake_quant(mod: nn.Module) -> None:
    """For `model.apply`: round again."""
    _switch(mod, "enable_fake_quant", True)


def disable_fake_quant(mod: nn.Module) -> None:
    """For `model.apply`: compute in float."""
    _switch(mod, "enable_fake_quant", False)


def enable_observer(mod: nn.Module) -> None:
    """For `model.apply`: let the ranges follow the data again."""
    _switch(mod, "enable_observer", True)


def disable_observer(mod: nn.Module) -> None:
    """For `model.apply`: freeze the ranges."""
    _switch(mod, "enable_observer", False)
