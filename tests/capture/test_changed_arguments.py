"""What forward changes in a list, dict or object that it is given, the quantized model changes too."""

import collections
import copy
import dataclasses
import functools
import pickle
import types

import pytest
import torch
from torch import nn

import fxquant
from fxquant.capture.structure import leaves_of, pattern_of
from fxquant.core.errors import CaptureError, InputError
from tests.support.checks import sqnr
from tests.support.nets import net

DYNAMIC = fxquant.get_default_qconfig_mapping(mode="dynamic")
both_front_ends = pytest.mark.parametrize("frontend", ["symbolic", "export"])


@dataclasses.dataclass
class State:
    h: torch.Tensor
    last: torch.Tensor | None = None


@dataclasses.dataclass(slots=True)
class Slotted:
    h: torch.Tensor


class Terse:
    """Its repr does not show what it holds."""

    def __init__(self):
        self.step, self.h = 0, None

    def __repr__(self):
        return "Terse()"


def rows():
    return torch.randn(4, 8)


def converted(forward, *args, **options):
    model = net(forward, fc=nn.Linear(8, 8))
    return model, fxquant.convert_fx(fxquant.prepare_fx(model, DYNAMIC, args, **options))


def forms_of(quantized, tmp_path):
    fxquant.save(quantized, tmp_path / "model.fxq")
    return quantized, pickle.loads(pickle.dumps(quantized)), fxquant.load(tmp_path / "model.fxq")


def assert_alike(expected, actual):
    assert pattern_of(actual, torch.is_tensor) == pattern_of(expected, torch.is_tensor)
    for want, got in zip(leaves_of(expected), leaves_of(actual), strict=True):
        assert not torch.is_tensor(want) or (want.shape == got.shape and sqnr(want, got) > 25)


@torch.no_grad()
def assert_streams(model, quantized, state, steps=3):
    theirs, ours = copy.deepcopy(state), copy.deepcopy(state)
    for x in (rows() for _ in range(steps)):
        assert_alike((model(x, theirs), theirs), (quantized(x, ours), ours))


def replaces_a_field(m, x, state):
    state.h = torch.tanh(m.fc(x) + state.h)
    return state.h * 2


def replaces_an_item(m, x, state):
    state["layers"][0] = torch.cat([state["layers"][0], m.fc(x)])
    return state["layers"][0].sum(0)


def shifts_a_window(m, x, frames):
    frames.append(m.fc(x))
    return frames.pop(0) + frames[-1]


def swaps_containers(m, x, state):
    state["old"], state["new"] = state["new"], State(m.fc(x) + state["old"].h)
    return x


def writes_in_place_too(m, x, state):
    state[0] += m.fc(x)
    state[1] = state[0] - state[1]
    return x + state[1]


STREAMS = [
    (replaces_a_field, lambda: State(rows())),
    (replaces_a_field, lambda: Slotted(rows())),
    (replaces_a_field, lambda: types.SimpleNamespace(h=rows(), name="left")),
    (replaces_an_item, lambda: {"layers": [rows(), rows()]}),
    (shifts_a_window, lambda: [rows(), rows()]),
    (swaps_containers, lambda: {"old": State(rows()), "new": State(rows())}),
    (writes_in_place_too, lambda: [rows(), rows()]),
]


@both_front_ends
@pytest.mark.parametrize(("forward", "make"), STREAMS)
def test_state_that_is_passed_again_carries_on(forward, make, frontend, tmp_path):
    example = make()
    before = copy.deepcopy(example)
    model, quantized = converted(forward, rows(), example, frontend=frontend)
    assert_alike(before, example)
    assert fxquant.summary(quantized).int8_share == 1
    for form in forms_of(quantized, tmp_path):
        assert_streams(model, form, make())


def counts(m, x, state):
    state["step"] += 1
    return m.fc(x) * state["step"]


@pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")
def test_a_counter_advances(tmp_path):
    model, quantized = converted(counts, rows(), {"step": 0})
    for form in forms_of(quantized, tmp_path):
        assert_streams(model, form, {"step": 5})


def test_a_counter_that_the_graph_holds_fixed_is_refused_once_it_has_advanced():
    with pytest.warns(fxquant.FxQuantWarning, match=r"changes the number state\['step'\]"):
        _, quantized = converted(counts, rows(), {"step": 0}, frontend="export")
    quantized(rows(), state := {"step": 0})
    with pytest.raises(InputError, match=r"state\['step'\]: .* captured with 0, and this call gives 1"):
        quantized(rows(), state)


@both_front_ends
def test_items_are_appended_and_removed(frontend):
    def forward(m, x, state):
        state["features"].append(m.fc(x) + state.pop("bias"))
        return state

    model, quantized = converted(forward, rows(), {"features": [], "bias": rows()}, frontend=frontend)
    assert_streams(model, quantized, {"features": [], "bias": rows()}, steps=1)
    assert quantized(rows(), state := {"features": [], "bias": rows()}) is state
    with pytest.raises(InputError, match="cannot be changed"):
        quantized(rows(), state := {"features": (), "bias": rows()})
    assert "bias" in state


@both_front_ends
@pytest.mark.parametrize("fills", [True, False])
@torch.no_grad()
def test_an_object_that_starts_without_tensors(fills, frontend, tmp_path):
    def forward(m, x, state):
        y = m.fc(x) * (state.step + 1) if state.h is None else state.h
        state.step, state.h = state.step + 1, y if fills else None
        return y

    model, quantized = converted(forward, rows(), example := Terse(), frontend=frontend)
    assert vars(example) == vars(Terse())
    for form in forms_of(quantized, tmp_path):
        x, theirs, ours = rows(), Terse(), Terse()
        assert_alike((model(x, theirs), vars(theirs)), (form(x, ours), vars(ours)))
        with pytest.raises(InputError, match="Argument state"):
            form(x, ours)


@both_front_ends
def test_results_that_are_only_overwritten_may_be_passed_again(frontend, tmp_path):
    def forward(m, x, batch):
        batch["features"] = batch["state"].last = m.fc(x) + batch["state"].h
        return batch

    model, quantized = converted(forward, rows(), {"state": State(rows())}, frontend=frontend)
    for form in forms_of(quantized, tmp_path):
        assert_streams(model, form, {"state": State(rows())})


class Options:
    def __init__(self):
        self.level, self.features = 2, None

    @functools.cached_property
    def gain(self):
        return 2**self.level


@both_front_ends
@pytest.mark.parametrize("stores", [True, False])
def test_an_object_without_tensors_that_only_gains_results_may_be_passed_again(stores, frontend, tmp_path):
    def forward(m, x, options):
        y = m.fc(x) * options.gain
        options.features = y if stores else None
        return y

    model, quantized = converted(forward, rows(), Options(), frontend=frontend)
    for form in forms_of(quantized, tmp_path):
        assert_streams(model, form, Options())
        form(rows(), options := Options())
        options.gain = 5
        with pytest.raises(InputError, match="Argument options"):
            form(rows(), options)


@both_front_ends
def test_a_result_that_the_next_call_reads_is_refused_there(frontend):
    def forward(m, x, state):
        state["h"] = m.fc(x) + state["h"] if "h" in state else m.fc(x)
        return state["h"]

    _, quantized = converted(forward, rows(), {}, frontend=frontend)
    quantized(rows(), state := {})
    with pytest.raises(InputError, match=r"this call gives the keys \['h'\]"):
        quantized(rows(), state)


def test_changes_that_no_graph_can_make_are_refused():
    def forward(m, x, seen, other=None):
        seen.append(m.fc(x))
        return x

    with pytest.raises(CaptureError, match="forward changes seen, a deque"):
        converted(forward, rows(), example := collections.deque())
    assert not example
    with pytest.raises(CaptureError, match="same object as other"):
        converted(forward, rows(), shared := [], shared)


@torch.no_grad()
def test_a_hugging_face_cache_grows(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (4, 1, 1))
    start = model(torch.randint(50, (1, 6))).past_key_values
    prepared = fxquant.prepare_fx(model, DYNAMIC, (tokens[0],), example_kwargs={"past_key_values": start})
    for form in forms_of(fxquant.convert_fx(prepared), tmp_path):
        theirs, ours = copy.deepcopy(start), copy.deepcopy(start)
        for ids in tokens:
            result = form(ids, past_key_values=ours)
            assert sqnr(model(ids, past_key_values=theirs).logits, result.logits) > 25
            assert result.past_key_values is ours
        assert ours.get_seq_length() == 10


def test_training_and_the_debugging_tools_take_such_a_model():
    model = net(replaces_a_field, fc=nn.Linear(8, 8))
    batches = [(rows(), State(rows())) for _ in range(4)]
    before = copy.deepcopy(batches)
    quantized = fxquant.quantize(model, batches, recipe="accurate", progress=False)
    assert fxquant.compare(model, quantized, batches).output_sqnr > 25
    assert fxquant.summary(quantized, batches[0]).int8_share == 1
    assert_alike(before, batches)
    assert_streams(model, fxquant.prepare_qat_fx(model.train(), None, batches[0]), State(rows()))
