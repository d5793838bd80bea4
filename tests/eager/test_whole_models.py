"""Models that no single graph can hold, against float torch."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.eager.kept import Experts, assert_int8, fused, kept, mlp, tokens
from tests.support.checks import assert_matches, rows_of, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net, norm


def test_methods_other_than_forward_run_in_int8():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 128, 32), mlp(32, 128, 64)

        def encode(self, x):
            return self.encoder(x)

        def decode(self, z):
            return self.decoder(z)

    model, x = Autoencoder().eval(), tokens()
    quantized = kept(model, lambda m: m.decode(m.encode(tokens())))
    assert 25 < sqnr(model.decode(model.encode(x)), quantized.decode(quantized.encode(x))) < 60
    assert_int8(quantized, model)


def test_experts_without_tokens_are_skipped(backend):
    model = Experts()
    quantized = kept(model, lambda m: m(tokens(512)), backend=backend)
    for count in (1, 64, 3):
        assert_matches(model, quantized, (tokens(count),), 25)
    assert_int8(quantized, model)


def test_an_optional_argument_may_be_given_or_left_out():
    def forward(m, x, mask=None):
        return m.body(x) if mask is None else m.body(x) * mask

    model, mask = net(forward, body=mlp(64, 128, 32)), torch.randn(32)
    quantized = kept(model, lambda m: m(tokens(), mask))
    for inputs in ((tokens(), mask), (tokens(),), (tokens(), None), (tokens(), mask)):
        assert_matches(model, quantized, inputs)
        assert fused(quantized) == [""]


def test_a_stream_keeps_its_frames_in_a_buffer():
    def forward(m, x):
        x = torch.cat([m.past, x], 2)
        m.past = x[..., -2:]
        return m.body(x)

    model = net(forward, body=nn.Sequential(nn.Conv1d(32, 64, 3), nn.ReLU(), nn.Conv1d(64, 32, 1)))
    model.register_buffer("past", torch.zeros(1, 32, 2))
    quantized = kept(model, lambda m: [m(torch.randn(1, 32, 4)) for _ in range(16)])
    quantized.past = model.past.clone()
    for _ in range(5):
        assert_matches(model, quantized, (torch.randn(1, 32, 4),))
    assert fused(quantized) == ["body"]


def test_t5_reads_its_weights_and_generates():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(2, 64, (2, 7))
    quantized = fxquant.quantize_dynamic(model, {nn.Linear})
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert sqnr(*(each.generate(ids, **options).logits[0] for each in (model, quantized))) > 25
    assert_int8(quantized, model)


def test_gpt2s_addmm_layers_are_int8_and_save_pretrained_refuses(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=64, n_layer=2, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 7))
    quantized = fxquant.quantize_dynamic(model)
    assert sqnr(model(ids).logits, quantized(ids).logits) > 25
    assert fxquant.summary(quantized).int8_share == 1
    with pytest.raises(fxquant.FxQuantError, match=r"fxquant\.save"):
        quantized.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_detector_is_int8_with_its_heads():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(conv(3, 32, stride=2), nn.ReLU(), conv(32, 32, stride=2), nn.ReLU())
    backbone.out_channels = 32
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    options = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 5}
    model = detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **options).eval()
    quantized, images = kept(model, lambda m: m(list(torch.rand(4, 3, 64, 64)))), [torch.rand(3, 64, 64)]
    assert sqnr(model(images)[0]["scores"], quantized(images)[0]["scores"]) > 20
    assert_int8(quantized, model)
    assert "backbone" in fused(quantized)


@pytest.mark.parametrize("build", [TinyResNet, TinyUNet])
def test_it_is_as_accurate_as_the_graph_route(build):
    model, batches, x = build(32), [image(3, 16, 16, 8) for _ in range(4)], image(3, 16, 16, 32)
    graph = fxquant.quantize(model, batches, progress=False)
    quantized = kept(model, lambda m: [m(batch) for batch in batches])
    assert sqnr(model(x), quantized(x)) > sqnr(model(x), graph(x)) - 2
    assert fused(quantized) == [""]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", ["graph", "static", "dynamic"])
def test_half_precision_stays_at_the_boundary(route, dtype):
    model, batches = mlp(64, 128, 32).to(dtype), [tokens().to(dtype) for _ in range(4)]
    quantized = {
        "graph": lambda: fxquant.quantize(model, batches, progress=False),
        "static": lambda: kept(model, lambda m: m(torch.cat(batches))),
        "dynamic": lambda: fxquant.quantize_dynamic(model),
    }[route]()
    assert isinstance(quantized, torch.fx.GraphModule) == (route == "graph")
    assert_matches(model, quantized, (tokens().to(dtype),), 25)
    assert_int8(quantized, model)


def test_autocast_inside_forward():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = m.body(x)
        return hidden, m.out(hidden.float())

    model = net(forward, body=mlp(64, 128, 64), out=nn.Linear(64, 8))
    quantized = fxquant.quantize(model, [tokens() for _ in range(4)], progress=False)
    assert_matches(model, quantized, (tokens(),))
    assert_int8(quantized, model)


def test_quantize_keeps_the_class_of_a_model_that_no_graph_can_hold():
    model = Experts()
    quantized = fxquant.quantize(model, [tokens() for _ in range(4)], progress=False)
    assert isinstance(quantized, Experts)
    assert_matches(model, quantized, (tokens(),), 25)
    assert_int8(quantized, model)


def test_the_graph_route_keeps_plain_attributes_and_points_to_prepare():
    model = net(lambda m, x, scale=None: m.body(x), body=mlp(64, 128, 3), names=["a", "b", "c"])
    type(model).predict = lambda m, x: m(x).argmax(1)
    quantized = fxquant.quantize(model, [tokens()], progress=False)
    assert quantized.names == ["a", "b", "c"]
    with pytest.raises(AttributeError, match=r"fxquant\.prepare"):
        quantized.predict(tokens())
    with pytest.raises(fxquant.FxQuantError, match=r"fxquant\.prepare"):
        quantized(tokens(), 2.0)
    with pytest.raises(fxquant.FxQuantError, match=r"fxquant\.prepare"):
        fxquant.prepare_fx(Experts(), None, (tokens(),))


def test_layers_stay_layers():
    model, x, seen = TinyResNet(32), image(3), []
    quantized = kept(model, lambda m: m(x))
    quantized(x)
    layer, weight = quantized.layer1[0].conv1, model.layer1[0].conv1.weight
    assert isinstance(layer, nn.Conv2d) and (layer.out_channels, layer.padding) == (32, (1, 1))
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (
        weight.shape,
        weight.dtype,
        x.device,
    )
    assert next(quantized.parameters()).dtype == torch.float32
    assert 35 < sqnr(weight, layer.weight * 1) < 60
    for each in (model, quantized):
        each.layer1[0].conv1.register_forward_hook(lambda module, inputs, output: seen.append(output))
        each(x)
    assert sqnr(*seen) > 25
    assert fused(quantized) == ["stem", "layer1.1"]


@pytest.mark.parametrize(
    "write", [lambda w: w.zero_(), lambda w: w.data.mul_(2), nn.init.zeros_, lambda w: w.__setitem__(0, 1.0)]
)
def test_a_write_to_an_int8_weight_is_refused(write):
    quantized = fxquant.quantize_dynamic(mlp(64, 128, 32))
    with pytest.raises(fxquant.FxQuantError, match="2: its weight is int8"):
        write(quantized[2].weight)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: F.linear(x, w.to(x.dtype)),
        lambda x, w: x @ w.t(),
        lambda x, w: torch.matmul(x, w),
        lambda x, w: torch.addmm(x[0], x, w.T),
    ],
)
def test_products_with_a_bare_parameter_are_layers(product):
    model = net(lambda m, x: product(x, m.matrix), matrix=nn.Parameter(torch.randn(64, 64)))
    quantized = kept(model, lambda m: m(tokens(512)))
    assert_matches(model, quantized, (tokens(),), 28)
    assert_int8(quantized, model)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(16, 32, 4, padding="same", dilation=3), (2, 16, 20)),
        (lambda: nn.Conv2d(16, 32, 3, 2, 1, groups=2, padding_mode="reflect"), (16, 9, 9)),
        (lambda: nn.Conv3d(16, 16, 3, padding=(1, 0, 1)), (1, 16, 5, 5, 5)),
        (lambda: nn.ConvTranspose1d(32, 16, 4, 2, 1, groups=2), (2, 32, 9)),
        (lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1, output_padding=1), (2, 16, 5, 5)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3)), (2, 32, 12)),
        (lambda: nn.Linear(64, 48), (64,)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_kind_of_layer_runs_alone(make, shape, backend):
    model = make().eval()
    prepared = fxquant.prepare(model)
    for _ in range(16):
        prepared(torch.randn(shape))
    quantized = fxquant.convert(prepared, backend=backend)
    assert_matches(model, quantized, (torch.randn(shape),), 28)
    assert fxquant.summary(quantized).int8_share == 1


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 48, "vdim": 48}, {"add_bias_kv": True, "add_zero_attn": True}, {"bias": False}]
)
def test_multihead_attention(options, graphs):
    def forward(m, x, memory, padding, mask):
        return m.attention(x, memory, memory, padding, attn_mask=mask, average_attn_weights=False)

    model = net(forward, attention=nn.MultiheadAttention(64, 4, **options))
    padding, mask = torch.arange(7) > torch.tensor([[3], [6]]), torch.ones(5, 7, dtype=torch.bool).triu(2)
    inputs = torch.randn(5, 2, 64), torch.randn(7, 2, options.get("kdim", 64)), padding, mask
    prepared = fxquant.prepare(model)
    torch.testing.assert_close(prepared(*inputs), model(*inputs))
    quantized = fxquant.convert(prepared, graphs=graphs)
    assert_matches(model, quantized, inputs, 25)
    assert_int8(quantized, model)


def test_torchs_fast_path_for_encoders_does_not_go_around_the_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 9, 64), torch.arange(9) > torch.tensor([[4], [8]])
    quantized = kept(model, lambda m: m(x, src_key_padding_mask=padding), graphs=False)
    with torch.no_grad():
        expected, actual = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, quantized))
    assert sqnr(expected, actual) > 28
    assert all(row.kernel not in ("", "torch") for row in rows_of(quantized).values())


def test_a_layer_that_calibration_misses_is_named():
    model = net(
        lambda m, x, other=False: m.b(x) if other else m.a(x), a=nn.Linear(64, 64), b=nn.Linear(64, 64)
    )
    with pytest.warns(fxquant.FxQuantWarning, match="never reached b"):
        quantized = kept(model, lambda m: m(tokens()))
    assert_matches(model, quantized, (tokens(), True), 30)
    assert rows_of(quantized)["b"].mode == "dynamic"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stand_alone(duplicate):
    prepared, x = fxquant.prepare(Experts()), tokens()
    prepared(tokens(512))
    quantized = fxquant.convert(duplicate(prepared))
    expected, other = quantized(x), duplicate(quantized)
    quantized.experts[0][2].bias.add_(1)
    assert torch.equal(other(x), expected) and not torch.equal(quantized(x), expected)
    assert fused(other) == [f"experts.{number}" for number in range(4)]


class Predictor:
    def __init__(self, model):
        self.model, self.lock = model, threading.Lock()

    def __call__(self, x):
        with self.lock:
            return self.model(x)


class Detector(nn.Module):
    """Like ultralytics' YOLO, it predicts with a copy of its network, in which it folds the batch norm."""

    def __init__(self):
        super().__init__()
        self.model, self.predictor = nn.Sequential(conv(32, 32), norm(32), nn.ReLU(), conv(32, 32)), None
        self.model[1].weight.data[::2] *= -1
        self.eval()

    def predict(self, x):
        if self.predictor is None:
            self.predictor = Predictor(copy.deepcopy(self.model))
            layer, bn = self.predictor.model[:2]
            layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(
                layer.weight, layer.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            )
            self.predictor.model[1] = nn.Identity().eval()
        return self.predictor(x)


def test_a_library_that_runs_a_copy_of_the_model_calibrates_it():
    detector, x = Detector(), image(32)
    expected, detector.predictor = detector.predict(x), None
    detector.model = fxquant.prepare(detector.model)
    detector.predict(image(32, batch=16))
    with pytest.warns(fxquant.FxQuantWarning, match="Only a copy"):
        detector.model, detector.predictor = fxquant.convert(detector.model), None
    assert 30 < sqnr(expected, detector.predict(x)) < 60
    assert sqnr(detector.model(x), detector.predict(x)) > 60
    assert fxquant.summary(detector.predictor.model).int8_share == 1


def test_a_copy_that_the_model_holds_is_converted_with_it():
    model, x = Detector(), image(32)
    quantized = kept(model, lambda m: m.predict(image(32, batch=16)))
    assert 30 < sqnr(model.predict(x), quantized.predict(x)) < 60
    assert 30 < sqnr(model.model(x), quantized.model(x)) < 60


def test_a_layer_that_is_given_other_weights_is_float():
    quantized = fxquant.quantize_dynamic(mlp(64, 64, 64))
    quantized[0].weight = nn.Parameter(torch.eye(64))
    assert fxquant.summary(quantized).int8_share == 0.5
