"""torch.ao's eager programs spell arithmetic as a module's methods."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FloatFunctional(nn.Module):
    """fxquant needs no such module, since it finds the ops by itself. Each method is the plain op."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def add_scalar(self, x: Tensor, y: float) -> Tensor:
        return torch.add(x, y)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.mul(x, y)

    def mul_scalar(self, x: Tensor, y: float) -> Tensor:
        return torch.mul(x, y)

    def cat(self, x: Sequence[Tensor], dim: int = 0) -> Tensor:
        return torch.cat(list(x), dim)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y).relu()

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.matmul(x, y)
