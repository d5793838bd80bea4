"""Recurrent, stacked and bag steps: the portable kernel against torch, and each target against the portable kernel."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from fxquant import steps
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.executor import Executable
from fxquant.core.errors import FxQuantError, InputError
from fxquant.ops.recurrent import Recurrence
from fxquant.program.program import Program
from tests.kernels.harness import UNNAMED, Case, check, restride, seeded
from tests.kernels.test_layer_properties import grouped_weight
from tests.native.conftest import ALL_TARGETS, FOREIGN_TARGETS, segment_for
from tests.support.checks import sqnr

TARGETS = pytest.mark.parametrize("target", ALL_TARGETS + FOREIGN_TARGETS, ids=lambda target: target.name)


def random_weight(shape, constants, has_zero_points=False):
    """A stored weight, and the floats that it stands for."""
    name = f"w{len(constants)}"
    values = constants[name] = torch.randint(-128, 128, shape, dtype=torch.int8)
    scale = constants[f"{name}.scale"] = (torch.rand(shape[0]) + 0.5) / (128 * shape[1] ** 0.5)
    zero = constants[f"{name}.zero"] = torch.randint(-20, 20, shape[:1]).float() * has_zero_points
    weight = steps.Weight(name, f"{name}.scale", tuple(shape), f"{name}.zero" if has_zero_points else None)
    return weight, (values - zero[:, None]) * scale[:, None]


@torch.no_grad()
def program_for(module, inputs, input_qmax=255, form=None, has_zero_points=False, has_gain=False):
    """Gives `module` weights that lie on a grid, and returns the program that has the same."""
    read, constants, weights = Recurrence.of_module(module, []), {}, []
    for name, _ in read.products:
        weight, floats = random_weight(getattr(module, name).shape, constants, has_zero_points)
        getattr(module, name).copy_(floats)
        weights.append(weight)
    constants |= {name: x.detach() for name, x in module.named_parameters() if "bias" in name}
    fields = read.fields(weights, lambda _, name: name) | {
        "form": form or read.form,
        "input_qmax": input_qmax,
    }
    if has_gain:
        fields["input_gain"], constants["gain"] = "gain", torch.rand(module.input_size) + 0.5
        for number in read.meeting_input:
            getattr(module, read.products[number][0]).mul_(constants["gain"])
    given, made = tuple(f"x{i}" for i in range(inputs)), tuple(f"y{i}" for i in range(read.outputs))
    step = steps.Recurrent(name="rnn", inputs=given, output=made[0], other_outputs=made[1:], **fields)
    return Program(given, made, (step,), {}), constants


def flat(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    return [result] if torch.is_tensor(result) else [x for part in result for x in flat(part)]


@torch.no_grad()
def recurrent_case(rng, input_qmax):
    """A program, its inputs, and float torch's results."""
    kind, form = rng.choice(["LSTM", "LSTM", "GRU", "RNN"]), rng.choice(["time", "batch", "packed", "cell"])
    inputs, units, batch = (
        rng.choice([1, 7, 16, 35]),
        rng.choice([2, 9, 16, 70]),
        rng.choice([1, 2, 7, 13, 26]),
    )
    options = {"bias": rng.random() < 0.7} | (
        {"nonlinearity": rng.choice(["tanh", "relu"])} if kind == "RNN" else {}
    )
    batches = [batch] * (form == "packed" or rng.random() < 0.85)
    if form == "cell":
        module, x, leading = (
            getattr(nn, f"{kind}Cell")(inputs, units, **options),
            torch.randn(*batches, inputs),
            batches,
        )
    else:
        options |= {"proj_size": rng.randrange(1, units)} if kind == "LSTM" and rng.random() < 0.5 else {}
        options |= {"num_layers": rng.choice([1, 2, 3]), "bidirectional": rng.random() < 0.5}
        module, length = (
            getattr(nn, kind)(inputs, units, batch_first=form == "batch", **options),
            rng.choice([1, 2, 6]),
        )
        x = torch.randn(*([*batches, length] if form == "batch" else [length, *batches]), inputs)
        leading = [module.num_layers * (1 + module.bidirectional), *batches]
    widths = [options.get("proj_size", units), units][: 1 + (kind == "LSTM")]
    states = [torch.randn(*leading, n) for n in widths] if form == "packed" or rng.random() < 0.5 else []
    if form == "packed":
        lengths = sorted((rng.randint(1, 6) for _ in range(batch)), reverse=True)
        x = pack_sequence([torch.randn(n, inputs) for n in lengths])
    given = [*(x[:2] if form == "packed" else [x]), *states]
    program, constants = program_for(
        module,
        len(given),
        input_qmax,
        "packed" if form == "packed" else None,
        rng.random() < 0.2,
        bool(input_qmax) and inputs % 7 == 0,
    )
    expected = module(x, (tuple(states) if kind == "LSTM" else states[0]) if states else None)
    return program, constants, [restride(rng, each) for each in given], flat(expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("input_qmax", "least_db"), [(None, 100), (255, 30), (127, 24)])
def test_the_portable_recurrence_is_torchs(input_qmax, least_db, seeds):
    for seed in seeds(30):
        program, constants, inputs, expected = recurrent_case(seeded(seed), input_qmax)
        for want, got in zip(expected, Executable(program, constants, "portable")(inputs), strict=True):
            assert want.shape == got.shape and sqnr(want, got) > least_db, program


def test_each_step_rounds_as_a_dynamic_linear_does():
    """Against whole numbers in int64, with the grid worked out in float64."""
    torch.manual_seed(0)
    program, constants = program_for(module := nn.RNN(20, 12, bias=False, nonlinearity="relu"), 1)

    def product(x, affine):
        low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=1e-30)
        scale = (high - low) / 255
        zero = (-low / scale).round()
        whole = (((x / scale).round() + zero).clamp(0, 255) - zero).long()
        return (whole @ constants[affine.weight.values].long().T) * scale * constants[affine.weight.scale]

    x, state, (cell,), expected = (
        torch.randn(4, 3, 20),
        torch.zeros(3, 12).double(),
        program.steps[0].cells,
        [],
    )
    for row in x.double():
        expected.append(state := (product(row, cell.input) + product(state, cell.hidden)).relu())
    y, _ = Executable(program, constants, "native")([x])
    assert sqnr(torch.stack(expected), y) > 120 > 60 > sqnr(module(x)[0].detach(), y)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@TARGETS
def test_each_target_gives_the_portable_recurrence(target, seeds):
    start = 100 * (ALL_TARGETS + FOREIGN_TARGETS).index(target)
    for seed in seeds(3 if target.triple else 6):
        input_qmax = None if seed % 3 == 2 else 255
        program, constants, inputs, _ = recurrent_case(seeded(start + seed), input_qmax)
        fast, slow = (
            segment_for(program, constants, target)(inputs),
            Executable(program, constants, "portable")(inputs),
        )
        torch.testing.assert_close(fast, slow, rtol=0, atol=0 if input_qmax else 1e-4, msg=str(program))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("threads", [2, 3, 8])
def test_workers_that_share_a_chain_give_the_same_bits(threads):
    """They meet after each step. On guard pages they run one after another, and the first must do it all."""
    torch.manual_seed(0)
    x = pack_sequence([torch.randn(n, 8) for n in (30, 11, 1)])
    module = nn.LSTM(8, 300, bidirectional=threads > 2, proj_size=90)
    inputs = [*x[:2], *(torch.randn(1 + module.bidirectional, 3, n) for n in (90, 300))]
    program, constants = program_for(module, 4, form="packed")
    expected, before = Executable(program, constants, "portable")(inputs), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        guarded = segment_for(program, constants, ALL_TARGETS[0])
        for segment in (guarded, *[NativeSegment(program, constants)] * 5):
            assert all(map(torch.equal, segment(inputs), expected))
    finally:
        torch.set_num_threads(before)
    loop = next(
        launch for launch in guarded.sides[0].plan.launches if launch.scratch > 1000 and launch.tasks > 1
    )
    assert loop.tasks > 1 + module.bidirectional


@pytest.mark.parametrize(
    "sizes", [[2, 2, 2], [3, 1, 2], [4, 2], [3, 3, 0], [3, 4, -1], [3, 2], [3, 2**62, 2**62]]
)
def test_bad_batch_sizes_are_an_error(sizes):
    program, constants = program_for(nn.GRU(4, 5), 3, form="packed")
    inputs = [torch.randn(6, 4), torch.tensor(sizes), torch.zeros(1, 3, 5)]
    assert segment_for(program, constants, ALL_TARGETS[0])(inputs) is None
    with pytest.raises(InputError, match="rnn: its batch sizes"):
        Executable(program, constants, "native")(inputs)


@pytest.mark.parametrize(
    "shapes", [[(3, 2, 5), (1, 2, 5)], [(3, 2, 4), (1, 3, 5)], [(0, 2, 4), (1, 2, 5)], [(4,), (1, 5)]]
)
def test_misfit_sequences_and_states_are_an_error(shapes):
    with pytest.raises(InputError, match="rnn: "):
        Executable(*program_for(nn.GRU(4, 5), 2), "native")([torch.zeros(shape) for shape in shapes])


@pytest.mark.parametrize(("layers", "both_ways"), [(1, False), (1, True), (2, False), (2, True)])
def test_nan_reaches_what_it_does_in_torch(layers, both_ways):
    module = nn.LSTM(6, 5, layers, batch_first=True, bidirectional=both_ways)
    executable, x = Executable(*program_for(module, 1), "native"), torch.randn(3, 5, 6)
    clean, x[1, 2, 4] = executable([x]), math.nan
    for want, got, before in zip(flat(module(x)), executable([x]), clean, strict=True):
        assert torch.equal(got.isnan(), want.isnan()) and torch.equal(got[~got.isnan()], before[~got.isnan()])


@pytest.mark.parametrize(
    "damage",
    [
        {"directions": 2},
        {"directions": 0},
        {"cells": ()},
        {"kind": "gru"},
        {"form": "packed"},
        {"form": "cell"},
        {"other_outputs": ("y1",)},
        {"input_qmax": 256},
        {"input_gain": "bias_ih_l0"},
        {"inputs": ("x0", "x0")},
    ],
    ids=str,
)
def test_a_damaged_recurrent_step_is_refused(damage):
    program, constants = program_for(nn.LSTM(4, 6, 3), 1)
    with pytest.raises(FxQuantError, match="rnn: "):
        Executable(replace(program, steps=(replace(program.steps[0], **damage),)), constants)


def stacked(rng):
    groups, inputs, outputs = rng.choice([2, 5]), rng.choice([1, 6, 33]), rng.choice([1, 16, 70])
    constants, rows = {}, [rng.choice([1, 3, 9]) for _ in range(rng.randrange(3))]
    weight, floats = random_weight((groups * outputs, inputs), constants, rng.random() < 0.3)
    if is_grouped := rng.random() < 0.2:
        weight, constants, floats = grouped_weight(rng, weight.shape)
    axes, order = (tuple(rng.sample(range(len(rows) + 2), len(rows) + 2)) for _ in range(2))
    x = torch.randn(*rows, rng.choice([groups, groups, 1]), inputs).permute(
        [axes.index(a) for a in sorted(axes)]
    )
    qmax = None if is_grouped or rng.random() < 0.3 else 255
    if qmax:  # Rows on a grid of their own range lose nothing to rounding.
        x = torch.randint_like(x, 256).index_fill(axes[-1], torch.tensor(0), 255) / 64

    def product(x):
        x = x.permute(axes).expand(*rows, groups, inputs)
        return torch.einsum("...gi,goi->...go", x, floats.double().view(groups, outputs, inputs)).permute(
            order
        )

    step = steps.StackedLinear(
        **UNNAMED, weight=weight, groups=groups, axes=axes, order=order, input_qmax=qmax
    )
    return Case(step, [x], product, constants, float_inputs=(0,) if qmax else (), exact=bool(qmax))


def bag(rng):
    count, reduction = rng.choice([1, 11]), rng.choice(["sum", "sum", "mean", "max"])
    weight, constants, table = grouped_weight(rng, (count, rng.choice([1, 4, 13, 32, 70])))
    form, dtype = rng.choice([None, "starts", "bounds"]), rng.choice([torch.int64, torch.int32])
    lengths = torch.tensor([rng.choice([0, 1, 3, 20]) for _ in range(rng.choice([0, 2, 9]))] + [2])
    lengths = lengths[torch.randperm(len(lengths))]
    inputs = [torch.randint(count, [int(lengths.sum())] if form else [len(lengths), 3], dtype=dtype)]
    inputs += [F.pad(lengths.cumsum(0), (1, -(form == "starts"))).to(dtype)] if form else []
    inputs += [torch.randn(inputs[0].shape)] if reduction == "sum" and rng.random() < 0.5 else []
    padding = rng.choice([None, rng.randrange(count)])

    def reduce(indices, *rest):
        offsets, factors = (*rest, None)[:2] if form else (None, *rest, None)[:2]
        options = {
            "per_sample_weights": factors,
            "include_last_offset": form == "bounds",
            "padding_idx": padding,
        }
        return F.embedding_bag(indices, table.double(), offsets, mode=reduction, **options)

    step = steps.EmbeddingBag(
        **UNNAMED, weight=weight, reduction=reduction, offsets=form, padding_index=padding
    )
    return Case(step, inputs, reduce, constants, spreads_nan=False)


@pytest.mark.parametrize("make", [stacked, bag])
def test_steps_match_exact_arithmetic(make, seeds):
    for seed in seeds(20):
        rng = seeded(seed)
        check(rng, make(rng))


@pytest.mark.parametrize(
    ("indices", "offsets", "cause"),
    [
        ([0, -1, 2], [0, 1], "index -1 "),
        ([0, 1, 11], [0, 1], "index 11 "),
        ([2**62, 1, 2], [0, 3], f"index {2**62} "),
        *(
            ([0, 1, 2], offsets, "its offsets")
            for offsets in ([1, 2], [0, 4], [0, 2, 1], [0, -1], [0, 2**63 - 1])
        ),
    ],
)
@pytest.mark.parametrize("form", ["starts", "bounds"])
def test_bad_indices_and_offsets_are_an_error(indices, offsets, cause, form):
    weight, constants, _ = grouped_weight(seeded(0), (11, 16))
    step = steps.EmbeddingBag(
        name="bag", inputs=("i", "o"), output="y", weight=weight, reduction="sum", offsets=form
    )
    program = Program(("i", "o"), ("y",), (step,), {})
    inputs = [torch.tensor(indices), torch.tensor(offsets + [3] * (form == "bounds"))]
    assert segment_for(program, constants, ALL_TARGETS[0])(inputs) is None
    with pytest.raises(InputError, match=f"bag: {cause}"):
        Executable(program, constants, "native")(inputs)


@TARGETS
def test_one_plan_takes_any_number_of_indices(target):
    weight, constants, table = grouped_weight(seeded(0), (11, 16))
    step = steps.EmbeddingBag(
        name="bag", inputs=("i", "o", "f"), output="y", weight=weight, reduction="sum", offsets="starts"
    )
    program, offsets = Program(step.inputs, ("y",), (step,), {}), torch.tensor([0, 1, 1])
    native = NativeSegment(program, constants)
    for count, stride in ((5, 1), (1, 1), (300, 3), (17, 2)):
        indices, factors = torch.randint(11, (count * stride,))[::stride], torch.randn(count * 2)[::2]
        expected = F.embedding_bag(indices, table.float(), offsets, mode="sum", per_sample_weights=factors)
        for segment in (native, segment_for(program, constants, target)):
            torch.testing.assert_close(
                segment([indices, offsets, factors])[0], expected, rtol=1e-4, atol=1e-3
            )
    assert len(native._schedules) == 1
    assert native([indices, offsets, factors[:-1]]) is None
