import copy
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from fxquant.backends import cpu as native
from fxquant.backends import executor
from fxquant.backends.executor import BackendError, Executable
from fxquant.backends.portable import PortableSegment
from fxquant.core.errors import ConfigError, FxQuantWarning, InputError
from fxquant.program import codec
from fxquant.program.formats import Quant
from fxquant.program.program import STEP_TYPES, Program, Step, portable_kernel, shape_rule
from fxquant.steps import Binary, Convert, Embedding, EmbeddingBag, GridSample, IndexedMaxPool, MaxUnpool
from tests.kernels.programs import classifier


@dataclass(frozen=True, kw_only=True)
class Flip(Step):
    axis: int


@shape_rule(Flip)
def _flip_shape(step, shapes):
    return shapes[step.inputs[0]]


@portable_kernel(Flip)
def _flip(step, frame):
    return frame.real(step.inputs[0]).flip(step.axis)


def with_flip():
    """The classifier, with a step from outside the package between its conv and its pool."""
    program, constants = classifier()
    steps = list(program.steps)
    steps[2:3] = Flip(name="flip", inputs=("c",), output="f", axis=-1), replace(steps[2], inputs=("f",))
    return replace(
        program, steps=tuple(steps), formats={**program.formats, "f": program.formats["c"]}
    ), constants


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=["native", "portable"])
def backend(request):
    return request.param


def test_an_outside_step_runs_between_native_ones():
    program, constants = with_flip()
    mixed, x = Executable(codec.decode(codec.encode(program)), constants), torch.randn(2, 3, 7, 8)
    assert [name for name, kernel in mixed.kernels().items() if not kernel.startswith("native")] == ["flip"]
    same(mixed([x])[0], Executable(*classifier(), "portable")([x])[0].flip(-1))


@pytest.mark.parametrize("build", [classifier, with_flip])
def test_nan_spreads_as_in_float(build, backend):
    executable, x = Executable(*build(), backend), torch.randn(2, 3, 16, 16)
    clean = executable([x])
    x[0, 1, 7, 7] = math.nan
    features, logits = executable([x])
    assert features.isnan().sum() == 8 * 2 * 2 and logits[0].isnan().all()
    same(features[~features.isnan()], clean[0][~features.isnan()])
    same(logits[1], clean[1][1])


def test_every_step_with_a_native_kernel_says_where_nan_goes():
    silent = [cls for cls in native.kernel._KERNELS if cls in STEP_TYPES and not cls.has_hook("nan_mask")]
    # An embedding takes no floats. Which bag a NaN weight spoils follows from the offsets' values, not from shapes.
    # So it is with a grid and with indices.
    assert set(silent) == {Embedding, EmbeddingBag, GridSample, IndexedMaxPool, MaxUnpool}


def test_a_nan_that_arises_inside_is_left_to_the_portable_backend(no_fallback):
    steps = (
        Binary(name="ratio", inputs=("x", "x"), output="q", op="truediv"),
        Convert(name="out", inputs=("q",), output="y"),
    )
    executable = Executable(Program(("x",), ("y",), steps, {"q": Quant(0.5, 0)}), {})
    x = torch.tensor([2.0, 0.0, math.nan])
    with pytest.raises(AssertionError, match="fell back"):
        executable([x])
    no_fallback()
    same(executable([x]), [x / x])


def test_infinity_saturates(backend):
    executable, x = Executable(*classifier(), backend), torch.randn(1, 3, 6, 6).sign()
    same(executable([x * math.inf]), executable([x * 1000]))


def test_unbatched_empty_and_expanded_inputs(backend):
    executable, x = Executable(*classifier(), backend), torch.randn(1, 3, 6, 1).expand(2, 3, 6, 6)
    expected = executable([x.contiguous()])
    same(executable([x]), expected)
    same(executable([x[0]]), [y[0] for y in expected])
    same(executable([x[:0]]), [y[:0] for y in expected])


def test_outputs_are_fresh_and_laid_out_like_the_input(backend):
    executable, x = Executable(*classifier(), backend), torch.randn(2, 3, 6, 6, requires_grad=True)
    first = executable([x])[0]
    kept = first.clone()
    second = executable([-x.contiguous(memory_format=torch.channels_last)])[0]
    assert first.is_contiguous() and second.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(first, kept) and not first.requires_grad


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(1, 4, 6, 6), "conv: expected 3 channels"),
        (torch.zeros(6, 6), "conv: expected 4 dimensions"),
        (torch.zeros(1, 3, 1, 1), "pool: .* too small"),
        (torch.zeros(1, 3, 6, 6).double(), "input: .*float64"),
        (torch.zeros(1, 3, 6, 6).to_sparse(), "input: .*dense"),
        (torch.zeros(1, 3, 6, 6, device="meta"), "input: .*meta"),
        (None, "input: .*dense"),
    ],
)
def test_bad_inputs_name_the_layer(x, message, backend):
    with pytest.raises(InputError, match=message):
        Executable(*classifier(), backend)([x])


def test_autocast_and_default_dtype_change_nothing(backend):
    x = torch.randn(1, 3, 6, 6).bfloat16()
    expected = Executable(*classifier(), backend)([x.float()])
    program, constants = classifier()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            same(Executable(program, constants, backend)([x]), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_share_a_cold_executable():
    inputs = [torch.randn(1 + i % 3, 3, 6 + i, 9) for i in range(16)]
    shared, oracle = Executable(*with_flip()), Executable(*with_flip(), "portable")
    with ThreadPoolExecutor(8) as pool:
        same(list(pool.map(lambda x: shared([x]), inputs)), [oracle([x]) for x in inputs])


def test_results_do_not_depend_on_threads_or_batch():
    executable, x, threads = Executable(*classifier()), torch.randn(3, 3, 90, 70), torch.get_num_threads()
    expected = Executable(*classifier(), "portable")([x])
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            same(executable([x]), expected)
            same(executable([x[1:2]]), [y[1:2] for y in expected])
    finally:
        torch.set_num_threads(threads)


def test_copies_and_pickles_after_a_call():
    executable, x = Executable(*classifier()), torch.randn(1, 3, 6, 6)
    expected = executable([x])
    same(copy.deepcopy(executable)([x]), expected)
    same(pickle.loads(pickle.dumps(executable))([x]), expected)


def test_timed_covers_every_step(backend):
    executable, x = Executable(*with_flip(), backend), torch.randn(1, 3, 6, 6)
    outputs, seconds = executable.timed([x])
    same(outputs, executable([x]))
    assert seconds.keys() == executable.kernels().keys() and min(seconds.values()) > 0


def test_without_native_code_auto_warns_once_and_native_refuses(monkeypatch, recwarn, no_fallback):
    x = torch.randn(1, 3, 6, 6)
    expected = Executable(*classifier())([x])
    no_fallback()
    monkeypatch.setattr(native, "unavailable_reason", lambda: "no executable memory")
    monkeypatch.setattr(executor, "_reasons_given", set())
    for _ in range(2):
        same(Executable(*classifier())([x]), expected)
    assert [warning.category for warning in recwarn] == [FxQuantWarning]
    with pytest.raises(BackendError, match="no executable memory"):
        Executable(*classifier(), "native")([x])


def test_unknown_backend():
    with pytest.raises(ConfigError, match="portable"):
        Executable(*classifier(), "fbgemm")


@dataclass(frozen=True, kw_only=True)
class Halves(Step):
    second: str

    @property
    def output_names(self):
        return self.output, self.second

    def output_shape(self, shapes):
        *outer, width = shapes[self.inputs[0]]
        return (*outer, 1), (*outer, width - 1)

    def run_portable(self, frame):
        return frame.real(self.inputs[0]).tensor_split([1], -1)


def test_a_step_may_have_several_outputs(backend):
    steps = (
        Binary(name="double", inputs=("x",), output="y", op="mul", scalar=2.0),
        Halves(name="split", inputs=("y",), output="head", second="rest"),
        Binary(name="add", inputs=("rest", "head"), output="sum", op="add"),
    )
    program = codec.decode(codec.encode(Program(("x",), ("sum", "head"), steps, {"rest": Quant(0.5, 128)})))
    x = torch.randn(3, 5)
    total, head = Executable(program, {}, backend)([x])
    same(head, 2 * x[:, :1])
    same(total, (4 * x[:, 1:]).round() / 2 + head)


def test_each_step_goes_to_the_first_backend_that_takes_it(monkeypatch, no_fallback):
    no_fallback()

    class Negated(PortableSegment):
        def __call__(self, inputs, *rest):
            return None if len(inputs[0]) > 2 else [-y for y in super().__call__(inputs, *rest)]

    mock = SimpleNamespace(
        unavailable_reason=lambda: None, supports=lambda step, *_: step.name == "b", compile_segment=Negated
    )
    monkeypatch.setitem(sys.modules, "fxquant.backends.mock", mock)
    monkeypatch.setitem(executor.BACKENDS, "mock", ("mock", "cpu", "portable"))
    steps = tuple(Binary(name=y, inputs=(x,), output=y, op="add", scalar=1.0) for x, y in ("xa", "ab", "bc"))
    executable = Executable(Program(("x",), ("c",), steps, {}), {}, "mock")
    assert executable([torch.zeros(2)])[0].tolist() == [-1, -1]
    assert executable([torch.zeros(3)])[0].tolist() == [3, 3, 3]
