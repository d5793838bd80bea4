"""Padding. Runtimes differ on negative amounts, and OpenVINO has no circular mode, so both are slices."""

from collections.abc import Sequence
from typing import Any

from fxquant.program.onnx.nodes import END, Op

Pairs = Sequence[tuple[Any, Any]]
"""The amounts before and after each trailing axis: numbers, or int64 values that hold one."""
_LONGEST = 2**30
"""Past the end of any axis, yet safe in OpenVINO, which computes sizes in 32 bits."""
_MODES = {"reflect": "reflect", "replicate": "edge"}


def padded(op: Op, x: Any, rank: int, pairs: Pairs, mode: str = "constant", fill: Any = None) -> Any:
    """As in torch, a negative amount crops: after a padding that mirrors or repeats, and before the others."""
    grown = [(_above_zero(op, before), _above_zero(op, after)) for before, after in pairs]
    x = x if mode in _MODES else _cropped(op, x, rank, pairs)
    if mode == "circular":
        for axis, (before, after) in enumerate(grown, rank - len(pairs)):
            x = _wrapped(op, x, axis, before, after)
        return x
    # All axes are listed, as ONNX Runtime's optimizer misreads Pad's `axes`.
    every = [(0, 0)] * (rank - len(pairs)) + grown
    amounts = [before for before, _ in every] + [after for _, after in every]
    if not all(map(_is_zero, amounts)):
        if all(isinstance(amount, int) for amount in amounts):
            pads = amounts
        else:
            pads = op("Concat", *map(_vector, amounts), axis=0)
        x = op("Pad", x, pads, fill) if mode == "constant" else op("Pad", x, pads, mode=_MODES[mode])
    return _cropped(op, x, rank, pairs) if mode in _MODES else x


def _cropped(op: Op, x: Any, rank: int, pairs: Pairs) -> Any:
    for axis, pair in enumerate(pairs, rank - len(pairs)):
        front, back = (_above_zero(op, -n if isinstance(n, int) else op("Neg", n)) for n in pair)
        if not (_is_zero(front) and _is_zero(back)):
            x = op("Slice", x, _vector(front), _from_end(op, back), [axis])
    return x


def _wrapped(op: Op, x: Any, axis: int, before: Any, after: Any) -> Any:
    tail = [] if _is_zero(before) else [op("Slice", x, _from_end(op, before), [END], [axis])]
    head = [] if _is_zero(after) else [op("Slice", x, [0], _vector(after), [axis])]
    return op("Concat", *tail, x, *head, axis=axis) if tail or head else x


def _from_end(op: Op, amount: Any) -> Any:
    if isinstance(amount, int):
        return [-amount or END]
    return op("Where", op("Greater", amount, [0]), op("Neg", amount), [_LONGEST])


def _above_zero(op: Op, amount: Any) -> Any:
    return max(amount, 0) if isinstance(amount, int) else op("Max", amount, [0])


def _is_zero(amount: Any) -> bool:
    return isinstance(amount, int) and amount == 0


def _vector(amount: Any) -> Any:
    return [amount] if isinstance(amount, int) else amount
