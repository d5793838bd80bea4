"""Wrappers, hooks, computed weights, state, and code that acts differently when it is traced."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import fxquant
from fxquant.capture import capture
from fxquant.core.errors import CaptureError, ConfigError, FxQuantWarning
from fxquant.graph.facts import facts
from tests.support import torchscript
from tests.support.checks import assert_matches, converted_on, prepared_on, rows_of
from tests.support.nets import conv, image, net, norm

both = pytest.mark.parametrize("frontend", ["auto", "export"])


def two(forward, **parts):
    return net(forward, a=conv(), b=conv(), **parts)


def chain():
    return nn.Sequential(conv(), norm(4), nn.ReLU(), conv()).eval()


def assert_quantizes(model, frontend="auto", inputs=None):
    inputs = inputs or (image(batch=8),)
    before = copy.deepcopy(model.state_dict())
    quantized = converted_on(model, inputs, frontend=frontend)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, inputs, 25)
    return quantized


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


WRAPPERS = {
    "module.": nn.DataParallel,
    "_orig_mod.": lambda model: torch.compile(model, backend="eager"),
    "_orig_mod.module.": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "": compiled_forward,
}


@pytest.mark.parametrize("prefix", WRAPPERS)
def test_wrappers_are_seen_through(prefix):
    inner, x = chain(), image()
    expected = inner(x)
    model = WRAPPERS[prefix](inner)
    for name in ("3", f"{prefix}3"):
        mapping = fxquant.get_default_qconfig_mapping().set_module_name(name, None)
        quantized = converted_on(model, (x,), mapping)
        assert [rows_of(quantized)[layer].mode == "float" for layer in "03"] == [False, True]
        assert_matches(lambda _: expected, quantized, (x,))


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_quantizes(nn.Sequential(nn.parallel.DistributedDataParallel(chain()), conv()).eval())
    finally:
        torch.distributed.destroy_process_group()


def test_a_hook_on_a_wrapper_is_kept():
    model = nn.DataParallel(chain())
    model.register_forward_hook(lambda module, args, out: -out)
    assert_quantizes(model)


def pruned(layer):
    return prune.random_unstructured(prune.ln_structured(layer, "weight", 1, 2, 0), "bias", 0.5)


@both
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change", [pruned, nn.utils.spectral_norm, nn.utils.weight_norm, parametrizations.orthogonal]
)
def test_computed_weights(change, frontend):
    model = chain()
    change(model[0])
    assert rows_of(assert_quantizes(model.eval(), frontend))["0"].fused == ("1", "2")


def test_a_lazy_module_needs_its_weights():
    model = nn.Sequential(nn.LazyConv2d(4, 3), conv()).eval()
    with pytest.raises(ConfigError, match=r"0\.weight is lazy"):
        fxquant.prepare_fx(model, None, (image(),))
    model.load_state_dict(nn.Sequential(conv(), conv()).state_dict())
    assert_quantizes(model)


@both
def test_a_hook_that_only_records_is_never_given_a_stand_in(frontend):
    model, seen = chain(), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    with pytest.warns(FxQuantWarning, match="hook on 0 only looks"):
        quantized = assert_quantizes(model, frontend)
    assert {type(value) for value in seen} == {torch.Tensor}
    assert rows_of(quantized)["0"].fused == ("1", "2")


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.taps = conv(), conv(), {}
        self.a.register_forward_hook(self.tap)

    def tap(self, module, args, out):
        self.taps["a"] = out

    def forward(self, x):
        return self.b(self.a(x)) + self.taps["a"]


@both
@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
def test_a_hook_whose_record_the_model_reads_is_kept(frontend):
    model = Tapped().eval()
    model(image())
    assert_matches(model, assert_quantizes(model, frontend), (image(),))


@both
def test_hooks_that_write_in_place_or_take_keywords(frontend):
    def scale(module, args, out):
        out.mul_(-2)

    model = chain()
    model[0].register_forward_hook(scale)
    model[3].register_forward_pre_hook(
        lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True
    )
    assert_quantizes(model, frontend)


def test_global_hooks():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(type(out))):
        fxquant.prepare_fx(chain(), None, (image(),))
    assert torch.Tensor in seen
    assert not any(issubclass(kind, torch.fx.Proxy) for kind in seen)
    with (
        nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2),
        pytest.raises(CaptureError, match="global module hook"),
    ):
        fxquant.prepare_fx(chain(), None, (image(),))


def masked(is_tensor):
    return two(lambda m, x, mask: m.b(m.a(x) * mask if is_tensor(mask) else m.a(x)))


@pytest.mark.parametrize(
    "is_tensor",
    [lambda x: isinstance(x, torch.Tensor), torch.is_tensor, lambda x: not isinstance(x, torch.fx.Proxy)],
)
def test_code_that_tells_proxies_from_tensors(is_tensor):
    model, x = masked(is_tensor), image()
    assert_matches(model, converted_on(model, (x, torch.ones(8))), (x, torch.rand(8)))


def test_a_type_check_whose_effect_the_example_does_not_show():
    model = two(lambda m, x: m.b(y.clamp(max=50) if isinstance(y := m.a(x), torch.Tensor) else y))
    large = image() * 1000
    torch.testing.assert_close(fxquant.prepare_fx(model, None, (image(),))(large), model(large))


def test_python_randomness_is_refused():
    with pytest.raises(CaptureError, match="another result than the model"):
        fxquant.prepare_fx(two(lambda m, x: m.a(x) * random.random()), None, (image(),))


@both
def test_torch_randomness_stays_random(frontend):
    quantized = converted_on(two(lambda m, x: m.b(F.dropout(m.a(x)))), (x := image(),), frontend=frontend)
    assert not torch.equal(quantized(x), quantized(x))


def in_place_state(m, x):
    m.state.mul_(0.5).add_(m.a(x).mean(0))
    return m.b(x + m.state)


@both
def test_state_in_a_buffer_goes_on_from_call_to_call(frontend):
    model = two(in_place_state)
    model.register_buffer("state", torch.zeros(4, 8, 8))
    prepared = fxquant.prepare_fx(model, None, (image(),), frontend=frontend)
    assert not model.state.any()
    with torch.no_grad():
        for x in (image(), image(), image()):
            torch.testing.assert_close(prepared(x), model(x))


def test_state_in_an_attribute_is_refused():
    def forward(m, x):
        m.first = x if m.first is None else m.first
        return m.a(x + m.first)

    with pytest.raises(CaptureError, match="assigns to first"):
        fxquant.prepare_fx(two(forward, first=None), None, (image(),))


def test_a_counter_is_warned_of():
    def forward(m, x):
        m.calls += 1
        return m.a(x) if m.calls < 100 else m.b(x)

    with pytest.warns(FxQuantWarning, match="Each call changes calls"):
        fxquant.prepare_fx(two(forward, calls=0), None, (image(),))


@both
def test_a_cache_and_a_kept_activation_do_no_harm(frontend):
    def forward(m, x):
        if m.ramp is None or len(m.ramp) != x.shape[-1]:
            m.ramp = torch.arange(x.shape[-1]) / 8
        m.last = m.a(x)
        return m.b(m.last + m.ramp)

    model = two(forward, ramp=None)
    assert_matches(model, assert_quantizes(model, frontend), (image(width=5),))


@both
def test_grad_and_autocast_blocks(frontend):
    def forward(m, x):
        with torch.no_grad():
            y = m.a(x)
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            return m.b(y.float())

    assert_quantizes(two(forward), frontend)


@both
@pytest.mark.filterwarnings("ignore")
def test_models_written_for_eager_mode_quantization(frontend):
    ao = pytest.importorskip("torch.ao.quantization")

    def forward(m, x):
        x = m.quant(x)
        y = m.skip.add_relu(m.block(x), m.skip.mul_scalar(x, 0.5))
        return m.dequant(m.last(m.skip.cat([y, x], 1)))

    block = torch.ao.nn.intrinsic.ConvBnReLU2d(conv(), norm(4), nn.ReLU())
    skip = torch.ao.nn.quantized.FloatFunctional()
    model = net(forward, quant=ao.QuantStub(), dequant=ao.DeQuantStub(), block=block, skip=skip, last=conv(8))
    assert all(row.kernel != "torch" for row in fxquant.summary(assert_quantizes(model, frontend)).rows)


def test_names_and_rules_are_alike_on_both_front_ends():
    def forward(m, x):
        y = torch.add(m.block(x), F.relu(m.block(x)))
        return F.linear(F.interpolate(m.a(y + x), scale_factor=2).mean((2, 3)), m.weight) * 2

    model = two(forward, block=chain(), weight=nn.Parameter(torch.randn(3, 4)))
    mapping = fxquant.get_default_qconfig_mapping().set_object_type(torch.add, None)
    mapping.set_object_type(F.linear, None).set_module_name_object_type_order("block", nn.Conv2d, 3, None)
    found = []
    for frontend in ("symbolic", "export"):
        prepared = prepared_on(model, (image(),), mapping, frontend=frontend)
        rows = [(row.name, row.mode) for row in fxquant.summary(fxquant.convert_fx(prepared)).rows]
        found.append((list(fxquant.get_observer_state_dict(prepared)), rows))
    assert found[0] == found[1]
    assert {"add#0", "linear#0", "block.3#1"} <= {name for name, mode in found[0][1] if mode == "float"}


def test_a_function_that_torchvision_wraps_is_traced_through():
    depth = pytest.importorskip("torchvision.ops").StochasticDepth(0.5, "row")
    quantized = assert_quantizes(two(lambda m, x: m.b(m.depth(torch.cat([m.a(x)] * 2))), depth=depth))
    assert all(row.kernel != "torch" for row in fxquant.summary(quantized).rows)
    assert torch.fx.symbolic_trace(chain())(image()).shape == (2, 4, 8, 8)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_an_opaque_module_stays_whole_or_is_refused():
    model, options = nn.Sequential(conv(), Gate(), conv()).eval(), {"is_opaque": lambda path, _: path == "1"}
    graph = capture(model, (image(),), **options).model.graph
    assert [facts(node).effect for node in graph.find_nodes(op="call_module")] == [False, True, False]
    with pytest.raises(CaptureError, match="1 is to be kept whole"):
        capture(model, (image(),), frontend="export", **options)


def test_torchscript_is_refused():
    with pytest.raises(CaptureError, match="0 is a TorchScript module"):
        fxquant.prepare_fx(nn.Sequential(torchscript.script(conv())), None, (image(),))


@pytest.mark.parametrize(
    "branch", [lambda y: y.sum() > 0, lambda y: y.max().item() > 1, lambda y: y.numpy().any()]
)
def test_a_refusal_names_the_line_and_prints_nothing(branch, capfd):
    with warnings.catch_warnings(action="error"), pytest.raises(CaptureError, match=r"test_modules\.py:\d+"):
        fxquant.prepare_fx(two(lambda m, x: m.a(x) if branch(x) else m.b(x)), None, (image(),))
    assert capfd.readouterr() == ("", "")


def test_fusing_warns_of_a_hook_that_it_gave_a_stand_in():
    model = chain()
    model[2].register_forward_hook(lambda module, args, out: None)
    with pytest.warns(FxQuantWarning, match="hook on 2 .* stand-ins"):
        fxquant.fuse_fx(model)
