"""Typed LLVM values with Python's operators.

Python numbers become constants, and a scalar beside a vector is repeated in every lane. Integers are
signed and wrap around; floats round after every operation. `pointer + n` moves by n bytes.
"""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Union

if TYPE_CHECKING:
    from fxquant.backends.cpu.codegen.instructions import Instructions

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    """A scalar type, or with `lanes` a vector of them: `F32.x(8)`."""

    element: str
    lanes: int = 0

    def x(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    @property
    def bits(self) -> int:
        """Of one element."""
        return _BITS[self.element]

    @property
    def size(self) -> int:
        """Of the whole, in bytes."""
        return self.bits * max(self.lanes, 1) // 8

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def literal(self, number: float) -> str:
        if self.is_float:
            exact = struct.unpack("f", struct.pack("f", number))[0] if self.bits == 32 else number
            text = "0x" + struct.pack(">d", exact).hex()
        elif number != int(number):
            raise TypeError(f"{number} is not an {self.element}")
        else:
            text = str(int(number))
        return f"splat ({self.element} {text})" if self.lanes else text

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


BOOL, I8, I16, I32, I64, F32, F64, PTR = map(Type, _BITS)

Operand = Union["Value", int, float]
Operator = Callable[["Value", Operand], "Value"]


def _operator(integer: str | None, real: str | None, flipped: bool = False) -> Operator:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.alike(other, self) if flipped else self.code.alike(self, other)
        instruction = real if left.type.is_float else integer
        if instruction is None:
            raise TypeError(f"{left.type} has no {integer or real}")
        compares = "cmp" in instruction
        result = BOOL.x(left.type.lanes) if compares else left.type
        return self.code.assign(result, f"{instruction} {left}, {right.name}")

    return apply


class Value:
    """The result of an instruction, or a constant."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: "Instructions", type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs: use `when` or `where`.")

    def __add__(self, other: Operand) -> "Value":
        if self.type == PTR:
            return self.code.assign(PTR, f"getelementptr i8, {self}, {self.code.value(other, I64)}")
        return self._add(other)

    _add, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator(None, "fdiv"), _operator(None, "fdiv", True)
    # These two round towards zero, so they agree with Python's only where nothing is negative.
    __floordiv__, __mod__ = _operator("sdiv", None), _operator("srem", None)
    __and__, __or__, __xor__ = _operator("and", None), _operator("or", None), _operator("xor", None)
    __lshift__, __rshift__ = _operator("shl", None), _operator("ashr", None)
    shift_in_zeros = _operator("lshr", None)
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")
    # `0 <= self < limit` in one comparison, for a limit that is not negative.
    within = _operator("icmp ult", None)

    def __neg__(self) -> "Value":
        return self.code.assign(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def to(self, element: Type, signed: bool = True) -> "Value":
        """The same numbers with another element type. Pass `signed=False` for uint8."""
        source, result = self.type, element.x(self.type.lanes)
        if source == result:
            return self
        if source.is_float and result.is_float:
            instruction = "fpext" if result.bits > source.bits else "fptrunc"
        elif source.is_float:
            instruction = "fptosi"
        elif result.is_float:
            return self.code.assign(
                result, f"sitofp {self.to(I32, signed) if source.bits < 32 else self} to {result}"
            )
        elif result.bits < source.bits:
            instruction = "trunc"
        else:
            instruction = "sext" if signed else "zext"
        with self.code.as_early_as(self):
            return self.code.assign(result, f"{instruction} {self} to {result}")

    def view(self, element: Type) -> "Value":
        """The same bits as elements of another type."""
        lanes = self.type.bits * max(self.type.lanes, 1) // element.bits
        result = element.x(lanes if self.type.lanes or lanes > 1 else 0)
        return self if result == self.type else self.code.assign(result, f"bitcast {self} to {result}")

    def splat(self, lanes: int) -> "Value":
        if self.type.lanes == lanes:
            return self
        single = self.type.x(1)
        with self.code.as_early_as(self):
            return self.code.assign(single, f"insertelement {single} poison, {self}, i64 0").shuffle(
                [0] * lanes
            )

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The listed lanes of this vector, followed by `other` if given."""
        second = f"{self.type} poison" if other is None else other
        mask = self.code.constants(I32, order)
        return self.code.assign(self.type.x(len(order)), f"shufflevector {self}, {second}, {mask}")

    def part(self, start: int, lanes: int) -> "Value":
        return self if lanes == self.type.lanes else self.shuffle(range(start, start + lanes))

    def split(self, lanes: int) -> list["Value"]:
        return [self.part(start, lanes) for start in range(0, self.type.lanes, lanes)]

    def lane(self, index: "Value | int") -> "Value":
        return self.code.assign(self.type.x(0), f"extractelement {self}, {self.code.value(index, I64)}")

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        return self.code.assign(self.type, f"insertelement {self}, {scalar}, i64 {index}")
