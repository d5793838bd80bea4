"""Seeded random networks: branches, shared layers, in-place writes and many spellings."""

import operator
import random

import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.nets import norm


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class RandomNet(nn.Module):
    """Each instruction reads earlier values and appends one, or writes to one in place."""

    def __init__(self, seed, like=None):
        super().__init__()
        torch.manual_seed(seed)
        self.dice = dice = random.Random(seed)
        self.rank = dice.choice([1, 2, 2, 2, 3])
        self.width = dice.choice([2, 4, 6, 16, 18, 40][: 3 if self.rank == 3 else None])
        if like is not None:
            self.rank, self.width = like.rank, like.width
        self.layers, self.weights = nn.ModuleList(), nn.ParameterList()
        self.convs, self.instructions = [], []
        self.sums_floats = False  # if so, the order of the sum is the backend's own
        makers = [self._conv] * 4 + [self._activation, self._binary] * 2
        makers += [
            self._functional,
            self._norm,
            self._cat,
            self._resample,
            self._pool,
            self._write,
            self._views,
            *dice.sample([self._float_norm, self._attention, self._tokens, self._strided], 2),
        ]
        for count in range(1, dice.randint(3, 12)):
            make = self._conv if count == 1 else dice.choice(makers)
            first = count - 1 if dice.random() < 0.7 else dice.randrange(count)
            self.instructions.append((make(), first, dice.randrange(count)))
        self.instructions.append((self._conv(), -1, -1))
        self.results = sorted({-1, *dice.sample(range(1, len(self.instructions)), dice.choice([0, 0, 1]))})
        self.eval()

    def sample(self, batch=None):
        sizes = [self.dice.randint(5, 7 if self.rank == 3 else 14) for _ in range(self.rank)]
        if self.rank < 3 and self.dice.random() < 0.15:  # long enough for several tiles and tasks
            sizes[self.dice.randrange(self.rank)] = self.dice.randint(30, 70)
        x = torch.randn(batch or self.dice.randint(1, 3), self.width, *sizes)
        return channels_last(x) if self.dice.random() < 0.25 else x

    def forward(self, x):
        values = [x]
        for instruction, first, second in self.instructions:
            values.append(instruction(self, values[first], values[second]))
        return [values[index] for index in self.results]

    def _class(self, stem, namespace=nn):
        return getattr(namespace, f"{stem}{self.rank}d")

    def _call(self, module):
        self.layers.append(module)
        index = len(self.layers) - 1
        return lambda net, x, _=None, **options: net.layers[index](x, **options)

    def _conv(self):
        dice, width = self.dice, self.width
        if self.convs and dice.random() < 0.15:
            return dice.choice(self.convs)
        kernel, dilation = dice.choice([1, 2, 3, 3, 3, 4, 5]), dice.choice([1, 1, 2])
        padding = dilation * (kernel // 2) if kernel % 2 and dice.random() < 0.7 else "same"
        mode = dice.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
        groups, bias = dice.choice([1, 1, 2, width]), dice.random() < 0.7
        conv = self._class("Conv")(width, width, kernel, 1, padding, dilation, groups, bias, mode)
        conv.weight.data *= 2
        self.convs.append(self._call(conv))
        return self.convs[-1]

    def _functional(self):
        self.weights.append(torch.randn(self.width, self.width) / self.width**0.5)
        index, convolve, ones = len(self.weights) - 1, self._class("conv", F), (1,) * self.rank
        if self.dice.random() < 0.5:
            return lambda net, x, _: F.linear(x.transpose(1, -1), net.weights[index]).transpose(1, -1)
        shape = (self.width, self.width, *ones)
        return lambda net, x, _: convolve(input=x, weight=net.weights[index].view(shape))

    def _norm(self):
        return self._call(norm(self.width, self._class("BatchNorm")))

    def _float_norm(self):
        self.sums_floats = True
        return self._call(nn.GroupNorm(self.dice.choice([1, 2]), self.width))

    def _tokens(self):
        """A transformer's feed-forward block, with each position as a token."""
        hidden = self.dice.choice([7, 32, 72])
        layers = [nn.Linear(self.width, hidden), nn.GELU(), nn.Linear(hidden, self.width)]
        if self.width > 4 and self.dice.random() < 0.5:  # over fewer values, a norm magnifies any error
            self.sums_floats = True
            layers.insert(0, self.dice.choice([nn.LayerNorm, nn.RMSNorm])(self.width))
        block = self._call(nn.Sequential(*layers))
        return lambda net, x, _: x + block(net, x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)

    def _attention(self):
        self.sums_floats = True
        projections = [self._call(nn.Linear(self.width, self.width)) for _ in range(3)]
        is_spelled_out, head = self.dice.random() < 0.5, self.width // 2

        def attend(net, x, y):
            tokens = [value.flatten(2).transpose(1, 2) for value in (x, y, y)]
            q, k, v = (
                project(net, each).unflatten(2, (2, head)).transpose(1, 2)
                for project, each in zip(projections, tokens, strict=True)
            )
            if is_spelled_out:
                mixed = (q @ k.transpose(-1, -2) * head**-0.5).softmax(-1) @ v
            else:
                mixed = F.scaled_dot_product_attention(q, k, v)
            return x + mixed.transpose(2, 3).reshape(x.shape)

        return attend

    def _strided(self):
        """A pool that shrinks the value, and a resize back."""
        kind, stride = self.dice.choice(["MaxPool", "AvgPool"]), self.dice.choice([2, 3])
        pool = self._call(
            self._class(kind)(3, stride, self.dice.choice([0, 1]), ceil_mode=self.dice.random() < 0.5)
        )
        mode = self.dice.choice(["nearest", ["linear", "bilinear", "trilinear"][self.rank - 1]])
        return lambda net, x, y: F.interpolate(pool(net, x), size=y.shape[2:], mode=mode)

    def _activation(self):
        inplace = self.dice.random() < 0.4
        if self.dice.random() < 0.15:
            return self._call(self.dice.choice([nn.PReLU(self.width), nn.PReLU(), nn.Softsign()]))
        if self.dice.random() < 0.5:
            kind = self.dice.choice([nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.ELU, nn.Mish])
            return self._call(kind(inplace=inplace))
        function = self.dice.choice(
            [torch.relu_, torch.tanh_] if inplace else [F.relu, F.gelu, torch.tanh, torch.sin]
        )
        return lambda net, x, _: function(x)

    def _binary(self):
        axes = tuple(range(2, 2 + self.rank))
        function = self.dice.choice(
            [
                *(operator.add, torch.add, operator.add, lambda x, y: x - 0.5 * y),
                *(lambda x, y: x * y.sigmoid(), lambda x, y: x * y.mean(axes, True).sigmoid()),
                *(lambda x, y: operator.iadd(x, y * 0.5), lambda x, y: x.mul_(0.8), lambda x, y: x + 0.25),
                *(lambda x, y: x * y.amax(1, True).sigmoid(), lambda x, y: torch.stack([x, y], 1).amax(1)),
            ]
        )
        return lambda net, x, y: function(x, y)

    def _cat(self):
        merge = self._call(self._class("Conv")(2 * self.width, self.width, 1))
        return lambda net, x, y: merge(net, torch.cat([x, y], 1))

    def _resample(self):
        width, rule = self.width, self.dice.choice(["same", "same_minimal"])
        down = self._call(
            self._class("SameConv", fxquant.nn)(width, width, self.dice.choice([2, 3]), 2, rule)
        )
        if self.dice.random() < 0.5:
            return lambda net, x, y: F.interpolate(down(net, x), size=y.shape[2:])
        up = self._call(self._class("ConvTranspose")(width, width, 3, 2, 1, groups=self.dice.choice([1, 2])))
        return lambda net, x, y: up(net, down(net, x), output_size=y.size())

    def _pool(self):
        return self._call(self._class(self.dice.choice(["MaxPool", "AvgPool"]))(3, 1, 1))

    def _write(self):
        def through_view(net, x, y):
            x[:, :1].mul_(-2)
            return y

        def by_assignment(net, x, y):
            x[:, 1:] = y[:, 1:].tanh()
            return x

        return self.dice.choice([through_view, by_assignment])

    def _views(self):
        function = self.dice.choice(
            [
                lambda x: torch.cat([x.chunk(2, 1)[1], x.chunk(2, 1)[0]], 1),
                lambda x: x.flatten(2).contiguous().view(x.shape),
                lambda x: F.pad(x, (2, 0))[..., :-2],
                lambda x: F.dropout(x, 0.5, False),
            ]
        )
        return lambda net, x, _: function(x)
