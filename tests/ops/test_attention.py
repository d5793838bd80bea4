"""Attention whose operands have different heads or batches, and NaN under a causal mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.program.program import Program
from tests.support.checks import assert_matches, prepared_on
from tests.support.nets import net
from tests.support.strict import no_fallback  # noqa: F401


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize(
    ("query", "key", "value", "grouped"),
    [
        ((2, 4), (2, 4), (2, 2), True),
        ((2, 6), (2, 6), (1, 3), True),
        ((4,), (4,), (2,), True),
        ((2, 4), (2, 4), (2, 1), True),
        ((2, 4), (2, 2), (2, 4), True),
        ((2, 6), (2, 2), (2, 3), True),
        ((2, 4), (2, 4), (2, 1), False),
        ((2, 1), (1, 1), (1, 4), False),
        ((4,), (2, 1), (), False),
    ],
)
def test_operands_with_fewer_heads(query, key, value, grouped, frontend):
    def forward(m, q, k, v):
        return m.out(
            F.scaled_dot_product_attention(m.q(q), m.k(k), m.v(v), is_causal=True, enable_gqa=grouped)
        )

    model = net(forward, **{name: nn.Linear(8, 8) for name in ("q", "k", "v", "out")})
    inputs = tuple(torch.randn(*heads, 5, 8) for heads in (query, key, value))
    reference = fxquant.convert_to_reference_fx(prepared_on(model, inputs, frontend=frontend))
    for backend in ("native", "portable"):
        assert_matches(model, fxquant.lower_fx(reference, backend=backend), inputs, 30)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("tokens", "key_heads", "features", "masked"),
    [(20, 2, 8, False), (600, 2, 8, False), (600, 1, 8, False), (600, 2, 4, False), (20, 2, 8, True)],
)
def test_nan_under_a_causal_mask(tokens, key_heads, features, masked, position):
    inputs = [torch.randn(2, heads, tokens, n) for heads, n in ((2, 8), (key_heads, 8), (2, features))]
    step = steps.Attention(name="attention", inputs=tuple("qkvm")[: 3 + masked], output="y", causal=True)
    executable = Executable(Program(step.inputs, ("y",), (step,), {}), {}, "native")
    masks = [torch.zeros(tokens)] * masked
    (clean,) = executable(inputs + masks)
    inputs[position][1, 0, -3, 2] = math.nan
    past = torch.ones(tokens, tokens, dtype=torch.bool).tril()
    reached = F.scaled_dot_product_attention(*inputs, past if masked else None, is_causal=not masked).isnan()
    (y,) = executable(inputs + masks)
    assert torch.equal(y.isnan(), reached) and torch.equal(y[~reached], clean[~reached])
