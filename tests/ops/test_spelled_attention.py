"""Attention in the spellings that only the CPU backend recognises."""

import math

import pytest
import torch
from torch import nn

import fxquant
from fxquant.nn.region import Region
from tests.support.checks import assert_matches, prepared_on, sqnr
from tests.support.nets import net
from tests.support.strict import no_fallback  # noqa: F401

TOKENS, HEADS = 12, 2
BIAS = torch.randn(HEADS, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
WINDOWS = BIAS.flip(0).sign() * 50 - 50
FUTURE = torch.ones(TOKENS, TOKENS).triu(1).bool()


def shifted_windows(q, k, v, hidden):
    scores = (q * q.size(-1) ** -0.5) @ k.transpose(-2, -1) + BIAS
    scores = scores.view(-1, 2, HEADS, TOKENS, TOKENS) + WINDOWS[None, :, None]
    return scores.view(-1, HEADS, TOKENS, TOKENS).softmax(-1) @ v


def filled(q, k, v, hidden):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    return scores.masked_fill(hidden, -1e9).masked_fill(FUTURE, -1e9).softmax(3) @ v


def filled_with_little(q, k, v, hidden):
    return (BIAS + q @ k.transpose(-2, -1)).masked_fill(hidden, 0.5).softmax(-1) @ v


def einstein(q, k, v, hidden):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v).transpose(1, 2)


def merged_heads(q, k, v, hidden):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    return (scores.view(-1, HEADS, TOKENS, TOKENS) + BIAS).softmax(-1) @ v


def rows_and_columns(q, k, v, hidden):
    scores = (q @ k.transpose(-2, -1)).view(-1, HEADS, TOKENS, 3, 4) + q[..., :3, None] + q[..., None, 4:]
    return scores.view(-1, HEADS, TOKENS, TOKENS).softmax(-1) @ v


def over_the_queries(q, k, v, hidden):
    return (q @ k.transpose(-2, -1) + BIAS).softmax(2) @ v


def widened_by_a_mask(q, k, v, hidden):
    return (q[:, :1] @ k[:, :1].transpose(-2, -1) + BIAS).softmax(-1) @ v


FUSED = [shifted_windows, filled, filled_with_little, einstein, merged_heads, rows_and_columns]


def block(attention):
    def forward(m, x, hidden):
        q, k, v = m.qkv(x).reshape(-1, TOKENS, 3, HEADS, 8).permute(2, 0, 3, 1, 4).unbind()
        return m.out(attention(q, k, v, hidden).transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    hidden = torch.rand(4, 1, 1, TOKENS) < 0.3
    hidden[1] = True
    return net(forward, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16)), (
        2 * torch.randn(4, TOKENS, 16),
        hidden,
    )


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize("attention", [*FUSED, over_the_queries, widened_by_a_mask])
def test_one_region_gives_the_float_result(attention, frontend, monkeypatch):
    from fxquant.backends.cpu.kernels.matmul import MatMulKernel

    model, inputs = block(attention)
    reference = fxquant.convert_to_reference_fx(prepared_on(model, inputs, frontend=frontend))
    native, portable = (fxquant.lower_fx(reference, backend=name) for name in ("native", "portable"))
    if attention in FUSED:
        monkeypatch.delattr(MatMulKernel, "plan")
    assert sum(isinstance(module, Region) for module in native.modules()) == 1
    assert_matches(model, native, inputs, 28)
    assert sqnr(portable(*inputs), native(*inputs)) > 55


def test_a_row_that_hides_everything_is_nan_as_in_torch(no_fallback):  # noqa: F811
    def attention(q, k, v, hidden):
        return (q @ k.transpose(-2, -1) + BIAS).masked_fill(hidden, -math.inf).softmax(-1) @ v

    no_fallback()
    model, (x, hidden) = block(attention)
    quantized = fxquant.convert_fx(prepared_on(model, (x, torch.zeros_like(hidden))))
    assert (
        torch.equal(quantized(x, hidden).isnan(), model(x, hidden).isnan()) and model(x, hidden).isnan().any()
    )


def test_a_mask_that_torch_makes_does_not_cut_attention_in_two():
    def attention(q, k, v, hidden):
        return (q @ k.transpose(-2, -1) + BIAS + k.cumsum(2)[:, :, None, :, 0]).softmax(-1) @ v

    model, inputs = block(attention)
    quantized = fxquant.convert_fx(prepared_on(model, inputs))
    assert_matches(model, quantized, inputs, 25)
    kernels = list(quantized.region_1.executable.kernels().values())
    assert kernels.count("native attention, spelled out") == 5 and "native matmul" not in kernels
