"""Winograd's minimal filtering along one axis, with whole coefficients only.

Inputs and weights are each turned into `size` numbers; their products, transformed back, are `outputs`
results times `divisor`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_POINTS = (0, 1, -1, 2, -2, 3, -3)
"""With these and infinity, one axis of bytes still transforms into int16. Two axes do without the last two."""
LARGEST_SIZE = len(_POINTS) + 1

Matrix = tuple[tuple[int, ...], ...]


class Form(NamedTuple):
    outputs: int
    taps: int
    size: int
    inputs: Matrix
    weights: Matrix
    results: Matrix
    divisor: int

    @property
    def at_one(self) -> int:
        """The product that is added alike to every result."""
        return min(1, self.size - 1)


def _with_roots(roots: Sequence[int], length: int) -> tuple[int, ...]:
    """The coefficients of the product of all `x - root`, lowest power first."""
    coefficients = [1] + [0] * (length - 1)
    for root in roots:
        coefficients = [
            lower - root * same for lower, same in zip([0, *coefficients], coefficients, strict=False)
        ]
    return tuple(coefficients)


@functools.cache
def form(outputs: int, taps: int) -> Form:
    size = outputs + taps - 1
    points = _POINTS[: size - 1]
    others = [[other for other in points if other != point] for point in points]
    norms = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    divisor = math.lcm(*norms)
    inputs = tuple(_with_roots(roots, size) for roots in (*others, points))
    weights = (*(tuple(point**tap for tap in range(taps)) for point in points), (0,) * (taps - 1) + (1,))
    shares = [(point, divisor // norm) for point, norm in zip(points, norms, strict=True)]
    finite = [[point**output * share for point, share in shares] for output in range(outputs)]
    results = tuple((*row, divisor * (output == outputs - 1)) for output, row in enumerate(finite))
    return Form(outputs, taps, size, inputs, weights, results, divisor)


def gain(matrix: Matrix) -> int:
    """How many times larger than its arguments a result can be."""
    return max(sum(map(abs, row)) for row in matrix)


def combination(row: Sequence[int], values: Sequence[Any]) -> Any:
    """The sum of `values` times `row`, with one multiplication for each size of coefficient."""
    total: Any = 0
    for size in sorted({abs(coefficient) for coefficient in row} - {0}, key=lambda size: size not in row):
        added, taken = ([v for c, v in zip(row, values, strict=True) if c == sign * size] for sign in (1, -1))
        term = sum((added or taken)[1:], (added or taken)[0])
        for value in taken if added else ():
            term = term - value
        term = term if size == 1 else term * size
        total = total + term if added else total - term
    return total


def evaluated(matrix: Matrix, values: Sequence[Any]) -> list[Any]:
    """`matrix @ values` for inputs or weights. The rows of opposite points share their two halves."""
    results: list[Any] = []
    while len(results) < len(matrix):
        row, following = matrix[len(results)], matrix[min(len(results) + 1, len(matrix) - 1)]
        same = [a * (a == b) for a, b in zip(row, following, strict=True)]
        opposite = [a * (a == -b) for a, b in zip(row, following, strict=True)]
        if any(same) and any(opposite) and list(map(abs, row)) == list(map(abs, following)):
            first, second = combination(same, values), combination(opposite, values)
            results += [first + second, first - second]
        else:
            results.append(combination(row, values))
    return results


def interpolated(matrix: Matrix, products: Sequence[Any]) -> list[Any]:
    """`matrix @ products` for results. The columns of opposite points share their sum and difference."""
    rows, values = [list(row) for row in matrix], list(products)
    for column in range(1, len(values) - 2, 2):
        if all(abs(row[column]) == abs(row[column + 1]) for row in rows):
            first, second = values[column : column + 2]
            scale = math.gcd(*(row[column] for row in rows))
            pair = first + second, first - second
            values[column : column + 2] = [v if scale == 1 else v * scale for v in pair]
            for row in rows:
                share, alike = row[column] // scale, row[column] == row[column + 1]
                row[column : column + 2] = (share, 0) if alike else (0, share)
    return [combination(row, values) for row in rows]
