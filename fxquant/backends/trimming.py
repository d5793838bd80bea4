"""Leaves out rows that nothing reads.

A transformer's head takes one token, so the steps after the last attention need compute only that one.
They treat every row alone, and the result is the same.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fxquant.program import dataflow
from fxquant.program.program import Program, Step
from fxquant.steps import Select, Slice


class Row(NamedTuple):
    """The first or last index of an axis, counted from the end. Taking it commutes with broadcasting."""

    axis: int
    place: int


def may_trim(program: Program) -> bool:
    return any(isinstance(step, Select) and step.index in (0, -1) for step in program.steps)


def trimmed(program: Program, ranks: Mapping[str, int]) -> Program:
    """An equal program for values of the given ranks."""
    rows = _needed_rows(program, ranks)
    formats = dict(program.formats)
    result: list[Step] = []
    for step in program.steps:
        row, inputs = rows.get(step.output), list(step.inputs)
        for position, whole in enumerate(step.inputs):
            if row is not None and whole not in rows and ranks[whole] >= -row.axis:
                name = inputs[position] = f"{step.output}:row{position}"
                span: Any = {"axis": row.axis, "start": row.place, "stop": row.place + 1 or None}
                result.append(Slice(name=step.name, inputs=(whole,), output=name, **span))
                if whole in formats:
                    formats[name] = formats[whole]
        result.append(replace(step, inputs=tuple(inputs)))
    names = [*program.inputs, *(name for step in result for name in step.output_names)]
    names_are_free = len(set(names)) == len(names)
    return replace(program, steps=tuple(result), formats=formats) if names_are_free else program


def _needed_rows(program: Program, ranks: Mapping[str, int]) -> dict[str, Row]:
    """The values of which only one row is read, and that can be computed for that row alone."""
    asked: dict[str, set[Row | None]] = {name: {None} for name in program.outputs}
    rows = {}
    for step in reversed(program.steps):
        wanted = asked.get(step.output, {None})
        row = wanted.pop() if len(wanted) == 1 else None
        if row is not None and _works_on(row, step, program, ranks):
            rows[step.output] = row
        elif isinstance(step, Select) and step.index in (0, -1):
            row = Row(step.axis % ranks[step.inputs[0]] - ranks[step.inputs[0]], step.index)
        else:
            row = None
        for position, name in enumerate(dataflow.reads(step)):
            has_row = row is not None and position < len(step.inputs) and ranks[name] >= -row.axis
            asked.setdefault(name, set()).add(row if has_row else None)
    return rows


def _works_on(row: Row, step: Step, program: Program, ranks: Mapping[str, int]) -> bool:
    quants = (program.formats.get(name) for name in (*step.inputs, step.output))
    if row.axis == -1 or any(quant and quant.gain and quant.axis == row.axis for quant in quants):
        return False
    # A step over several axes may go by the lengths of the others too, as nearest resizing does.
    is_simple = len(step.mixing.axes or ()) <= 1 and len(step.output_names) == 1
    return is_simple and step.mixing.leaves_alone(row.axis, ranks[step.output])
