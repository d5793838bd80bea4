"""What a kernel's generator writes with: arguments, variables, loops and branches.

Every generated function is a *routine*, `void routine(ptr words, ptr roots, ...)`. `words` holds the named
arguments that the plan fixed; `roots` holds the addresses of this call's tensors and scratch.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.target import Target
from fxquant.backends.cpu.codegen.values import F32, I32, I64, PTR, Operand, Type, Value

ArgumentKind = Literal["integer", "real", "pointer", "list"]
NAN_FLAG = 1
"""The entry of `roots` that is not an address: a kernel sets it when it has to round a NaN."""


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, code: Instructions, type: Type, slot: Value) -> None:
        self._code, self._type, self._slot = code, type, slot

    @property
    def value(self) -> Value:
        return self._code.load(self._type, self._slot)

    @value.setter
    def value(self, new: Operand) -> None:
        self._code.store(self._code.value(new, self._type), self._slot)


class Builder(Instructions):
    target: Target

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.arguments: dict[ArgumentKind, list[tuple[str, int]]] = {
            kind: [] for kind in get_args(ArgumentKind)
        }
        """Names, and their positions in a bound routine."""
        self._loaded: dict[str, Value] = {}
        self._words, self._roots = Value(self, PTR, "%words"), Value(self, PTR, "%roots")
        self._parameters = [self._words, self._roots]
        self.word_count = 0
        self._nans: dict[int, Variable] = {}

    # Arguments. Asking for one declares it; the plan then has to give it under that name.

    def integer(self, name: str) -> Value:
        return self._argument(name, "integer", lambda word: self.load(I64, word))

    def integers(self, names: str) -> list[Value]:
        return [self.integer(name) for name in names.split()]

    def real(self, name: str) -> Value:
        return self._argument(name, "real", lambda word: self.load(I64, word).to(I32).view(F32))

    def pointer(self, name: str) -> Value:
        def locate(word: Value) -> Value:
            return self.load(PTR, self._roots + self.load(I64, word) * 8) + self.load(I64, word + 8)

        return self._argument(name, "pointer", locate, words=2)

    def root_word(self, index: Value) -> Value:
        """A number that differs from call to call."""
        return self.load(I64, self._roots + index * 8)

    def table(self, name: str) -> Callable[[Value | int], Value]:
        """A list of integers, as a function from an index to its entry."""
        start = self._argument(name, "list", lambda word: self._words + self.load(I64, word))
        return lambda index: self.load(I64, start + index * 8)

    def routine(self, name: str) -> Callable[..., None]:
        """Another routine, already bound to its own arguments, as a function of its parameters."""
        return functools.partial(self.invoke, self._bound(name), self._roots)

    def routine_if(self, last: Value, name: str) -> Callable[..., None]:
        """The routine `<name>_last` if `last` holds, or else `<name>`."""
        bound = self.where(last, self._bound(f"{name}_last"), self._bound(name))
        return functools.partial(self.invoke, bound, self._roots)

    def _bound(self, name: str) -> Value:
        return self._argument(name, "list", lambda word: self._words + self.load(I64, word))

    def invoke(self, bound: Value, roots: Value, *parameters: Operand) -> None:
        values = [self.alike(parameter)[0] for parameter in parameters]
        self.call(self.load(PTR, bound).name, None, bound + 8, roots, *values)

    def _argument(
        self, name: str, kind: ArgumentKind, read: Callable[[Value], Value], words: int = 1
    ) -> Value:
        if name not in self._loaded:
            self.arguments[kind].append((name, 1 + self.word_count))
            with self.at_entry():
                self._loaded[name] = read(self._words + 8 * self.word_count)
            self.word_count += words
        return self._loaded[name]

    def parameters(self, *types: Type) -> list[Value]:
        """What the calling routine passes."""
        self._parameters[2:] = [Value(self, type, f"%p{index}") for index, type in enumerate(types)]
        return self._parameters[2:]

    def task_range(self) -> list[Value]:
        """For a routine that is launched: the first task, the end, and the worker's own scratch."""
        return self.parameters(I64, I64, PTR)

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        begin, end, _ = self.task_range()
        with self.loop(begin, end) as task:
            yield task

    @property
    def scratch(self) -> Value:
        return self.task_range()[2]

    # Variables and control flow.

    def stack(self, size: int) -> Value:
        with self.at_entry():
            return self.assign(PTR, f"alloca [{size} x i8], align 64")

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        type = type or self.alike(initial)[0].type
        with self.at_entry():
            variable = Variable(self, type, self.assign(PTR, f"alloca {type}"))
        variable.value = initial
        return variable

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.fresh_name(), self.fresh_name()
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def either(self, condition: Value) -> Iterator[bool]:
        """`for holds in k.either(c)` writes its body twice, once for each outcome."""
        yes, no, after = self.fresh_name(), self.fresh_name(), self.fresh_name()
        self.lines.append(f"br {condition}, label %{yes}, label %{no}")
        for label in (yes, no):
            self.lines.append(f"{label}:")
            yield label == yes
            self.lines.append(f"br label %{after}")
        self.lines.append(f"{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value], at_least_once: bool = False) -> Iterator[None]:
        body, after = self.fresh_name(), self.fresh_name()
        enter = "i1 true" if at_least_once else condition()
        self.lines += [f"br {enter}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br {condition()}, label %{body}, label %{after}", f"{after}:"]

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, at_least_once: bool = False
    ) -> Iterator[Value]:
        """`range(start, stop, step)` for a positive step."""
        counter = self.variable(start, I64)
        with self.repeat_while(lambda: counter.value < stop, at_least_once):
            index = counter.value
            yield index
            counter.value = self.assign(I64, f"add nsw {index}, {self.value(step, I64).name}")

    def vectors(self, count: Value, lanes: int | None = None) -> Iterator[tuple[Value, Value | None]]:
        """`for index, valid in k.vectors(n)` writes its body twice: as a loop over whole vectors, with
        `valid` None, and for the rest, with the number of lanes that are left."""
        lanes = lanes or self.lanes
        whole = count - count % lanes
        with self.loop(0, whole, lanes) as index:
            yield index, None
        with self.when(whole < count):
            yield whole, count - whole

    def unravel(self, index: Value, *sizes: Value) -> list[Value]:
        """The coordinates of a flat index, outermost first. `sizes` leaves out the outermost axis."""
        coordinates = []
        for size in reversed(sizes):
            coordinates.append(index % size)
            index = index // size
        return [index, *reversed(coordinates)]

    # Vectors of which only the first `valid` lanes exist; None means all.

    def load_first(self, type: Type, pointer: Value, valid: Value | None, fill: Operand = 0) -> Value:
        """Bytes are read whole, because byte buffers end in slack, so their other lanes hold anything."""
        if valid is None or type.bits == 8:
            return self.load(type, pointer)
        return self.load_masked(type, pointer, self.first_lanes(valid, type.lanes), fill)

    def store_first(self, vector: Value, pointer: Value, valid: Value | None) -> None:
        if valid is None:
            self.store(vector, pointer)
        elif self.target.masks_stores:
            self.store_masked(vector, pointer, self.first_lanes(valid, vector.type.lanes))
        else:
            self._store_in_halves(vector, pointer, valid)

    def _store_in_halves(self, vector: Value, pointer: Value, valid: Value) -> None:
        """One store for each bit of `valid`, which is at most the number of lanes."""
        lanes = vector.type.lanes
        power = 1 << (lanes - 1).bit_length()
        for whole in self.either(valid >= lanes):
            if whole:
                self.store(vector, pointer)
                continue
            rest = vector.shuffle([min(lane, lanes - 1) for lane in range(power)])
            position = pointer
            while rest.type.lanes > 1:
                low, high = rest.split(rest.type.lanes // 2)
                wanted = (valid & low.type.lanes).differs(0)
                with self.when(wanted):
                    self.store(low, position)
                position = position + self.where(wanted, low.type.size, 0)
                rest = self.where(wanted, high, low)

    def flag_nan(self, vector: Value) -> None:
        """Give up if a lane is NaN."""
        lanes = vector.type.lanes
        if lanes not in self._nans:
            with self.at_entry():
                self._nans[lanes] = self.variable(0, I32.x(lanes))
        self._nans[lanes].value |= vector.differs(vector).to(I32)

    def give_up(self, roots: Value | None = None) -> None:
        """End the call without results. The executor then finds another way."""
        flag = (self._roots if roots is None else roots) + 8 * NAN_FLAG
        self.lines.append(f"store atomic i64 1, {flag} monotonic, align 8")

    def module(self, name: str, preamble: str = "", attribute: str = "") -> str:
        """The finished text. The function gets `attribute` besides its usual ones."""
        for lanes, seen in self._nans.items():
            found = seen.value.differs(0)
            with self.when(self.any(found) if lanes else found):
                self.give_up()
        # Without the width, LLVM splits 512-bit vectors on CPUs that it thinks prefer 256.
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.lanes}" {attribute}'
        header = f"define void @{name}({', '.join(map(str, self._parameters))}) {attributes} {{"
        body = [*self._entry, *self.lines, "ret void"]
        return "\n".join([preamble, *self.declarations.values(), header, *body, "}"])
