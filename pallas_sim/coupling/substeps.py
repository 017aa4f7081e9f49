"""The motion of one robot while a medium takes substeps within its step.

The robot takes its own step first, under the last step's mean load. The substeps then add its linear
response to what the load turns out to differ by. docs/internals/coupled-step.md gives the reasons.

    plan, progress = begin(robot, system, grip, count)
    for each substep: `pushed` for its duration in all, `moved` once, and `placed` to see the geoms
    robot, grip = finish(plan, progress, robot, system)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import rigid
from pallas_sim.coupling import types
from pallas_sim.coupling.geoms import colliding_geoms, geom_ids
from pallas_sim.coupling.response import Frames, response_of
from pallas_sim.geometry.quaternions import UPRIGHT, conjugate, quat_exp, quat_log, quat_mul, quat_to_mat
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import matvec
from pallas_sim.pytree import Struct
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.state import is_sane
from pallas_sim.rigid.pipeline.integrators import displaced

_FASTEST_GLIDE = 10.0  # m/s: a geom that is put further away than this and its size allow jumps there
_EXACTLY = lax.Precision.HIGHEST


class Grip(Struct):
    """What passes from one step of the robot to the next."""

    is_seen: Array  # () false before the first step
    center: Array  # (G, 3) where the medium last saw each geom
    center_low: Array  # what float32 has rounded off that
    quat: Array  # (G, 4)
    load: Array  # (nbody, 6) the mean over the last step, as `State.load`


class Plan(NamedTuple):
    """What holds throughout one step of the robot. Six numbers are linear and then angular, in world axes."""

    predicted: rigid.State  # after the step, if the load stayed as it was
    qfrc: Array  # (nv,) of that load
    substep: Array  # () the duration of one
    frames: Frames  # at qpos, from which the geoms' displacements count
    arm: Array  # (G, 3) from their bodies' centres of mass
    displacement: Array  # (G, 6) at the start
    velocity: Array  # (G, 6) likewise
    acceleration: Array  # (G, 6) under the load as it was
    jacobian: Array  # (G, 6, nv)
    inverse_mass: Array  # (nv, nv)
    yielding: Array  # (G, 6, nv) their product
    mobility: Array  # (G, 6, 6) the inverse of the inertia that each geom shows


class Progress(NamedTuple):
    done: Array  # () int32 substeps
    impulse: Array  # (nv,) of the load, less that of `Plan.qfrc`
    moment: Array  # (nv,) its integral over time
    total: Array  # (G, 6) the whole impulse on each geom


class Placed(NamedTuple):
    center: Twofold  # (G, 3)
    axes: Array  # (G, 3, 3) in the columns
    velocity: Array  # (G, 6) of the centre, and the spin


def count(robot_dt: Array, medium_dt: Array) -> Array:
    """The fewest equal substeps that are no longer than the medium's own, but for rounding."""
    xp = jnp if any(isinstance(x, jax.core.Tracer) for x in (robot_dt, medium_dt)) else np
    ratio = xp.asarray(robot_dt) / xp.asarray(medium_dt)
    return xp.maximum(xp.ceil(ratio * (1 - 1e-5)), 1).astype(np.int32)


def first_grip(robot: rigid.State, system: rigid.System) -> Grip:
    """The same for any robot of this model: the first step takes the geoms where it finds them."""
    geoms, dtype = len(geom_ids(system)), robot.qvel.dtype
    return Grip(
        is_seen=jnp.zeros((), bool),
        center=jnp.zeros((geoms, 3), dtype),
        center_low=jnp.zeros((geoms, 3), dtype),
        quat=jnp.tile(jnp.array([UPRIGHT], dtype), (geoms, 1)),
        load=jnp.zeros((system.nbody, 6), dtype),
    )


def _grip(frames: Frames, load: Array) -> Grip:
    high, low = frames.center.high, frames.center.low
    low = jnp.zeros_like(high) if low is None else low
    return Grip(is_seen=jnp.ones((), bool), center=high, center_low=low, quat=frames.quat, load=load)


def _lag(system: rigid.System) -> Array:
    """How long the geoms trail qpos. Euler's method is leapfrog, with qpos half a step ahead of qvel."""
    return system.opt.timestep * (0 if system.opt.integrator == "rk4" else 0.5)


def _seen_from(frames: Frames, grip: Grip) -> Array:
    """(G, 6) the displacement that takes each frame to where the medium last saw it."""
    low = None if frames.center.low is None else lax.stop_gradient(grip.center_low)
    turn = jax.vmap(lambda seen, own: quat_log(quat_mul(seen, conjugate(own))))(grip.quat, frames.quat)
    shift = (Twofold(grip.center, low) - frames.center).high
    return jnp.where(grip.is_seen, jnp.concatenate([shift, turn], axis=1), 0)


def _gap(seen: Array, due: Array, system: rigid.System) -> Array:
    """What each geom makes up in this step, so that it does not jump, unless it has been put far away."""
    gap, radius = due - seen, colliding_geoms(system).radius
    held = lax.stop_gradient(gap)
    travel = jnp.linalg.norm(held[:, :3], axis=1) + radius * jnp.linalg.norm(held[:, 3:], axis=1)
    glides = travel <= jnp.maximum(radius, _FASTEST_GLIDE * system.opt.timestep)
    return jnp.where(glides[:, None], gap, 0).astype(due.dtype)


def begin(robot: rigid.State, system: rigid.System, grip: Grip, count: Array | int) -> tuple[Plan, Progress]:
    """The system must be `weighed`."""
    dt = system.opt.timestep.astype(robot.qvel.dtype)
    predicted = types.pushed(robot, system, grip.load)
    response = response_of(robot, system, geom_ids(system), grip.load, predicted.qacc_warmstart)
    jacobian = response.jacobian
    velocity = matvec(jacobian, robot.qvel[None])
    due = -_lag(system).astype(dt.dtype) * velocity
    gap = _gap(_seen_from(response.frames, grip), due, system)
    yielding = jnp.matmul(jacobian, response.inverse_mass, precision=_EXACTLY)
    plan = Plan(
        predicted=predicted,
        qfrc=response.qfrc,
        substep=dt / count,
        frames=response.frames,
        arm=response.arm,
        displacement=due - gap,
        velocity=velocity + gap / dt,
        acceleration=matvec(jacobian, (predicted.qvel - robot.qvel)[None]) / dt,
        jacobian=jacobian,
        inverse_mass=response.inverse_mass,
        yielding=yielding,
        mobility=jnp.matmul(yielding, jacobian.swapaxes(1, 2), precision=_EXACTLY),
    )
    none = jnp.zeros_like(robot.qvel)
    return plan, Progress(done=jnp.int32(0), impulse=none, moment=none, total=jnp.zeros_like(velocity))


def pushed(plan: Plan, progress: Progress, wrench: Array, duration: Array) -> Progress:
    """By a force and a torque about each geom's centre, (G, 6)."""
    qfrc = jnp.sum(plan.jacobian * wrench[..., None], axis=(0, 1))
    return progress._replace(
        impulse=progress.impulse + duration * (qfrc - plan.qfrc), total=progress.total + duration * wrench
    )


def moved(plan: Plan, progress: Progress) -> Progress:
    """One substep on."""
    return progress._replace(done=progress.done + 1, moment=progress.moment + plan.substep * progress.impulse)


def _frames(plan: Plan, progress: Progress) -> Frames:
    time = progress.done * plan.substep
    shift = plan.displacement + time * (plan.velocity + time / 2 * plan.acceleration)
    shift += matvec(plan.yielding, progress.moment[None])
    quat = jax.vmap(lambda turn, quat: quat_mul(quat_exp(turn), quat))(shift[:, 3:], plan.frames.quat)
    return Frames(center=plan.frames.center + shift[:, :3], quat=quat)


def placed(plan: Plan, progress: Progress) -> Placed:
    frames = _frames(plan, progress)
    velocity = plan.velocity + progress.done * plan.substep * plan.acceleration
    return Placed(
        center=frames.center,
        axes=jax.vmap(quat_to_mat)(frames.quat),
        velocity=velocity + matvec(plan.yielding, progress.impulse[None]),
    )


def _shifted(item: tuple[Array, Array, Array], system: rigid.System) -> tuple[Array, Array]:
    qpos, parts, shift = item
    after = displaced(system, digits.joined(qpos, parts), shift)
    return after.high, digits.as_fields(after, after)["_qpos_parts"]


def finish(
    plan: Plan, progress: Progress, robot: rigid.State, system: rigid.System
) -> tuple[rigid.State, Grip]:
    """The robot after its step. It has all of the medium's impulse, and is where the substeps took it."""
    after, dtype = plan.predicted, robot.qvel.dtype
    gain = matvec(plan.inverse_mass, progress.impulse)
    shift = matvec(plan.inverse_mass, progress.moment) + _lag(system).astype(dtype) * gain
    rounded = system.replace(opt=system.opt.replace(float64=False))  # the parts hold the digits already
    qpos, parts = run(_shifted, (after.qpos, after._qpos_parts, shift), rounded)
    qvel = after.qvel + gain
    after = after.replace(qpos=qpos, _qpos_parts=parts, qvel=qvel, diverged=after.diverged | ~is_sane(qvel))

    mean = progress.total / system.opt.timestep.astype(dtype)
    on_bodies = mean.at[:, 3:].add(jnp.cross(plan.arm, mean[:, :3]))
    owns = np.arange(system.nbody)[:, None] == np.asarray(system.topology.geom_bodyid)[geom_ids(system)][None]
    load = jnp.matmul(owns.astype(dtype), on_bodies, precision=_EXACTLY)
    # The NaN of a blow-up must not outlast a reset of the robot.
    forgotten, grip = first_grip(robot, system), _grip(_frames(plan, progress), load)
    return after, jax.tree.map(lambda none, x: jnp.where(after.diverged, none, x), forgotten, grip)
