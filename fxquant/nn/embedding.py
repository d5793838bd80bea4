"""The reference module for a quantized embedding table."""

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.core.qparams import WeightQParams


class ReferenceEmbedding(nn.Module):
    """Keeps the rounded table, and gives its rows as floats."""

    values: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(self, table: torch.Tensor, grid: WeightQParams) -> None:
        super().__init__()
        self.register_buffer("values", grid.quantize(table.detach()))
        self.register_buffer("scale", grid.scale)
        self.register_buffer("zero_point", grid.zero_point)
        self.qmin, self.qmax, self.group_size = grid.qmin, grid.qmax, grid.group_size

    @property
    def weight_qparams(self) -> WeightQParams:
        return WeightQParams(self.scale, self.zero_point, self.qmin, self.qmax, self.group_size)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.embedding(input, self.weight_qparams.dequantize(self.values))

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.values.shape))
