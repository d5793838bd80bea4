"""Programs as one torch op, so that tracers and compilers see native calls and keep them whole."""

import functools
import json
import sys
import weakref
from collections.abc import Sequence

import torch

from fxquant.backends.executor import Executable
from fxquant.core.torch_private.dispatch import is_intercepted, write_count
from fxquant.program import codec, dataflow, shapes
from fxquant.program.formats import Constants
from fxquant.program.onnx.nodes import ExportError

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_KEPT_WITHOUT_CONSTANTS = 256

_executables: dict[object, tuple[object, Executable, object]] = {}

_library = torch.library.Library("fxquant", "DEF")
_library.define("run(str program, str backend, str names, Tensor[] inputs, Tensor[] constants) -> Tensor[]")


def run(
    executable: Executable, inputs: Sequence[torch.Tensor], constants: Constants | None = None
) -> list[torch.Tensor]:
    """Call `executable`: directly in plain eager mode, and through the op when anything is watching.

    `constants` are the calling module's buffers as they are now, since a tracer may have swapped them.
    """
    if is_direct(inputs):
        return executable(inputs)
    if not torch.compiler.is_compiling():
        refuse_torch_onnx()
    constants = executable.constants if constants is None else constants
    tensors = [constants[name] for name in executable.constants]
    detached = [x.detach() for x in inputs]
    return torch.ops.fxquant.run(
        executable.text, executable.backend, executable.constant_names, detached, tensors
    )


def is_direct(inputs: Sequence[object]) -> bool:
    """Whether this is plain eager mode, where no tracer, mode or tensor subclass is watching a call."""
    if torch.compiler.is_compiling():
        return False
    for x in inputs:
        if type(x) not in _PLAIN_TENSORS and hasattr(x, "__torch_function__"):
            return False
    return not is_intercepted()


def refuse_torch_onnx() -> None:
    """torch.onnx would fail later, with a page about an op that it does not know."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise ExportError(
            "torch.onnx.export cannot write int8 layers. Use fxquant.export_onnx(model, example_inputs, path)."
        )


def _build(program: str, backend: str, names: str, constants: Sequence[torch.Tensor]) -> Executable:
    named = dict(zip(json.loads(names), constants, strict=True))
    return Executable(codec.decode(program), named, backend, serves=True)


def _executable_for(program: str, backend: str, names: str, constants: Sequence[torch.Tensor]) -> Executable:
    """The executable behind a call of the op. It is kept until one of its constants changes or dies."""
    if not constants:
        return _without_constants(program, backend, names)
    key = (program, backend, names, *map(id, constants))
    state = [(tensor.data_ptr(), write_count(tensor)) for tensor in constants]
    entry = _executables.get(key)
    if entry is None or entry[0] != state:
        # The executable holds aliases, which leaves the caller's tensors free to die.
        executable = _build(program, backend, names, [tensor.detach() for tensor in constants])
        forget = functools.partial(_executables.pop, key)
        entry = _executables[key] = (state, executable, [weakref.ref(tensor, forget) for tensor in constants])
    return entry[1]


@functools.lru_cache(maxsize=_KEPT_WITHOUT_CONSTANTS)
def _without_constants(program: str, backend: str, names: str) -> Executable:
    return _build(program, backend, names, [])


def _run(
    program: str, backend: str, names: str, inputs: list[torch.Tensor], constants: list[torch.Tensor]
) -> list[torch.Tensor]:
    return _executable_for(program, backend, names, constants)(inputs)


def _run_fake(
    program: str, backend: str, names: str, inputs: list[torch.Tensor], constants: list[torch.Tensor]
) -> list[torch.Tensor]:
    refuse_torch_onnx()
    executable = _build(program, backend, names, constants)
    inputs = executable.checked(inputs)
    known = shapes.infer(executable.program, executable.constants, [x.shape for x in inputs])
    output_shapes = [known[name] for name in executable.program.outputs]
    layouts, dtypes = (
        executable.output_formats(inputs, output_shapes),
        dataflow.output_dtypes(executable.program),
    )
    return [
        torch.empty(shape, dtype=dtype, device=inputs[0].device, memory_format=layout)
        for shape, dtype, layout in zip(output_shapes, dtypes, layouts, strict=True)
    ]


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxquant::run", _run_fake, lib=_library)
