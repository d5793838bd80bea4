"""What follows from constants and sizes alone is computed once for each size, and is never stale."""

import copy
import gc
import pickle
import weakref

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.core.errors import InputError
from fxquant.graph import memo
from tests.support.checks import assert_matches, converted_on, rows_of, sqnr
from tests.support.nets import conv, image, net

FRONTENDS = ["symbolic", "export"]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.table = conv(), conv(), nn.Parameter(torch.randn(1, 4, 5, 5))

    def forward(self, x):
        y = self.first(x)
        mask = y.new_zeros((y.shape[2], y.shape[3]))
        mask[:2] = 1.0
        top = mask * 2
        mask[:, -3:] = -1.0
        table = F.interpolate(self.table, size=(y.shape[2], y.shape[3]), mode="bicubic").cumsum(1)
        return self.last(y + table * mask + top), table[0]


def large(height=64, width=72):
    return image(4, height, width)


def ops_of(model, *inputs):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(*inputs)
    return [event.name.removeprefix("aten::") for event in profile.events()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module", params=FRONTENDS)
def pair(request):
    torch.manual_seed(0)
    model = Masked().eval()
    return model, converted_on(model, (large(),), frontend=request.param)


@pytest.fixture
def quantized(pair):
    return copy.deepcopy(pair[1])


def plainly(quantized, x):
    with torch.no_grad():
        return torch.fx.Interpreter(quantized).run(x)


@torch.no_grad()
def test_each_size_is_computed_once(pair, quantized):
    for x, is_new in [(large(), True), (large(), False), (large(9, 7), True), (large(), False)]:
        assert ({"upsample_bicubic2d", "cumsum", "fill_"} <= set(ops := ops_of(quantized, x))) == is_new
        assert is_new or not {"upsample_bicubic2d", "cumsum", "fill_"} & set(ops)
        assert_same(quantized(x), plainly(quantized, x))
        assert_matches(pair[0], quantized, (x,))


def test_a_resize_of_a_constant_gets_no_kernel():
    def forward(m, x):
        return m.conv(x + F.interpolate(m.table, size=x.shape[2:], mode="bicubic"))

    model, x = net(forward, conv=conv(), table=nn.Parameter(torch.randn(1, 4, 5, 5))), large()
    quantized = converted_on(model, (x,))
    assert "remembered" in str(rows_of(quantized)["interpolate#0"])
    assert ["upsample_bicubic2d" in ops_of(quantized, x) for _ in range(2)] == [True, False]
    assert_matches(model, quantized, (x,))


@torch.no_grad()
@pytest.mark.parametrize("inference", [False, True])
def test_it_follows_the_constants(pair, inference):
    x, state = large(), pair[1].state_dict()
    with torch.inference_mode(inference), torch.no_grad():
        quantized = pickle.loads(pickle.dumps(pair[1]))
        for change in (
            lambda: quantized.table.mul_(2),
            lambda: setattr(quantized.table, "data", quantized.table + 1),
            lambda: quantized.load_state_dict(state),
            lambda: setattr(quantized, "table", nn.Parameter(-quantized.table)),
            lambda: quantized.load_state_dict(copy.deepcopy(state), assign=True),
        ):
            before = quantized(x)
            change()
            assert_same(after := quantized(x), plainly(quantized, x))
            assert not torch.equal(before[1], after[1])


@torch.no_grad()
def test_neither_the_caller_nor_a_hook_can_spoil_it(quantized):
    x = large()
    expected = plainly(quantized, x)
    first, second = quantized(x), quantized(x)
    first[1].numpy().fill(7)
    assert_same(second, expected)
    regions = [module for name, module in quantized.named_children() if name.startswith("region")]
    with regions[-1].register_forward_hook(lambda _, inputs, y: ([each.zero_() for each in inputs], y)[1]):
        quantized(x.clone())
    assert_same(quantized(x), expected)


def test_modes_and_gradients_are_as_without_it(quantized):
    x = large()
    with torch.inference_mode():
        assert "cumsum" not in [*map(ops_of, [quantized] * 2, [x] * 2)][1]
    quantized(x)[1].sum().backward()
    assert quantized.table.grad.any()
    with torch.no_grad(), torch.autocast("cpu"):
        assert "cumsum" in ops_of(quantized, x)
    with torch.no_grad(), torch.device("cpu"):
        assert "cumsum" in ops_of(quantized, x)


@torch.no_grad()
def test_files_and_tracers_get_the_plain_graph(quantized, tmp_path):
    x, other = large(), large(10, 12)
    quantized(x)
    fxquant.save(quantized, tmp_path / "model.fxq")
    loaded = fxquant.load(tmp_path / "model.fxq")
    assert_same(loaded(x), quantized(x))
    assert "cumsum" not in ops_of(loaded, x)
    free = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    for strict in (False, True):
        exported = torch.export.export(quantized, (x,), dynamic_shapes=free, strict=strict)
        torch.testing.assert_close(exported.module()(other), quantized(other))
    torch.testing.assert_close(torch.compile(quantized, backend="eager", fullgraph=True)(x), quantized(x))
    fxquant.export_onnx(quantized, (x,), tmp_path / "model.onnx")
    results = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert (
        min(sqnr(want, torch.from_numpy(got)) for want, got in zip(quantized(x), results, strict=True)) > 35
    )


@torch.no_grad()
def test_memory_is_bounded_and_goes_with_the_model(pair, monkeypatch):
    stores, add = set(), memo._Store.add
    monkeypatch.setattr(memo._Store, "add", lambda store, *rest: (stores.add(store), add(store, *rest)))
    monkeypatch.setattr(memo, "_OLDER_BYTES_KEPT", 100_000)
    monkeypatch.setattr(memo, "_BYTES_KEPT", 400_000)
    quantized = copy.deepcopy(pair[1])
    for size in (*range(20, 40), 200, 30):
        quantized(large(size, size))
        (store,) = stores
        assert sum(entry.size for entry in store.entries.values()) < 200_000
    kept = weakref.ref(next(iter(store.entries.values())).tensors[0])
    gc.disable()
    try:
        del quantized
        assert kept() is None
    finally:
        gc.enable()


def noisy(m, x):
    noise = x.new_zeros((x.shape[2], x.shape[3]))
    noise[:, 1:].normal_()
    return m.conv(x) + noise * 2


def counting(m, x):
    m.count.add_(1)
    return m.conv(x) + m.count * x.new_ones((4, x.shape[2], x.shape[3]))


def filled_from_the_input(m, x):
    canvas = x.new_zeros((4, x.shape[2], x.shape[3]))
    canvas[:, :2] = 1.0
    canvas[:, 2:] = x[0, :, 2:]
    return m.conv(x) + canvas


@torch.no_grad()
@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("forward", [noisy, counting, filled_from_the_input])
def test_chance_state_and_inputs_are_not_remembered(forward, frontend):
    model = net(forward, conv=conv())
    model.register_buffer("count", torch.zeros(()))
    quantized = converted_on(model, (large(200),), frontend=frontend)
    for seed in range(3):
        x, _ = large(200), torch.manual_seed(seed)
        expected, _ = model(x), torch.manual_seed(seed)
        assert sqnr(expected, quantized(x)) > 30


def test_a_failure_inside_names_its_call():
    def forward(m, x):
        return m.conv(x) + m.table.view(x.shape[2], -1).cumsum(0)

    quantized = converted_on(net(forward, conv=conv(), table=torch.randn(128 * 128)), (large(128, 128),))
    with pytest.raises(InputError, match=r"^view#0: "):
        quantized(large(7, 7))


@pytest.mark.filterwarnings("error:erase_node")
def test_a_constant_that_is_read_along_two_paths_is_folded_quietly():
    def forward(m, x):
        row = m.table.unsqueeze(0)
        return m.conv(x) + (row.unsqueeze(1) - row.unsqueeze(2)).masked_fill(row > 0, 1.0) * row

    model = net(forward, conv=conv(), table=nn.Parameter(torch.randn(8)))
    assert_matches(model, converted_on(model, (image(),)), (image(),))
