"""Float, prepared, reference, portable, native and reloaded models agree on random networks.

For a long run: python -m tests.test_random_networks --minutes 30 --seed 1000 [--kept]
"""

import argparse
import copy
import faulthandler
import itertools
import pickle
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch

import fxquant
from tests.support.checks import sqnr
from tests.support.random_nets import RandomNet, channels_last
from tests.support.random_programs import RandomProgram, random_call, random_edit
from tests.support.strict import no_fallback  # noqa: F401

QUICK_SEEDS = 25
QUICK_PROGRAMS = 8


def run(model, x):
    """The outputs, and the input as the call left it."""
    x = x.clone()
    with torch.no_grad():
        return [*model(x), x]


def check_network(seed, folder):
    model = RandomNet(seed)
    dice, example, other = model.dice, model.sample(batch=4), model.sample()
    mode = dice.choice(["auto", "auto", "static", "static", "dynamic", "weight_only"])
    frontend = dice.choice(["auto"] * 9 + ["export"])
    mapping = fxquant.get_default_qconfig_mapping(mode=mode)
    prepared = fxquant.prepare_fx(model, mapping, (example,), frontend=frontend)
    if depends_on_layout(model, example) and other.is_contiguous() != example.is_contiguous():
        try:
            torch.testing.assert_close(run(prepared, other), run(model, other), rtol=1e-4, atol=1e-4)
        except fxquant.FxQuantError as error:
            assert "memory layout" in str(error)
        other = other.contiguous() if example.is_contiguous() else channels_last(other)
    with warnings.catch_warnings(action="ignore", category=fxquant.FxQuantWarning):
        restored = fxquant.convert_fx(prepared)  # not calibrated, until it is given a state_dict
    for x in (example, other):
        torch.testing.assert_close(run(prepared, x), run(model, x), rtol=1e-4, atol=1e-4)

    reference = fxquant.convert_to_reference_fx(prepared)
    native, portable = (fxquant.lower_fx(reference, backend=name) for name in ("native", "portable"))
    assert fxquant.summary(native).int8_share == 1
    restored.load_state_dict(native.state_dict())
    copies = [reloaded(native, folder), pickle.loads(pickle.dumps(native)), restored]
    reloaded_reference = reloaded(reference, folder)

    for x in (example, other):
        in_float, in_reference, in_portable, in_native = (
            run(m, x) for m in (model, reference, portable, native)
        )
        for duplicate in copies:
            torch.testing.assert_close(run(duplicate, x), in_native, rtol=0, atol=0)
        torch.testing.assert_close(run(reloaded_reference, x), in_reference, rtol=0, atol=0)
        assert [y.shape for y in in_native] == [y.shape for y in in_float]
        assert_near(in_float, in_reference, 15)
        assert_near(in_reference, in_portable, 30)  # a tie may round the other way, and then spreads
        if model.sums_floats or mode == "weight_only":
            assert_near(in_portable, in_native, 30)
        else:
            torch.testing.assert_close(in_native, in_portable, rtol=0, atol=0)

    other[tuple(map(dice.randrange, other.shape))] = torch.nan
    in_float, in_portable, in_native = (run(m, other) for m in (model, portable, native))
    for outputs in (in_portable, in_native):
        assert all(torch.equal(y.isnan(), want.isnan()) for y, want in zip(outputs, in_float, strict=True))
    if not (model.sums_floats or mode == "weight_only"):
        torch.testing.assert_close(in_native, in_portable, rtol=0, atol=0, equal_nan=True)


def check_program(seed, folder):
    """A model that keeps its class follows float, and its graphs follow its own code, through calls and edits."""
    dice, source, model = random.Random(seed), RandomProgram(seed), RandomProgram(seed)
    mode = dice.choice(["auto", "auto", "static", "dynamic", "weight_only"])
    prepared = fxquant.prepare(model, qconfig_mapping=fxquant.get_default_qconfig_mapping(mode=mode))
    for _ in range(8):
        call = random_call(source, dice)
        torch.testing.assert_close(answer(prepared, call), answer(model, call), rtol=1e-4, atol=1e-4)
    # An edit may move a stage's input anywhere between -1 and 1, however narrow it was in the calls above.
    for offset, index in itertools.product((-2, -0.5, 0.5, 2), range(1, len(model.stages))):
        x = (random_call(source, dice)[0] + offset).tanh()
        with torch.no_grad():
            for each in (prepared, model):
                each.stages[index].net(x.clone())
    with warnings.catch_warnings(action="ignore", category=fxquant.FxQuantWarning):
        fused, unfused = fxquant.convert(prepared), fxquant.convert(prepared, graphs=False)

    def check(call):
        in_float, in_layers, in_graphs = (answer(each, call) for each in (model, unfused, fused))
        assert_near([in_float], [in_layers], 10)
        assert_near([in_layers], [in_graphs], 20)

    check(random_call(source, dice))
    fxquant.save(fused, folder / "model.fxq")
    loaded = fxquant.load(folder / "model.fxq", into=RandomProgram(seed))
    for ours, theirs in zip(loaded.stages, fused.stages, strict=True):
        ours.calls = theirs.calls  # a file holds tensors, and no other attributes
    fused = dice.choice([fused, fused, loaded, copy.deepcopy(fused)])
    for _ in range(8):
        if dice.random() < 0.5:
            edit = random_edit(dice, len(model.stages))
            for each in (model, unfused, fused):
                edit(each)
        check(random_call(source, dice))


def answer(program, call):
    with torch.no_grad():
        result = program(call[0].clone(), **call[1])
    return result["y"] if call[1].get("as_dict") else result


def depends_on_layout(model, x):
    """It does if it writes to a result of `contiguous()`, which is a copy in only one of the layouts."""
    pairs = zip(run(model, x.contiguous()), run(model, channels_last(x)), strict=True)
    return not all(torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in pairs)


def reloaded(model, folder):
    fxquant.save(model, folder / "model.fxq")
    return fxquant.load(folder / "model.fxq")


def assert_near(expected, actual, least_db):
    for want, got in zip(expected, actual, strict=True):
        assert sqnr(want, got) > least_db, f"{sqnr(want, got):.1f} dB, not {least_db}"


@pytest.mark.parametrize("seed", range(QUICK_SEEDS))
def test_every_stage_agrees(seed, tmp_path):
    check_network(seed, tmp_path)


@pytest.mark.parametrize("seed", range(QUICK_PROGRAMS))
def test_a_model_that_keeps_its_class_follows_its_own_code(seed, tmp_path):
    check_program(seed, tmp_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=0, help="how long to go on (default: one network)")
    parser.add_argument("--seed", type=int, default=QUICK_SEEDS, help="that of the first network")
    parser.add_argument("--kept", action="store_true", help="use prepare and convert, on whole programs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    end, faults = time.monotonic() + 60 * options.minutes, []
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.count(options.seed):
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # shows which one crashed or hung
            try:
                (check_program if options.kept else check_network)(seed, Path(folder))
            except Exception:
                faults.append(seed)
                print(f"Seed {seed} failed:\n{traceback.format_exc()}", flush=True)
            if time.monotonic() >= end:
                break
    print(
        f"Seeds {options.seed} to {seed}: {seed - options.seed + 1} networks, {len(faults)} faults", *faults
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
