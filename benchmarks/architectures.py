"""The benchmark's networks that no model library has."""

import torch
import torch.nn.functional as F
from torch import nn


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths))
        self.pool = nn.MaxPool2d(2)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(_double_conv(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


def decoder() -> nn.Sequential:
    """From 512 x 8 x 8 to 3 x 256 x 256."""
    layers: list[nn.Module] = []
    for width in (256, 128, 64, 32):
        layers += [
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


class Vocoder(nn.Module):
    """From 80 x 128 to 1 x 8192."""

    def __init__(self, widths: tuple[int, ...] = (128, 64, 32)) -> None:
        super().__init__()
        self.first = nn.Conv1d(80, 2 * widths[0], 7, padding=3)
        self.up = nn.ModuleList(nn.ConvTranspose1d(2 * width, width, 8, 4, 2) for width in widths)
        self.residual = nn.ModuleList(
            nn.ModuleList(nn.Conv1d(width, width, 3, padding=d, dilation=d) for d in (1, 3, 5))
            for width in widths
        )
        self.last = nn.Conv1d(widths[-1], 1, 7, padding=3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for up, convs in zip(self.up, self.residual, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            for conv in convs:
                x = x + conv(F.leaky_relu(x, 0.1))
        return torch.tanh(self.last(F.leaky_relu(x, 0.1)))


def mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8))


class SegNet(nn.Module):
    """The decoder puts each value back where the encoder's max pool found it."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths))
        self.up = nn.ModuleList(map(_double_conv, widths[::-1], (*widths[-2::-1], widths[0])))
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
        self.head = nn.Conv2d(widths[0], 12, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        places = []
        for block in self.down:
            x, indices = self.pool(block(x))
            places.append(indices)
        for block in self.up:
            x = block(self.unpool(x, places.pop()))
        return self.head(x)


class Upscaler(nn.Module):
    """Four times the height and width, as a correction to a bicubic resize."""

    def __init__(self, width: int = 32, blocks: int = 4) -> None:
        super().__init__()

        def conv(inputs: int, outputs: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.first = nn.Sequential(conv(3, width), nn.PReLU(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(width, width), nn.PReLU(width), conv(width, width)) for _ in range(blocks)
        )
        doublings = (nn.Sequential(conv(width, 4 * width), nn.PixelShuffle(2), nn.PReLU()) for _ in range(2))
        self.last = nn.Sequential(*doublings, conv(width, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.first(x)
        for block in self.blocks:
            features = features + block(features)
        return self.last(features) + F.interpolate(x, scale_factor=4, mode="bicubic")


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            layers: list[nn.Module] = []
            for width, step in ((inputs, stride), (outputs, 1)):
                norm = nn.InstanceNorm3d(outputs, affine=True)
                layers += [nn.Conv3d(width, outputs, 3, step, 1), norm, nn.LeakyReLU()]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(map(block, (1, *widths), widths, (1, 2, 2)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


def depthwise_3d(width: int = 32) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(width, width, 5, padding=2, groups=width))


class Picked(nn.Module):
    """One of a model's results, by a key or an index, so that every engine gets one tensor out."""

    def __init__(self, model: nn.Module, key: str | int) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.key]


class PickedOfPair(Picked):
    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.model(first, second)[self.key]


class Logits(nn.Module):
    """A Hugging Face classifier with tensors in and one tensor out, which every engine can take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


class MaskedLogits(Logits):
    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, mask).logits
