"""The MX operations that CasADi cannot expand to scalars itself.

Each rule takes the MX node and the nonzeros of its arguments, and returns the nonzeros of its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_sim.casadi import elimination, tables
from pallas_sim.casadi.graph import ONE, ZERO, Node, apply, const, select, total
from pallas_sim.casadi.library import casadi
from pallas_sim.casadi.stream import Fields

Nonzeros = Sequence[Node]


def isolated(node: Any) -> Any:
    """A function of the node's arguments that holds this node alone."""
    ca = casadi()
    symbols = [ca.MX.sym("x", node.dep(k).sparsity()) for k in range(node.n_dep())]
    results = node.eval_mx(symbols)
    wanted = [node.get_output(k) for k in range(len(results))] if node.has_output() else [node]
    return ca.Function("node", symbols, [ca.project(y, like.sparsity()) for y, like in zip(results, wanted)])


def cost(op: str, node: Any) -> int:
    """An estimate for the operations whose expansion is far larger than their arguments, or else 0."""
    if op == "mtimes":
        return int(2 * node.dep(1).nnz() * node.dep(2).nnz() // max(1, node.dep(2).size1()))
    if op in ("solve", "inverse", "determinant"):
        matrix = node.dep(node.n_dep() - 1)
        return elimination.cost(matrix.size1(), zip(*matrix.sparsity().get_triplet()), node.size2())
    return 0


def _rows(matrix: Any, nonzeros: Nonzeros) -> list[list[Node]]:
    rows = [[ZERO] * matrix.size2() for _ in range(matrix.size1())]
    for i, j, value in zip(*matrix.sparsity().get_triplet(), nonzeros):
        rows[i][j] = value
    return rows


def _nonzeros(matrix: Any, rows: elimination.Rows) -> list[Node]:
    return [rows[i][j] for i, j in zip(*matrix.sparsity().get_triplet())]


def _solve(node: Any, right: Nonzeros, left: Nonzeros) -> list[Node]:
    rows: elimination.Rows = _rows(node.dep(1), left)
    rows = list(zip(*rows)) if node.info()["tr"] else rows
    return _nonzeros(node, elimination.solve(rows, _rows(node.dep(0), right)))


def _inverse(node: Any, matrix: Nonzeros) -> list[Node]:
    size = node.size1()
    identity = [[ONE if i == j else ZERO for j in range(size)] for i in range(size)]
    return _nonzeros(node, elimination.solve(_rows(node.dep(0), matrix), identity))


def _logsumexp(node: Any, values: Nonzeros) -> list[Node]:
    largest = apply("stop", functools.reduce(functools.partial(apply, "fmax"), values))
    shift = select(apply("fabs", largest) < np.inf, largest, 0)
    return [apply("log", total(apply("exp", x - shift) for x in values)) + shift]


def _find(node: Any, values: Nonzeros) -> list[Node]:
    """The row of the first entry that is not zero, or the number of rows."""
    result = const(node.dep(0).size1())
    for row, value in reversed(list(zip(node.dep(0).row(), values))):
        result = select(value, row, result)
    return [result]


def _bspline(node: Any, point: Nonzeros, variable: Nonzeros = ()) -> list[Node]:
    fields = Fields(isolated(node))
    knots = np.split(
        fields.vector("BSplineCommon::knots", float), fields.vector("BSplineCommon::offset", int)[1:-1]
    )
    degrees = fields.vector("BSplineCommon::degree", int).tolist()
    # A spline's derivative is saved in the middle of it, ahead of its own coefficients.
    table = tables.as_table(variable) if variable else fields.vector("BSpline::coeffs", float, last=True)
    return tables.bspline(knots, degrees, table, node.numel(), point)


def _positions(node: Any, base: str, variable: Sequence[Nonzeros]) -> list[Node]:
    """An index is a sum of an inner and an outer part, of which either may be a fixed slice."""
    parts = [[tables.truncated(x) for x in part] for part in variable]
    fields = Fields(isolated(node))
    form = fields.letter(f"{base}Param::type")
    if form in "bc":
        fixed = range(*(fields.integer(f"Slice::{name}") for name in ("start", "stop", "step")))
        parts.insert(form == "b", [const(k) for k in fixed])
    return parts[0] if form == "a" else [inner + outer for outer in parts[1] for inner in parts[0]]


def _update(add: bool, node: Any, values: Nonzeros, updates: Nonzeros, *indices: Nonzeros) -> list[Node]:
    return tables.scatter(values, _positions(node, "SetNonzeros", indices), updates, add)


RULES: dict[str, Callable[..., list[Node]]] = {
    "solve": _solve,
    "inverse": _inverse,
    "determinant": lambda node, matrix: [elimination.determinant(_rows(node.dep(0), matrix))],
    "logsumexp": _logsumexp,
    "find": _find,
    "low": lambda node, grid, points: [tables.interval(tables.as_table(grid), x) for x in points],
    "bspline": _bspline,
    "getnonzeros_param": lambda node, x, *indices: tables.gather(x, _positions(node, "GetNonzeros", indices)),
    "setnonzeros_param": functools.partial(_update, False),
    "addnonzeros_param": functools.partial(_update, True),
}
