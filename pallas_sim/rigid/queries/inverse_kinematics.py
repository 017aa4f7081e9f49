"""Inverse kinematics of one configuration, by Levenberg-Marquardt steps within the joints' ranges.

The damping is proportional to the squared error, so that steps are short far from the goal and Newton's near
it (Sugihara, "Solvability-unconcerned inverse kinematics by the Levenberg-Marquardt method", 2011).
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ds, lax

from pallas_sim.geometry.quaternions import conjugate, quat_exp, quat_log, quat_mul
from pallas_sim.geometry.vectors import dot, unit
from pallas_sim.kernels import Records, choose, loop, over, plain, when
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.records import BallLimit, Joint
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.integrators import displace
from pallas_sim.rigid.queries.frames import ChosenFrames, Configuration, point_jacobians
from pallas_sim.rigid.smooth.kinematics import kinematics, quat_at

Limit = TypeVar("Limit", Joint, BallLimit)


class Reached(Struct):
    """What `inverse_kinematics` found. Shapes are those of one goal.

    Attributes:
        qpos: (nq,) the configuration that came nearest to the goal. It is within the joints' ranges.
        error: () how far from the goal it is: the length of all errors together, in m and rad.
        converged: () whether the error is within the tolerance.
    """

    qpos: Array
    error: Array
    converged: Array


class Task(NamedTuple):
    frames: ChosenFrames
    joints: tuple[int, ...]  # those that may move
    iterations: int


class Goal(NamedTuple):
    start: Configuration
    pos: Array | None  # (frames, 3)
    quat: Array | None  # (frames, 4)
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


def _turn_to(goal: Array, quat: Array) -> Array:
    return quat_log(quat_mul(unit(goal)[0], conjugate(quat)))


def _measure(task: Task, goal: Goal, system: System, qpos: Array) -> _Point:
    poses = kinematics(system, qpos, goal.start.mocap)
    pos, quat = task.frames.poses(system, poses)
    errors = [] if goal.pos is None else [goal.pos - pos]
    if goal.quat is not None:
        errors.append(jax.vmap(_turn_to)(plain(goal.quat), plain(quat)))
    first = 3 if goal.pos is None else 0  # the Jacobians have the linear part first
    columns = point_jacobians(system, poses, task.frames.bodies(system), pos)
    columns = columns[:, :, first : first + 3 * len(errors)]
    error = jnp.concatenate(errors, axis=1).reshape(-1)
    return _Point(qpos=qpos, error=error, columns=columns.reshape(system.nv, -1))


def _movable(task: Task, limits: Records[Limit]) -> Records[Limit]:
    return limits.select(np.isin(limits.columns.joint, task.joints))


def _within_ranges(task: Task, system: System, qpos: Array) -> Array:
    tree = system.topology

    def scalar(at: Joint, qpos: Array) -> Array:
        value = qpos[at.qposadr]
        low, high = system.jnt_range[at.joint]
        return qpos.at[at.qposadr].set(jnp.where(value < low, low, jnp.where(value > high, high, value)))

    def ball(at: BallLimit, qpos: Array) -> Array:
        quat = quat_at(qpos, at.qposadr)
        axis, angle = unit(quat_log(quat))
        most = jnp.max(system.jnt_range[at.joint])
        return qpos.at[ds(at.qposadr, 4)].set(jnp.where(angle > most, quat_exp(most * axis), quat))

    qpos = over(_movable(task, tree.scalar_limits), scalar, qpos)
    return (
        qpos if tree.sparse_rows is None else over(_movable(task, tree.sparse_rows.ball_limits), ball, qpos)
    )


def _free_dofs(task: Task, system: System, point: _Point) -> Array:
    """(nv,): 1, or 0 for a DoF that is locked, or that the error presses against its limit."""
    tree = system.topology

    def press(at: Joint, free: Array) -> Array:
        value = point.qpos[at.qposadr]
        low, high = system.jnt_range[at.joint]
        pull = dot(point.columns[at.dofadr], point.error)
        is_pressed = ((value <= low) & (pull < 0)) | ((value >= high) & (pull > 0))
        return free.at[at.dofadr].set(~is_pressed)

    movable = np.isin(tree.dof_axes.columns.joint, task.joints)
    return over(_movable(task, tree.scalar_limits), press, jnp.asarray(movable, point.qpos.dtype))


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
        trial = _following(task, system, best, caution * cost)
        return _Search(best=best, cost=cost, trial=trial, caution=caution, going=going)

    start = _within_ranges(task, system, goal.start.qpos)
    dtype = start.dtype
    size = 3 * len(task.frames.numbers) * sum(x is not None for x in (goal.pos, goal.quat))
    first = _Search(
        best=_Point(qpos=start, error=jnp.zeros(size, dtype), columns=jnp.zeros((system.nv, size), dtype)),
        cost=jnp.asarray(jnp.inf, dtype),
        trial=start,
        caution=jnp.ones((), dtype),
        going=jnp.bool(True),
    )
    last = loop(0, task.iterations, lambda _, search: when(search.going, iterate, search), first)
    converged = last.cost <= goal.tolerance**2
    return Reached(
        # One more step from a solution changes little, but gives a derivative even if the search began there.
        qpos=jnp.where(converged, last.trial, last.best.qpos),
        error=jnp.sqrt(lax.stop_gradient(last.cost)),
        converged=converged,
    )
