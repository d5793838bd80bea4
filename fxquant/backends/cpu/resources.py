"""What the kernels of one segment share: generated code and packed constants."""

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from fxquant.backends.cpu.codegen.jit import Generator, Routine, compile_routine
from fxquant.backends.cpu.memory import ABSOLUTE, SLACK, Address
from fxquant.backends.cpu.pages import Slabs
from fxquant.backends.cpu.targets import Target
from fxquant.program.dataflow import index_values
from fxquant.program.formats import Constants, rounding_of, scale_of
from fxquant.program.ownership import immovable
from fxquant.program.program import Program
from fxquant.steps import Weight

_SAMPLED_BYTES = 256


class UnsupportedCall(Exception):
    """Raised while planning: these shapes are left to the portable backend."""


def address_of(kept: torch.Tensor) -> Address:
    return Address(ABSOLUTE, kept.data_ptr())


class _Packings:
    """What the steps that name one weight have packed, in any segment.

    Many things decide how a step packs, so pieces are matched by their bytes, and sharing one is always right.
    """

    def __init__(self) -> None:
        self.pieces: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        self.count = 0


_packings: "weakref.WeakValueDictionary[int, _Packings]" = weakref.WeakValueDictionary()
"""By the address of the weight's values."""


class Resources:
    """The code and the packed constants of a segment, which live as long as it does."""

    def __init__(self, program: Program, constants: Constants, target: Target) -> None:
        self.program, self.constants, self.target = program, constants, target
        self.indices = index_values(program)
        self.carries_nan = False
        """Whether every kernel passes a NaN on. If one would give up on it, the sooner the better."""
        self._routines: dict[Hashable, Routine] = {}
        self._formats: dict[Hashable, dict[str, Any]] = {}
        self._slabs = Slabs()
        self._kept: list[object] = []
        self._packings: _Packings | None = None

    def routine(self, generator: Generator, *options: Hashable) -> Routine:
        routine = self._routines.get((generator, options))
        if routine is None:
            routine = self._routines[generator, options] = compile_routine(self.target, generator, options)
        return routine

    @contextlib.contextmanager
    def packing(self, weight: Weight) -> Iterator[None]:
        """In this context, a constant that equals one of an earlier step with the same `weight` is shared."""
        packings = _packings.setdefault(self.constants[weight.values].data_ptr(), _Packings())
        packings.count += 1
        self._kept.append(packings)
        try:
            self._packings = packings
            yield
        finally:
            self._packings = None

    def constant(self, tensor: torch.Tensor) -> Address:
        """The address of a contiguous copy of `tensor`, aligned and followed by `SLACK` zeros."""
        return self.keep(self.reserve(tensor.shape, tensor.dtype).copy_(tensor.detach()))

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Zeros for the caller to fill and `keep`. That saves large weights a temporary copy."""
        if self._packings is not None and self._packings.count > 1:
            return torch.zeros(shape, dtype=dtype, device="cpu")
        return self._place(math.prod(shape) * dtype.itemsize).view(dtype).view(tuple(shape))

    def keep(self, filled: torch.Tensor) -> Address:
        """The lasting address of what `reserve` gave, with `SLACK` after it. It must not change any more."""
        if self._packings is None:
            return address_of(filled)
        piece = filled.flatten().view(torch.uint8)
        key = len(piece), piece[:: len(piece) // _SAMPLED_BYTES | 1].numpy().tobytes()
        if self._packings.count > 1:
            earlier = self._packings.pieces.get(key)
            is_alike = earlier is not None and torch.equal(earlier, piece)
            piece = earlier if earlier is not None and is_alike else self._place(len(piece)).copy_(piece)
        self._packings.pieces[key] = piece
        self._kept.append(piece)
        return address_of(piece)

    def _place(self, size: int) -> torch.Tensor:
        piece = self._slabs.take(size + SLACK)
        self._kept.append(piece)
        return piece[:size]

    def borrow(self, tensor: torch.Tensor) -> Address:
        """The address of a large constant, which is read where it lies if that is safe. It has no slack."""
        table = immovable(tensor)
        self._kept.append(table)
        return address_of(table)

    def format_arguments(self, role: str, name: str) -> dict[str, Any]:
        """What `formats.Stored` reads when the value `name` is the argument `role`."""
        quant = self.program.formats.get(name)
        if quant is None:
            return {}
        if (role, quant) not in self._formats:
            rounding = rounding_of(quant, self.constants)
            factors: dict[str, Any] = {"factor": rounding.inverse, "scale": scale_of(quant, self.constants)}
            self._formats[role, quant] = {
                f"{role}_zero": quant.zero_point,
                f"{role}_low": rounding.low,
                f"{role}_high": rounding.high,
                **{
                    f"{role}_{kind}": factor.item() if quant.gain is None else self.constant(factor)
                    for kind, factor in factors.items()
                },
            }
        return self._formats[role, quant]
