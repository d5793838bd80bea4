import contextlib
import json
import random
from dataclasses import replace

import pytest
import torch

from fxquant.backends.executor import Executable
from fxquant.core.errors import FxQuantError
from fxquant.program.codec import ProgramError, decode, encode, validate
from tests.kernels.programs import classifier


def test_round_trip():
    program, _ = classifier()
    assert decode(encode(program)) == program


@pytest.mark.parametrize(
    "text", ["", "[]", "null", '{"type": "Program"}', "[" * 100_000, '{"type": "Conv"}'], ids=len
)
def test_foreign_text_is_refused(text):
    with pytest.raises(ProgramError):
        decode(text)


def test_unknown_steps_are_named():
    with pytest.raises(ProgramError, match=r"no step called 'os\.system'"):
        decode(encode(classifier()[0]).replace('"MaxPool"', '"os.system"'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("conv.w", lambda t: t[:4]),
        ("conv.w", lambda t: t.float()),
        ("conv.s", lambda t: t * float("inf")),
        ("conv.b", lambda t: t * float("nan")),
        ("fc.s", lambda t: None),
        ("gain", lambda t: t * 0),
    ],
)
def test_damaged_constants_are_named(name, damage):
    program, constants = classifier()
    with pytest.raises(ProgramError, match=name):
        validate(program, constants | {name: damage(constants[name])})


def test_steps_out_of_order_are_refused():
    program, constants = classifier()
    with pytest.raises(ProgramError, match="nothing before it computes"):
        validate(replace(program, steps=program.steps[::-1]), constants)


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def test_a_damaged_program_is_refused_or_runs_alike_on_both_backends(seeds):
    program, constants = classifier()
    junk = [None, True, -1, 0, 2, 300, 2**70, 0.5, "", "x", "c", "gain", "fc.s", "floordiv", [], [1], {}]
    x, refused = torch.randn(1, 3, 6, 6), 0
    for seed in seeds(150):
        rng, data = random.Random(seed), json.loads(encode(program))
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice(junk)
        refused += 1
        with contextlib.suppress(FxQuantError):
            damaged = decode(json.dumps(data))
            slow, fast = (Executable(damaged, constants, backend)([x]) for backend in ("portable", "auto"))
            torch.testing.assert_close(fast, slow, rtol=0, atol=1e-5)
            refused -= 1
    assert refused > len(seeds(150)) / 2
