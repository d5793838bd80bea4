"""How an error in each layer reaches the model's outputs, from backward passes through the float model.

Let v be random signs, one for each output value. To first order, a small change dy in a layer's output moves the
outputs by a vector whose squared length is the mean of (g . dy)**2 over v, where g is the gradient of v . outputs
at y. So one backward pass tells every layer which tokens, pixels and channels count.

- Rounding an input adds independent noise to each value, which costs that value's squared gradient.
- A weight's error costs its square in each output, times that output's squared gradient. Taking the gradient's size
  at a position and its shares among the channels as independent, that is a quadratic form in the covariance of the
  patches, each weighted by its position's squared gradient.
"""

from collections.abc import Iterable, Mapping

import torch

from fxquant.accuracy.records import Moments, patches_at
from fxquant.accuracy.replays import Replays, outputs_of
from fxquant.accuracy.trials import RecordedLayer
from fxquant.capture.batches import Arguments
from fxquant.core.torch_private.graphs import shallow_module_copy

_WIDEST_BLOCK = {"linear": 4096, "conv": 2304}
_PATCHES_PER_COLUMN = 6
_FEWEST_PATCHES = 2048
_TOKENS = 512
_EVEN_SHARE = 0.5
"""Each position also gets this share of the mean weight: one draw of v may miss a position that counts."""


class Influence(Moments):
    """The moments of a layer's patches, as the model's outputs weigh them; and what rounding its input costs."""

    def __init__(self, layer: RecordedLayer, pieces: int) -> None:
        call, record = layer.call, layer.record
        self.is_linear = call.module.weight.dim() == 2
        super().__init__(record.groups, record.columns, _WIDEST_BLOCK["linear" if self.is_linear else "conv"])
        self.layer, self._pieces, self.macs = layer, pieces, 0
        # It stays the plain mean. A weighted one rests on a few patches, and cost DINOv2 0.6 dB as a bias.
        self._start_at(record.mean)
        self.row_cost = self.input_cost = self.value_cost = torch.zeros((), device=record.mean.device)
        """Of unit noise: in each output channel; in each input channel; and there for all the input's readers."""
        self._tokens: list[torch.Tensor] = []
        self._token_shares: list[torch.Tensor] = []
        self._random = torch.Generator().manual_seed(0)
        self.twin = shallow_module_copy(call.module)
        """The layer without the hooks that replays add."""

    @property
    def is_usable(self) -> bool:
        return bool(self.count > 0 and (self._products.sum() + self.input_cost.sum()).isfinite())

    def tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Some of a linear's inputs, and the share of `input_cost` that each stands for."""
        shares = torch.cat(self._token_shares)
        return torch.cat(self._tokens), shares / shares.sum()

    def add(self, x: torch.Tensor, at_x: torch.Tensor, at_value: torch.Tensor, at_y: torch.Tensor) -> None:
        """The `at_` tensors are gradients: at the input through this layer alone, through all, and at the output."""
        call = self.layer.call
        axis = call.op.channel_axis(call.module)
        g = at_y.movedim(axis, -1).reshape(-1, at_y.shape[axis])
        if not (0 < (squares := g.square()).sum() < torch.inf and x.sum().isfinite()):
            return
        self.macs += at_y.numel() * self.columns
        self.row_cost = self.row_cost + squares.sum(0)
        inexact = x != 0
        own, whole = (
            (each.square() * inexact).movedim(axis, -1).reshape(-1, x.shape[axis])
            for each in (at_x, at_value)
        )
        self.input_cost, self.value_cost = self.input_cost + own.sum(0), self.value_cost + whole.sum(0)
        if self.is_linear:
            chosen, factors = self._draw(costs := own.sum(1), -(_TOKENS // -self._pieces))
            self._tokens.append(x.reshape(-1, x.shape[-1])[chosen])
            self._token_shares.append(costs[chosen] * factors)
        wanted = -(max(_PATCHES_PER_COLUMN * self.width, _FEWEST_PATCHES) // -self._pieces)
        costs = squares.view(len(g), self.groups, -1).sum(2)
        costs = costs + _EVEN_SHARE * costs.mean(0)
        chosen, factors = self._draw(costs.sum(1), wanted)
        patches = patches_at(call.module, x, at_y.shape, chosen.cpu()).reshape(len(chosen), self.groups, -1)
        sizes = (costs[chosen] * factors[:, None]).sqrt()
        self._accumulate((patches - self._origin) * sizes[..., None], sizes)
        self.count += len(chosen)

    def _draw(self, costs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """At most `count` places, each with a chance that goes with its cost, and how many places each stands for."""
        if len(costs) <= count:
            return torch.arange(len(costs), device=costs.device), torch.ones_like(costs)
        chances = (costs * (count / costs.sum())).nan_to_num(0).clamp(max=1)
        start = torch.rand((), generator=self._random, device="cpu")
        marks = (chances.double().cumsum(0) + start).floor()
        chosen = marks.diff(prepend=marks.new_zeros(1)).nonzero()[:, 0]
        return chosen, 1 / chances[chosen]


Tapped = tuple[Influence, torch.Tensor, torch.Tensor, torch.Tensor]
"""One call of a layer: its own copy of the input, the input, and the output."""


def measure_influence(
    replays: Replays, layers: Mapping[str, RecordedLayer], pieces: Iterable[Arguments]
) -> dict[str, Influence]:
    """For the layers that a gradient reaches."""
    if not replays.fitted:
        return {}
    found = {name: Influence(layer, len(replays.fitted)) for name, layer in layers.items()}
    random, taps = torch.Generator().manual_seed(0), list[Tapped]()

    def tap(name: str, value: torch.Tensor, y: torch.Tensor) -> torch.Tensor | None:
        """Gives the same output, whose gradient goes through tensors that only this layer uses."""
        if name not in found or not y.numel() or not torch.is_grad_enabled():
            return None
        x = value.to(torch.float32, copy=True).requires_grad_()
        product = found[name].twin(x)
        if product.shape != y.shape:
            return None
        taps.append((found[name], x, value if value.requires_grad else x, product))
        return y.detach() + (product - product.detach()).to(y.dtype)

    with replays.route.in_float(tap) as model:
        for piece in pieces:
            with torch.enable_grad():
                probed = [
                    (y, torch.randn(y.shape, generator=random, device="cpu").sign().to(y) / power**0.5)
                    for y, power in zip(outputs_of(model, piece), replays.powers.values(), strict=False)
                    if y.requires_grad and power > 0
                ]
            if probed and taps:
                _add_gradients(taps, probed)
            taps.clear()
    return {name: influence for name, influence in found.items() if influence.is_usable}


def _add_gradients(taps: list[Tapped], probed: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    outputs, probes = zip(*probed, strict=True)
    try:
        gradients = torch.autograd.grad(
            outputs, [x for _, *xs in taps for x in xs], probes, allow_unused=True
        )
    except RuntimeError:  # an op without a derivative, or a write in place that autograd cannot follow
        return
    for index, (influence, x, *_) in enumerate(taps):
        at_x, at_value, at_y = gradients[3 * index : 3 * index + 3]
        if at_y is not None:
            influence.add(x.detach(), at_x, at_x if at_value is None else at_value.float(), at_y)
