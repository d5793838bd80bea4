"""Turns what export assumed about sizes into conditions on the inputs.

Export asks many questions about sizes that have no bearing on the graph, mostly to work out strides. The graph
calls each operator afresh, so a question from inside an operator matters only if the answer changes the formula
for the result's shape. Every other question, and all that the model's own code asks, becomes a condition.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph

from fxquant.capture.conditions import Condition, first_failure
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.exporting import SizeSolver, expression_of, original_symbols, overload_parts
from fxquant.core.user_code import current_line
from fxquant.program.sizes import Term, value_of

# With elementwise operators: those whose shape formula for large sizes also holds for any size that they accept.
_ONE_FORMULA = frozenset(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul bmm mm addmm baddbmm
    einsum scaled_dot_product_attention embedding batch_norm layer_norm group_norm instance_norm rms_norm
    softmax log_softmax dropout gelu silu hardswish hardsigmoid hardtanh relu6 leaky_relu prelu mish
    view reshape flatten unflatten permute transpose t unsqueeze contiguous clone to type_as cat stack
    expand repeat roll flip pad mean sum var std amax cumsum masked_fill where copy zeros_like ones_like
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d pixel_shuffle channel_shuffle
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d
    """.split()  # noqa: SIM905
)
_OPERATIONS = {
    **{"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"},
    **{"IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "PowByNatural": "**", "FloatPow": "**"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<="},
    **{"StrictGreaterThan": ">", "GreaterThan": ">=", "And": "and", "Or": "or", "Not": "not"},
    **{"Min": "min", "Max": "max", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int", "Where": "choose"},
    **{"CeilToInt": "ceil", "ceiling": "ceil", "FloorToInt": "floor", "floor": "floor"},
    **{"TruncToFloat": "int", "RoundToInt": "round", "OpaqueUnaryFn_sqrt": "sqrt"},
}
_LARGE = 1009


class _Freedom:
    """Whether an input's size can be any other than the example's.

    Export fixes a size only on a plain equality. `n % 32 == 0` and `ceil(n / 14) == 5` also leave one value, and
    every later shape would be a formula that takes long to reason about. So one other value that passes all guards
    is kept as a witness. If none is left in a wide range, fixing the size refuses no call of any use.
    """

    def __init__(self, size: Any, example: int) -> None:
        self.size = size
        self._conditions: list[Condition] = []
        self._others = itertools.chain(range(example + 1, 4 * example + _LARGE), range(1, example))
        self._witness = next(self._others)

    def outlasts(self, guard: Any, symbol: Any) -> bool:
        with contextlib.suppress(CaptureError):
            self._conditions.insert(0, (_term(guard, {symbol: ("size", 0, 0)}), ""))
        while self._witness and first_failure(self._conditions, [[self._witness]]):
            self._witness = next(self._others, 0)
        return bool(self._witness)


class GuardLog:
    """Watches one export. With `fixes_sizes`, a size that the guards leave no other value becomes a constant."""

    def __init__(self, fixes_sizes: bool) -> None:
        self.fixes_sizes = fixes_sizes
        self.freedoms: dict[Any, _Freedom] = {}
        """By the symbol of an input's size."""
        self.solver: SizeSolver | None = None
        self.lines: dict[Any, str] = {}
        self.values: dict[Any, tuple[Any, ...]] = {}
        """Expressions' values on the example and for large sizes."""
        self.symbols: dict[Term, set[Any]] = {}

    @contextlib.contextmanager
    def watching(self, fake_inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        if not fake_inputs:
            yield
            return
        self.solver = SizeSolver(fake_inputs[0])
        self.symbols = {size: original_symbols(value) for size, value in _sizes(fake_inputs).items()}
        for size in _sizes(fake_inputs).values() if self.fixes_sizes else ():
            # A 2 may stand for an example's 1, for which conditions are lifted later.
            if (example := self.solver.example_values.get(symbol := expression_of(size), 0)) > 2:
                self.freedoms[symbol] = _Freedom(size, int(example))
        with self.solver.intercepted(self._harmless_answer, self._note_guard):
            yield

    def _note_guard(self, guard: Any) -> None:
        self.lines.setdefault(guard, current_line())
        symbol, *others = guard.free_symbols or (None,)
        if not others and symbol in self.freedoms and not self.freedoms[symbol].outlasts(guard, symbol):
            int(self.freedoms.pop(symbol).size)  # asking for its value is what fixes it

    def _harmless_answer(self, question: Any, operator: Any) -> bool | None:
        """The answer on the example, if it is also the answer for large sizes and cannot change a shape."""
        from sympy.logic.boolalg import Boolean

        assert self.solver is not None
        values, parts = self.solver.example_values, overload_parts(operator)
        if parts is None or question.is_Symbol or not isinstance(question, Boolean):
            return None
        name = parts[0].rstrip("_")
        if name not in _ONE_FORMULA and torch.Tag.pointwise not in operator.tags:
            return None
        for index, (symbol, value) in enumerate(values.items()):
            self.values.setdefault(symbol, (int(value), _LARGE + 74 * index**2))
        try:
            on_example, when_large = map(bool, self._value_pair(question))
        except (KeyError, ArithmeticError, TypeError):
            return None
        return on_example if on_example == when_large else None

    def _value_pair(self, expression: Any) -> tuple[Any, ...]:
        """In plain numbers, since sympy takes far longer to substitute."""
        if expression not in self.values:
            if expression.is_Number:
                return (_term(expression, {}),) * 2
            name = _OPERATIONS[type(expression).__name__]
            columns = zip(*map(self._value_pair, expression.args), strict=True)
            self.values[expression] = tuple(value_of(_joined(name, list(column)), ()) for column in columns)
        return self.values[expression]

    def conditions(self, graph: Graph, inputs: Sequence[Any]) -> tuple[Condition, ...]:
        """`inputs` are the exported graph's fake tensors, one for each free leaf."""
        solver = self.solver
        if solver is None:
            return ()
        sizes = {size: expression_of(value) for size, value in _sizes(inputs).items()}
        symbols = _solved_symbols(sizes)
        term = functools.partial(_term, symbols=symbols)
        found: dict[Term, str] = {}
        for size, expression in sizes.items():
            if term(expression) != size:
                found["==", size, term(expression)] = self._line_that_fixed(size)
        for guard in (*solver.guards(), *_squeeze_guards(graph, solver)):
            found.setdefault(term(solver.substituted(guard)), self.lines.get(guard, ""))
        for symbol, size in symbols.items():
            low, high = solver.limits(symbol)
            if (low := max(low, int(bool(symbol.is_positive)))) > 0:
                found.setdefault((">=", size, int(low)), "")
            if high.is_Integer:
                found.setdefault(("<=", size, int(high)), "")
        return tuple((condition, line) for condition, line in found.items() if condition is not True)

    def _line_that_fixed(self, size: Term) -> str:
        equalities = [guard for guard in self.lines if guard.is_Equality]
        fixing = (self.lines[guard] for guard in equalities if self.symbols[size] & guard.free_symbols)
        return next(fixing, "")


def term_of(value: Any, fake_inputs: Sequence[torch.Tensor]) -> Term:
    """A symbolic size or truth value of an export in progress, in terms of its inputs' sizes."""
    sizes = {size: expression_of(length) for size, length in _sizes(fake_inputs).items()}
    return _term(expression_of(value), _solved_symbols(sizes))


def _sizes(tensors: Sequence[Any]) -> dict[Term, Any]:
    return {
        ("size", n, axis): size for n, tensor in enumerate(tensors) for axis, size in enumerate(tensor.shape)
    }


def _solved_symbols(sizes: dict[Term, Any]) -> dict[Any, Term]:
    """Each symbol in terms of an input's size."""
    symbols: dict[Any, Term] = {}
    for size, expression in sizes.items():
        if not isinstance(expression, int) and expression.is_Symbol:
            symbols.setdefault(expression, size)
    for size, expression in sizes.items():  # a Dim such as `4 * blocks + 1`
        unknown = set() if isinstance(expression, int) else expression.free_symbols - symbols.keys()
        if len(unknown) == 1:
            offset, multiple = expression.as_coeff_Add()
            factor, symbol = multiple.as_coeff_Mul()
            symbols[symbol] = ("//", ("+", size, -int(offset)), int(factor))
    return symbols


def _squeeze_guards(graph: Graph, solver: SizeSolver) -> Iterator[Any]:
    """Export takes it that a symbolic size is not 1, and says nothing; but there a 1 changes the rank."""
    from sympy import Ne

    for node in graph.nodes:
        parts = overload_parts(node.target)
        if parts is None or parts[0].rstrip("_") != "squeeze":
            continue
        shape = node.args[0].meta["val"].shape
        axes = node.args[1] if len(node.args) > 1 else list(range(len(shape)))
        for axis in (axes if isinstance(axes, list) else [axes]) if shape else ():
            size = expression_of(shape[axis])
            if not isinstance(size, int) and size != 1 and size.free_symbols <= solver.example_values.keys():
                yield Ne(size, 1)


def _term(expression: Any, symbols: dict[Any, Term]) -> Term:
    if isinstance(expression, int):
        return expression
    if expression in symbols:
        return symbols[expression]
    kind = type(expression).__name__
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if kind not in _OPERATIONS:
        raise CaptureError(f"it depends on sizes in a way that cannot be checked later ({expression})")
    return _joined(_OPERATIONS[kind], [_term(operand, symbols) for operand in expression.args])


def _joined(operation: str, operands: list[Term]) -> Term:
    if operation in ("+", "*", "and", "or", "min", "max"):
        return functools.reduce(lambda left, right: (operation, right, left), operands)
    return (operation, *operands)
