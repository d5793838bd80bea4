"""What an op tells the passes."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.registry import Call, Op
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample
from fxquant.program.mixing import Mixing
from fxquant.program.program import Step


class Operands(enum.Enum):
    """Whether an op's operands may be stored as uint8. Even so they are only on the way to an int8 layer."""

    FLOAT = enum.auto()
    COMMUTE = enum.auto()
    """The op moves or picks values, so rounding before it or after it gives the same integers."""
    ROUNDED = enum.auto()
    """The op computes new values. Operands are observed, and rounded if their ranges allow it."""


class KernelOp(Op):
    """An op that can run inside a region."""

    operands = Operands.FLOAT
    is_view = False
    """torch does it for free, so it joins a region only between two steps that compute something."""
    starts_region = False
    """The op is worth a region of its own. Others join one only if they are connected to such an op."""
    joins_readers = False
    """torch's op is so slow that a call joins the region that reads it, even with no path to or from a layer."""
    fuses_activation = False
    """Its step has an `activation`, into which a following one goes."""
    weighs_operands = False
    """`error_gain` asks for the peaks of operands, so even those that are never rounded are observed."""

    why_no_step: str | None = None
    """For an op without a step of its own: why a call that no rewrite has replaced stays in float."""

    def normalise(self, call: Call) -> None:
        """Rewrite the call into the form that the other methods expect. The result must not change."""

    def step(self, call: Call, build: StepBuilder) -> Step:
        """The kernel step for this call. Raises `Unsupported` with the reason if there is none."""
        if self.why_no_step is not None:
            raise Unsupported(self.why_no_step)
        raise NotImplementedError

    def results(self, call: Call) -> list[Node]:
        """For a call that gives a tuple, the nodes that pick the step's outputs out of it."""
        return []

    def mixing(self, call: Call) -> Mixing | None:
        """That of the call's step, if it has one."""
        try:
            return self.step(call, StepBuilder(call.node)).mixing
        except Unsupported:
            return None

    def samples(self) -> Iterable[Sample]:
        """Calls that use each spelling. Only tests ask for them."""
        return ()

    def roundable(self, call: Call) -> list[Node]:
        """The operands that `operands` speaks of."""
        return [call["input"]]

    def keeps_range(self, call: Call) -> bool:
        """For an op that commutes with rounding: whether its result holds only zeros and values of its input."""
        return True

    def error_gain(self, call: Call, operand: Node, peak: Callable[[Node], float]) -> float:
        """By how much a rounding error in `operand` grows. `peak` gives an operand's largest magnitude."""
        return 1.0


KernelCall = Call[KernelOp]


def setting(call: Call, name: str) -> Any:
    """An argument that must be the same in every call."""
    if not is_constant(call[name]):
        raise Unsupported(f"its {name} is computed at run time")
    return constant_value(call[name])


def per_axis(call: Call, name: str, rank: int) -> tuple[Any, ...]:
    """A setting that is one number, or one for each of `rank` axes."""
    return one_per_axis(setting(call, name), rank)


def one_per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * rank if len(values) == 1 else values
