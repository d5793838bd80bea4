"""Takes an op's samples through both front ends, both backends, a saved file, ONNX Runtime and OpenVINO."""

import torch
from torch import nn

import fxquant
from fxquant.capture import capture
from fxquant.core.torch_private.graphs import is_overload
from fxquant.graph.edits import module_of
from tests.io.runtimes import in_each_runtime
from tests.support.checks import prepared_on, sqnr

REFERENCE_MODULES = ("fxquant.nn.reference", "fxquant.nn.embedding")
OFFSET_ARITHMETIC = ("sym_numel", "arange", "reshape")
"""Export shows how torch turns rows of indices into bags with offsets. No kernel computes integers."""


class Use(nn.Module):
    """One sample's call."""

    def __init__(self, sample):
        super().__init__()
        target, arguments = sample.target, dict(enumerate(sample.args)) | sample.kwargs
        if isinstance(target, type):
            target, arguments = target(*sample.args, **sample.kwargs), {}
        self.target, self.keys, self.result = target, list(arguments), sample.result
        for key, value in arguments.items():
            is_table = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
            (self.register_buffer if is_table else self.__setattr__)(f"argument_{key}", value)

    def forward(self, x):
        values = {key: getattr(self, f"argument_{key}") for key in self.keys}
        values = {key: v(x) if callable(v) and not hasattr(v, "node") else v for key, v in values.items()}
        args = [values.pop(key) for key in self.keys if type(key) is int]
        if isinstance(self.target, str):
            return getattr(x, self.target)(*args, **values)
        y = self.target(x, *args, **values)
        return y if self.result is None else y[self.result]


def layer_for(shape):
    """A layer that keeps a tensor of this shape, given without its batch axis."""
    if len(shape) == 1:
        return nn.Linear(shape[0], shape[0])
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](shape[0], shape[0], 1)


class Bench(nn.Module):
    """Each sample between two layers. Samples that take the same input share the first."""

    def __init__(self, samples):
        super().__init__()
        self.kinds = list(dict.fromkeys((sample.shape, sample.indices) for sample in samples))
        self.sources = [self.kinds.index((sample.shape, sample.indices)) for sample in samples]
        self.heads = nn.ModuleList(
            nn.Identity() if indices else layer_for(shape) for shape, indices in self.kinds
        )
        self.uses = nn.ModuleList(map(Use, samples)).eval()
        inputs = self.inputs(2)
        results = (use(inputs[source]) for use, source in zip(self.uses, self.sources, strict=True))
        self.tails = nn.ModuleList(layer_for(y.shape[1:]) for y in results)
        self.eval()

    def inputs(self, batch):
        return tuple(
            torch.randint(indices, (batch, *shape)) if indices else torch.randn(batch, *shape)
            for shape, indices in self.kinds
        )

    def forward(self, *inputs):
        starts = [head(x) for head, x in zip(self.heads, inputs, strict=True)]
        return [
            tail(use(starts[i])) for use, tail, i in zip(self.uses, self.tails, self.sources, strict=True)
        ]


def assert_near(expected, actual, least_db, what):
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        assert got.shape == want.shape, f"{what}: sample {index}"
        assert sqnr(want, got) >= least_db, f"{what}: sample {index}"


def unused_spellings(op, samples, bench):
    """Operators come from export, and reference modules from conversion, so samples need not name them."""
    model = capture(bench, bench.inputs(2), frontend="symbolic").model
    used = [sample.target for sample in samples]
    used += [node.target if module_of(node) is None else type(module_of(node)) for node in model.graph.nodes]
    targets = (target for spelling in op.spellings for target in spelling.targets)
    named = (target for target in targets if not is_overload(target) and target not in used)
    return [target for target in named if getattr(target, "__module__", "") not in REFERENCE_MODULES]


@torch.no_grad()
def check_op(op, folder):
    samples = list(op.samples())
    assert samples, f"{type(op).__name__} has no samples"
    bench = Bench(samples)
    mapping = fxquant.get_default_qconfig_mapping(mode="static")
    for index in (index for index, sample in enumerate(samples) if sample.indices):
        mapping.set_module_name(f"uses.{index}", fxquant.get_default_qconfig(mode="weight_only"))
    example = bench.inputs(16)
    inputs = tuple(x[:5] for x in example)
    expected = bench(*inputs)
    for frontend in ("export", "symbolic"):
        batch_only = (tuple({0: torch.export.Dim.AUTO} for _ in example),) if frontend == "export" else None
        prepared = prepared_on(bench, example, mapping, frontend=frontend, dynamic_shapes=batch_only)
        assert_near(expected, prepared(*inputs), 90, f"{frontend}, prepared")
        reference = fxquant.convert_to_reference_fx(prepared)
        assert_near(expected, reference(*inputs), 25, f"{frontend}, reference")
        portable = fxquant.lower_fx(reference, backend="portable")
        assert_near(reference(*inputs), portable(*inputs), 45, f"{frontend}, portable")
        in_torch = [row for row in fxquant.summary(portable).rows if row.kernel == "torch"]
        for index, sample in enumerate(samples):
            own = [row for row in in_torch if row.name.replace(":", ".").startswith(f"uses.{index}.")]
            own += [row for row in in_torch if row.name == f"uses.{index}"]
            own = [row for row in own if not (sample.indices and row.op in OFFSET_ARITHMETIC)]
            assert bool(own) == sample.in_float, f"{frontend}: sample {index} runs {own} in torch"
        for model in (reference, portable):
            fxquant.save(model, folder / "model")
            assert all(map(torch.equal, fxquant.load(folder / "model")(*inputs), model(*inputs)))
    assert_near(portable(*inputs), fxquant.lower_fx(reference, backend="native")(*inputs), 60, "native")
    fxquant.export_onnx(portable, example, folder / "model.onnx")
    for runtime, outputs in in_each_runtime(folder / "model.onnx", inputs):
        # OpenVINO keeps a pool's or clamp's result on its input's grid, which is one more rounding.
        assert_near(portable(*inputs), outputs, 30 if "openvino" in runtime else 40, runtime)
    assert not (unused := unused_spellings(op, samples, bench)), f"no sample uses {unused}"
