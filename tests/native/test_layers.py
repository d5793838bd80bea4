"""Every algorithm on every target gives the bits of the portable backend's float64 sums."""

import random

import pytest
import torch

from fxquant.backends.cpu.layers import winograd
from fxquant.core.errors import InputError
from fxquant.program import shapes
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from fxquant.steps import Activation, Conv, ConvTranspose, Linear, Weight

RELU = Activation("clamp", 0.0)


def layer_case(
    kind, weight_shape, x_shape, *, residual=None, output="uint8", asymmetric=False, values=None, **fields
):
    """A program of one layer with random constants, and inputs for it."""
    groups = fields.get("groups", 1)
    outputs = weight_shape[1] * groups if kind is ConvTranspose else weight_shape[0]
    values = torch.randint(-128, 128, weight_shape, dtype=torch.int8) if values is None else values
    spread = (values.numel() / outputs) ** 0.5
    constants = {
        "w": values,
        "scale": (torch.rand(outputs) + 0.5) / (70 * spread),
        "zero": torch.randint(-128, 128, (outputs,)).float(),
        "bias": torch.randn(outputs),
        "gain": torch.rand(outputs) + 0.5,
    }
    axis, mode = 1 - len(weight_shape), fields.setdefault("mode", "static")
    quants = {"uint8": Quant(0.03, 77, 1, 254), "gained": Quant(0.02, 5, gain="gain", axis=axis)}
    storages = {"y": output, "r": residual}
    formats = {name: quants[storage] for name, storage in storages.items() if storage in quants}
    if mode == "static":
        formats["x"] = Quant(0.015, random.choice([0, 131, 255]))
    weight = Weight("w", "scale", tuple(weight_shape), "zero" if asymmetric else None)
    step = kind(name="layer", inputs=("x",), output="y", weight=weight, bias="bias", **fields)
    names = {"x": x_shape}
    if residual:
        names["r"] = shapes.infer(Program(("x",), ("y",), (step,), formats), constants, [x_shape])["y"]
        step = kind(**{**vars(step), "inputs": ("x", "r")})
    inputs = [
        torch.randint(0, 256, shape, dtype=torch.uint8) if name in formats else torch.randn(shape)
        for name, shape in names.items()
    ]
    program = Program(tuple(names), ("y",), (step,), formats)
    shapes.infer(program, constants, list(names.values()))
    return program, constants, inputs


def conv_case(weight_shape, x_shape, stride=1, dilation=1, padding=0, **fields):
    rank = len(weight_shape) - 2
    geometry = {"stride": (stride,) * rank, "dilation": (dilation,) * rank}
    return layer_case(Conv, weight_shape, x_shape, padding=((padding, padding),) * rank, **geometry, **fields)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


def random_geometry(kind, groups, inputs, outputs, **fields):
    rank = random.randint(1, 3)

    def each(*choices):
        return tuple(random.choice(choices) for _ in range(rank))

    fields |= {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 2), "groups": groups}
    x_shape = (*random.choice([(), (1,), (3,)]), groups * inputs, *each(1, 2, 5, 8, 33 // rank))
    if kind is Conv:
        padding = tuple(zip(each(-1, 0, 1, 3), each(-1, 0, 1, 2), strict=True))
        return layer_case(
            Conv, (groups * outputs, inputs, *each(1, 2, 3)), x_shape, padding=padding, **fields
        )
    fields |= {"padding": each(0, 1, 2), "output_padding": tuple(map(random.randrange, fields["stride"]))}
    return layer_case(ConvTranspose, (groups * inputs, outputs, *each(1, 2, 3, 4)), x_shape, **fields)


@pytest.mark.parametrize("kind", [Conv, ConvTranspose])
def test_random_geometries(check, kind):
    checked = 0
    while checked < 20:
        sizes = random.choice(
            [(1, 3, 20), (1, 40, 70), (1, 17, 3), (1, 5, 1), (4, 4, 4), (3, 5, 20), (20, 1, 1), (6, 1, 2)]
        )
        try:
            case = random_geometry(kind, *sizes, asymmetric=random.random() < 0.15)
        except InputError:
            continue
        check(*case)
        checked += 1


@pytest.mark.parametrize("rows", [1, 23, 300])
@pytest.mark.parametrize("shape", [(70, 3), (150, 1001)])
def test_linear(check, rows, shape):
    check(*layer_case(Linear, shape, (rows, shape[1])))


@pytest.mark.parametrize(
    ("activation", "residual", "output"),
    [
        (RELU, "uint8", "uint8"),
        (RELU, "float", "gained"),
        (Activation("clamp", -1.0, 2.0), "gained", "gained"),
        (Activation("leaky_relu", slope=0.1), None, "uint8"),
        (Activation("gelu"), "float", "float"),
        (Activation("silu"), None, "uint8"),
        (None, "uint8", "float"),
    ],
)
def test_epilogues(check, activation, residual, output):
    check(*conv_case((19, 8, 1, 1), (2, 8, 5, 3), activation=activation, residual=residual, output=output))


def test_broadcast_residual(check):
    program, constants, (x, residual) = conv_case((20, 8, 1, 1), (2, 8, 5, 3), residual="uint8")
    check(program, constants, [x, residual[:1, :, :1]], [x, residual[0, 0]])


def kernel_of(segment):
    return segment.kernels()["layer"].removeprefix("native ")


def resized(inputs, *shapes):
    return [inputs, *([torch.randint(0, 256, shape, dtype=torch.uint8)] for shape in shapes)]


@pytest.mark.parametrize(("inputs", "outputs", "dilation"), [(67, 70, 1), (128, 96, 2), (130, 131, 1)])
def test_winograd_at_later_sizes(check, winograd_always, inputs, outputs, dilation):
    program, constants, x = conv_case((outputs, inputs, 3, 3), (1, inputs, 32, 32), 1, dilation, dilation)
    calls = resized(x, (1, inputs, 1, 1), (3, inputs, 7, 10), (inputs, 2, 21))
    assert kernel_of(check(program, constants, *calls)) == "winograd 4x4"


@pytest.mark.parametrize(("size", "form"), [(113, "4x4"), (114, "3x3")])
def test_winograd_at_the_edge_of_its_range(check, winograd_always, size, form):
    values = torch.full((64, 256, 3, 3), size, dtype=torch.int8)
    values[::2] *= -1
    program, constants, (x,) = conv_case(values.shape, (1, 256, 24, 24), values=values, output="float")
    extremes = [torch.zeros_like(x)], [torch.full_like(x, 255)], [(x > 127).to(torch.uint8) * 255]
    assert kernel_of(check(program, constants, *extremes)) == f"winograd {form}"


@pytest.mark.parametrize(("taps", "form"), [(3, "1x6"), (4, "1x5"), (5, "1x4")])
def test_eight_points_along_one_axis_stay_exact(check, winograd_always, taps, form):
    values = torch.randint(2, (32, 128, taps), dtype=torch.int8) * -1 ^ 127  # 127 or -128
    program, constants, (x,) = conv_case(values.shape, (1, 128, 240), values=values, output="float")
    assert kernel_of(check(program, constants, [(x > 127).to(torch.uint8) * 255])) == f"winograd {form}"


@pytest.fixture
def winograd_always(monkeypatch, target):
    monkeypatch.setattr(target, "word_products", True)
    monkeypatch.setattr(winograd, "_DIRECT_COST", dict.fromkeys(winograd._DIRECT_COST, (1e6, 0)))


def test_winograd_in_one_axis_and_in_phases(check, winograd_always):
    geometry = {"stride": (2, 2), "dilation": (1, 1), "padding": (1, 1), "output_padding": (1, 0)}
    cases = [
        conv_case((64, 64, 3), (2, 64, 301), dilation=5, padding=5, residual="uint8"),
        conv_case((64, 64, 3, 1), (1, 64, 20, 9), padding=1),
        layer_case(ConvTranspose, (64, 64, 4, 4), (1, 64, 19, 15), **geometry),
    ]
    for case in cases:
        assert kernel_of(check(*case)).startswith("winograd")


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 1, 2)])
def test_depthwise(check, kernel, stride, dilation):
    shape = (83, 1, kernel, kernel)
    program, constants, x = conv_case(shape, (2, 83, 14, 14), stride, dilation, 4, groups=83)
    assert kernel_of(check(program, constants, *resized(x, (1, 83, 1, 1), (1, 83, 40, 131)))) == "depthwise"


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "mode"),
    [
        ((5, 5, 5), 1, 1, "static"),
        ((2, 3, 3), 2, 2, "dynamic"),
        ((13, 31), 1, 1, "static"),
        ((67,), 2, 3, "static"),
    ],
)
def test_large_depthwise(check, kernel, stride, dilation, mode):
    size = [taps * dilation + 3 for taps in kernel]
    fields = {"groups": 37, "mode": mode, "output": "float"}
    case = conv_case((37, 1, *kernel), (2, 37, *size[:-1], size[-1] + 60), stride, dilation, 2, **fields)
    assert kernel_of(check(*case)).startswith("depthwise")


def test_winograd_in_three_axes(check, winograd_always):
    geometry = {"stride": (2,) * 3, "dilation": (1,) * 3, "padding": (1,) * 3, "output_padding": (1, 0, 0)}
    program, constants, x = conv_case((20, 19, 3, 3, 3), (2, 19, 30, 9, 10), padding=1)
    cases = [
        (program, constants, *resized(x, (19, 1, 1, 1), (3, 19, 2, 5, 17))),
        conv_case((70, 64, 3, 3, 3), (2, 64, 5, 8, 8), mode="dynamic", output="float"),
        conv_case((20, 19, 1, 3, 3), (2, 19, 3, 9, 10), padding=1, residual="uint8"),
        layer_case(ConvTranspose, (16, 64, 4, 4, 4), (1, 16, 3, 9, 5), **geometry),
    ]
    for case in cases:
        assert kernel_of(check(*case)).startswith("winograd")


@pytest.mark.parametrize(("inputs", "stride", "dilation"), [(1, 1, 1), (3, 2, 2)])
def test_few_channels_in_three_axes(check, inputs, stride, dilation):
    program, constants, x = conv_case((20, inputs, 3, 3, 3), (2, inputs, 5, 6, 20), stride, dilation, 2)
    calls = resized(x, (inputs, 1, 1, 1), (1, inputs, 2, 40, 33))
    assert kernel_of(check(program, constants, *calls)) == "boxed"


@pytest.mark.parametrize("zero_point", [0, 20, 90, 255])
@pytest.mark.parametrize(("kernel", "inputs"), [(1, 67), (3, 22)])
def test_small_inputs_with_peaks(check, zero_point, kernel, inputs):
    """AVX2 multiplies small inputs in a way that would saturate on large ones, most of all with these weights."""
    values = torch.randint(-128, 128, (41, inputs, kernel, kernel), dtype=torch.int8)
    values[0], values[1] = -128, 127
    program, constants, _ = conv_case(
        values.shape, (inputs, 9, 9), kernel, padding=kernel // 2, values=values, output="float"
    )
    program.formats["x"] = Quant(0.01, zero_point)
    calls = []
    for spread, share in [(10, 0), (20, 0.02), (45, 0.01), (60, 0), (10, 0.5)]:
        x = (torch.randn(2, inputs, 15, 14) * spread + zero_point).clamp(0, 255)
        peaks = torch.randint(0, 2, x.shape) * 255
        calls.append([torch.where(torch.rand(x.shape) < share, peaks, x).to(torch.uint8)])
    check(program, constants, *calls)


@pytest.mark.parametrize("gain", [None, "input_gain"])
def test_dynamic(check, winograd_always, gain):
    fields = {"mode": "dynamic", "input_gain": gain, "input_qmax": 127 if gain else 255, "output": "float"}
    geometry = {"stride": (2,), "dilation": (1,), "padding": (1,), "output_padding": (0,)}
    cases = [
        (layer_case(Linear, (70, 131), (2, 9, 131), **fields), -1),
        (conv_case((20, 3, 3, 3), (3, 3, 90, 70), 2, padding=1, **fields), 1),
        (conv_case((20, 9, 3, 3), (3, 9, 6, 7), padding=1, **fields), 1),
        (conv_case((20, 9, 1, 1), (3, 9, 6, 7), **fields), 1),
        (conv_case((20, 1, 3, 3), (3, 20, 6, 7), padding=1, groups=20, **fields), 1),
        (layer_case(ConvTranspose, (9, 20, 3), (3, 9, 7), **geometry, **fields), 1),
    ]
    for (program, constants, (x,)), axis in cases:
        constants["input_gain"] = torch.rand(x.shape[axis]) + 0.5
        x[0], x[1] = x[0] ** 3, x[1].relu() * 100
        segment = check(program, constants, [x], [torch.zeros_like(x)])
        x.view(-1)[0], x.view(-1)[-1] = -torch.inf, torch.inf
        check(program, constants, [x])
        x.view(-1)[-1] = torch.nan
        assert segment([x]) is None


@pytest.mark.parametrize("width", [16, 13])
def test_few_outputs(check, width):
    geometry = {
        "stride": (2, 2),
        "dilation": (1, 1),
        "output_padding": (0, 1),
        "activation": Activation("tanh"),
    }
    check(*conv_case((1, 9, 7), (2, 9, width), padding=3, output="float"))
    check(*conv_case((2, 9, 3, 3), (2, 9, 5, width), 2, 2, 1, output="gained"))
    check(*layer_case(ConvTranspose, (9, 2, 4, 4), (2, 9, 3, width), padding=(1, 1), **geometry))
    check(*layer_case(ConvTranspose, (9, 12, 2, 2), (2, 9, 3, width), padding=(0, 0), **geometry))


@pytest.mark.parametrize(
    ("weight", "groups", "stride", "dilation"),
    [((70, 3, 7, 7), 1, 2, 1), ((24, 4, 3, 3), 6, 1, 2), ((22, 19, 2, 3), 2, 3, 1)],
)
def test_few_channels(check, weight, groups, stride, dilation):
    channels = groups * weight[1]
    program, constants, x = conv_case(weight, (2, channels, 9, 70), stride, dilation, 3, groups=groups)
    calls = resized(x, (channels, 1, 1), (1, channels, 3, 800), (1, channels, 70, 33))
    assert kernel_of(check(program, constants, *calls)) == "boxed"
