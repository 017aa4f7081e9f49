"""Linear solves and determinants as scalar expressions, by Gaussian elimination with partial pivoting.

Rows are swapped by selection, so every item gets its own pivots. Entries known to be zero cost nothing.
"""

import functools
from collections.abc import Iterable, Sequence

from pallas_sim.casadi.graph import ONE, ZERO, Node, apply, select, total

Rows = Sequence[Sequence[Node]]


def solve(matrix: Rows, right: Rows) -> list[list[Node]]:
    rows, _ = _triangular([[*a, *b] for a, b in zip(matrix, right)])
    size = len(rows)
    solution: list[list[Node]] = [[] for _ in rows]
    for i in reversed(range(size)):
        for column, value in enumerate(rows[i][size:]):
            known = total(_product(rows[i][k], solution[k][column]) for k in range(i + 1, size))
            rest = _difference(value, known)
            solution[i].append(ZERO if rest is ZERO else rest / rows[i][i])
    return solution


def determinant(matrix: Rows) -> Node:
    rows, swaps = _triangular([list(row) for row in matrix])
    product = functools.reduce(Node.__mul__, (row[i] for i, row in enumerate(rows)), ONE)
    return functools.reduce(lambda value, swap: select(swap, -value, value), swaps, product)


def cost(size: int, pattern: Iterable[tuple[int, int]], right_sides: int) -> int:
    """About how many operations a solve takes, given the rows and columns of the matrix's nonzeros."""
    offsets = [i - j for i, j in pattern] + [0]
    below, width = max(offsets), min(size, max(offsets) - min(offsets) + 1)
    return size * (below * (4 * width // 3 + 2 * right_sides) + width * right_sides)


def _triangular(rows: list[list[Node]]) -> tuple[list[list[Node]], list[Node]]:
    """The rows after elimination, and the condition of each swap."""
    swaps = []
    for k in range(len(rows)):
        below = [i for i in range(k + 1, len(rows)) if rows[i][k] is not ZERO]
        for i in below:
            swap = apply("fabs", rows[i][k]) > apply("fabs", rows[k][k])
            pairs = list(zip(rows[k][k:], rows[i][k:]))
            rows[k][k:] = [select(swap, b, a) for a, b in pairs]
            rows[i][k:] = [select(swap, a, b) for a, b in pairs]
            swaps.append(swap)
        # The pivot is zero only above a column of zeros. A singular matrix still has a determinant.
        inverse = select(rows[k][k], 1 / rows[k][k], 0)
        for i in below:
            factor = rows[i][k] * inverse
            rows[i][k:] = [ZERO] + [
                _difference(a, _product(factor, b)) for a, b in zip(rows[i][k + 1 :], rows[k][k + 1 :])
            ]
    return rows, swaps


def _product(a: Node, b: Node) -> Node:
    return ZERO if a is ZERO or b is ZERO else a * b


def _difference(a: Node, b: Node) -> Node:
    return a if b is ZERO else -b if a is ZERO else a - b
