import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.core.padding import same_padding
from fxquant.nn.same import SameConv1d, SameConv2d, SameConv3d
from tests.support import torchscript

CLASSES = [(SameConv1d, nn.Conv1d), (SameConv2d, nn.Conv2d), (SameConv3d, nn.Conv3d)]


def test_amounts_follow_tensorflow_and_give_the_ceiling():
    for kernel, dilation, stride, size in itertools.product(
        range(1, 6), range(1, 4), range(1, 7), range(1, 15)
    ):
        span, outputs = dilation * (kernel - 1) + 1, math.ceil(size / stride)
        totals = {"same": span - 1, "same_minimal": max((outputs - 1) * stride + span - size, 0)}
        for rule, total in totals.items():
            assert same_padding(kernel, dilation, stride, size, rule) == (total // 2, total - total // 2)
            assert (size + total - span) // stride + 1 == outputs


def test_the_size_is_untouched_where_it_does_not_matter():
    assert same_padding(4, 1, 2, None, "same") == same_padding(4, 1, 1, None, "same_minimal") == (1, 2)
    assert same_padding(1, 1, 2, None, "same_minimal") == (0, 0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_stride_picks_from_torchs_own_same_padding(rank, mode):
    ours, theirs = CLASSES[rank - 1]
    options = {"dilation": (1, 2, 3)[:rank], "groups": 2, "padding_mode": mode}
    conv, dense = (
        ours(4, 6, (4, 3, 2)[:rank], 2, **options),
        theirs(4, 6, (4, 3, 2)[:rank], 1, "same", **options),
    )
    dense.load_state_dict(conv.state_dict())
    x = torch.randn(2, 4, *(7, 8, 9)[:rank])
    torch.testing.assert_close(conv(x), dense(x)[..., *[slice(None, None, 2)] * rank])
    torch.testing.assert_close(conv(x[0]), conv(x)[0])


def exported(conv):
    free = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    return torch.export.export(conv, (torch.randn(2, 2, 11, 12),), dynamic_shapes=(free,)).module()


@pytest.mark.parametrize(
    "capture",
    [
        lambda conv: pickle.loads(pickle.dumps(conv)),
        torch.fx.symbolic_trace,
        torchscript.script,
        lambda conv: torchscript.trace(conv, torch.randn(2, 2, 11, 12)),
        exported,
    ],
)
def test_minimal_padding_is_right_at_every_size_after_capture(capture):
    conv = SameConv2d(2, 3, (2, 3), (4, 2), "same_minimal")
    captured = capture(conv)
    for size in range(8, 13):
        x = torch.randn(2, 2, size, size)
        padded = F.pad(x, (size % 2, 1, 0, int(size % 4 == 1)))
        torch.testing.assert_close(captured(x), F.conv2d(padded, conv.weight, conv.bias, (4, 2)))


def test_other_padding_is_refused():
    with pytest.raises(ConfigError, match="same_minimal"):
        SameConv2d(1, 1, 3, padding=1)
