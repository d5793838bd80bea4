"""Warns when a served model's inputs do not fit the ranges that calibration gave them.

Kernels clip in silence. So now and then a watch works out, in float, the first values that its program rounds, and
holds a sample of each against its grid. Later values are not looked at: they follow from those.
"""

import contextlib
import contextvars
import inspect
import math
import time
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fxquant import steps
from fxquant.backends.portable import PortableSegment
from fxquant.core.errors import warn
from fxquant.program import dataflow
from fxquant.program.formats import Constants, Quant, rounding_of
from fxquant.program.ownership import private_aliases
from fxquant.program.program import Program, Step

Tensors = Sequence[torch.Tensor]

_TIME_SHARE = 0.002
"""Of a program's time, what looks may take in the long run."""
_EARLY_SECONDS = 0.005
"""Until they have taken this long, looks also come at calls 1, 2, 4, 8 and so on. A mistake is there from the start."""
_SAMPLE = 1 << 14
_MOST_FOR_LAYERS, _MOST_FOR_OPS = 1 << 16, 1 << 24
"""Input values up to which the layers, and the other ops, before a rounding are worth running a second time."""

_CLIPPED_SHARE, _FEWEST_CLIPPED = 0.1, 16
"""Inputs are too large if so many of their values are clipped, and that costs `_CLIPPED_POWER` of their power.

Bell-shaped values get there at three times the size that filled the range. The count keeps out rare spikes, which
may hold all of the power, and the power keeps out values that are only just beyond the range.
"""
_CLIPPED_POWER = 0.1
_FEWEST_LEVELS = 4.0
"""Inputs are too small if they never get so far from zero. Their RMS is then about a level, and their SQNR 11 dB."""
_FAINT_SAMPLES, _FAINT_CALLS = 8, 16
"""That has to hold from the start, for so many different samples and calls. Later it is only the data's quiet part."""
_FAINT_SEQUENCE_CALLS = 1024
"""In place of that for a sequence, as a recording may begin with silence: half a minute in chunks of 30 ms."""
_FAINT_PIXELS = 1 << 17
"""Pictures have no silence, so it is enough if so many values in a row are faint: about one photograph's."""

_is_paused = contextvars.ContextVar("is_paused", default=False)
_claims: dict[int, object] = {}
"""By the ids of the living models that have warned. `setdefault` lets one thread win without a lock."""


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For calls that measure a model and do not serve it. They leave it its one warning."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


@dataclass
class _Evidence:
    """About one rounded value. Zeros are never counted, as padding, masks and a ReLU's output are full of them."""

    layer: str
    quant: Quant
    count: int = 0
    clipped: int = 0
    """These two add up the latest looks in a row that seemed too large."""
    has_filled_range: bool = False
    faint_samples: set[float] = field(default_factory=set)
    faint_pixels: int = 0

    def fault(self, x: torch.Tensor, constants: Constants, calls: int) -> str | None:
        """What is wrong with the values so far, `x` included."""
        grid = rounding_of(self.quant, constants)
        assert grid.inverse is not None
        channel_axis = None if self.quant.gain is None else self.quant.axis
        levels = (_thinned(x, channel_axis) * grid.inverse).nan_to_num_(0, 0, 0)
        least, most = map(float, levels.aminmax())
        peak = max(-least, most)
        # A grid of few bits has few levels to fill.
        if peak < min(_FEWEST_LEVELS, (grid.high - grid.low) / 32):
            may_count = peak > 0 and (x.dim() > 3 or not self.has_filled_range)
            return self._too_small(x, peak, calls) if may_count and not _is_blank(x) else None
        self.has_filled_range, self.faint_pixels = True, 0
        is_beyond = least < grid.low - 1 or most > grid.high + 1
        clipped = _harmful_clipping(levels, grid.low, grid.high) if is_beyond else 0
        if not clipped or _is_blank(x):
            self.count = self.clipped = 0
            return None
        self.clipped, self.count = self.clipped + clipped, self.count + int(levels.count_nonzero())
        if self.clipped < _FEWEST_CLIPPED:
            return None
        share = self.clipped / max(self.count, self.clipped)
        return f"lies far beyond its calibrated range: {share:.0%} of the values are clipped"

    def _too_small(self, x: torch.Tensor, peak: float, calls: int) -> str | None:
        samples = x[:_FAINT_SAMPLES] if x.dim() > 1 else x[None]
        marks = {float(_thinned(sample, None).nan_to_num(0, 0, 0).sum()) for sample in samples}
        if x.dim() > 3 and not marks <= self.faint_samples:
            self.faint_pixels += x.numel()
        self.faint_samples |= marks if len(self.faint_samples) < _FAINT_SAMPLES else set()
        enough = _FAINT_SEQUENCE_CALLS if x.dim() == 3 else _FAINT_CALLS
        has_lasted = (
            not self.has_filled_range and len(self.faint_samples) >= _FAINT_SAMPLES and calls >= enough
        )
        if not (has_lasted or self.faint_pixels >= _FAINT_PIXELS):
            return None
        levels = self.quant.qmax - self.quant.qmin + 1
        return f"lies far below its calibrated range: it reaches only {peak:.2g} of the {levels} levels"


class RangeWatch:
    """Threads share one without a lock. A race can only move a look, or miscount the evidence a little."""

    def __init__(self, program: Program, constants: Constants) -> None:
        self._program, self._constants = program, constants
        self._heads: dict[tuple[bool, bool], tuple[PortableSegment, list[_Evidence]]] = {}
        self._calls, self._spent, self._has_warned = 0, 0.0, False

    def look(self, inputs: Tensors, seconds: float) -> float:
        """After a call that took `seconds`. The result is how many calls may now pass without a look."""
        if self._has_warned or _is_paused.get():
            return math.inf if self._has_warned else 0
        start = time.thread_time()
        self._calls += 1
        if (fault := self._fault(inputs)) and not self._has_warned:
            self._has_warned = True
            _warn_once(fault)
        cost = time.thread_time() - start
        self._spent += cost if self._calls > 1 else 0  # the first look also loads torch's kernels
        gap = int(cost / (_TIME_SHARE * max(seconds, 1e-6)))
        if self._spent < _EARLY_SECONDS:
            is_unsure = any(each.clipped for _, evidence in list(self._heads.values()) for each in evidence)
            gap = 0 if is_unsure else min(gap, self._calls - 1)
        self._calls += gap
        return gap

    def _fault(self, inputs: Tensors) -> str | None:
        size = sum(x.numel() for x in inputs)
        if not size or any(x.is_meta for x in inputs):
            return None
        key = size <= _MOST_FOR_LAYERS, size <= _MOST_FOR_OPS
        head, evidence = self._heads.get(key) or self._heads.setdefault(key, self._head(*key))
        for x, each in zip(head(inputs) if evidence else (), evidence, strict=True):
            if x.numel() and (fault := each.fault(x.detach(), head.constants, self._calls)):
                return f"The input of {each.layer} {fault}"
        return None

    def _head(self, with_layers: bool, with_ops: bool) -> tuple[PortableSegment, list[_Evidence]]:
        """The steps up to the first roundings, without those roundings."""
        program, known, taken = self._program, set(self._program.inputs), list[Step]()
        rounded: dict[str, _Evidence] = {}
        for step in program.steps:
            if isinstance(step, steps.Layer) and (grid := step.input_grid):
                if step.inputs[0] in known:
                    wide = Quant(
                        grid.scale, grid.zero_point, grid.qmin, grid.qmax, step.input_gain, -1 - step.rank
                    )
                    rounded.setdefault(step.inputs[0], _Evidence(step.name, wide))
            elif known.issuperset(dataflow.reads(step)) and _is_cheap(step, with_layers, with_ops):
                taken.append(step)
                for name in step.output_names:
                    if name in program.formats:
                        rounded[name] = _Evidence(_layer_after(program, name), program.formats[name])
                    else:
                        known.add(name)
        needed, kept = set(rounded), list[Step]()
        for step in reversed(taken):
            if not needed.isdisjoint(step.output_names):
                needed.update(dataflow.reads(step))
                kept.insert(0, step)
        head = Program(program.inputs, tuple(rounded), tuple(kept), {})
        constants = private_aliases(self._constants) if rounded else {}
        return PortableSegment(head, constants), list(rounded.values())


def has_ranges(program: Program) -> bool:
    return bool(program.formats) or any(isinstance(s, steps.Layer) and s.input_grid for s in program.steps)


def _harmful_clipping(levels: torch.Tensor, low: float, high: float) -> int:
    """How many values are clipped, or 0 if they are a small share or lose little."""
    levels = levels.double()
    excess = levels - levels.clamp(low - 0.5, high + 0.5)
    clipped = int(excess.count_nonzero())
    is_common = clipped >= _CLIPPED_SHARE * int(levels.count_nonzero())
    return clipped if is_common and excess.square().sum() >= _CLIPPED_POWER * levels.square().sum() else 0


def _is_cheap(step: Step, with_layers: bool, with_ops: bool) -> bool:
    """Whether a look may run it on torch ops. A small dynamic layer passes any size on to the static one after it."""
    if isinstance(step, steps.Layer):
        return with_layers and step.mode != "static" and math.prod(step.weight.shape) <= _MOST_FOR_LAYERS
    if isinstance(step, steps.Convert | steps.ViewStep):
        return True
    return with_ops and (step.mixing.axes == () or step.mixing.slides or isinstance(step, steps.Cat))


def _layer_after(program: Program, value: str) -> str:
    reached, readers = {value}, list[Step]()
    for step in program.steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.output_names)
            readers.append(step)
    return next((step.name for step in readers if isinstance(step, steps.Layer)), value)


def _thinned(x: torch.Tensor, channel_axis: int | None) -> torch.Tensor:
    """A view of about `_SAMPLE` values from all over `x`. Odd strides do not fall in with interleaved data."""
    axes = [axis for axis in range(x.dim()) if axis - x.dim() != channel_axis]
    while x.numel() > _SAMPLE and axes and x.shape[longest := max(axes, key=x.shape.__getitem__)] > 1:
        x = x[(slice(None),) * longest + (slice(None, None, 3),)]
    return x


def _is_blank(x: torch.Tensor) -> bool:
    """Whether most values repeat along some axis, as in a placeholder for warming up and in what layers make of one."""
    x = _thinned(x, None)
    pairs = ((x.narrow(axis, 0, n - 1), x.narrow(axis, 1, n - 1)) for axis, n in enumerate(x.shape) if n > 1)
    return any(((a == b) & (a != 0)).sum() > 0.9 * a.count_nonzero() for a, b in pairs)


def _warn_once(fault: str) -> None:
    """Once for a model, though each of its regions and layers has a watch. They know it only as their caller."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    models = [owner for owner in owners if isinstance(owner, nn.Module)]
    claim = object()
    if models:
        if _claims.setdefault(key := id(models[-1]), claim) is not claim:
            return
        weakref.finalize(models[-1], _claims.pop, key)
    warn(
        f"{fault}, so the model's results may be far off. Prepare the inputs as for calibration (the same scale "
        'and normalisation), calibrate on data like them, or quantize with mode="dynamic". This is said only once.'
    )
