"""Private torch interfaces around `torch.export`: how it reasons about sizes, and what it leaves in graphs."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
ASSERT_SCALAR = aten._assert_scalar.default
ASSERT_METADATA = aten._assert_tensor_metadata.default
UNSAFE_VIEW = aten._unsafe_view.default
python_assert = torch._assert


@contextlib.contextmanager
def export_settings() -> Iterator[None]:
    """Sizes of 0 and 1 are symbols like any other, so that a branch on them leaves a guard.

    `x.data` is read as `x.detach()`, which export can follow.
    """
    import torch.fx.experimental._config as shapes
    from torch._subclasses.fake_tensor import FakeTensor

    before = getattr(torch.fx.config, "do_not_emit_stack_traces", False)  # new in torch 2.12
    torch.fx.config.do_not_emit_stack_traces = True
    FakeTensor.contiguous = _contiguous  # type: ignore[method-assign, assignment]
    FakeTensor.data = property(torch.Tensor.detach, torch.Tensor.data.__set__)  # type: ignore[assignment, attr-defined]
    try:
        with shapes.patch(backed_size_oblivious=True), _sizes_by_formula():  # type: ignore[attr-defined]
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before
        del FakeTensor.contiguous, FakeTensor.data


@contextlib.contextmanager
def _sizes_by_formula() -> Iterator[None]:
    """Two of torch's rules for sizes, as formulas that hold for every size."""
    from torch import _meta_registrations as pools
    from torch._subclasses import fake_impls as slices

    pooled_length, slice_bound = pools.pooling_output_shape_pad_lr, slices._compute_slice_index

    def any_slice_bound(size: Any, index: Any) -> Any:
        return _clamped(size, index) if (known := slice_bound(size, index)) is None else known

    pools.pooling_output_shape_pad_lr, slices._compute_slice_index = _pooled_length, any_slice_bound
    try:
        yield
    finally:
        pools.pooling_output_shape_pad_lr, slices._compute_slice_index = pooled_length, slice_bound


def _pooled_length(
    length: Any, kernel: int, left: int, right: int, stride: int, dilation: int, ceil: bool
) -> Any:
    """torch asks whether the last window starts in the padding, and 2.10 whether the stride divides the length.

    Either answer would become a condition that refuses other sizes.
    """
    span = dilation * (kernel - 1) + 1
    # Only then can the last window start in the padding, and then there is one for every start before that.
    if ceil and stride + right > span:
        return (length + left + stride - 1) // stride
    return (length + left + right - span + (stride - 1 if ceil else 0)) // stride + 1


def _clamped(size: Any, index: Any) -> Any:
    """Where a slice's bound may lie outside the axis, torch 2.10 takes the result's size to depend on data."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(index >= 0):
        return torch.sym_min(index, size)
    return size - torch.sym_min(-index, size) if statically_known_true(index < 0) else None


@contextlib.contextmanager
def plain_transformers() -> Iterator[None]:
    """torch's transformers look at their masks' values to pick faster paths. The plain one suits every mask."""
    module = torch.nn.modules.transformer
    detect, was_fast = module._detect_is_causal_mask, torch.backends.mha.get_fastpath_enabled()
    module._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        module._detect_is_causal_mask = detect
        torch.backends.mha.set_fastpath_enabled(was_fast)


@contextlib.contextmanager
def rolled_recurrences() -> Iterator[None]:
    """Export works out a recurrent layer's result by unrolling it, which would fix the sequence length.

    The graph keeps the layer as one operator, so this thread's export needs only the shapes of its results.
    """
    import torch._decomp  # registers the kernels that unroll

    thread = threading.get_ident()

    def kernel(original: Callable[..., Any], *args: Any) -> Any:
        return (_recurrence_results if threading.get_ident() == thread else original)(*args)

    def install(tables: dict[Any, dict[Any, Any]]) -> None:
        for operator, kernels in tables.items():
            operator.py_kernels.update(kernels)
            operator._dispatch_cache.clear()

    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    operators = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    before = {op: {key: op.py_kernels[key] for key in keys} for op in operators}
    install({op: {key: functools.partial(kernel, before[op][key]) for key in keys} for op in operators})
    try:
        yield
    finally:
        install(before)


def _recurrence_results(x: torch.Tensor, state: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    """Empty results in torch's own layout, which is time-major even with `batch_first`."""
    *_, bidirectional, batch_first = settings
    states = state if isinstance(state, list | tuple) else [state]
    length, batch = x.size(int(batch_first)), x.size(int(not batch_first))
    output = x.new_empty(length, batch, states[0].size(-1) * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(s.new_empty(s.shape) for s in states)


def _contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The method asks about strides before any operator is reached. This frame shows who is asking."""
    return torch.Tensor.contiguous(tensor, *args, **kwargs)


def is_data_dependent(error: BaseException) -> bool:
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)


def expression_of(size: Any) -> Any:
    """A symbolic size as a sympy expression; a plain int as it is."""
    return size if isinstance(size, int) else size.node.expr


def original_symbols(size: Any) -> set[Any]:
    """The symbols that a size was made of, before any was found to equal something else."""
    return set() if isinstance(size, int) else size.node._expr.free_symbols


def called_modules(node: Node) -> list[tuple[str, str]]:
    """The module calls around an exported node, outermost first: a key for each call, and its path."""
    return [(key, path) for key, (path, _) in node.meta.get("nn_module_stack", {}).items()]


def written_as(node: Node) -> tuple[str, str]:
    """The kind of Python callable that made an exported node, and its name."""
    kind, _, name = node.meta.get("torch_fn", ("", ""))[1].partition(".")
    return kind, name


def overload_parts(target: Any) -> tuple[str, str] | None:
    """("add_", "Tensor") for `aten.add_.Tensor`; None for anything but an aten operator."""
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return None
    return target._opname, target._overloadname


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


class SizeSolver:
    """The part of export that answers questions about symbolic sizes, and notes its answers as guards."""

    def __init__(self, fake_tensor: Any) -> None:
        self._env = fake_tensor.fake_mode.shape_env

    @property
    def example_values(self) -> dict[Any, Any]:
        env = self._env
        return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val  # torch 2.10

    def guards(self) -> list[Any]:
        deferred = (check.expr for checks in self._env.deferred_runtime_asserts.values() for check in checks)
        on_inputs = [expr for expr in deferred if expr.free_symbols <= self.example_values.keys()]
        return [guard.expr for guard in self._env.guards] + on_inputs

    def limits(self, symbol: Any) -> tuple[Any, Any]:
        known = self._env.var_to_range[symbol]
        return known.lower, known.upper

    def substituted(self, expression: Any) -> Any:
        """`expression` without the symbols that were found to equal others."""
        return self._env.replace(expression)

    @contextlib.contextmanager
    def intercepted(
        self, answer: Callable[[Any, Any], bool | None], on_guard: Callable[[Any], None]
    ) -> Iterator[None]:
        """Ask `answer(question, operator being recorded)` first; what it answers leaves no guard.

        Export's own records of a tensor ask whether its strides are dense, and sympy can take seconds to prove that
        for padded windows. No graph depends on it, so no proof is tried: the question stays open, or is answered
        from the example with guards off, as when a proof fails.
        """
        evaluate, prove, guards = self._env.evaluate_expr, self._env._maybe_evaluate_static, self._env.guards

        @functools.wraps(prove)  # torch clears its cache through it
        def try_to_prove(question: Any, *args: Any, **kwargs: Any) -> Any:
            symbols = question.free_symbols if _is_bookkeeping() and not kwargs.get("compute_hint") else None
            is_idle = symbols and symbols <= self.example_values.keys()
            return None if is_idle else prove(question, *args, **kwargs)

        def evaluate_expr(question: Any, *args: Any, **kwargs: Any) -> Any:
            import sympy

            if (known := answer(question, _operator_being_recorded())) is not None:
                return sympy.true if known else sympy.false
            count = len(guards)
            result = evaluate(question, *args, **kwargs)
            for guard in guards[count:]:
                on_guard(guard.expr)
            return result

        self._env.evaluate_expr, self._env._maybe_evaluate_static = evaluate_expr, try_to_prove
        try:
            yield
        finally:
            del self._env.evaluate_expr, self._env._maybe_evaluate_static


def _is_bookkeeping() -> bool:
    """Whether export is noting a result's memory format, or making the result again from its cache."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "proxy_call":
        if frame.f_code.co_name in ("_extract_tensor_metadata", "_get_output_tensor_from_cache_entry"):
            return True
        frame = frame.f_back
    return False


def _operator_being_recorded() -> Any:
    from torch.fx.experimental.proxy_tensor import proxy_call

    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is proxy_call.__code__:
            found = frame.f_locals["func"]
        elif frame.f_code is _contiguous.__code__:
            found = aten.contiguous.default
        frame = frame.f_back
    return found
