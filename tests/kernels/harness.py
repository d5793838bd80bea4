"""Runs one step between random formats on both backends, and holds it to float64 torch.

The native run is on a random target, with its memory against guard pages.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from fxquant.backends.executor import Executable
from fxquant.program.formats import Quant
from fxquant.program.program import Program, Step
from fxquant.steps import Activation, Convert
from tests.native.conftest import ALL_TARGETS, FOREIGN_TARGETS, segment_for

ACTIVATIONS = {
    Activation("clamp", 0.0): F.relu,
    Activation("clamp", 0.0, 6.0): F.relu6,
    Activation("clamp", -0.7, 0.9): lambda x: F.hardtanh(x, -0.7, 0.9),
    Activation("leaky_relu", slope=0.1): lambda x: F.leaky_relu(x, 0.1),
    Activation("leaky_relu", slope=-1.5): lambda x: F.leaky_relu(x, -1.5),
    Activation("hardswish"): F.hardswish,
    Activation("hardsigmoid"): F.hardsigmoid,
    Activation("silu"): F.silu,
    Activation("gelu"): F.gelu,
    Activation("gelu_tanh"): lambda x: F.gelu(x, approximate="tanh"),
    Activation("sigmoid"): torch.sigmoid,
    Activation("tanh"): torch.tanh,
    Activation("mish"): F.mish,
    Activation("elu", slope=0.7): lambda x: F.elu(x, 0.7),
}
CHANNELS = (1, 2, 3, 5, 8, 13, 16, 24, 33, 70)
UNNAMED = {"name": "step", "inputs": (), "output": "y"}


@dataclass
class Case:
    """A step, its inputs, and what it should give as a float64 function of them."""

    step: Step
    inputs: list[torch.Tensor]
    oracle: Callable[..., torch.Tensor]
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    channel_axis: int | None = None
    """Where gains go, counted from the end; None for any axis."""
    first_format: str = "any"
    """Or "plain": uint8 with no gain."""
    float_inputs: tuple[int, ...] = ()
    exact: bool = True
    """Whether the backends must agree bit for bit."""
    sums_floats: bool = False
    """Then they need agree bit for bit only on integers."""
    spreads_nan: bool = True
    """Whether `oracle` also says where a NaN goes."""


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def pick_activation(rng):
    activation = rng.choice([None, None, None, Activation("clamp", 0.0), *ACTIVATIONS])
    return activation, ACTIVATIONS.get(activation, lambda x: x)


def image(rng, rank, channels=None, least=1, batched=None):
    """A random input with `rank` spatial axes, which may have no batch axis."""
    batch = [rng.choice([1, 1, 2, 3])] if batched or (batched is None and rng.random() < 0.85) else []
    lengths = [least + rng.choice([0, 1, 2, 5, 8, 13][: 7 - rank]) for _ in range(rank)]
    return torch.randn(*batch, channels or rng.choice(CHANNELS), *lengths) * 2 + rng.choice([0, 0, 1.5])


def restride(rng, x):
    """The same numbers, laid out in memory some other way."""
    if x.dim() == 0 or rng.random() < 0.4:
        return x
    if rng.random() < 0.3:
        return torch.stack([x, x, x], -1)[..., 1]
    order = rng.sample(range(x.dim()), x.dim())
    if x.dim() > 2 and rng.random() < 0.6:
        order = [0, *range(2, x.dim()), 1]
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def _format(rng, x, name, constants, axis, gains=True):
    """A format that holds most of `x`, and the size of its step at each element."""
    gain, factor = None, torch.tensor(1.0, dtype=torch.float64)
    axis = axis or -rng.randint(1, max(x.dim(), 1))
    if gains and x.dim() >= -axis and x.shape[axis] and rng.random() < 0.35:
        gain = f"{name}.gain"
        constants[gain] = torch.rand(x.shape[axis]) + 0.5
        factor = constants[gain].double().reshape(-1, *(1,) * (-axis - 1))
    finite = (x * factor).nan_to_num(0, 0, 0).flatten().tolist()
    low, high = 0.9 * min([0, *finite]), 0.9 * max([1e-2, *finite])
    qmin, qmax = rng.choice([(0, 255)] * 4 + [(0, 127), (1, 255)])
    scale = (high - low) / (qmax - qmin)
    return Quant(scale, qmin + round(-low / scale), qmin, qmax, gain, axis), scale / factor


def _snap(x, quant, step):
    return (x / step).round().clamp(quant.qmin - quant.zero_point, quant.qmax - quant.zero_point) * step


def check(rng, case):
    """Compare both backends with the oracle and with each other."""
    constants, formats, steps, operands, exact_inputs = dict(case.constants), {}, [], [], []
    for i, x in enumerate(case.inputs):
        plain = i == 0 and case.first_format == "plain"
        if not x.is_floating_point() or i in case.float_inputs or (not plain and rng.random() < 0.25):
            operands.append(f"x{i}")
            exact_inputs.append(x.double() if x.is_floating_point() else x)
            continue
        formats[f"q{i}"], step = _format(rng, x, f"q{i}", constants, case.channel_axis, gains=not plain)
        steps.append(Convert(name=f"in{i}", inputs=(f"x{i}",), output=f"q{i}"))
        operands.append(f"q{i}")
        exact_inputs.append(_snap(x.double(), formats[f"q{i}"], step))
    inputs = [restride(rng, x.float() if x.is_floating_point() else x) for x in exact_inputs]
    expected = case.oracle(*exact_inputs)
    steps.append(replace(case.step, inputs=tuple(operands)))
    slack = 2e-5 * (1 + max([0, *expected.nan_to_num(0, 0, 0).abs().flatten().tolist()]))
    rounded = rng.random() < 0.75
    if rounded:
        axis = case.channel_axis if expected.dim() >= -(case.channel_axis or 0) else None
        formats["y"], step = _format(rng, expected, "y", constants, axis)
        steps.append(Convert(name="out", inputs=("y",), output="z"))
        # Half a step from the exact value is stricter than one step from its rounding.
        quant = formats["y"]
        expected = expected.clamp(*((limit - quant.zero_point) * step for limit in (quant.qmin, quant.qmax)))
        slack = slack + step / 2
    names = tuple(f"x{i}" for i in range(len(inputs)))
    program = Program(names, (steps[-1].output,), tuple(steps), formats)

    target = rng.choice(ALL_TARGETS + FOREIGN_TARGETS)
    (slow,) = Executable(program, constants, "portable")(inputs)
    if expected.numel():
        # Called directly, because the executor would hide a kernel that is missing or gave up.
        outputs = segment_for(program, constants, target)(inputs)
        assert outputs is not None, (target.name, [x.shape for x in inputs], program)
        (fast,) = outputs
    else:
        (fast,) = Executable(program, constants, "native")(inputs)
    for name, result in (("portable", slow), (target.name, fast)):
        assert result.shape == expected.shape and result.dtype == torch.float32, (name, program)
        wrong = ~(
            ((result - expected).abs() <= slack) | (result == expected) | (result.isnan() & expected.isnan())
        )
        assert not wrong.any(), (name, int(wrong.sum()), [x.shape for x in inputs], program)
    source = formats.get(operands[0])
    if case.exact and not (case.sums_floats and (source is None or source.gain is not None)):
        torch.testing.assert_close(
            fast, slow, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{m}\n{program}"
        )
    if case.spreads_nan and expected.numel() and any(x.is_floating_point() for x in inputs):
        _check_nan(rng, case, program, constants, inputs, exact_inputs)


def _check_nan(rng, case, program, constants, inputs, exact_inputs):
    """NaN in one input reaches what it reaches in torch. The rest stays as it was, but for a dynamic range."""
    position = rng.choice([i for i, x in enumerate(inputs) if x.is_floating_point()])
    shape = inputs[position].shape
    spoilt = torch.rand([rng.choice([n, n, n, 1]) for n in shape]) < rng.choice([0, 0, 0.02, 0.3])
    spoilt.view(-1)[rng.randrange(spoilt.numel())] = True

    def with_nan(tensors):
        return [
            x.clone().masked_fill_(spoilt, math.nan) if i == position else x for i, x in enumerate(tensors)
        ]

    reached = case.oracle(*with_nan(exact_inputs)).isnan()
    results, inputs = [], [x.clone() for x in inputs]  # Laid out as their spoilt copies will be.
    for backend in ("portable", "native"):
        executable = Executable(program, constants, backend)
        (clean,), (result,) = executable(inputs), executable(with_nan(inputs))
        assert torch.equal(result.isnan(), reached), (backend, shape, spoilt.nonzero()[:4], program)
        results.append(result[~reached])
        if getattr(case.step, "mode", None) != "dynamic":
            assert torch.equal(results[-1], clean[~reached]), (backend, shape, program)
    if getattr(case.step, "mode", None) == "dynamic":
        assert torch.equal(*results), (shape, program)
