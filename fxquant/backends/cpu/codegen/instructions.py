"""Straight-line code: constants, arithmetic that has no Python operator, loads and stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from fxquant.backends.cpu.codegen.values import BOOL, F32, I32, I64, PTR, Operand, Type, Value
from fxquant.program.functions import ROOT_OF_HALF_BITS


class InstructionSet(Protocol):
    """What these instructions need of a `Target`."""

    lanes: int
    vector_constraint: str

    def round(self, k: "Instructions", x: Value) -> Value: ...


class Instructions:
    """The text of one function. It is written directly, which is several times as fast as `llvmlite.ir`.

    It is also the `Math` that `kernels.formulas` takes.
    """

    def __init__(self, target: InstructionSet) -> None:
        self.target = target
        self.lanes = target.lanes
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._names = 0
        self._entry: list[str] = []
        self._known_at_entry: set[str] = set()
        self._hoisted: dict[str, Value] = {}

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write code that runs once, before everything else."""
        lines, self.lines = self.lines, self._entry
        yield
        self.lines = lines

    def as_early_as(self, value: Value) -> AbstractContextManager[None]:
        """At the entry if `value` is known there. LLVM itself moves nothing out of a branch in a loop."""
        return self.at_entry() if value.name in self._known_at_entry else nullcontext()

    def fresh_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def assign(self, type: Type, instruction: str) -> Value:
        name = "%" + self.fresh_name()
        self.lines.append(f"{name} = {instruction}")
        if self.lines is self._entry:
            self._known_at_entry.add(name)
        return Value(self, type, name)

    def value(self, operand: Operand, type: Type) -> Value:
        """A number or a scalar as a value of `type`."""
        if not isinstance(operand, Value):
            return Value(self, type, type.literal(operand))
        if operand.type.element != type.element:
            raise TypeError(f"expected {type}, got {operand.type}")
        return operand.splat(type.lanes)

    def constants(self, element: Type, numbers: Sequence[float]) -> Value:
        items = ", ".join(f"{element} {element.literal(number)}" for number in numbers)
        return Value(self, element.x(len(numbers)), f"<{items}>")

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands in one type: that of the widest value among them."""
        types = [operand.type for operand in operands if isinstance(operand, Value)]
        fallback = F32 if any(isinstance(operand, float) for operand in operands) else I64
        type = max(types, key=lambda type: type.lanes, default=fallback)
        return [self.value(operand, type) for operand in operands]

    def intrinsic(self, name: str, result: Type | None, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations[name] = f"declare {result or 'void'} @{name}({types})"
        return self.call(f"@{name}", result, *arguments)

    def call(self, function: str, result: Type | None, *arguments: Value) -> Value:
        text = f"call {result or 'void'} {function}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.assign(result, text)
        self.lines.append(text)
        return self.value(0, I64)

    def where(self, condition: Value, yes: Operand, no: Operand) -> Value:
        first, second = self.alike(yes, no)
        lanes = condition.type.lanes or first.type.lanes
        first, second = first.splat(lanes), second.splat(lanes)
        return self.assign(first.type, f"select {condition}, {first}, {second}")

    def minimum(self, x: Operand, limit: Operand) -> Value:
        """A NaN in `x` stays; one in `limit` is ignored. Likewise in `maximum`."""
        x, limit = self.alike(x, limit)
        return self.where(limit < x, limit, x)

    def maximum(self, x: Operand, limit: Operand) -> Value:
        x, limit = self.alike(x, limit)
        return self.where(limit > x, limit, x)

    def clamp(self, x: Operand, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def absolute(self, x: Value) -> Value:
        return self.intrinsic(f"llvm.fabs.{x.type.suffix}", x.type, x)

    def constant(self, number: float, like: Value) -> Value:
        return self.value(number, like.type)

    def divide(self, a: Value, b: Value) -> Value:
        return a / b

    def sqrt(self, x: Value) -> Value:
        return self.intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)

    def round(self, x: Value) -> Value:
        """The nearest whole float, ties to even."""
        return self.target.round(self, x)

    def power_of_two(self, whole: Value) -> Value:
        """`2 ** whole` for a whole float in -126..127."""
        return ((whole.to(I32) + 127) << 23).view(F32)

    def split_exponent(self, x: Value) -> tuple[Value, Value]:
        exponent = (x.view(I32) - ROOT_OF_HALF_BITS) >> 23
        return exponent.to(F32), (x.view(I32) - (exponent << 23)).view(F32)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, fused where the CPU can: only for exact results, or those with a tolerance."""
        a, b, c = self.alike(a, b, c)
        return self.intrinsic(f"llvm.fmuladd.{a.type.suffix}", a.type, a, b, c)

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes joined into a scalar, half by half."""
        while vector.type.lanes > 1:
            vector = combine(*vector.split(vector.type.lanes // 2))
        return vector.lane(0)

    def any(self, conditions: Value) -> Value:
        return self.intrinsic(f"llvm.vector.reduce.or.{conditions.type.suffix}", BOOL, conditions)

    def join(self, vectors: Sequence[Value]) -> Value:
        """One long vector from several of one type."""
        lanes, parts = sum(vector.type.lanes for vector in vectors), list(vectors)
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
            parts = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
        return parts[0].part(0, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask that is true in the lanes below `count`."""
        return self.constants(I32, range(lanes)) < count.to(I32)

    def load(self, type: Type, pointer: Value) -> Value:
        return self.assign(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self.lines.append(f"store {value}, {pointer}, align 1")

    def load_masked(self, type: Type, pointer: Value, mask: Value, fill: Operand = 0) -> Value:
        name = f"llvm.masked.load.{type.suffix}.p0"
        return self.intrinsic(name, type, pointer, self.value(1, I32), mask, self.value(fill, type))

    def store_masked(self, value: Value, pointer: Value, mask: Value) -> None:
        name = f"llvm.masked.store.{value.type.suffix}.p0"
        self.intrinsic(name, None, value, pointer, self.value(1, I32), mask)

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Ask for a line in the cache of that level. Any address is harmless."""
        read, locality, data = (self.value(number, I32) for number in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", None, pointer, read, locality, data)

    def pinned(self, value: Value) -> Value:
        """`value`, worked out into a register at this very point.

        Left alone, LLVM regroups the sums and addresses of a register tile until they no longer fit.
        """
        register = self.target.vector_constraint if value.type.lanes else "r"
        if not register or (value.type.lanes and value.type.size != 4 * self.lanes):
            return value
        return self.call(f'asm sideeffect "", "={register},0"', value.type, value)

    def hoisted(self, constant: Value) -> Value:
        """A constant that stays in a register, and that LLVM does not look into."""
        if constant.name not in self._hoisted:
            with self.at_entry():
                self._hoisted[constant.name] = self.pinned(constant)
        return self._hoisted[constant.name]

    def as_pointer(self, address: Value) -> Value:
        return self.assign(PTR, f"inttoptr {address} to ptr")
