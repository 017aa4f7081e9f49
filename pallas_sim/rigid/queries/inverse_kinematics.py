"""Inverse kinematics of one configuration, by Levenberg-Marquardt steps within the joints' ranges.

The damping is proportional to the squared error, so that steps are short far from the goal and Newton's near
it (Sugihara, "Solvability-unconcerned inverse kinematics by the Levenberg-Marquardt method", 2011).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, quat_exp, quat_log, quat_mul
from pallas_sim.geometry.vectors import dot, unit
from pallas_sim.kernels import Index, choose, get, loop, over, put, when
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.integrators import displace
from pallas_sim.rigid.queries.frames import Configuration, Marks, point_jacobians
from pallas_sim.rigid.smooth.kinematics import kinematics


class Reached(Struct):
    qpos: Array  # (nq,)
    error: Array  # () the length of all errors together, in metres and radians
    converged: Array  # () bool


class Task(NamedTuple):
    marks: Marks
    joints: tuple[int, ...]  # those that may move
    iterations: int


class Goal(NamedTuple):
    start: Configuration
    pos: Array | None  # (marks, 3)
    quat: Array | None  # (marks, 4)
    tolerance: Array


class _Point(NamedTuple):
    qpos: Array
    error: Array  # (m,)
    columns: Array  # (nv, m) of the Jacobian


class _Search(NamedTuple):
    best: _Point
    cost: Array
    trial: Array  # the qpos to try next
    caution: Array  # the damping, over the squared error
    going: Array


def _measure(task: Task, goal: Goal, system: System, qpos: Array) -> _Point:
    poses = kinematics(system, qpos, goal.start.mocap)
    pos, quat = task.marks.poses(system, poses)
    errors = [] if goal.pos is None else [goal.pos - pos]
    if goal.quat is not None:
        errors.append(jax.vmap(lambda a, b: quat_log(quat_mul(unit(a)[0], conjugate(b))))(goal.quat, quat))
    columns = point_jacobians(system, poses, task.marks.bodies(system), pos)
    columns = columns[:, :, 3 * (goal.pos is None) :][:, :, : 3 * len(errors)]
    return _Point(qpos, jnp.concatenate(errors, axis=1).reshape(-1), columns.reshape(system.nv, -1))


def _limits(task: Task, system: System) -> tuple[np.ndarray, np.ndarray]:
    """The limited hinges and slides that may move, and the ball joints: (joint, address in qpos, DoF)."""
    tree = system.topology
    balls = tree.scalar_limits[:0] if tree.lines is None else tree.lines.ball_limits[:, 1:]
    scalar, balls = (rows[np.isin(rows[:, 0], task.joints)] for rows in (tree.scalar_limits, balls))
    return scalar, balls


def _within_ranges(task: Task, system: System, qpos: Array) -> Array:
    def scalar(joint: Index, address: Index, _: Index, qpos: Array) -> Array:
        value, (low, high) = get(qpos, address), get(system.jnt_range, joint)
        return put(qpos, jnp.where(value < low, low, jnp.where(value > high, high, value)), address)

    def ball(joint: Index, address: Index, _: Index, qpos: Array) -> Array:
        quat, most = unit(get(qpos, address, size=4))[0], jnp.max(get(system.jnt_range, joint))
        axis, angle = unit(quat_log(quat))
        return put(qpos, jnp.where(angle > most, quat_exp(most * axis), quat), address)

    scalars, balls = _limits(task, system)
    return over(balls, ball, over(scalars, scalar, qpos))


def _free_dofs(task: Task, system: System, point: _Point) -> Array:
    """(nv,): 1, or 0 for a DoF that is locked, or that the error presses against its limit."""

    def press(joint: Index, address: Index, dof: Index, free: Array) -> Array:
        value, (low, high) = get(point.qpos, address), get(system.jnt_range, joint)
        pull = dot(get(point.columns, dof), point.error)
        return put(free, ~(((value <= low) & (pull < 0)) | ((value >= high) & (pull > 0))), dof)

    movable = np.isin(system.topology.dof_axes[:, 0], task.joints)
    return over(_limits(task, system)[0], press, jnp.asarray(movable, point.qpos.dtype))


def _following(task: Task, system: System, point: _Point, damping: Array) -> Array:
    columns = point.columns * _free_dofs(task, system, point)[:, None]
    matrix = jnp.sum(columns[:, :, None] * columns[:, None, :], axis=0)
    # The floor keeps the matrix definite through rounding, where the joints cannot move a frame every way.
    damping += 8 * jnp.finfo(damping.dtype).eps * (jnp.trace(matrix) + 1e-6)
    factor = jnp.linalg.cholesky(matrix + damping * jnp.eye(len(matrix), dtype=damping.dtype))
    pull = jax.scipy.linalg.cho_solve((factor, True), point.error)
    return _within_ranges(task, system, displace(system, point.qpos, jnp.sum(columns * pull[None], axis=1)))


def reach(task: Task, goal: Goal, system: System) -> Reached:
    def iterate(search: _Search) -> _Search:
        point = _measure(task, goal, system, search.trial)
        cost = dot(point.error, point.error)
        is_better = cost < search.cost
        best, cost = choose(is_better, (point, cost), (search.best, search.cost))
        caution = jnp.where(is_better, jnp.maximum(search.caution / 2, 0.01), 6 * search.caution)
        going = (cost > goal.tolerance**2) & (caution * cost < 1e6)  # past that, no step helps
        return _Search(best, cost, _following(task, system, best, caution * cost), caution, going)

    start = _within_ranges(task, system, goal.start.qpos)
    size = 3 * len(task.marks.numbers) * sum(x is not None for x in (goal.pos, goal.quat))
    blank = _Point(start, jnp.zeros(size, start.dtype), jnp.zeros((system.nv, size), start.dtype))
    first = _Search(
        blank, jnp.asarray(jnp.inf, start.dtype), start, jnp.ones((), start.dtype), jnp.bool(True)
    )
    last = loop(0, task.iterations, lambda _, search: when(search.going, iterate, search), first)
    # One more step from a solution changes little, but gives a derivative even if the search began there.
    converged = last.cost <= goal.tolerance**2
    return Reached(
        jnp.where(converged, last.trial, last.best.qpos), jnp.sqrt(lax.stop_gradient(last.cost)), converged
    )
