"""What steps check their fields and constants with."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fxquant.core.errors import FxQuantError
from fxquant.program.formats import Constants, Quant

LARGEST = 2**31 - 1
FLOAT32 = torch.finfo(torch.float32)


class ProgramError(FxQuantError, ValueError):
    """A program, or a constant of one, that cannot be run."""

    def __init__(self, where: str, cause: str = "", remedy: str = "") -> None:
        remedy = remedy or "Convert the float model again, or load an undamaged copy."
        super().__init__(f"{where}: {cause}. {remedy}" if cause else where)


@dataclass
class Checker:
    where: str
    inputs: Container[str]
    """The program's."""
    formats: Mapping[str, Quant]
    constants: Constants
    values: bool
    """Whether the constants' elements are checked too, which needs tensors with data."""

    def require(self, holds: object, cause: str) -> None:
        if not holds:
            raise ProgramError(self.where, cause)

    def lengths(self, what: str, lengths: Sequence[object], count: int, least: int) -> None:
        """There are `count` lengths, and those that are plain numbers are `least` or more."""
        fixed: Iterable[int] = (n for n in lengths if isinstance(n, int))
        self.require(len(lengths) == count, f"its {what} {lengths} should have {count} entries")
        self.require(all(least <= n <= LARGEST for n in fixed), f"its {what} {lengths} is out of range")

    def constant(
        self, name: str, shape: Sequence[int] | None, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """The named constant, which must have that shape (by default, any vector) and no NaN."""
        tensor = self.constants.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ProgramError(self.where, f"the tensor {name!r} is missing")
        self.require(tensor.dtype == dtype, f"{name!r} is {tensor.dtype}, not {dtype}")
        wanted = (max(tensor.numel(), 1),) if shape is None else tuple(shape)
        self.require(tensor.shape == wanted, f"{name!r} has the shape {tuple(tensor.shape)}, not {wanted}")
        if self.values and dtype == torch.float32:
            self.require(not tensor.isnan().any(), f"{name!r} holds NaN")
        return tensor

    def bounded(self, name: str, shape: Sequence[int] | None, low: float, high: float) -> torch.Tensor:
        tensor = self.constant(name, shape)
        if self.values:
            least, most = (float(end) for end in tensor.aminmax())
            self.require(low <= least and most <= high, f"{name!r} is not between {low:g} and {high:g}")
        return tensor
