"""Random chains of steps, whose views and concatenations share memory in ways that single steps cannot."""

import contextlib
import math
from dataclasses import replace

import torch

from fxquant import steps
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.executor import Executable
from fxquant.core.errors import InputError
from fxquant.program import shapes
from fxquant.program.formats import Quant
from fxquant.program.program import Program
from tests.kernels.harness import restride, seeded

FORMATS = (None, Quant(0.05, 120), Quant(0.05, 120), Quant(0.05, 120), Quant(0.08, 90))
RELU = steps.Activation("clamp", 0.0)


def some_step(rng, known, output):
    """A step on recent values, which may not fit their shapes."""
    names = list(known)
    source, axis = rng.choice(names[-3:]), rng.choice([1, 1, 1, 0, 2, -1])
    alike = [name for name in names if known[name][2:] == known[source][2:]]
    one, shape = {"name": output, "inputs": (source,), "output": output}, known[source]
    several = one | {"inputs": tuple(alike[rng.randrange(len(alike)) :][: rng.randint(1, 4)])}
    return rng.choice(
        [
            steps.Activate(**one, activation=RELU),
            steps.Binary(**one, op="mul", scalar=-0.7),
            steps.Binary(**one | {"inputs": (source, rng.choice(alike))}, op="add"),
            steps.Cat(**several, axis=axis),
            steps.Cat(**several, axis=1),
            steps.Cat(**one | {"inputs": (source, rng.choice(alike), source)}, axis=axis),
            steps.Slice(
                **one,
                axis=axis,
                start=rng.choice([0, 1]),
                stop=rng.choice([None, 3]),
                step=rng.choice([1, 2]),
            ),
            steps.Transpose(**one, first=axis, second=2),
            steps.Reshape(**one, shape=(shape[0], -1, *shape[:1:-1])),
            steps.MaxPool(**one, kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1)),
            steps.Pad(**one, amounts=(1, 0, 0, 1), mode=rng.choice(["constant", "replicate"])),
            steps.Convert(**one),
        ]
    )


def test_chains_agree_on_both_backends(seeds):
    for seed in seeds(40):
        rng = seeded(seed)
        x = restride(rng, torch.randn(rng.choice([1, 2]), rng.choice([1, 4, 9]), 3, rng.choice([1, 4])))
        program, known = Program(("x",), (), (), {}), {"x": x.shape}
        while len(program.steps) < 14:
            longer = replace(program, steps=(*program.steps, some_step(rng, known, f"v{len(known)}")))
            try:
                found = shapes.infer(longer, {}, [x.shape])
            except InputError:
                continue
            if all(0 < torch.Size(shape).numel() < 20_000 for shape in found.values()):
                program, known = longer, found
        outputs = (*rng.sample(list(known)[1:-1], 3), list(known)[-1])
        formats = {
            name: quant for name in known if name not in ("x", *outputs) and (quant := rng.choice(FORMATS))
        }
        program = replace(program, outputs=outputs, formats=formats)
        segment, oracle = NativeSegment(program, {}), Executable(program, {}, "portable")
        # Plans for other sizes share what they can with the first.
        for given in (x, torch.cat([x, -x], -1), x[:, :, 1:]):
            with contextlib.suppress(*([] if given is x else [InputError])):
                actual = segment([given], rng.random() < 0.5)
                expected = oracle([given])
                if actual is None:
                    assert any(0 in shape for shape in shapes.infer(program, {}, [given.shape]).values())
                else:
                    assert all(map(torch.equal, actual, expected)), (seed, program)
        x = x.masked_fill(torch.rand([rng.choice([n, n, 1]) for n in x.shape]) < 0.1, math.nan)
        actual = Executable(program, {}, "native")([x])
        torch.testing.assert_close(actual, oracle([x]), rtol=0, atol=0, equal_nan=True)
