"""Reading and writing a value as floats, whether it is stored as float32 or as uint8."""

from collections.abc import Sequence
from typing import Literal

from fxquant.backends.cpu.codegen import F32, I8, I16, I32, Builder, Value
from fxquant.program.formats import Quant

Storage = Literal["float", "uint8", "gained"]
"""What a generator needs to know of a format. With "gained", lanes must run along the gain's axis."""


def storage_of(quant: Quant | None) -> Storage:
    return "float" if quant is None else "uint8" if quant.gain is None else "gained"


def load_widened(k: Builder, pointer: Value, itemsize: int, valid: Value | None) -> Value:
    """A vector of floats from float32, or from bfloat16, which is its upper half."""
    if itemsize == 4:
        return k.load_first(F32.x(k.lanes), pointer, valid)
    return (k.load_first(I16.x(k.lanes), pointer, valid).to(I32, signed=False) << 16).view(F32)


class Stored:
    """A tensor argument called `name`, with the arguments that `LaunchPlan.operand` gives for it."""

    def __init__(self, k: Builder, name: str, storage: Storage) -> None:
        self.k, self.name, self.storage = k, name, storage
        self.itemsize = 4 if storage == "float" else 1

    @property
    def pointer(self) -> Value:
        return self.k.pointer(self.name)

    def _factor(self, kind: str, channel: Value | int, lanes: int) -> Value:
        if self.storage == "gained":
            return self.k.load(F32.x(lanes), self.k.pointer(f"{self.name}_{kind}") + channel * 4)
        return self.k.real(f"{self.name}_{kind}")

    def dequantize(self, stored: Value, channel: Value | int = 0) -> Value:
        """`channel` is that of the first lane, and matters only with a gain."""
        if self.storage == "float":
            return stored
        centred = stored.to(I32, signed=False) - self.k.integer(f"{self.name}_zero").to(I32)
        return centred.to(F32) * self._factor("scale", channel, stored.type.lanes)

    def quantize(
        self, x: Value | Sequence[Value], channel: Value | int = 0, may_be_nan: bool = True
    ) -> Value:
        """Up to four vectors at once take fewer instructions than one at a time."""
        k, vectors = self.k, [x] if isinstance(x, Value) else x
        if self.storage == "float":
            return k.join(vectors)
        low, high, lanes = k.real(f"{self.name}_low"), k.real(f"{self.name}_high"), vectors[0].type.lanes
        steps = []
        for index, vector in enumerate(vectors):
            if may_be_nan:
                k.flag_nan(vector)
            steps.append(k.clamp(vector * self._factor("factor", channel + index * lanes, lanes), low, high))
        return k.target.round_to_bytes(k, steps, k.integer(f"{self.name}_zero"))

    def load_stored(self, pointer: Value, lanes: int, valid: Value | None) -> Value:
        """Elements as they are stored."""
        return self.k.load_first((F32 if self.storage == "float" else I8).x(lanes), pointer, valid)

    def load(self, pointer: Value, channel: Value | int = 0, valid: Value | None = None) -> Value:
        """A vector of floats. Lanes from `valid` on are finite, but otherwise arbitrary."""
        return self.dequantize(self.load_stored(pointer, self.k.lanes, valid), channel)

    def load_vectors(self, row: Value, column: Value, count: int, valid: Value | None) -> list[Value]:
        """`count` vectors of floats from `column` of a row on."""
        columns = [column + index * self.k.lanes for index in range(count)]
        return [self.load(row + at * self.itemsize, at, valid) for at in columns]

    def store(
        self,
        x: Value | Sequence[Value],
        pointer: Value,
        channel: Value | int = 0,
        valid: Value | None = None,
        may_be_nan: bool = True,
    ) -> None:
        self.k.store_first(self.quantize(x, channel, may_be_nan), pointer, valid)
