"""Every kernel against guard pages, every target as far as this machine can take it, and the choice of one."""

import itertools
import os
import platform
import re
import subprocess

import pytest
import torch

from fxquant.backends.cpu.codegen.jit import assembly
from fxquant.backends.cpu.kernels.convert import ConvertKernel
from fxquant.backends.cpu.layers.multiply import multiply
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.cpu.targets import TARGETS, current_target, runnable_targets
from fxquant.core.errors import ConfigError
from fxquant.program.program import Program
from fxquant.steps import Convert
from tests.kernels import harness
from tests.kernels import test_layer_properties as layers
from tests.kernels import test_step_properties as steps
from tests.kernels import test_transformer_properties as transformer
from tests.native.conftest import FOREIGN_TARGETS, segment_for

MAKERS = [
    *(steps.convert, steps.activate, steps.binary, steps.affine, steps.prelu, steps.cat, steps.pad),
    *(steps.max_pool, steps.avg_pool, steps.adaptive_avg_pool, steps.mean, steps.reduce, steps.view),
    *(steps.upsample, steps.interpolate, steps.divide, transformer.rms_norm, transformer.group_norm),
    *(transformer.softmax, transformer.layer_norm, transformer.attention, transformer.embedding),
]
LAYERS = [layers.conv_case, layers.transposed_case, layers.linear_case]
ROUNDS = int(os.environ.get("FXQUANT_TEST_ROUNDS", "1"))
X86_TARGETS = [target for target in TARGETS if "x86_64" in target.machines]
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs the x86 assembler")


def cases(count):
    for seed in range(count * ROUNDS):
        for make in MAKERS:
            yield (rng := harness.seeded(seed)), make(rng)
        for make, mode in itertools.product(LAYERS, ("static", "dynamic", "float")):
            yield (rng := harness.seeded(seed)), make(rng, mode)


def test_every_step_stays_in_bounds(target, monkeypatch):
    monkeypatch.setattr(
        harness, "segment_for", lambda program, constants, _: segment_for(program, constants, target)
    )
    for rng, case in cases(1):
        harness.check(rng, case)


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("offset", [-4, 4])
def test_the_emulated_guards_catch_a_stray_read(target, offset, monkeypatch):
    def stray(kernel, plan):
        x, y = plan.view("x"), plan.output("y", -1)
        plan.copy(x.restrided(x.shape, x.strides, offset), y)

    monkeypatch.setattr(ConvertKernel, "plan", stray)
    program = Program(("x",), ("y",), (Convert(name="copy", inputs=("x",), output="y"),), {})
    with pytest.raises(subprocess.CalledProcessError, match="SIGSEGV"):
        segment_for(program, {}, target)([torch.zeros(16)])


@on_x86
@pytest.mark.parametrize("real", X86_TARGETS, ids=lambda target: target.name)
def test_register_tiles_do_not_spill(real):
    products = ["words", *(["bytes"] if real.byte_products else ["small", "small signed"])]
    for product, vectors in itertools.product(products, range(1, len(real.tile_rows) + 1)):
        text = assembly(real, multiply, vectors, product)
        loops = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", text, re.MULTILINE)
        assert any(re.search("vpdp|vpmadd", body) for _, body in loops)
        assert not any("%rsp" in body for _, body in loops), (product, vectors)


@on_x86
@pytest.mark.parametrize(
    "real", [t for t in X86_TARGETS if t not in runnable_targets()], ids=lambda t: t.name
)
def test_targets_that_cannot_run_here_compile(real, monkeypatch):
    def compile_only(program, constants, _):
        segment = NativeSegment(program, constants, real)
        return lambda inputs: segment._plan(inputs, False, 2) and NativeSegment(program, constants)(inputs)

    monkeypatch.setattr(harness, "segment_for", compile_only)
    for rng, case in cases(1):
        harness.check(rng, case)


def test_the_environment_forces_a_lower_target(monkeypatch):
    monkeypatch.delenv("FXQUANT_TARGET", raising=False)
    assert current_target() is runnable_targets()[0]
    monkeypatch.setenv("FXQUANT_TARGET", "generic")
    assert current_target().name == "generic"
    for name in ("avx9", next(target.name for target in TARGETS if target not in runnable_targets())):
        monkeypatch.setenv("FXQUANT_TARGET", name)
        with pytest.raises(ConfigError, match=f"{name}.*choose from.*generic"):
            current_target()
