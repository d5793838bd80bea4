"""A fused graph is only a fast path: whatever changes, the answer is that of the model's own code."""

import contextvars
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxquant
from fxquant.eager.graphs import templates
from fxquant.eager.graphs.gate import MOST_ATTEMPTS
from tests.eager.kept import fused, kept, mlp, tokens
from tests.support.checks import assert_matches, sqnr
from tests.support.nets import net, norm

SIGN = [1.0]
OFFSET = 0.0
SHIFT = contextvars.ContextVar("shift", default=OFFSET)


class Tunable(nn.Module):
    factor = 1.0

    def __init__(self, index=0):
        super().__init__()
        self.body, self.norm, self.after = mlp(64, 128, 64), norm(64, nn.BatchNorm1d), nn.Identity()
        self.gain, self.index, self.config = 1.0, index, types.SimpleNamespace(signs={"last": [1.0]})
        self.plain = torch.ones(64)
        self.eval()

    def forward(self, x):
        y = self.after(self.norm(self.body(x))) * self.plain
        return y * self.gain * self.factor * self.config.signs["last"][-1] * SIGN[0] + OFFSET + SHIFT.get()


@pytest.fixture
def captures(monkeypatch):
    """The modules that have been captured."""
    seen, original = [], templates.capture
    monkeypatch.setattr(
        templates, "capture", lambda *call, **options: seen.append(call[0]) or original(*call, **options)
    )
    return seen


EDITS = {
    "attribute": lambda m, patch: setattr(m, "gain", -3.0),
    "nested setting": lambda m, patch: m.config.signs["last"].append(-1.0),
    "class attribute": lambda m, patch: patch.setattr(Tunable, "factor", -1.0),
    "global": lambda m, patch: patch.setitem(globals(), "OFFSET", 2.0),
    "global's item": lambda m, patch: patch.setitem(globals(), "SIGN", [-1.0]),
    "context variable": lambda m, patch: SHIFT.set(2.0),
    "method": lambda m, patch: patch.setattr(nn.Identity, "forward", lambda self, x: -x),
    "own forward": lambda m, patch: setattr(m.after, "forward", torch.neg),
    "child": lambda m, patch: setattr(m, "after", nn.ReLU().eval()),
    "hook": lambda m, patch: m.body[0].register_forward_hook(lambda _, inputs, y: -y),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "bias": lambda m, patch: m.body[2].bias.data.add_(1),
    "new weight": lambda m, patch: setattr(m.body[2], "weight", nn.Parameter(torch.eye(64, 128), False)),
    "statistics": lambda m, patch: m.norm.running_mean.add_(1),
    "tensor attribute": lambda m, patch: m.plain.neg_(),
    "train mode": lambda m, patch: m.train(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_is_followed(edit, monkeypatch, request):
    request.addfinalizer(functools.partial(SHIFT.reset, SHIFT.set(SHIFT.get())))
    model, x = Tunable(), tokens()
    quantized = kept(model, lambda m: m(tokens(512)), fxquant.get_default_qconfig_mapping(mode="dynamic"))
    before = quantized(x)
    assert fused(quantized) == [""]
    for each in (model, quantized):
        edit(each, monkeypatch)
    assert sqnr(model(x), before) < 12
    for _ in range(2):
        assert_matches(model, quantized, (x,), 25)


def test_a_global_hook_sees_the_layers():
    quantized, seen = fxquant.quantize_dynamic(Tunable()), []
    quantized(tokens())
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        quantized(tokens())
    assert quantized.body[0] in seen


def test_side_effects_happen_once_in_each_call():
    def forward(m, x, log):
        log.append(len(x))
        m.calls += 1
        return m.body(x) + torch.rand(())

    model, logs = net(forward, body=mlp(64, 128, 32), calls=0), ([], [])
    quantized = fxquant.quantize_dynamic(model)
    for count in range(1, 6):
        x, outputs = tokens(count), []
        for each, log in zip((model, quantized), logs, strict=True):
            torch.manual_seed(count)
            outputs.append(each(x, log))
        assert sqnr(*outputs) > 30
    assert quantized.calls == 5 and logs[0] == logs[1]


def test_a_branch_on_a_size_or_a_number_is_followed():
    model = net(lambda m, x, n: m.body(x) * (n if len(x) > 4 and n > 2 else -1), body=mlp(64, 128, 32))
    quantized = fxquant.quantize_dynamic(model)
    for count, n in ((8, 3), (9, 4), (2, 4), (8, 1), (8, 3)):
        assert_matches(model, quantized, (tokens(count), n), 30)


def test_gradients_reach_the_input():
    model, x = Tunable(), tokens().requires_grad_()
    quantized = fxquant.quantize_dynamic(model)
    quantized(tokens())
    assert sqnr(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, quantized))) > 15


def test_like_blocks_are_captured_once_and_keep_their_own_weights(captures):
    def forward(m, x):
        m.calls += 1
        return [block(x) for block in m.blocks]

    model = net(forward, blocks=nn.ModuleList(map(Tunable, range(4))), calls=0)
    model.blocks[3].gain = -2.0
    quantized = fxquant.quantize_dynamic(model)
    for _ in range(5):
        assert_matches(model, quantized, (tokens(),), 30)
    assert fused(quantized) == [f"blocks.{index}" for index in range(4)]
    assert [module.index for module in captures] == [0, 3]


def test_the_number_of_captures_is_limited(captures):
    model = Tunable()
    quantized = fxquant.quantize_dynamic(model)
    for gain in range(1, MOST_ATTEMPTS + 4):
        model.gain = quantized.gain = float(gain)
        assert_matches(model, quantized, (tokens(),), 30)
    assert sum(isinstance(module, Tunable) for module in captures) == MOST_ATTEMPTS
    assert fused(quantized) == ["body"]


def test_graphs_can_be_switched_off(captures, monkeypatch):
    models = [fxquant.quantize_dynamic(Tunable(), graphs=False)]
    monkeypatch.setenv("FXQUANT_GRAPHS", "0")
    for quantized in (*models, fxquant.quantize_dynamic(Tunable())):
        quantized(tokens())
        assert fxquant.summary(quantized).int8_share == 1
    assert not captures


def test_threads_may_make_the_first_call_together(captures):
    model, inputs = Tunable(), [tokens(2 + count % 5) for count in range(200)]
    quantized = fxquant.quantize_dynamic(model)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(quantized, inputs))
    assert min(sqnr(model(x), y) for x, y in zip(inputs, outputs, strict=True)) > 30
    quantized(tokens())
    assert fused(quantized) == [""]
    assert sum(isinstance(module, Tunable) for module in captures) == 1


def test_the_summary_says_what_is_fused_and_why_the_rest_is_not():
    def forward(m, x):
        return m.head(m.body(x) if x.sum() > 0 else m.body(-x))

    quantized = fxquant.quantize_dynamic(net(forward, body=mlp(64, 128, 64), head=nn.Linear(64, 64)))
    quantized(tokens())
    notes = {row.name: " ".join(row.notes) for row in fxquant.summary(quantized).rows}
    assert "in the graph of body" in notes["body.0"]
    assert "not in a graph" in notes["head"] and "value" in notes["head"]


def test_bad_input_gets_the_models_own_error():
    quantized = fxquant.quantize_dynamic(Tunable())
    quantized(tokens())
    with pytest.raises(fxquant.FxQuantError, match=r"body\.0.*64"):
        quantized(torch.randn(4, 63))
    assert_matches(quantized, quantized, (tokens(),), 100)
