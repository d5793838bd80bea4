import pytest
from torch import nn

from tests.support.nets import conv, net

ODD_NAMES = [
    'say "hi"',
    "it's \\N\\",
    "</script><img src=x onerror=alert(1)>",
    "a &amp; b <!-- $title",
    "two\nlines",
    "größe_слой_层",
    "bell\a{|}",
]


@pytest.fixture
def oddly_named():
    """A chain of convs, and their names."""

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x

    model: nn.Module = net(forward, **{name: conv() for name in ODD_NAMES})
    return model, ODD_NAMES
