"""Interpolants and other indexing by a computed position, as scalar expressions."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pallas_sim.casadi.graph import ONE, ZERO, Node, apply, const, lookup, select, total

Table = np.ndarray | Sequence[Node]  # constant, or an input of the function

_COMPARED = 16  # intervals: a grid with so few is searched by comparing with every point


def entry(table: Table, index: Node) -> Node:
    """`index` must be a whole number within the table."""
    if isinstance(table, np.ndarray):
        return lookup(table, index) if (table != table[0]).any() else const(table[0])
    result = table[-1]
    for k, option in enumerate(table[:-1]):
        result = select(apply("eq", index, k), option, result)
    return result


def as_table(nodes: Sequence[Node]) -> Table:
    return np.array([node.value for node in nodes]) if all(node.op == "const" for node in nodes) else nodes


def interval(grid: Table, x: Node) -> Node:
    """The index of the last grid point at or below `x`, kept to the first and last intervals."""
    last = len(grid) - 2
    if last < _COMPARED or not isinstance(grid, np.ndarray):
        return total(x >= point for point in grid[1:-1])
    # Bisection, on a grid that is padded to a power of two with points that nothing reaches.
    levels = last.bit_length()
    padded = np.concatenate([grid[:-1], np.full(2**levels - 1 - last, np.nan)])
    index = select(x >= padded[2 ** (levels - 1)], 2 ** (levels - 1), 0)
    for level in reversed(range(levels - 1)):
        further = index + 2**level
        index = select(x >= lookup(padded, further), further, index)
    return index


def _contract(
    values: Table, count: int, sizes: Sequence[int], starts: Sequence[Node], weights: Sequence[Sequence[Node]]
) -> list[Node]:
    """Weighted sums over a window of a table, whose `count` components come first and then its axes."""
    strides = [count * math.prod(sizes[:axis]) for axis in range(len(sizes))]
    cell = total(start * (stride // count) for start, stride in zip(starts, strides))
    origin = cell * count
    # Only whole windows are ever asked for, which spares a variable table most of its comparisons.
    span = 1 + sum((size - len(row)) * stride for size, row, stride in zip(sizes, weights, strides))

    def partial_sum(axes: int, offset: int) -> Node:
        if axes:
            inner = (partial_sum(axes - 1, offset + k * strides[axes - 1]) for k in itertools.count())
            return total(weight * value for weight, value in zip(weights[axes - 1], inner))
        if isinstance(values, np.ndarray):
            return lookup(values, origin + offset)
        return entry(values[offset : offset + span : count], cell)

    return [partial_sum(len(sizes), component) for component in range(count)]


def linear(
    grids: Sequence[Table], values: Table, count: int, point: Sequence[Node], slopes: bool = False
) -> list[Node]:
    """Multilinear interpolation and extrapolation, or with `slopes` its derivative along each axis."""
    starts = [interval(grid, x) for grid, x in zip(grids, point)]
    widths, weights = [], []
    for grid, start, x in zip(grids, starts, point):
        left = entry(grid[:-1], start)
        steps = (
            np.diff(grid) if isinstance(grid, np.ndarray) else [b - a for a, b in itertools.pairwise(grid)]
        )
        widths.append(entry(steps, start))
        fraction = (x - left) / widths[-1]
        weights.append([1 - fraction, fraction])
    contract = functools.partial(_contract, values, count, [len(grid) for grid in grids], starts)
    if not slopes:
        return contract(weights)
    return [
        value
        for axis, width in enumerate(widths)
        for value in contract([*weights[:axis], [-1 / width, 1 / width], *weights[axis + 1 :]])
    ]


def bspline(
    knots: Sequence[np.ndarray],
    degrees: Sequence[int],
    coefficients: Table,
    count: int,
    point: Sequence[Node],
) -> list[Node]:
    """A tensor-product B-spline, which is zero outside its knots."""
    starts, weights = zip(*map(_basis, knots, degrees, point))
    sizes = [len(axis) - degree - 1 for axis, degree in zip(knots, degrees)]
    return _contract(coefficients, count, sizes, starts, weights)


def _basis(knots: np.ndarray, degree: int, x: Node) -> tuple[Node, list[Node]]:
    """The first basis function that is not zero at `x`, and the values of all such, by Cox and de Boor."""
    intervals = len(knots) - 2 * degree - 1
    start = interval(knots[degree : len(knots) - degree], x)

    def knot(k: int) -> np.ndarray:
        return knots[k : k + intervals]

    distances = {k: x - entry(knot(k), start) for k in range(1, degree + 1)}
    values = [(x >= knots[0]) & (x <= knots[-1])]
    for order in range(1, degree + 1):
        rising = []
        for k in range(degree - order + 1, degree + 1):
            width = knot(k + order) - knot(k)
            inverse = np.divide(1, width, out=np.zeros_like(width), where=width != 0)
            rising.append(distances[k] * entry(inverse, start))
        up = [ZERO, *(value * share for value, share in zip(values, rising))]
        down = [*(value * (ONE - share) for value, share in zip(values, rising)), ZERO]
        values = [total(pair) for pair in zip(up, down)]
    return start, values


def truncated(x: Node) -> Node:
    """As C converts an index to an integer."""
    return select(x < 0, apply("ceil", x), apply("floor", x))


def gather(values: Sequence[Node], indices: Sequence[Node]) -> list[Node]:
    """An index out of range gives NaN."""
    table = as_table(values)
    return [select((i >= 0) & (i < len(values)), entry(table, i), math.nan) for i in indices]


def scatter(
    values: Sequence[Node], indices: Sequence[Node], updates: Sequence[Node], add: bool
) -> list[Node]:
    """An index out of range changes nothing."""
    result = list(values)
    for index, update in zip(indices, updates):
        result = [
            select(apply("eq", index, k), x + update if add else update, x) for k, x in enumerate(result)
        ]
    return result
