"""Small float models for tests."""

import torch
from torch import nn


def net(forward, **parts):
    """An eval-mode module with the given forward and attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model.eval()


def conv(cin=4, cout=4, **options):
    return nn.Conv2d(cin, cout, 3, **{"padding": 1, **options})


def image(channels=4, height=8, width=8, batch=2):
    return torch.randn(batch, channels, height, width)


def norm(channels, kind=nn.BatchNorm2d):
    """A batch norm that is far from the identity."""
    module = kind(channels).eval()
    module.running_mean.normal_(0, 0.5)
    module.running_var.uniform_(0.3, 2)
    module.weight.data.uniform_(0.5, 1.5)
    module.bias.data.normal_(0, 0.3)
    return module


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = conv(width, width, bias=False), norm(width)
        self.conv2, self.bn2 = conv(width, width, bias=False), norm(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class TinyResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(conv(3, width), norm(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.layer1 = nn.Sequential(Block(width), Block(width))
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(width, 10)
        self.eval()

    def forward(self, x):
        x = self.pool(self.layer1(self.stem(x)))
        return self.fc(x.view(x.size(0), -1))


class TinyUNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down = nn.Sequential(conv(3, width, padding="same"), nn.ReLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 2, padding="same"), nn.ReLU()
        )
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.head = conv(2 * width, 3)
        self.eval()

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.middle(skip))], 1))
