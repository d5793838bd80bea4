"""The conditions on input sizes that a captured branch relies on, as nodes that fail when one is broken."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence

from fxquant.capture.conditions import Term, check_inputs, describe, require
from fxquant.core.errors import FxQuantWarning
from fxquant.graph.model import Model
from fxquant.io.onnx.builder import GraphBuilder

_OPS = {
    **{"+": "Add", "*": "Mul", "%": "Mod", "min": "Min", "max": "Max", "abs": "Abs", "choose": "Where"},
    **{"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"},
    **{"and": "And", "or": "Or", "not": "Not"},
}


class _NotWhole(Exception):
    """A term that needs more than integer arithmetic."""


def checked(builder: GraphBuilder, model: Model, inputs: Mapping[str, str], output: str) -> str:
    """`output`, through a Reshape that fails for the wrong sizes. `inputs` gives each argument's ONNX name."""
    builder.scope, tests = "the model was captured for other input sizes", []
    for node in model.graph.find_nodes(op="call_function", target=check_inputs):
        names = [name for name, _, _ in node.args[1]]
        # A condition without a line of the model's code is one that torch's own ops check.
        for term in (term for term, line in node.args[2] if line):
            with contextlib.suppress(_NotWhole):
                tests.append(_value(builder, term, [inputs[name] for name in names]))
                continue
            message = f"The ONNX model is right only where {describe(term, names)}, and does not check that."
            warnings.warn(message, FxQuantWarning, stacklevel=2)
    _warn_of_inner_checks(model)
    if not tests:
        return output
    last = builder.op("Where", functools.reduce(functools.partial(builder.op, "And"), tests), [1], [2])
    shape = builder.op("Concat", builder.op("Shape", output), last, axis=0)
    return builder.op("Squeeze", builder.op("Reshape", output, shape, allowzero=1), [-1])


def _warn_of_inner_checks(model: Model) -> None:
    """torch.onnx drops these, unless they fix an axis."""
    checks = model.graph.find_nodes(op="call_function", target=require)
    if lines := list(dict.fromkeys(node.args[1] for node in checks if node.all_input_nodes and node.args[1])):
        more = f" and at {len(lines) - 1} more lines" if len(lines) > 1 else ""
        message = (
            f"The ONNX model takes the example's path at {lines[0]}{more}, and may not check that an input "
            "does too. Run it only on inputs that the converted model accepts."
        )
        warnings.warn(message, FxQuantWarning, stacklevel=2)


def _value(builder: GraphBuilder, term: Term, inputs: Sequence[str]) -> str:
    match term:
        case int():
            return builder.constant([term])
        case ("size", number, axis):
            return builder.op("Shape", inputs[number], start=axis, end=axis + 1)
        case ("!=", left, right):
            return _value(builder, ("not", ("==", left, right)), inputs)
        case ("**", base, int(power)) if 0 < power <= 4:
            return _value(builder, functools.reduce(lambda a, b: ("*", a, b), [base] * power), inputs)
        case ("//", left, right):
            left, right = _value(builder, left, inputs), _value(builder, right, inputs)
            return builder.op("Div", builder.op("Sub", left, builder.op("Mod", left, right)), right)
        case (operation, *operands) if operation in _OPS:
            return builder.op(_OPS[operation], *(_value(builder, operand, inputs) for operand in operands))
    raise _NotWhole
