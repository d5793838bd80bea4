"""Random networks inside Python that no single graph can hold, and the edits that users make to a model later."""

import copy
import random

import torch
from torch import nn

from tests.support.random_nets import RandomNet

KINDS = ("plain", "plain", "flag", "branch", "counter", "memory", "optional", "loop", "settings")


class Stage(nn.Module):
    """A random network under one kind of control. Its result is bounded, so that edits leave ranges as they are."""

    def __init__(self, net, kind):
        super().__init__()
        self.net, self.kind, self.after = net, kind, nn.Identity()
        self.flag, self.calls, self.settings = True, 0, {"signs": [1.0]}
        self.register_buffer("memory", torch.zeros(()))
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x, first, mask=None, repeats=1):
        for _ in range(repeats if self.kind == "loop" else 1):
            x = (x + self.net(x.clone())[0]).tanh()
        if self.kind == "flag" and not self.flag:
            x = -x
        elif self.kind == "branch" and first.flatten()[0] > 0:
            x = x.flip(1)
        elif self.kind == "counter":
            self.calls += 1
            x = x.roll(self.calls, -1)
        elif self.kind == "memory":
            self.memory = (self.memory + first.flatten()[0]).tanh()
            x = x + self.memory
        elif self.kind == "optional" and mask is not None:
            x = x * mask
        elif self.kind == "settings":
            x = x * self.settings["signs"][-1]
        return self.after((x + self.shift).tanh())


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        dice = random.Random(seed)
        nets = [RandomNet(seed)]
        for index in range(1, dice.randint(1, 3)):
            is_alike = dice.random() < 0.4  # like blocks share one capture
            nets.append(copy.deepcopy(nets[0]) if is_alike else RandomNet(seed + index * 10**6, nets[0]))
            for parameter in nets[-1].parameters() if is_alike else ():
                parameter.data.mul_(1 + 0.3 * torch.randn_like(parameter))
        self.stages = nn.ModuleList(Stage(net, dice.choice(KINDS)) for net in nets)
        self.eval()

    def forward(self, x, mask=None, *, repeats=1, as_dict=False):
        y = x
        for stage in self.stages:
            y = stage(y, x, mask, repeats=repeats)
        return {"y": y} if as_dict else y


def random_call(source, dice):
    """`source` is a program whose dice may be used up."""
    x = source.stages[0].net.sample()
    options = {"mask": torch.randn_like(x).sign(), "repeats": dice.choice([1, 2]), "as_dict": True}
    return x, {name: value for name, value in options.items() if dice.random() < 0.25}


def random_edit(dice, count):
    """A function that makes the same change to any copy of a program of `count` stages."""
    index, amount = dice.randrange(count), dice.choice([-0.7, 0.7])

    def flip_flag(stage):
        stage.flag = not stage.flag

    def change_setting(stage):
        stage.settings["signs"].append(-stage.settings["signs"][-1])

    def write_buffer(stage):
        stage.shift.fill_(amount)

    def write_through_data(stage):
        stage.shift.data.fill_(amount)

    def replace_buffer(stage):
        stage.shift = torch.tensor(amount)

    def replace_child(stage):
        stage.after = nn.LeakyReLU(-0.7).eval()

    def add_hook(stage):
        stage.after.register_forward_hook(lambda module, inputs, output: -output)

    def replace_forward(stage):
        stage.after.forward = lambda x: x.flip(-1)

    def change_kind(stage):
        stage.kind = "branch" if amount > 0 else "counter"

    edits = [flip_flag, change_setting, write_buffer, write_through_data, replace_buffer, replace_child]
    edit = dice.choice([*edits, add_hook, replace_forward, change_kind])
    return lambda program: edit(program.stages[index])
