"""`summary` counts all weighted work and lists fixed sizes; layers that stay in float unasked are warned of."""

import pickle
import warnings

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import converted_on, rows_of
from tests.support.nets import conv, image, net

pytestmark = pytest.mark.filterwarnings("ignore:The config asks to quantize")
BATCH, STEPS, WIDTH = 2, 5, 8
ROWS = BATCH * STEPS


def sequence():
    return torch.randn(BATCH, STEPS, WIDTH)


def after_linear(forward, part):
    return net(lambda m, x: forward(m.part, m.fc(x)), fc=nn.Linear(WIDTH, WIDTH), part=part)


def first(part, x):
    return part(x)[0]


def whole_result(part, x):
    return part(x)


def reloaded(quantized, tmp_path):
    fxquant.save(quantized, tmp_path / "model.fxq")
    return fxquant.load(tmp_path / "model.fxq")


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


FLOAT_WORK = {
    "lstm": (first, lambda: nn.LSTM(8, 16, 2, bidirectional=True), ROWS * 2 * 4 * 16 * (8 + 16 + 32 + 16)),
    "gru": (first, lambda: nn.GRU(8, 16), ROWS * 3 * 16 * (8 + 16)),
    "rnn": (first, lambda: nn.RNN(8, 16, bias=False), ROWS * 16 * (8 + 16)),
    "lstm cell": (lambda part, x: part(x[:, 0])[0], lambda: nn.LSTMCell(8, 16), BATCH * 4 * 16 * (8 + 16)),
    "gru cell": (lambda part, x: part(x[:, 0]), lambda: nn.GRUCell(8, 16), BATCH * 3 * 16 * (8 + 16)),
    "bilinear": (lambda part, x: part(x, x), lambda: nn.Bilinear(8, 8, 4), ROWS * 8 * 8 * 4),
    "stacked weights": (lambda w, x: x.transpose(0, 1) @ w, lambda: weights(STEPS, 8, 6), ROWS * 8 * 6),
    "turned weights": (
        lambda w, x: torch.bmm(x.transpose(0, 1), w.mT),
        lambda: weights(STEPS, 6, 8),
        ROWS * 8 * 6,
    ),
}


@pytest.mark.parametrize("frontend", ["auto", "export"])
@pytest.mark.parametrize("kind", FLOAT_WORK)
def test_the_share_counts_the_work_of_other_layers_in_float(kind, frontend, tmp_path):
    forward, make, macs = FLOAT_WORK[kind]
    mapping = fxquant.QConfigMapping().set_module_name("fc", fxquant.get_default_qconfig())
    quantized = converted_on(after_linear(forward, make()), (sequence(),), mapping, frontend=frontend)
    int8 = ROWS * WIDTH * WIDTH
    for form in (quantized, reloaded(quantized, tmp_path), pickle.loads(pickle.dumps(quantized))):
        assert fxquant.summary(form).int8_share == pytest.approx(int8 / (int8 + macs))
    assert fxquant.summary(quantized, sequence()).int8_share == pytest.approx(int8 / (int8 + macs))


def test_the_share_counts_a_deformable_conv():
    ops = pytest.importorskip("torchvision.ops")
    model = net(
        lambda m, x: m.deform(x, m.offsets(x)),
        offsets=conv(4, 18),
        deform=ops.DeformConv2d(4, 54, 3, padding=1),
    )
    assert fxquant.summary(converted_on(model, (image(),))).int8_share == pytest.approx(18 / (18 + 54))


def test_the_share_counts_a_custom_op_with_a_weight():
    @torch.library.custom_op("fxquant_tests::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    model = after_linear(lambda w, x: torch.ops.fxquant_tests.project(x, w), weights(8, 24))
    assert fxquant.summary(converted_on(model, (sequence(),))).int8_share == pytest.approx(8 / (8 + 24))


def test_the_share_counts_an_opaque_module_around_a_converted_part(backend):
    inner = converted_on(nn.Linear(8, 8).eval(), (sequence(),), backend=backend)
    part = net(lambda m, x: m.inner(x) @ m.w.t(), inner=inner, w=weights(48, 8))
    whole = {"non_traceable_module_name": ["part"]}
    quantized = converted_on(after_linear(whole_result, part), (sequence(),), prepare_custom_config=whole)
    assert fxquant.summary(quantized).int8_share == pytest.approx(16 / (16 + 48))


def test_a_part_that_was_converted_earlier_is_counted_on_the_new_example():
    inner = converted_on(conv().eval(), (image(batch=16),))
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("1", None)
    quantized = converted_on(nn.Sequential(inner, conv(4, 12)).eval(), (image(batch=1),), mapping)
    assert fxquant.summary(quantized).int8_share == pytest.approx(4 / (4 + 12))


def test_float_layers_around_a_converted_part_are_estimated_or_counted():
    body = converted_on(conv().eval(), (image(),))
    model = nn.Sequential(body, conv(4, 12), nn.MaxPool2d(2), conv(12, 16)).eval()
    estimate, counted = fxquant.summary(model), fxquant.summary(model, image(batch=3))
    assert estimate.int8_share == pytest.approx(16 / (16 + 48 + 192))
    assert estimate.is_estimate and "estimate" in repr(estimate)
    assert counted.int8_share == pytest.approx(16 / (16 + 48 + 192 / 4))
    assert not counted.is_estimate and [row.name for row in counted.rows if row.mode == "float"] == ["1", "3"]


def test_the_report_gives_the_counted_share(tmp_path):
    model = nn.Sequential(conv(), nn.MaxPool2d(2), conv(4, 48)).eval()
    mixed = nn.Sequential(converted_on(model[0], (image(),)), *model[1:]).eval()
    fxquant.report(model, mixed, [image()], tmp_path / "report.html")
    assert '"int8_share": 0.25' in (tmp_path / "report.html").read_text()


def warnings_of(model, mapping, *inputs, prepare=fxquant.prepare_fx, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        prepare(model, mapping, inputs, **options)
    return " ".join(str(w.message) for w in caught if w.category is fxquant.FxQuantWarning)


def with_rule(kind, qconfig=None):
    return fxquant.get_default_qconfig_mapping().set_object_type(kind, qconfig)


@pytest.mark.parametrize("frontend", ["auto", "export"])
def test_a_layer_without_a_kernel_is_warned_of_if_it_is_large_or_has_a_rule(frontend):
    def bilinear(width):
        return net(
            lambda m, x: m.fc(x).sum() + m.pair(x, x), fc=nn.Linear(8, 256), pair=nn.Bilinear(8, 8, width)
        )

    def said(model, mapping):
        return warnings_of(model, mapping, sequence(), frontend=frontend)

    assert "stay in float: pair" in said(bilinear(24), None)
    assert "42.9% of the multiply-adds" in said(bilinear(24), None)
    assert "stay in float: pair" in said(bilinear(1), with_rule(nn.Bilinear, fxquant.default_dynamic_qconfig))
    assert said(bilinear(1), None) == said(bilinear(24), with_rule(nn.Bilinear)) == ""


def test_a_table_is_warned_of_only_if_the_config_is_for_tables():
    model = net(
        lambda m, ids: m.fc(m.bag(ids) + m.table(ids[:, 0])),
        bag=nn.EmbeddingBag(10, 8, max_norm=1.0),
        table=nn.Embedding(10, 8),
        fc=nn.Linear(8, 8),
    )
    ids, for_tables = torch.randint(10, (4, 3)), fxquant.float_qparams_weight_only_qconfig
    assert warnings_of(model, None, ids) == ""
    assert "float: bag (" in warnings_of(model, with_rule(nn.EmbeddingBag, for_tables), ids)
    assert "float: bag (" in warnings_of(model, fxquant.get_default_qconfig_mapping(mode="weight_only"), ids)
    assert "float: table (" in warnings_of(model, with_rule(nn.Embedding, fxquant.get_default_qconfig()), ids)


def test_a_small_conv_that_stays_in_float_is_warned_of_with_the_reason():
    model = net(lambda m, x: (m.large(x), nn.functional.conv2d(x, x[:1, :, :1, :1])), large=conv(4, 64))
    reason = rows_of(converted_on(model, (image(),)))["conv2d#0"].notes[0]
    assert f"conv2d#0 ({reason})" in warnings_of(model, None, image())


def test_a_module_that_is_kept_whole_is_not_warned_of():
    model = after_linear(whole_result, nn.Sequential(nn.Linear(8, 64)))
    assert (
        warnings_of(model, None, sequence(), prepare_custom_config={"non_traceable_module_name": ["part"]})
        == ""
    )


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_fixed_sizes_are_listed(frontend, tmp_path):
    def forward(m, x):
        y = m.fc(x) * (2 if x.shape[0] == 1 else 3)
        return y.relu() if x.size(1) > 9 else y

    quantized = converted_on(net(forward, fc=nn.Linear(8, 8)), (torch.randn(1, 5, 8),), frontend=frontend)
    for form in (quantized, reloaded(quantized, tmp_path)):
        result = fxquant.summary(form)
        lines = {limit["condition"]: limit["line"] for limit in result.to_dict()["size_limits"]}
        assert lines.keys() - {"x.shape[2] == 8"} == {"x.shape[0] == 1", "x.shape[1] <= 9"}
        assert "x.size(1) > 9" in lines["x.shape[1] <= 9"]
        assert "x.shape[0] == 1" in repr(result)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_checks_that_fix_no_size_are_not_listed(frontend):
    def forward(m, x):
        if m.shape != x.shape:
            m.shape, m.steps = x.shape, torch.arange(x.shape[1]).unsqueeze(1)
        return m.fc(x) + m.steps

    model = net(forward, fc=nn.Linear(8, 8), shape=None)
    model(sequence())
    limits = fxquant.summary(converted_on(model, (sequence(),), frontend=frontend)).size_limits
    assert {limit.condition for limit in limits} <= {"x.shape[2] == 8"}


def test_a_long_summary_leads_with_what_matters_and_folds_repeats():
    def forward(m, x):
        for _ in range(10):
            for block in m.blocks:
                x = nn.functional.softsign(block(x))
        return m.head(x)

    model = net(forward, blocks=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), head=nn.Linear(8, 80))
    mapping = fxquant.get_default_qconfig_mapping(mode="dynamic").set_module_name("head", None)
    result = fxquant.summary(converted_on(model, (sequence(),), mapping))
    lines = repr(result).splitlines()
    assert lines[:6] == [
        "75.0% of the multiply-adds with weights are int8.",
        "Calls of layers: 30 dynamic, 1 float.",
        "Int8 regions: 30.",
        "Other ops left to torch: 30 softsign.",
        "In float:",
        f"    25.0% in head: {result.rows[-1].notes[0]}",
    ]
    (blocks,) = (line.split() for line in lines if "blocks" in line)
    assert blocks[:4] == ["30", "blocks.*#*", "linear", "dynamic"] and f"{30 * ROWS * 64:,}" in blocks
    assert len(lines) < 20
    assert len(result.rows) == len(result.to_dict()["rows"]) == 61 < len(result.table().splitlines())
