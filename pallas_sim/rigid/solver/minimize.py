"""Finds the constrained acceleration, by Newton's method or by conjugate gradients.

Both minimise MuJoCo's convex cost, (a - a0)^T M (a - a0) / 2 plus a term for each constraint, where a0 is the
unconstrained acceleration. Vectors are padded with zeros to whole tiles.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Index, get, loop, put, when
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.constraints.rows import PerRow, Rows
from pallas_sim.rigid.model.system import System

T = TypeVar("T")
MAX_LINE_STEPS = 40


class Problem(NamedTuple):
    system: System
    space: Any  # from `spaces`
    qacc_smooth: Array
    qfrc_smooth: Array
    kinds: dict[str, Rows]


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

    def downhill(self, problem: Problem) -> Array:
        """Minus the cost's gradient."""
        return problem.space.map(operator.sub, self.qfrc, self.excess)


class _Direction(NamedTuple):
    qacc: Array
    excess: Array
    residuals: PerRow


class _Progress(NamedTuple):
    point: _Point
    memory: Any  # what the method keeps between iterations
    iterations: Array
    going: Array


def _per_row(problem: Problem, value: Callable[[Rows, Index], Array]) -> PerRow:
    def of_kind(rows: Rows) -> Array:
        empty = lax.empty(rows.aref.shape, rows.aref.dtype)
        return loop(0, rows.used, lambda slot, values: put(values, value(rows, slot), slot), empty)

    return {kind: of_kind(rows) for kind, rows in problem.kinds.items()}


def _fold(problem: Problem, visit: Callable[[str, Rows, Index, T], T], carry: T) -> T:
    """Runs `carry = visit(kind, rows, slot, carry)` for every slot in use."""
    for kind, rows in problem.kinds.items():
        carry = loop(0, rows.used, functools.partial(visit, kind, rows), carry)
    return carry


def residuals_at(problem: Problem, qacc: Array) -> PerRow:
    return _per_row(problem, lambda rows, slot: rows.times(slot, qacc) - get(rows.aref, slot))


def _padded(problem: Problem, x: Array) -> Array:
    return jnp.concatenate([x, jnp.zeros(problem.system.topology.padded_nv - len(x), x.dtype)])


def _direction(problem: Problem, qacc: Array) -> _Direction:
    residuals = _per_row(problem, lambda rows, slot: rows.times(slot, qacc))
    return _Direction(qacc, problem.space.mass_times(qacc), residuals)


def _move(problem: Problem, point: _Point, direction: _Direction, length: Array) -> _Point:
    def visit(kind: str, rows: Rows, slot: Index, carry: tuple[PerRow, Array]) -> tuple[PerRow, Array]:
        residuals, qfrc = carry
        residual = get(residuals[kind], slot) + length * get(direction.residuals[kind], slot)
        qfrc = rows.add_force(slot, rows.law(slot).force(residual), qfrc)
        return residuals | {kind: put(residuals[kind], residual, slot)}, qfrc

    def moved(x: Array, rate: Array) -> Array:
        return problem.space.map(lambda x, rate: x + length * rate, x, rate, into=x)

    zeros = problem.space.map(jnp.zeros_like, point.qfrc, into=point.qfrc)
    residuals, qfrc = _fold(problem, visit, (point.residuals, zeros))
    return _Point(moved(point.qacc, direction.qacc), moved(point.excess, direction.excess), qfrc, residuals)


def _start(problem: Problem, warmstart: Array) -> _Point:
    """The cheaper of the unconstrained acceleration and the last step's."""
    smooth, space = problem.qacc_smooth, problem.space
    residuals = residuals_at(problem, smooth)

    def towards(warm: Array, smooth: Array) -> Array:
        return jnp.where(
            (jnp.abs(warm) < 1e10) & problem.system.topology.enabled("warmstart"), warm - smooth, 0
        )

    direction = _direction(problem, space.map(towards, warmstart, smooth))

    def visit(kind: str, rows: Rows, slot: Index, rise: Array) -> Array:
        law, cold = rows.law(slot), get(residuals[kind], slot)
        return rise + (law.cost(cold + get(direction.residuals[kind], slot)) - law.cost(cold))

    rise = _fold(problem, visit, space.dot(direction.qacc, direction.excess) / 2)
    point = _Point(smooth, space.map(jnp.zeros_like, smooth), space.map(jnp.zeros_like, smooth), residuals)
    return _move(problem, point, direction, (rise < 0).astype(smooth.dtype))


def _line_search(problem: Problem, point: _Point, direction: _Direction, guess: float) -> Array:
    """The exact minimum along a direction, as a multiple of it.

    The cost's slope is piecewise linear, or nearly so with elliptic cones. Each step goes to the root of the
    current piece, or bisects if that leaves the bracket. A piece that holds its own root gives that root
    again, so rounding cannot stall it.
    """
    dtype, dot = point.qacc.dtype, problem.space.dot
    close = jnp.finfo(dtype).eps ** 0.6
    smooth_part = dot(direction.qacc, point.excess), dot(direction.qacc, direction.excess)

    def root_of_piece(length: Array) -> Array:
        def visit(kind: str, rows: Rows, slot: Index, line: tuple[Array, Array]) -> tuple[Array, Array]:
            residual, rate = get(point.residuals[kind], slot), get(direction.residuals[kind], slot)
            slope, curvature = rows.law(slot).along(residual, rate, length)
            return line[0] + slope, line[1] + curvature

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
    wanted = rows.law(slot).weights(get(residuals, slot))
    return wanted, wanted - get(weights, slot)


def _newton_memory(problem: Problem) -> tuple[Array, PerRow]:
    def none(rows: Rows) -> Array:
        count = rows.laws.weight_count(rows.aref.shape[1])
        empty = lax.empty((len(rows.aref), count), rows.aref.dtype)
        return loop(0, rows.used, lambda slot, weights: put(weights, jnp.zeros(count), slot), empty)

    weights = {kind: none(rows) for kind, rows in problem.kinds.items()}
    return problem.space.dense_mass(), weights


def _corrected(problem: Problem, residuals: PerRow, memory: tuple[Array, PerRow]) -> tuple[Array, PerRow]:
    """The Hessian is kept between iterations, and corrected only for the rows that switched."""

    def visit(kind: str, rows: Rows, slot: Index, memory: tuple[Array, PerRow]) -> tuple[Array, PerRow]:
        hessian, weights = memory
        wanted, change = _weight_change(rows, slot, residuals[kind], weights[kind])
        hessian = when(jnp.any(change != 0), lambda h: rows.add_curvature(slot, change, h), hessian)
        return hessian, weights | {kind: put(weights[kind], wanted, slot)}

    return _fold(problem, visit, memory)


def _newton_step(problem: Problem, point: _Point, memory: Any) -> tuple[_Direction, Array, Any]:
    memory, tiles = _corrected(problem, point.residuals, memory), problem.space.tiles
    step = cholesky.solve_once(memory[0], point.downhill(problem), tiles)
    direction = _direction(problem, step)
    return direction, _line_search(problem, point, direction, 1.0), memory


def _newton_is_exact(
    problem: Problem, point: _Point, direction: _Direction, length: Array, memory: Any
) -> Array:
    """A full step that switched no row has reached the minimum of the quadratic that it aimed at."""

    def visit(kind: str, rows: Rows, slot: Index, same: Array) -> Array:
        weights, change = _weight_change(rows, slot, point.residuals[kind], memory[1][kind])
        kept = change == 0
        if kind in (
            "friction",
            "lines",
        ):  # friction that slips the other way has switched, at the same weight
            law, after = rows.law(slot), get(point.residuals[kind], slot)
            before = after - length * get(direction.residuals[kind], slot)
            kept &= (weights != 0) | (law.force(before) * law.force(after) >= 0)
        return same & jnp.all(kept)

    return _fold(problem, visit, jnp.abs(length - 1) < jnp.finfo(length.dtype).eps ** 0.4)


def _cg_memory(problem: Problem) -> tuple[Array, Array, Array]:
    search, descent = (problem.space.map(jnp.zeros_like, problem.qfrc_smooth) for _ in range(2))
    return search, descent, jnp.ones((), search.dtype)


def _cg_step(problem: Problem, point: _Point, memory: Any) -> tuple[_Direction, Array, Any]:
    """Polak-Ribiere, preconditioned with the mass matrix's factor."""
    (last_search, last_descent, last_norm), space = memory, problem.space
    descent, downhill = space.mass_solve(point.downhill(problem)), point.downhill(problem)
    norm = space.dot(downhill, descent)
    beta = (norm - space.dot(downhill, last_descent)) / jnp.maximum(last_norm, jnp.finfo(norm.dtype).tiny)
    search = space.map(lambda x, y: x + jnp.maximum(beta, 0) * y, descent, last_search, into=last_search)
    direction = _direction(problem, search)
    memory = search, space.map(lambda x: x, descent, into=last_descent), norm
    return direction, _line_search(problem, point, direction, 0.0), memory


def minimize(problem: Problem, warmstart: Array) -> Solution:
    """Each environment stops by itself. Every test is false for NaN, so one that blew up stops at once."""
    opt, space = problem.system.opt, problem.space
    newton, tolerance = opt.solver == "newton", opt.tolerance * space.mass_trace()
    # Gains below the rounding of the acceleration itself are noise, whatever the tolerance asks for.
    noise = (4 * jnp.finfo(warmstart.dtype).eps) ** 2 * space.dot(problem.qacc_smooth, problem.qfrc_smooth)

    def is_steep(point: _Point) -> Array:
        downhill = point.downhill(problem)
        return space.dot(downhill, downhill) > tolerance**2

    def iterate(progress: _Progress) -> _Progress:
        direction, length, memory = (_newton_step if newton else _cg_step)(problem, *progress[:2])
        gain = length * space.dot(direction.qacc, progress.point.downhill(problem)) / 2
        point = _move(problem, progress.point, direction, length)
        going = (gain > jnp.maximum(tolerance, noise)) & is_steep(point)
        if newton:
            going &= ~_newton_is_exact(problem, point, direction, length, memory)
        return _Progress(point, memory, progress.iterations + 1, going)

    point = _start(problem, warmstart)
    start = _Progress(
        point, (_newton_memory if newton else _cg_memory)(problem), jnp.int32(0), is_steep(point)
    )
    point, _, iterations, going = lax.while_loop(
        lambda p: p.going & (p.iterations < opt.iterations), iterate, start
    )
    # At the solution M qacc is the same force as J^T f, without the rounding that stiff rows amplify.
    total = space.map(
        lambda f, a, b: f + jnp.where(going, a, b), problem.qfrc_smooth, point.qfrc, point.excess
    )
    return Solution(point.qacc, point.qfrc, total, point.residuals, iterations)


def solve(problem: Problem, warmstart: Array) -> Solution:
    """`minimize` over all DoFs, for vectors without padding."""
    pad = functools.partial(_padded, problem)
    problem = problem._replace(qacc_smooth=pad(problem.qacc_smooth), qfrc_smooth=pad(problem.qfrc_smooth))
    qacc, qfrc, total, residuals, iterations = minimize(problem, pad(warmstart))
    nv = len(warmstart)
    return Solution(qacc[:nv], qfrc[:nv], total[:nv], residuals, iterations)


def inverse_hessian(problem: Problem, residuals: PerRow) -> Callable[[Array], Array]:
    tiles = problem.space.tiles
    factor = cholesky.factorize(_corrected(problem, residuals, _newton_memory(problem))[0], tiles)
    return lambda b: cholesky.solve(factor, b, tiles)


def curvature_at(problem: Problem, qacc: Array) -> tuple[PerRow, Callable[[Array], Array]]:
    """The rows' residuals at a solution, and a function that applies the inverse of the Hessian there."""
    residuals = residuals_at(problem, _padded(problem, qacc))
    inverse = inverse_hessian(problem, residuals)
    return residuals, lambda b: inverse(_padded(problem, b))[: len(b)]
