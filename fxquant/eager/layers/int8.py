"""A layer's int8 weight and its input's grid, and the program of one step that runs it."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import nn

from fxquant import steps
from fxquant.backends import library
from fxquant.backends.executor import Executable
from fxquant.core.json_tensor import json_tensor, read_json_tensor
from fxquant.core.layouts import from_rows, per_column
from fxquant.core.qparams import BYTE_MAX, ActivationQParams, WeightQParams
from fxquant.core.rotation import rotated
from fxquant.core.torch_private.dispatch import untraced, without_subclasses
from fxquant.core.torch_private.graphs import write_counts
from fxquant.core.torch_private.modules import buffer_table
from fxquant.core.typed_json import require, typed
from fxquant.eager.layers.marked import Quantizer
from fxquant.eager.layers.uses import EMBEDDING, LINEAR, RECURRENT, Form, Geometry, Kind, Use, in_float
from fxquant.graph.sharing import ConstantPool
from fxquant.nn.rounding import uncalibrated_error
from fxquant.program import codec, ownership
from fxquant.program.formats import Constants, Quant
from fxquant.program.program import Program, Step

VERSION = 1
DESCRIPTION = "description"
_CONSTANTS = frozenset(("values", "scale", "zero_point", "gain", "bias_shift"))
_MOST_PROGRAMS = 8


@dataclass(frozen=True, kw_only=True)
class Description:
    """All of a layer but its tensors. The field names are the file format."""

    version: int = VERSION
    kind: Kind
    flipped: bool = False
    groups: int = 1
    axes: tuple[int, ...] = ()
    shape: tuple[int, ...]
    """That of the weight's `Form.layout`."""
    mode: Literal["static", "dynamic", "weight_only"]
    limits: tuple[int, int]
    """Of the weight's integers."""
    group_size: int | None = None
    input: ActivationQParams | None = None
    """A static layer's, unless the model was never calibrated."""
    input_qmax: int = 255
    input_rotation: int = 1
    macs: int = 0
    """For one sample like those of calibration, or else for one row or pixel."""
    notes: tuple[str, ...] = ()

    @property
    def form(self) -> Form:
        return Form(self.kind, self.flipped, self.groups, self.axes)

    @property
    def label(self) -> str:
        """The mode, as reports give it."""
        qmax = self.input.qmax if self.input else self.input_qmax
        return "int16" if qmax > BYTE_MAX and self.mode != "weight_only" else self.mode

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        if not self.axes:
            return self.shape[:: -1 if self.flipped else 1]
        lengths = self.groups, self.shape[0] // self.groups, self.shape[1]
        return tuple(lengths[self.axes.index(axis)] for axis in range(3))

    @property
    def transposed_groups(self) -> int | None:
        return self.groups if self.kind == "conv_transpose" else None

    @property
    def is_packed(self) -> bool:
        """Whether two integers share a byte."""
        return self.group_size is not None and self.limits[0] >= -8 and self.limits[1] <= 7


class Int8Layer(Quantizer):
    """Its buffers are `values`, `scale` and maybe `zero_point`, as in `steps.Weight`; and maybe the input's `gain`
    and a `bias_shift`, which makes up for the weight's mean error. The bias itself stays the model's own.
    """

    def __init__(
        self,
        name: str,
        description: Description,
        constants: Constants,
        backend: str,
        pool: ConstantPool | None = None,
    ) -> None:
        super().__init__(name)
        self.description, self.form, self.backend = description, description.form, backend
        for key, tensor in constants.items():
            self.register_buffer(key, (pool or ConstantPool()).copy_of(tensor))
        self.release()

    @classmethod
    def from_state(cls, name: str, state: Mapping[str, Any], backend: str, pool: ConstantPool | None) -> Self:
        """For a `state_dict` that is not trusted. Whatever is wrong with it raises."""
        data = read_json_tensor(state[DESCRIPTION])
        require(data["version"] == VERSION, f"it has format version {data['version']!r}; upgrade fxquant")
        constants = {key: tensor for key, tensor in state.items() if key != DESCRIPTION}
        require(constants.keys() <= _CONSTANTS, "it has a tensor that no layer has")
        layer = cls(name, typed(Description, data), constants, backend, pool)
        rank, (low, high) = len(layer.description.shape) - 2, layer.description.limits
        require(-128 <= low < high <= 127 and layer.description.macs >= 0, "its numbers are out of range")
        d = layer.description
        if d.kind == "stacked_linear" or d.axes:
            is_stack = d.kind == "stacked_linear" and sorted(d.axes) == [0, 1, 2] and not d.flipped
            require(is_stack and d.groups > 1 and d.shape[0] % d.groups == 0, "its groups do not fit")
        is_plain = d.mode != "static" and "bias_shift" not in constants and d.input_rotation == 1
        require(is_plain or not d.form.is_weighted, "it has statistics that its kind cannot use")
        plain = Geometry((1,) * rank, ((0, 0),) * rank, (1,) * rank, (0,) * rank)
        codec.validate(*layer._program(layer.form, plain, ()))
        return layer

    def release(self) -> None:
        """Frees the packed weights, as when a graph has taken over. The next call packs them again."""
        self._programs: dict[object, tuple[object, list[torch.Tensor], Executable]] = {}

    @property
    def weight(self) -> steps.Weight:
        return self.weight_named("")

    def weight_named(self, suffix: str) -> steps.Weight:
        """For a program whose constants are named as the buffers are, with `suffix` after that."""
        d, zero_point = self.description, f"zero_point{suffix}" if hasattr(self, "zero_point") else None
        bits: Literal[4, 8] = 4 if d.is_packed else 8
        return steps.Weight(f"values{suffix}", f"scale{suffix}", d.shape, zero_point, bits, d.group_size)

    @property
    def grid(self) -> WeightQParams:
        scale = self.get_buffer("scale")
        zero_point = getattr(self, "zero_point", torch.zeros_like(scale))
        return WeightQParams(scale, zero_point, *self.description.limits, self.description.group_size)

    def dequantized(self) -> torch.Tensor:
        """The float32 weight that the integers stand for, with the parameter's order of axes."""
        d = self.description
        rows = self.weight.rows(buffer_table(self), d.transposed_groups).floats()
        rows = rotated(rows, d.input_rotation)
        rows = rows * per_column(self.get_buffer("gain"), rows, d.groups) if hasattr(self, "gain") else rows
        return self.form.restored(from_rows(rows, d.shape, d.transposed_groups).contiguous())

    def run(self, use: Use) -> torch.Tensor | None:
        x, bias, is_lookup = use.x, use.bias, use.form == EMBEDDING
        if is_lookup and self.form.flipped:
            return None
        # A subclass of a cell may take its own products.
        own = LINEAR if self.form == RECURRENT else self.form
        if not is_lookup and (use.form != own or not x.is_floating_point() or x.is_nested or x.dim() == 0):
            return None
        if self.description.mode == "static" and self.description.input is None:
            raise uncalibrated_error(self.name)
        with without_subclasses():
            executable, is_own = untraced(self._executable, use.form, use.geometry, bias)
            (y,) = library.run(executable, [x if is_lookup else x.float()])
            y = rotated(y, self.description.input_rotation) if is_lookup else y
            if is_lookup and "gain" in buffer_table(self):
                # The table is also a linear, whose columns were divided by the gain.
                y *= buffer_table(self)["gain"]
            if bias is not None and not is_own:
                y += bias.detach().reshape(*bias.shape, *[1] * len(use.geometry.stride))
            dtype = use.weight.dtype if is_lookup else result_dtype(x)
            y = y if dtype == y.dtype else y.to(dtype)
            if torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)):
                exact = in_float(use, self.dequantized().to(x.dtype))
                y = y + (exact - exact.detach())  # the int8 values, with the float layer's gradients
        return y

    def _executable(self, form: Form, geometry: Geometry, bias: Any) -> tuple[Executable, bool]:
        """And whether it adds the bias. It does one of the model's own; a computed one may differ in each call."""
        is_own = isinstance(bias, nn.Parameter) and bias.shape == buffer_table(self)["scale"].shape[:1]
        build = functools.partial(self._program, form, geometry)
        return self.executable((form, geometry, is_own), [self], [bias] if is_own else [], build), is_own

    def executable(
        self,
        key: object,
        layers: Sequence["Int8Layer"],
        biases: Sequence[torch.Tensor],
        build: Callable[[Sequence[torch.Tensor]], tuple[Program, Constants]],
    ) -> Executable:
        """What `build` makes of copies of the `biases`. It is kept until those or the `layers` change."""
        tensors = [tensor for layer in layers for tensor in buffer_table(layer).values()]
        stamp = [tensor.data_ptr() for tensor in tensors], write_counts(tensors)
        found = self._programs.get(key)
        # A write through `bias.data` is counted nowhere, so the values are compared.
        if found is None or found[0] != stamp or not all(map(_same, biases, found[1])):
            if len(self._programs) >= _MOST_PROGRAMS:
                self.release()
            with torch.inference_mode(False):
                own = [bias.detach().clone() for bias in biases]
                executable = Executable(*build(own), self.backend, serves=True)
            found = self._programs[key] = stamp, own, executable
        return found[2]

    def _program(
        self, form: Form, geometry: Geometry, biases: Sequence[torch.Tensor]
    ) -> tuple[Program, Constants]:
        d, constants = self.description, dict(buffer_table(self))
        gain, shift = "gain" if "gain" in constants else None, constants.pop("bias_shift", None)
        fields: dict[str, Any] = {"name": self.name, "inputs": ("x",), "output": "y", "weight": self.weight}
        if form == EMBEDDING:
            return Program(("x",), ("y",), (steps.Embedding(**fields),), {}), constants
        if terms := [term.float() for term in (*biases, shift) if term is not None]:
            constants["bias"], fields["bias"] = sum(terms[1:], terms[0]), "bias"
        rounding: tuple[Step, ...] = ()
        formats = {}
        fields["mode"] = "float" if d.mode == "weight_only" else d.mode
        if d.mode == "static" and d.input and d.input.is_wide:
            fields |= {"mode": "static16", "input_gain": gain, "input_grid": d.input}
        elif d.mode == "static":
            grid = d.input or ActivationQParams(1.0, 0)
            formats["q"] = Quant(grid.scale, grid.zero_point, grid.qmin, grid.qmax, gain, 1 - len(d.shape))
            rounding, fields["inputs"] = (steps.Convert(name=self.name, inputs=("x",), output="q"),), ("q",)
        elif d.mode == "dynamic":
            fields |= {"input_gain": gain, "input_qmax": d.input_qmax}
        fields["input_rotation"] = d.input_rotation
        if form.kind == "linear" or form.is_weighted:
            step: Step = steps.Linear(**fields)
        else:
            fields |= {"stride": geometry.stride, "dilation": geometry.dilation, "groups": form.groups}
            if form.kind == "conv":
                step = steps.Conv(**fields, padding=geometry.padding)
            else:
                padding = tuple(before for before, _ in geometry.padding)
                step = steps.ConvTranspose(**fields, padding=padding, output_padding=geometry.output_padding)
        return Program(("x",), ("y",), (*rounding, step), formats), constants

    def kernel(self) -> str:
        """What reports call the kernel that it last ran on."""
        return next((each.kernels()[self.name] for *_, each in list(self._programs.values())), "")

    def extra_repr(self) -> str:
        return f"{self.description.label}, {math.prod(self.description.shape):,} weights"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for tensor in self.buffers():
            ownership.take_over(tensor)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # `.to(device)` moves the constants; `.half()` and `.to(memory_format=...)` must leave them alone.
        for key, tensor in buffer_table(self).items():
            buffer_table(self)[key] = tensor.to(fn(tensor.new_empty(0)).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + DESCRIPTION] = json_tensor(
            json.loads(json.dumps(dataclasses.asdict(self.description)))
        )

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing_keys: Any, *_: Any
    ) -> None:
        """Its module has put a new layer in its place by now, if the state has one."""
        missing_keys += [] if prefix + DESCRIPTION in state else [prefix + DESCRIPTION]


def _same(bias: torch.Tensor, before: Any) -> bool:
    return bias.dtype == before.dtype and bias.device == before.device and torch.equal(bias, before)


def result_dtype(x: torch.Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = (
        x.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    )
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
