"""A float weight whose products are observed, or rounded for training."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import nn

from fxquant.config.scheme import Scheme
from fxquant.core.errors import StateError
from fxquant.core.layouts import from_rows, to_rows
from fxquant.core.torch_private.dispatch import without_subclasses, write_count
from fxquant.core.torch_private.modules import children_table
from fxquant.eager.layers.finding import Candidate
from fxquant.eager.layers.marked import CASTS, SUFFIX, Marked, Quantizer, transposes
from fxquant.eager.layers.uses import EMBEDDING, Form, Geometry, Use, in_float
from fxquant.eager.layers.weighted_uses import WeightedUse
from fxquant.nn.rounding import DynamicRounding
from fxquant.observers.fake_quant import FakeQuantSite, fake_quantizer, row_fake_quantizer
from fxquant.observers.presets import uint8_activation_observer
from fxquant.observers.site import ObserverSite
from fxquant.program.sizes import Shape

_KINDS = (None, "linear", "conv", "conv_transpose", "recurrent", "stacked_linear")
_ORDERS = tuple(itertools.permutations(range(3)))
"""Of a stacked weight's axes. A record has their number where a matrix's says whether it is flipped."""
_MOST_AXES = 3
_RECORD = 4 + 5 * _MOST_AXES + 1


class WatchedView(Marked):
    """A cast or transposed weight."""

    @classmethod
    def weighted_call(cls, use: WeightedUse) -> Any:
        with without_subclasses():
            return use.with_weights([_weight_for(use, weight) for weight in use.weights])

    @classmethod
    def other_call(cls, func: Any, args: Any, kwargs: Any) -> Any:
        with without_subclasses():
            result, flips = func(*args, **kwargs), transposes(func, args)
            is_cast = func in CASTS and isinstance(args[0], cls) and isinstance(result, torch.Tensor)
            if not (flips or (is_cast and result is not args[0] and result.is_floating_point())):
                return result
            view = result.as_subclass(WatchedView)
        view.quantizer, view.is_transposed = args[0].quantizer, args[0].is_transposed != flips
        return view


class Watched(WatchedView, nn.Parameter):
    """The model's own parameter takes on this class, so an optimizer that holds it goes on working."""

    __torch_function__ = vars(Marked)["__torch_function__"]  # nn.Parameter switches it off

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
        own = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo.setdefault(id(self), mark(own, copy.deepcopy(self.quantizer, memo)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return mark, (nn.Parameter(self.detach(), self.requires_grad), self.quantizer)


def _weight_for(use: WeightedUse, weight: Any) -> torch.Tensor:
    if not isinstance(weight, WatchedView) or not isinstance(watcher := weight.quantizer, Watcher):
        return weight
    # To a watcher the call is one on the parameter itself, with so many rows in a sample.
    rows = torch.empty(1, use.positions, 1, device="meta")
    if weight.is_transposed:
        return watcher.weight_for(Use(rows, weight.mT, None, use.form.transposed())).mT
    return watcher.weight_for(Use(rows, weight, None, use.form))


def mark(parameter: Any, quantizer: Quantizer) -> Watched:
    parameter.__class__, parameter.quantizer = Watched, quantizer
    return parameter


def unwatched(parameter: Any) -> nn.Parameter:
    if isinstance(parameter, Watched):
        del parameter.quantizer
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    return parameter


class _Copies(list[ObserverSite]):
    """The sites of a watcher's deep copies that have seen data. Some libraries run only a copy of a model."""

    originals: tuple["_Copies", ...] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Copies":
        own = _Copies()
        own.originals = (*self.originals, self)
        return own

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _Copies, ()


class Watcher(Quantizer):
    """Observes a layer's input.

    Its site also holds `use`, which says what kind of layer the weight was found to be, and the greatest input.
    So observer state is enough to convert a model that was never called.
    """

    def __init__(self, name: str, scheme: Scheme, form: Form | None, site: ObserverSite) -> None:
        super().__init__(name)
        self.scheme, self.expected, self.site = scheme, form, site
        site.register_buffer("use", torch.zeros(_RECORD, dtype=torch.int64))
        self.calls = self.rewrites = 0
        self.listener: Any = None
        """Is shown each use and its result, and may return another result."""
        self._stamp: tuple[int, int] | None = None
        self.copies = _Copies()

    def run(self, use: Use) -> torch.Tensor | None:
        if use.form == EMBEDDING or not use.x.is_floating_point():
            return None
        with without_subclasses():
            result = in_float(use, use.weight)  # first, so that an input which torch refuses is not observed
            if self._takes(use):
                self.site(use.x.detach().float())
                if self.listener is not None and (other := self.listener(self, use, result)) is not None:
                    return other
        return result

    def weight_for(self, use: Use) -> torch.Tensor:
        """What a `WeightedUse` is to take in the place of this weight."""
        if use.form != EMBEDDING:
            self._takes(use)
        return use.weight

    @property
    def is_rewritten(self) -> bool:
        """Whether the model's code changes the weight in its calls, as a max-norm constraint does."""
        return 2 * self.rewrites >= max(self.calls - 1, 1)

    def seen(self) -> tuple[Form, Geometry, Shape] | None:
        """The first use, and the greatest lengths of any input but for its batch and channels, which are 1."""
        kind, flipped, groups, dims, *rest = self.site.get_buffer("use").tolist()
        if not kind:
            return None
        is_stacked = _KINDS[kind % len(_KINDS)] == "stacked_linear"
        rank = 0 if is_stacked else -1 - (self.site.channel_axis or -1)
        stride, before, after, dilation, lengths = (
            tuple(rest[i : i + rank]) for i in range(0, 15, _MOST_AXES)
        )
        if not (
            0 < kind < len(_KINDS)
            and 0 <= flipped < len(_ORDERS)
            and rank < dims < 64
            and min(groups, rest[-1], *stride, *dilation, *lengths) > 0
        ):
            raise StateError(f"The observer state of {self.name!r} is damaged. Calibrate again.")
        geometry = Geometry(stride, tuple(zip(before, after, strict=True)), dilation, (0,) * rank)
        shape = (1, 1, *lengths) if rank else (1, 1) if dims <= 2 else (1, rest[-1], 1)
        order = (False, groups, _ORDERS[flipped]) if is_stacked else (bool(flipped), groups)
        return Form(_KINDS[kind], *order), geometry, shape  # type: ignore[arg-type]

    def positions(self) -> int:
        """About how many rows or pixels of one sample the layer works on."""
        if (seen := self.seen()) is None:
            return 1
        form, geometry, shape = seen
        return max(math.prod(shape) // (math.prod(geometry.stride) if form.kind == "conv" else 1), 1)

    def _takes(self, use: Use) -> bool:
        """Notes the use. A weight is one kind of layer; a product of another form is left to torch."""
        (stride, padding, dilation, _), shape, record = use.geometry, use.x.shape, self.site.get_buffer("use")
        order = _ORDERS.index(use.form.axes) if use.form.axes else int(use.form.flipped)
        start = [_KINDS.index(use.form.kind), order, use.form.groups]
        known = record.tolist()
        if not use.x.numel() or (known[0] and known[:3] != start):
            return False
        for copies in () if known[0] else self.copies.originals:
            copies.append(self.site)
        lengths = shape[len(shape) - len(stride) :]
        parts = stride, [n for n, _ in padding], [n for _, n in padding], dilation, lengths
        now = [
            *start,
            len(shape),
            *(n for part in parts for n in (*part, 0, 0, 0)[:_MOST_AXES]),
            math.prod(shape[1:-1]),
        ]
        if (greatest := list(map(max, known, now))) != known:
            with torch.inference_mode(False):
                self.site.use = torch.tensor(greatest, device=record.device)
        if isinstance(use.weight, Watched):
            stamp, self._stamp = self._stamp, (use.weight.data_ptr(), write_count(use.weight))
            self.calls, self.rewrites = self.calls + 1, self.rewrites + (stamp not in (None, self._stamp))
        return True

    def extra_repr(self) -> str:
        return self.scheme.label


class Trainer(Watcher):
    """Rounds a layer's input and weight as int8 will, and lets gradients through."""

    is_rewritten = False

    def __init__(self, name: str, scheme: Scheme, form: Form | None, site: ObserverSite) -> None:
        super().__init__(name, scheme, form, site)
        self.weight_fake_quant = row_fake_quantizer(scheme.weight)

    def run(self, use: Use) -> torch.Tensor | None:
        is_lookup = use.form == EMBEDDING
        with without_subclasses():
            if not (
                self.scheme.mode == "weight_only"
                if is_lookup
                else use.x.is_floating_point() and self._takes(use)
            ):
                return None
            x, rounds = use.x, bool(getattr(self.weight_fake_quant, "fake_quant_enabled", True))
            if self.scheme.mode == "static":
                x = self.site(x.float()).to(x.dtype)
            elif self.scheme.mode == "dynamic" and rounds:
                rounding = DynamicRounding(-1 - len(use.geometry.stride), self.scheme.input_qmax)
                x = x + (rounding(x.float()).to(x.dtype) - x).detach()
            return in_float(use._replace(x=x), self.rounded(use.weight, use.form))

    def weight_for(self, use: Use) -> torch.Tensor:
        is_rounded = self.scheme.mode == "weight_only" if use.form == EMBEDDING else self._takes(use)
        return self.rounded(use.weight, use.form) if is_rounded else use.weight

    def rounded(self, weight: torch.Tensor, form: Form) -> torch.Tensor:
        if form == EMBEDDING:  # A table's gradient may be sparse, which views do not take.
            return self.weight_fake_quant(weight.float()).to(weight.dtype)
        layout, groups = form.layout(weight), form.groups if form.kind == "conv_transpose" else None
        rows = self.weight_fake_quant(to_rows(layout, groups).float())
        return form.restored(from_rows(rows, layout.shape, groups).to(weight.dtype))


def watch(candidate: Candidate, scheme: Scheme, trains: bool, fingerprint: str) -> None:
    slot, weight = candidate.slot, candidate.slot.weight
    if trains:
        made = fake_quantizer(scheme.activation or uint8_activation_observer)
        site: ObserverSite = FakeQuantSite(f"{slot.name}:in", made)
    else:
        site = ObserverSite(f"{slot.name}:in", (scheme.activation or uint8_activation_observer)())
    site.channel_axis, site.fingerprint = 1 - weight.dim(), fingerprint
    watcher = (Trainer if trains else Watcher)(slot.name, scheme, candidate.form, site)
    if isinstance(watcher, Trainer):
        watcher.to(weight.device)
        if (
            candidate.form is not None
        ):  # per-channel buffers get their shapes before DDP or a checkpoint sees them
            watcher.rounded(weight.detach(), candidate.form)
    children_table(slot.module)[slot.attribute + SUFFIX] = watcher.train(slot.module.training)
    mark(weight, watcher)
