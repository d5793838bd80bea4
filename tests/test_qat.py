import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fxquant
from fxquant.observers.fake_quant import FakeQuantSite
from tests.support.checks import prepared_on, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net, norm


def prepare(model, x, bits=8, **options):
    mapping = fxquant.get_default_qat_qconfig_mapping(weight_bits=bits)
    return fxquant.prepare_qat_fx(model.train(), mapping, (x,), **options)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x in batches:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model


def frozen(model):
    return model.eval().apply(fxquant.disable_observer)


def decoder():
    return nn.Sequential(nn.ConvTranspose2d(3, 6, 3, 2, groups=3), norm(6), nn.SiLU(), conv(6))


def test_fake_quantize_rounds_as_torch_does_and_passes_gradients_inside_the_range():
    fake = fxquant.FakeQuantize()
    fake(torch.tensor([-1.0, 2.0]))
    fake.disable_observer()
    x = (torch.randn(500) * 2).requires_grad_()
    scale, zero_point = fake.calculate_qparams()
    expected = torch.fake_quantize_per_tensor_affine(x, scale.item(), zero_point.item(), 0, 255)
    torch.testing.assert_close(fake(x), expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (fake(x), expected)))


@pytest.mark.parametrize("build", [TinyResNet, TinyUNet, decoder])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_converted_model_is_within_one_step_of_its_fake_quant_form(build, bits, backend):
    x = image(3, batch=8)
    model = frozen(train(prepare(build(), x, bits), [x] * 3))
    quantized = fxquant.convert_fx(model, backend=backend)
    assert fxquant.summary(quantized).int8_share == 1
    assert sqnr(model(x), quantized(x)) > 50
    reference = fxquant.convert_to_reference_fx(model)
    seen = {}
    for module in (*model.modules(), *reference.modules()):
        if isinstance(module, FakeQuantSite | fxquant.nn.rounding.StaticRounding):
            module.register_forward_hook(lambda m, _, y: seen.setdefault(m.name, []).append((m, y)))
        if hasattr(module, "int_weight"):
            assert module.int_weight().abs().max() == 2 ** (bits - 1) - 1
    model(x), reference(x)
    for (site, trained), (_, converted) in seen.values():
        assert (trained - converted).abs().max() <= 1.01 * site.qparams().scale


def test_with_rounding_off_it_trains_exactly_as_the_float_model():
    model, batches = TinyResNet().train(), [image(3, batch=4) for _ in range(3)]
    trained = train(prepare(model, batches[0]).apply(fxquant.disable_fake_quant), batches)
    torch.testing.assert_close(trained.eval()(batches[0]), train(model, batches).eval()(batches[0]))


def test_each_mode_runs_the_models_own_code_for_that_mode():
    def forward(m, x):
        y = F.dropout(m.bn(m.a(x)), 0.5, m.training)
        return (m.b(y), m.aux(y)) if m.training else m.b(y)

    model, x = net(forward, a=conv(), bn=norm(4), b=conv(), aux=conv()), image()
    prepared = pickle.loads(pickle.dumps(prepare(model, x)))
    main, aux = prepared(x)
    assert not torch.equal(main, prepared(x)[0])
    (main.sum() + aux.square().sum()).backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    assert len(list(prepared.parameters())) == len(list(model.parameters()))
    assert torch.equal(frozen(prepared)(x), prepared(x))
    assert sqnr(prepared(x), fxquant.convert_fx(prepared.train())(x)) > 50


def test_batch_norm_statistics_freeze_and_thaw():
    x = image(3)
    model = prepare(TinyResNet(), x).apply(fxquant.freeze_bn_stats)
    mean = model.get_submodule("stem.0").bn.running_mean
    before = mean.clone()
    model(x)
    assert torch.equal(mean, before)
    model.apply(fxquant.update_bn_stats)(x)
    assert not torch.equal(mean, before)


def test_a_norm_that_starts_at_zero_learns():
    model, x = TinyResNet(), image(3)
    model.layer1[0].bn2.weight.data.zero_()
    gamma = train(prepare(model, x), [x]).get_submodule("layer1.0.conv2").bn.weight
    assert gamma.isfinite().all() and gamma.abs().max() > 1e-5


def test_training_resumes_exactly_from_a_checkpoint():
    model, batches = TinyResNet(), [image(3) for _ in range(4)]
    first = train(prepare(model, batches[0]), batches[:2]).apply(fxquant.freeze_bn_stats)
    second = prepare(model, batches[0])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    results = [fxquant.convert_fx(train(run, batches[2:]))(batches[0]) for run in (first, second)]
    assert torch.equal(*results)


def test_it_starts_from_calibrated_state():
    model, x = TinyResNet(), image(3)
    state = fxquant.get_observer_state_dict(prepared_on(model, (x,)))
    started = prepare(model, x)
    fxquant.load_observer_state_dict(started, state)
    assert sqnr(model.eval()(x), fxquant.convert_fx(started)(x)) > 30
    with pytest.raises(fxquant.FxQuantError, match="other weights"):
        fxquant.load_observer_state_dict(prepare(TinyResNet(), x), state)


@pytest.mark.parametrize(
    "mapping",
    [
        None,
        fxquant.get_default_qconfig_mapping(mode="dynamic"),
        fxquant.get_default_qconfig_mapping(mode="weight_only", weight_bits=4),
        {"": fxquant.default_qat_qconfig},
        {"": fxquant.default_qconfig},
    ],
)
def test_any_config_trains_and_converts(mapping):
    x = torch.randn(16, 40)
    model = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    trained = frozen(train(fxquant.prepare_qat_fx(model, mapping, (x,)), [x] * 2))
    assert sqnr(trained(x), fxquant.convert_fx(trained)(x)) > 50


@pytest.mark.filterwarnings("ignore")
def test_torch_aos_fake_quantizers_are_honoured_and_switched():
    from torch.ao.quantization import get_default_qat_qconfig_mapping

    x = image(3)
    trained = frozen(
        train(fxquant.prepare_qat_fx(TinyResNet().train(), get_default_qat_qconfig_mapping(), (x,)), [x])
    )
    before = trained(x)
    trained(x * 10)
    assert torch.equal(trained(x), before)
    assert sqnr(before, fxquant.convert_fx(trained)(x)) > 50


def _train_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(prepare(TinyResNet(), image(3)))
    train(model, [image(3) for _ in range(3)])
    model.apply(fxquant.disable_observer).apply(fxquant.freeze_bn_stats)
    train(model, [image(3)])
    torch.save(fxquant.convert_fx(model.module)(torch.ones(1, 3, 8, 8)), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_ranks_under_ddp_end_with_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_train_one_rank, (str(tmp_path),), nprocs=2)
    assert torch.equal(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))


class Computing(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.first, self.other, self.product = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4)), product
        self.register_buffer("mask", torch.eye(4))

    def forward(self, x):
        return self.product(self, self.first(x))


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_a_mask_or_tie_that_training_drops_is_named(frontend):
    x, pruned = torch.randn(2, 4), nn.Sequential(nn.Linear(4, 4))
    prune.l1_unstructured(pruned[0], "weight", 0.5)
    masked, tied = (lambda m, y: F.linear(y, m.other * m.mask)), (lambda m, y: y @ m.first.weight)
    for model in (pruned, Computing(masked), Computing(tied)):
        with pytest.warns(fxquant.FxQuantWarning, match="train as plain weights"):
            prepare(model, x, frontend=frontend)
    with warnings.catch_warnings(action="error", category=fxquant.FxQuantWarning):
        for product in (lambda m, y: y @ m.other.t(), lambda m, y: F.linear(y, m.first.weight)):
            prepare(Computing(product), x, frontend=frontend)
