"""Finds the constrained acceleration, by Newton's method or by conjugate gradients.

Both minimise MuJoCo's convex cost, (a - a0)^T M (a - a0) / 2 plus a piecewise quadratic term for each row,
where a0 is the unconstrained acceleration. Vectors are padded with zeros to whole tiles.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax

from pallas_sim.rigid import cholesky, inertia
from pallas_sim.rigid.loops import Array, Index, get, loop, put, when
from pallas_sim.rigid.rows import Rows
from pallas_sim.rigid.spatial import TINY, dot
from pallas_sim.rigid.system import System

T = TypeVar("T")
PerRow = tuple[Array, ...]  # for each kind of row, an array of the shape of its aref
MAX_LINE_STEPS = 40


class Problem(NamedTuple):
    system: System
    mass: Array
    factor: inertia.Factor
    qacc_smooth: Array
    qfrc_smooth: Array
    kinds: tuple[Rows, ...]


class Solution(NamedTuple):
    qacc: Array
    qfrc_constraint: Array
    qfrc_total: Array  # the smooth and the constraint forces together
    residuals: PerRow
    iterations: Array


class _Point(NamedTuple):
    qacc: Array
    excess: Array  # M (qacc - qacc_smooth), which the constraint force equals at the solution
    qfrc: Array
    residuals: PerRow

    @property
    def gradient(self) -> Array:
        return self.excess - self.qfrc


class _Direction(NamedTuple):
    qacc: Array
    excess: Array
    residuals: PerRow


class _Progress(NamedTuple):
    point: _Point
    memory: Any  # what the method keeps between iterations
    iterations: Array
    going: Array


def row_force(rows: Rows, slot: Index, residual: Array) -> tuple[Array, Array]:
    """The forces of one slot's rows, and which rows are active: on the quadratic part of their cost."""
    return rows.limit(slot, -get(rows.stiffness, slot) * residual)


def _per_row(problem: Problem, value: Callable[[Rows, Index], Array]) -> PerRow:
    def of_kind(rows: Rows) -> Array:
        empty = lax.empty(rows.aref.shape, rows.aref.dtype)
        return loop(0, rows.used, lambda slot, values: put(values, value(rows, slot), slot), empty)

    return tuple(map(of_kind, problem.kinds))


def _fold(problem: Problem, visit: Callable[[int, Rows, Index, T], T], carry: T) -> T:
    """Runs `carry = visit(kind, rows, slot, carry)` for every slot in use."""
    for kind, rows in enumerate(problem.kinds):
        carry = loop(0, rows.used, functools.partial(visit, kind, rows), carry)
    return carry


def _replaced(values: PerRow, kind: int, value: Array) -> PerRow:
    return (*values[:kind], value, *values[kind + 1 :])


def _residuals(problem: Problem, qacc: Array) -> PerRow:
    return _per_row(problem, lambda rows, slot: rows.times(slot, qacc) - get(rows.aref, slot))


def _padded(problem: Problem, x: Array) -> Array:
    return jnp.concatenate([x, jnp.zeros(problem.system.topology.padded_nv - len(x), x.dtype)])


def _direction(problem: Problem, qacc: Array) -> _Direction:
    residuals = _per_row(problem, lambda rows, slot: rows.times(slot, qacc))
    return _Direction(qacc, inertia.multiply(problem.system.topology, problem.mass, qacc), residuals)


def _move(problem: Problem, point: _Point, direction: _Direction, length: Array) -> _Point:
    def visit(kind: int, rows: Rows, slot: Index, carry: tuple[PerRow, Array]) -> tuple[PerRow, Array]:
        residuals, qfrc = carry
        residual = get(residuals[kind], slot) + length * get(direction.residuals[kind], slot)
        qfrc = rows.add_force(slot, row_force(rows, slot, residual)[0], qfrc)
        return _replaced(residuals, kind, put(residuals[kind], residual, slot)), qfrc

    residuals, qfrc = _fold(problem, visit, (point.residuals, jnp.zeros_like(point.qfrc)))
    return _Point(
        point.qacc + length * direction.qacc, point.excess + length * direction.excess, qfrc, residuals
    )


def _start(problem: Problem, warmstart: Array) -> _Point:
    """The cheaper of the unconstrained acceleration and the last step's."""
    smooth, zeros = problem.qacc_smooth, jnp.zeros_like(warmstart)
    residuals = _residuals(problem, smooth)
    usable = (jnp.abs(warmstart) < 1e10) & problem.system.topology.enabled("warmstart")
    direction = _direction(problem, jnp.where(usable, warmstart - smooth, 0))

    def visit(kind: int, rows: Rows, slot: Index, rise: Array) -> Array:
        def cost(residual: Array) -> Array:
            force = row_force(rows, slot, residual)[0]
            return -dot(force, residual + force / (2 * jnp.maximum(get(rows.stiffness, slot), TINY)))

        cold = get(residuals[kind], slot)
        return rise + cost(cold + get(direction.residuals[kind], slot)) - cost(cold)

    rise = _fold(problem, visit, dot(direction.qacc, direction.excess) / 2)
    return _move(problem, _Point(smooth, zeros, zeros, residuals), direction, (rise < 0).astype(smooth.dtype))


def _line_search(problem: Problem, point: _Point, direction: _Direction, guess: float) -> Array:
    """The exact minimum along a direction, as a multiple of it.

    The cost's slope is piecewise linear. Each step goes to the root of the current piece, or bisects if that
    leaves the bracket. A piece that holds its own root gives that root again, so rounding cannot stall it.
    """
    dtype = point.qacc.dtype
    close = jnp.finfo(dtype).eps ** 0.6
    smooth_part = dot(direction.qacc, point.excess), dot(direction.qacc, direction.excess)

    def root_of_piece(length: Array) -> Array:
        def visit(kind: int, rows: Rows, slot: Index, line: tuple[Array, Array]) -> tuple[Array, Array]:
            residual, rate = get(point.residuals[kind], slot), get(direction.residuals[kind], slot)
            force, active = row_force(rows, slot, residual + length * rate)
            stiffness = get(rows.stiffness, slot)
            slope = line[0] + dot(jnp.where(active, stiffness * residual, -force), rate)
            return slope, line[1] + stiffness * dot(jnp.where(active, rate, 0), rate)

        slope, curvature = _fold(problem, visit, smooth_part)
        return jnp.maximum(-slope / jnp.maximum(curvature, jnp.finfo(dtype).tiny), 0)

    def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        length, low, high, steps, _ = carry
        root = root_of_piece(length)
        low, high = jnp.where(root > length, length, low), jnp.where(root > length, high, length)
        going = (jnp.abs(root - length) > close * length) & (high - low > close * length)
        following = jnp.where(
            going & ((root < low) | (root >= high)), (low + high) / 2, jnp.clip(root, low, high)
        )
        return following, low, high, steps + 1, going & (steps < MAX_LINE_STEPS)

    bracket = jnp.asarray(0, dtype), jnp.asarray(jnp.finfo(dtype).max, dtype)
    start: tuple[Array, ...] = (jnp.asarray(guess, dtype), *bracket, jnp.int32(0), jnp.bool(True))
    return lax.while_loop(lambda carry: carry[-1], refine, start)[0]


def _weight_change(rows: Rows, slot: Index, residuals: Array, weights: Array) -> tuple[Array, Array]:
    """The weights that a slot's rows should have in the Hessian, and how far they are from `weights`."""
    wanted = jnp.where(row_force(rows, slot, get(residuals, slot))[1], get(rows.stiffness, slot), 0)
    return wanted, wanted - get(weights, slot)


def _newton_memory(problem: Problem) -> tuple[Array, PerRow]:
    weights = _per_row(problem, lambda rows, _: jnp.zeros(rows.aref.shape[1:]))
    return cholesky.from_sparse(problem.system.topology, problem.mass), weights


def _corrected(problem: Problem, residuals: PerRow, memory: tuple[Array, PerRow]) -> tuple[Array, PerRow]:
    """The Hessian is kept between iterations, and corrected only for the rows that switched."""

    def visit(kind: int, rows: Rows, slot: Index, memory: tuple[Array, PerRow]) -> tuple[Array, PerRow]:
        hessian, weights = memory
        wanted, change = _weight_change(rows, slot, residuals[kind], weights[kind])
        hessian = when(jnp.any(change != 0), lambda h: rows.add_curvature(slot, change, h), hessian)
        return hessian, _replaced(weights, kind, put(weights[kind], wanted, slot))

    return _fold(problem, visit, memory)


def _newton_step(problem: Problem, point: _Point, memory: Any) -> tuple[_Direction, Array, Any]:
    memory = _corrected(problem, point.residuals, memory)
    direction = _direction(problem, cholesky.solve(cholesky.factorize(memory[0]), -point.gradient))
    return direction, _line_search(problem, point, direction, 1.0), memory


def _newton_is_exact(problem: Problem, point: _Point, length: Array, memory: Any) -> Array:
    """A full step that switched no row has reached the minimum of the quadratic that it aimed at."""

    def visit(kind: int, rows: Rows, slot: Index, same: Array) -> Array:
        return same & jnp.all(_weight_change(rows, slot, point.residuals[kind], memory[1][kind])[1] == 0)

    return _fold(problem, visit, jnp.abs(length - 1) < jnp.finfo(length.dtype).eps ** 0.4)


def _cg_memory(problem: Problem) -> tuple[Array, Array, Array]:
    zeros = jnp.zeros_like(problem.qacc_smooth)
    return zeros, zeros, jnp.ones((), zeros.dtype)


def _cg_step(problem: Problem, point: _Point, memory: Any) -> tuple[_Direction, Array, Any]:
    """Polak-Ribiere, preconditioned with the mass matrix's factor."""
    last_search, last_descent, last_norm = memory
    descent = inertia.back_solve(problem.system.topology, problem.factor, -point.gradient)
    norm = -dot(point.gradient, descent)
    beta = (norm + dot(point.gradient, last_descent)) / jnp.maximum(last_norm, jnp.finfo(norm.dtype).tiny)
    direction = _direction(problem, descent + jnp.maximum(beta, 0) * last_search)
    return direction, _line_search(problem, point, direction, 0.0), (direction.qacc, descent, norm)


def solve(problem: Problem, warmstart: Array) -> Solution:
    """Each environment stops by itself. Every test is false for NaN, so one that blew up stops at once."""
    opt, tree = problem.system.opt, problem.system.topology
    newton, pad = opt.solver == "newton", functools.partial(_padded, problem)
    problem = problem._replace(qacc_smooth=pad(problem.qacc_smooth))
    tolerance = opt.tolerance * inertia.trace(tree, problem.mass)
    # Gains below the rounding of the acceleration itself are noise, whatever the tolerance asks for.
    noise = (4 * jnp.finfo(warmstart.dtype).eps) ** 2 * dot(problem.qacc_smooth, pad(problem.qfrc_smooth))

    def is_steep(point: _Point) -> Array:
        return dot(point.gradient, point.gradient) > tolerance**2

    def iterate(progress: _Progress) -> _Progress:
        direction, length, memory = (_newton_step if newton else _cg_step)(problem, *progress[:2])
        gain = -length * dot(direction.qacc, progress.point.gradient) / 2
        point = _move(problem, progress.point, direction, length)
        going = (gain > jnp.maximum(tolerance, noise)) & is_steep(point)
        if newton:
            going &= ~_newton_is_exact(problem, point, length, memory)
        return _Progress(point, memory, progress.iterations + 1, going)

    point = _start(problem, pad(warmstart))
    start = _Progress(
        point, (_newton_memory if newton else _cg_memory)(problem), jnp.int32(0), is_steep(point)
    )
    point, _, iterations, going = lax.while_loop(
        lambda p: p.going & (p.iterations < opt.iterations), iterate, start
    )
    # At the solution M qacc is the same force as J^T f, without the rounding that stiff rows amplify.
    total = problem.qfrc_smooth + jnp.where(going, point.qfrc, point.excess)[: tree.nv]
    return Solution(point.qacc[: tree.nv], point.qfrc[: tree.nv], total, point.residuals, iterations)


def curvature_at(problem: Problem, qacc: Array) -> tuple[PerRow, Callable[[Array], Array]]:
    """The rows' residuals at a solution, and a function that applies the inverse of the Hessian there."""
    residuals = _residuals(problem, _padded(problem, qacc))
    factor = cholesky.factorize(_corrected(problem, residuals, _newton_memory(problem))[0])
    return residuals, lambda b: cholesky.solve(factor, _padded(problem, b))[: len(b)]
