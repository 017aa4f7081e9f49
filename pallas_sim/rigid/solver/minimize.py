"""Finds the constrained acceleration, by Newton's method or by conjugate gradients.

Both minimise MuJoCo's convex cost, (a - a0)^T M (a - a0) / 2 plus a term for each constraint, where a0 is the
unconstrained acceleration. Vectors are padded with zeros to whole tiles.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import Index, empty, indexed, loop, loop_while, when
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.constraints.rows import PerRow, Rows
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.solver.dof_space import Island, Whole

T = TypeVar("T")
MAX_LINE_STEPS = 40


class Problem(NamedTuple):
    system: System
    space: Whole | Island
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


def _per_row(kinds: dict[str, Rows], value: Callable[[Rows, Index], Array]) -> PerRow:
    def of_kind(rows: Rows) -> Array:
        room = empty(rows.aref.shape, rows.aref.dtype)
        return loop(0, rows.used, lambda slot, values: values.at[slot].set(value(rows, slot)), room)

    return {kind: of_kind(rows) for kind, rows in kinds.items()}


def _fold(problem: Problem, visit: Callable[[str, Rows, Index, T], T], carry: T) -> T:
    """Runs `carry = visit(kind, rows, slot, carry)` for every slot in use."""
    for kind, rows in problem.kinds.items():
        carry = loop(0, rows.used, functools.partial(visit, kind, rows), carry)
    return carry


def residuals_at(kinds: dict[str, Rows], qacc: Array) -> PerRow:
    qacc = indexed(qacc)
    return _per_row(kinds, lambda rows, slot: rows.times(slot, qacc) - rows.aref[slot])


def _padded(problem: Problem, x: Array) -> Array:
    return jnp.concatenate([x, jnp.zeros(problem.system.topology.padded_nv - len(x), x.dtype)])


def _direction(problem: Problem, qacc: Array) -> _Direction:
    qacc = indexed(qacc)
    residuals = _per_row(problem.kinds, lambda rows, slot: rows.times(slot, qacc))
    return _Direction(qacc=qacc, excess=problem.space.mass_times(qacc), residuals=residuals)


def _move(problem: Problem, point: _Point, direction: _Direction, length: Array) -> _Point:
    def visit(kind: str, rows: Rows, slot: Index, carry: tuple[PerRow, Array]) -> tuple[PerRow, Array]:
        residuals, qfrc = carry
        residual = residuals[kind][slot] + length * direction.residuals[kind][slot]
        qfrc = rows.add_force(slot, rows.law(slot).force(residual), qfrc)
        return residuals | {kind: residuals[kind].at[slot].set(residual)}, qfrc

    def moved(x: Array, rate: Array) -> Array:
        return problem.space.map(lambda x, rate: x + length * rate, x, rate, into=x)

    zeros = problem.space.map(jnp.zeros_like, point.qfrc, into=point.qfrc)
    residuals, qfrc = _fold(problem, visit, (point.residuals, zeros))
    return _Point(
        qacc=moved(point.qacc, direction.qacc),
        excess=moved(point.excess, direction.excess),
        qfrc=qfrc,
        residuals=residuals,
    )


def _start(problem: Problem, warmstart: Array) -> _Point:
    """The cheaper of the unconstrained acceleration and the last step's."""
    smooth, space = problem.qacc_smooth, problem.space
    residuals = residuals_at(problem.kinds, smooth)

    def towards(warm: Array, smooth: Array) -> Array:
        is_usable = (jnp.abs(warm) < 1e10) & problem.system.topology.enabled("warmstart")
        return jnp.where(is_usable, warm - smooth, 0)

    direction = _direction(problem, space.map(towards, warmstart, smooth))

    def visit(kind: str, rows: Rows, slot: Index, rise: Array) -> Array:
        law, cold = rows.law(slot), residuals[kind][slot]
        return rise + (law.cost(cold + direction.residuals[kind][slot]) - law.cost(cold))

    rise = _fold(problem, visit, space.dot(direction.qacc, direction.excess) / 2)
    cold = _Point(
        qacc=smooth,
        excess=space.map(jnp.zeros_like, smooth),
        qfrc=space.map(jnp.zeros_like, smooth),
        residuals=residuals,
    )
    return _move(problem, cold, direction, (rise < 0).astype(smooth.dtype))


class _Bracket(NamedTuple):
    length: Array  # the next to try
    low: Array
    high: Array
    steps: Array
    going: Array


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
            residual, rate = point.residuals[kind][slot], direction.residuals[kind][slot]
            slope, curvature = rows.law(slot).along(residual, rate, length)
            return line[0] + slope, line[1] + curvature

        slope, curvature = _fold(problem, visit, smooth_part)
        return jnp.maximum(-slope / jnp.maximum(curvature, jnp.finfo(dtype).tiny), 0)

    def refine(bracket: _Bracket) -> _Bracket:
        length = bracket.length
        root = root_of_piece(length)
        low = jnp.where(root > length, length, bracket.low)
        high = jnp.where(root > length, bracket.high, length)
        going = (jnp.abs(root - length) > close * length) & (high - low > close * length)
        bisects = going & ((root < low) | (root >= high))
        return _Bracket(
            length=jnp.where(bisects, (low + high) / 2, jnp.clip(root, low, high)),
            low=low,
            high=high,
            steps=bracket.steps + 1,
            going=going & (bracket.steps < MAX_LINE_STEPS),
        )

    start = _Bracket(
        length=jnp.asarray(guess, dtype),
        low=jnp.asarray(0, dtype),
        high=jnp.asarray(jnp.finfo(dtype).max, dtype),
        steps=jnp.int32(0),
        going=jnp.bool(True),
    )
    return loop_while(lambda bracket: bracket.going, refine, start).length


class _Newton(NamedTuple):
    """Newton's method. The Hessian is kept between iterations, and corrected for the rows that switched."""

    hessian: Array  # in the layout of `cholesky`
    weights: PerRow  # with which each row is in it

    @staticmethod
    def start(problem: Problem) -> "_Newton":
        def zeros(rows: Rows) -> Array:
            count = rows.laws.weight_count(rows.aref.shape[1])
            room = empty((len(rows.aref), count), rows.aref.dtype)
            return loop(0, rows.used, lambda slot, weights: weights.at[slot].set(0), room)

        weights = {kind: zeros(rows) for kind, rows in problem.kinds.items()}
        return _Newton(hessian=problem.space.dense_mass(), weights=weights)

    def corrected(self, problem: Problem, residuals: PerRow) -> "_Newton":
        def visit(kind: str, rows: Rows, slot: Index, newton: _Newton) -> _Newton:
            wanted = rows.law(slot).weights(residuals[kind][slot])
            change = wanted - newton.weights[kind][slot]
            add_change = functools.partial(rows.add_curvature, slot, change)
            return _Newton(
                hessian=when(jnp.any(change != 0), add_change, newton.hessian),
                weights=newton.weights | {kind: newton.weights[kind].at[slot].set(wanted)},
            )

        return _fold(problem, visit, self)

    def step(self, problem: Problem, point: _Point) -> tuple[_Direction, Array, "_Newton"]:
        newton = self.corrected(problem, point.residuals)
        step = cholesky.solve_once(newton.hessian, point.downhill(problem), problem.space.tiles)
        direction = _direction(problem, step)
        return direction, _line_search(problem, point, direction, 1.0), newton

    def is_exact(self, problem: Problem, point: _Point, direction: _Direction, length: Array) -> Array:
        """A full step that switched no row has reached the minimum of the quadratic that it aimed at."""

        def visit(kind: str, rows: Rows, slot: Index, same: Array) -> Array:
            law, after = rows.law(slot), point.residuals[kind][slot]
            weights = law.weights(after)
            kept = weights - self.weights[kind][slot] == 0
            # Friction that slips the other way has switched, at the same weight.
            if kind in ("friction", "sparse"):
                before = after - length * direction.residuals[kind][slot]
                kept &= (weights != 0) | (law.force(before) * law.force(after) >= 0)
            return same & jnp.all(kept)

        return _fold(problem, visit, jnp.abs(length - 1) < jnp.finfo(length.dtype).eps ** 0.4)


class _ConjugateGradients(NamedTuple):
    """Polak-Ribiere, preconditioned with the mass matrix's factor. The fields are of the last iteration."""

    search: Array
    descent: Array  # M^-1 downhill
    norm: Array  # downhill . descent

    @staticmethod
    def start(problem: Problem) -> "_ConjugateGradients":
        zeros = functools.partial(problem.space.map, jnp.zeros_like, problem.qfrc_smooth)
        norm = jnp.ones((), problem.qfrc_smooth.dtype)
        return _ConjugateGradients(search=zeros(), descent=zeros(), norm=norm)

    def step(self, problem: Problem, point: _Point) -> tuple[_Direction, Array, "_ConjugateGradients"]:
        space = problem.space
        descent = space.mass_solve(point.downhill(problem))
        downhill = point.downhill(problem)
        norm = space.dot(downhill, descent)
        beta = (norm - space.dot(downhill, self.descent)) / jnp.maximum(self.norm, jnp.finfo(norm.dtype).tiny)
        search = space.map(lambda x, y: x + jnp.maximum(beta, 0) * y, descent, self.search, into=self.search)
        direction = _direction(problem, search)
        kept = space.map(lambda x: x, descent, into=self.descent)
        following = _ConjugateGradients(search=search, descent=kept, norm=norm)
        return direction, _line_search(problem, point, direction, 0.0), following


# By `opt.solver`. A method's fields are what it keeps between iterations.
_METHODS: dict[str, type[_Newton | _ConjugateGradients]] = {"newton": _Newton, "cg": _ConjugateGradients}


class _Progress(NamedTuple):
    point: _Point
    method: _Newton | _ConjugateGradients
    iterations: Array
    going: Array


def minimize(problem: Problem, warmstart: Array) -> Solution:
    """Each environment stops by itself. Every test is false for NaN, so one that blew up stops at once."""
    opt, space = problem.system.opt, problem.space
    tolerance = opt.tolerance * space.mass_trace()
    # Gains below the rounding of the acceleration itself are noise, whatever the tolerance asks for.
    noise = (4 * jnp.finfo(warmstart.dtype).eps) ** 2 * space.dot(problem.qacc_smooth, problem.qfrc_smooth)

    def is_steep(point: _Point) -> Array:
        downhill = point.downhill(problem)
        return space.dot(downhill, downhill) > tolerance**2

    def iterate(progress: _Progress) -> _Progress:
        direction, length, method = progress.method.step(problem, progress.point)
        gain = length * space.dot(direction.qacc, progress.point.downhill(problem)) / 2
        point = _move(problem, progress.point, direction, length)
        going = (gain > jnp.maximum(tolerance, noise)) & is_steep(point)
        if isinstance(method, _Newton):
            going &= ~method.is_exact(problem, point, direction, length)
        return _Progress(point=point, method=method, iterations=progress.iterations + 1, going=going)

    point = _start(problem, warmstart)
    method = _METHODS[opt.solver].start(problem)
    start = _Progress(point=point, method=method, iterations=jnp.int32(0), going=is_steep(point))
    end = loop_while(lambda now: now.going & (now.iterations < opt.iterations), iterate, start)

    def total(smooth: Array, qfrc: Array, excess: Array) -> Array:
        # At the solution M qacc is the same force as J^T f, without the rounding that stiff rows amplify.
        return smooth + jnp.where(end.going, qfrc, excess)

    return Solution(
        qacc=end.point.qacc,
        qfrc_constraint=end.point.qfrc,
        qfrc_total=space.map(total, problem.qfrc_smooth, end.point.qfrc, end.point.excess),
        residuals=end.point.residuals,
        iterations=end.iterations,
    )


def solve(problem: Problem, warmstart: Array) -> Solution:
    """`minimize` over all DoFs, for vectors without padding."""
    pad = functools.partial(_padded, problem)
    problem = problem._replace(qacc_smooth=pad(problem.qacc_smooth), qfrc_smooth=pad(problem.qfrc_smooth))
    padded = minimize(problem, pad(warmstart))
    nv = len(warmstart)
    return padded._replace(
        qacc=padded.qacc[:nv], qfrc_constraint=padded.qfrc_constraint[:nv], qfrc_total=padded.qfrc_total[:nv]
    )


def inverse_hessian(problem: Problem, residuals: PerRow) -> Callable[[Array], Array]:
    tiles = problem.space.tiles
    factor = cholesky.factorize(_Newton.start(problem).corrected(problem, residuals).hessian, tiles)
    return lambda b: cholesky.solve(factor, b, tiles)


def curvature_at(problem: Problem, qacc: Array) -> tuple[PerRow, Callable[[Array], Array]]:
    """The rows' residuals at a solution, and a function that applies the inverse of the Hessian there."""
    residuals = residuals_at(problem.kinds, _padded(problem, qacc))
    inverse = inverse_hessian(problem, residuals)
    return residuals, lambda b: inverse(_padded(problem, b))[: len(b)]
