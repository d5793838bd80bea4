"""Small whole models that some runtime has misread, in ONNX Runtime and OpenVINO with free and fixed sizes."""

import math
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.capture.structure import leaves_of
from tests.io.runtimes import in_each_runtime, in_onnx_runtime, in_openvino
from tests.support.checks import converted_on, sqnr
from tests.support.loops import Cell, Refiner
from tests.support.nets import conv, image, net

IN_TORCH = fxquant.QConfigMapping()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_same(model, path, inputs, least_db):
    """Also holds the declared shapes to the real ones: numbers are right, and a name has one value."""
    with torch.no_grad():
        expected = [y for y in leaves_of(model(*inputs)) if isinstance(y, torch.Tensor)]
    graph, named = onnx.load(path).graph, {}
    for value, tensor in zip((*graph.input, *graph.output), (*inputs, *expected), strict=True):
        dims = zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True)
        declared = [named.setdefault(dim.dim_param, n) if dim.dim_param else dim.dim_value for dim, n in dims]
        assert declared == list(tensor.shape), value.name
    for runtime, outputs in in_each_runtime(path, inputs):
        for index, (want, got) in enumerate(zip(expected, outputs, strict=True)):
            assert got.shape == want.shape, (runtime, index)
            assert sqnr(want, got) > least_db, (runtime, index)
            assert want.is_floating_point() or got.equal(want), (runtime, index)


def exported(model, example, path, mapping=None, **options):
    quantized = converted_on(model, example, mapping, backend="portable", **options)
    fxquant.export_onnx(quantized, example, path)
    onnx.checker.check_model(path, full_check=True)
    return quantized


def ceil_pools(x):
    """Windows that torch drops, that reach past the padding, and whose dilation exceeds the kernel."""
    row, volume = x.flatten(2), x[:, None]
    return [
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (3, 2), (2, 4), 0, (1, 2), ceil_mode=True),
        F.max_pool1d(row, 1, 3, ceil_mode=True),
        F.max_pool3d(x, 2, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 1, 1),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (3, 2), 3, 1, ceil_mode=True, divisor_override=5),
        F.avg_pool1d(row, 4, 3, 2, ceil_mode=True),
        F.avg_pool3d(volume, 2, 3, 1, ceil_mode=True),
    ]


def test_pools_between_convs(path):
    def forward(m, x):
        return [m.last(y) for y in ceil_pools(m.first(x)) if y.dim() == 4 and y.size(1) == 4]

    model = net(forward, first=conv(), last=conv())
    quantized = exported(model, (image(4, 7, 9),), path)
    for size in ((7, 9), (8, 12)):
        assert_same(quantized, path, (image(4, *size),), 30)


def test_pools_left_to_torch(path):
    def forward(m, x):
        plain = F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True)
        dilated = F.max_pool2d(x, 2, (2, 4), 0, 2, ceil_mode=True, return_indices=True)
        sized = x.new_ones(plain[0].size(2), plain[0].size(3))
        return ceil_pools(x), plain, dilated, sized

    exported(model := net(forward), (image(4, 7, 9),), path, IN_TORCH)
    for size in ((7, 9), (8, 12)):
        assert_same(model, path, (image(4, *size, batch=3),), 100)


@pytest.mark.parametrize("mapping", [None, IN_TORCH], ids=["in regions", "in torch"])
def test_circular_and_negative_padding(mapping, path):
    def forward(m, x):
        y = m.wrapping(x)
        by_size = F.pad(y, (y.size(3) % 3, 0, 1, -1), "circular")
        others = F.pad(y, (2, -1, 0, 1), "reflect"), F.pad(y, (-1, y.size(2) - 9), value=0.5)
        return [m.last(z) for z in (by_size, *others)]

    model = net(forward, wrapping=conv(padding_mode="circular"), last=conv())
    quantized = exported(model, (image(),), path, mapping)
    for size in ((8, 8), (11, 9)):
        assert_same(quantized, path, (image(4, *size),), 35)


@pytest.mark.parametrize("mapping", [None, IN_TORCH], ids=["in regions", "in torch"])
def test_attention_with_hidden_rows_and_shared_heads(mapping, path):
    def forward(m, q, allowed):
        k, v, attend = q.tanh(), q.sigmoid(), F.scaled_dot_product_attention
        hidden = [torch.where(allowed, 0.0, fill) for fill in (-math.inf, torch.finfo(torch.float32).min)]
        return [
            *(attend(q, k, v, mask) for mask in (allowed, *hidden)),
            attend(q[0], k[0], v[0], is_causal=True),
            attend(q, k, v[:, :2], allowed, enable_gqa=True),
            attend(q, k[:, :2], v[:, :4], allowed, scale=0.3, enable_gqa=True),
        ]

    def left_padded(batch, length):
        allowed = torch.arange(length) >= torch.arange(batch)[:, None, None, None]
        return torch.randn(batch, 8, length, 4), allowed & torch.ones(length, length).tril().bool()

    exported(model := net(forward), left_padded(2, 5), path, mapping)
    assert_same(model, path, left_padded(3, 7), 90)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_left_padded_batch_through_a_weight_only_llama(attention, path):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, attn_implementation=attention, **sizes)
    model = net(lambda m, ids, mask: m.llama(ids, mask, use_cache=False)[0], llama=LlamaModel(config))

    def sentences(batch, length):
        return torch.randint(50, (batch, length)), (
            torch.arange(length) >= torch.arange(batch)[:, None]
        ).long()

    mapping = fxquant.get_default_qconfig_mapping(mode="weight_only", weight_bits=4, group_size=32)
    assert_same(exported(model, sentences(2, 6), path, mapping), path, sentences(4, 9), 60)


@pytest.mark.parametrize("bits", [4, 8])
def test_rows_that_are_no_multiple_of_the_group(bits, path):
    model = nn.Sequential(nn.Embedding(20, 70), nn.Linear(70, 10), nn.Linear(10, 6)).eval()
    qconfig = fxquant.get_default_qconfig(mode="weight_only", weight_bits=bits, group_size=32)
    mapping = fxquant.QConfigMapping().set_global(qconfig).set_object_type(nn.Embedding, qconfig)
    assert_same(
        exported(model, (torch.randint(20, (2, 5)),), path, mapping), path, (torch.randint(20, (3, 4)),), 80
    )
    blocked = [node for node in onnx.load(path).graph.node if "block_size" in str(node.attribute)]
    assert len(blocked) == 3


def test_a_scale_for_each_feature_after_flattening_free_sizes(path):
    def forward(m, x):
        return m.fc(m.conv(x).flatten(1) * m.factors)

    factors = nn.Parameter(torch.rand(64) + 0.5)
    model = net(forward, conv=conv(), factors=factors, fc=nn.Linear(64, 8))
    example = (image(4, 4, 4, batch=32),)
    quantized = exported(model, example, path, fxquant.get_default_qconfig_mapping(mode="static"))
    assert_same(quantized, path, (image(4, 2, 8),), 35)


def test_sizes_that_are_read_from_a_rounded_conv(path):
    def forward(m, x):
        y = m.first(x)
        shuffled = y.view(y.size(0), 2, 2, y.size(2), y.size(3)).transpose(1, 2).flatten(1, 2)
        return m.last(F.pad(shuffled, (0, 1, 0, 1))), m.last(F.interpolate(m.down(y), y.shape[2:]))

    model = net(forward, first=conv(), down=conv(stride=2), last=conv())
    assert_same(exported(model, (image(),), path), path, (image(4, 10, 12),), 35)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_a_check_of_the_input_size_is_kept(frontend, path):
    def forward(m, x):
        height, width = x.shape[-2:]
        if height % 4 != 0 or width % 4 != 0:
            raise RuntimeError("The size must divide by 4.")
        y = m.down(x)
        return m.last(y) if y.size(2) > 2 else y

    model = net(forward, down=conv(stride=2), last=conv())
    with warnings.catch_warnings(action="error", category=fxquant.FxQuantWarning):
        quantized = exported(model, (image(),), path, frontend=frontend)
    assert_same(quantized, path, (image(4, 12, 16, batch=3),), 35)
    for run in (in_onnx_runtime, in_openvino):
        for size in ((8, 10), (4, 8)):
            with pytest.raises(Exception, match="captured for other input sizes"):
                run(path, (image(4, *size),))


def test_a_batch_of_one_that_meets_a_fixed_one_stays_free(path):
    def forward(m, x):
        boxes = m.anchors - m.head(x).flatten(2)
        return boxes, boxes.cumsum(1).view(boxes.size(0), -1)

    model = net(forward, head=conv())
    model.register_buffer("anchors", torch.randn(1, 4, 64))
    assert_same(exported(model, (image(batch=1),), path), path, (image(batch=3),), 35)


@pytest.mark.parametrize(
    ("build", "shape", "mode", "weight_type"),
    [
        (Refiner, (2, 16, 6, 6), "static", "int8"),
        (Refiner, (2, 16, 6, 6), "static", "uint8"),
        (Cell, (2, 3, 64), "dynamic", "int8"),
        (Cell, (2, 3, 64), "weight_only", "auto"),
    ],
)
def test_a_layer_that_is_called_again_is_stored_once(build, shape, mode, weight_type, path):
    model, x = build(), torch.randn(shape)
    # Without VNNI, OpenVINO's products saturate on signed weights of more than 7 bits.
    bits = {"auto": 4, "int8": 7, "uint8": 8}[weight_type]
    mapping = fxquant.get_default_qconfig_mapping(mode=mode, weight_bits=bits)
    quantized = converted_on(model, (x,), mapping, backend="portable")
    fxquant.export_onnx(quantized, (x,), path, weight_type=weight_type)
    weights = [weight.numel() for weight in model.parameters() if weight.dim() > 1]
    integers = (math.prod(t.dims) for t in onnx.load(path).graph.initializer if t.data_type != t.FLOAT)
    assert sorted(n for n in integers if n > 2000) == sorted(n for n in weights if n > 2000)
    assert_same(quantized, path, (x,), 30)
