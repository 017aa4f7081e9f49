"""The public call that gives a planned path its times."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.api.arguments import numbers, real_array
from pallas_sim.rigid.api.paths import Held, carry
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.queries.paths.plan import Plan
from pallas_sim.rigid.queries.paths.timing import Legs, progress, time_legs


class Trajectory(Struct):
    """A path with its times, from `time_path`. Shapes are those of one path.

    Attributes:
        duration: () in s. It is 0 if no path was found, and the robot then stays at the start.
        times: (waypoints,) when each waypoint is reached, in s.
        qpos: (waypoints, nq) the plan's waypoints.
    """

    duration: Array
    times: Array
    qpos: Array
    _legs: Legs
    _system: System | None  # if anything is held
    _held: Held = static()
    _coordinates: tuple[int, ...] = static()  # of the planned joints, in qpos
    _dofs: tuple[int, ...] = static()
    _nv: int = static()

    def at(self, time: ArrayLike) -> tuple[Array, Array]:
        """Where the robot is at a time, and how fast it moves. It rests before time 0 and after the end.

        Args:
            time: in s, of any shape. For a batch of paths its last axes are theirs, or 1: so (steps, 1) gives
                all the paths at the same times.

        Returns:
            qpos, (..., nq), with each held object in its holder, and qvel, (..., nv), which is zero but for
            the planned joints.
        """
        time = real_array("time", time).astype(self.qpos.dtype)
        try:
            shape = np.broadcast_shapes(time.shape, self.duration.shape)
        except ValueError:
            raise ValueError(
                f"time has shape {time.shape}, and the paths {self.duration.shape}; give one time for each "
                "path, or time[:, None] for all paths at the same times"
            ) from None
        return _at(self, jnp.broadcast_to(time, shape))


def time_path(plan: Plan, system: System, *, speed: ArrayLike, acceleration: ArrayLike) -> Trajectory:
    """The quickest motion that stays exactly on a planned path, within limits of speed and acceleration.

    It comes to rest at each corner, since rounding one would leave the path that was proven free.

    Args:
        plan: from `plan_path`, with any leading axes.
        system: the model for which the plan was made.
        speed: the most for any joint, in rad/s or m/s, or (n,) with one for each of `plan.joints`.
        acceleration: likewise, in rad/s^2 or m/s^2.

    Returns:
        The path's times, and its qpos and qvel at any time.
    """
    if not (isinstance(plan, Plan) and isinstance(system, System)):
        found = f"({type(plan).__name__}, {type(system).__name__})"
        raise TypeError(f"expected (plan, system), from rigid.plan_path and rigid.load, but found {found}")
    if plan.qpos.shape[-1] != system.nq:
        raise ValueError(
            f"the plan's qpos has {plan.qpos.shape[-1]} coordinates, but this model has {system.nq}"
        )
    source, joints = system.topology.source, list(plan.joints)
    coordinates = source.jnt_qposadr[joints]
    limits = (_limit(name, value, plan) for name, value in (("speed", speed), ("acceleration", acceleration)))
    legs = time_legs(plan.qpos[..., coordinates], *limits)
    times = jnp.cumsum(jnp.insert(legs.duration, 0, 0, axis=-1), axis=-1)
    return Trajectory(
        duration=times[..., -1],
        times=times,
        qpos=plan.qpos,
        _legs=legs,
        _system=checked_system(system, plan.found.shape) if plan.held else None,
        _held=plan.held,
        _coordinates=tuple(coordinates.tolist()),
        _dofs=tuple(source.jnt_dofadr[joints].tolist()),
        _nv=system.nv,
    )


def _limit(name: str, value: ArrayLike, plan: Plan) -> Array:
    limit, each = numbers(name, value), (len(plan.joints),)
    full = plan.found.shape + each
    if limit.shape not in ((), each, full):
        raise ValueError(
            f"{name} has shape {limit.shape}; give one number, or one for each of the {each[0]} joints"
        )
    if not isinstance(limit, jax.core.Tracer) and not np.all((np.asarray(limit) > 0) & np.isfinite(limit)):
        raise ValueError(f"{name} must be positive and finite, but is {value!r}")
    return jnp.broadcast_to(jnp.asarray(limit, plan.qpos.dtype), full)


@jax.jit
def _at(motion: Trajectory, time: Array) -> tuple[Array, Array]:
    batch = motion.duration.shape
    each = jax.vmap(functools.partial(_at_one_time, motion))(time.reshape(-1, *batch))
    return jax.tree.map(lambda x: x.reshape(*time.shape, x.shape[-1]), each)


def _at_one_time(motion: Trajectory, time: Array) -> tuple[Array, Array]:
    """`time` has the shape of the batch."""
    leg = jnp.sum(motion.times[..., 1:-1] <= time[..., None], axis=-1, keepdims=True)
    begun, own = jax.tree.map(lambda x: jnp.take_along_axis(x, leg, axis=-1), (motion.times, motion._legs))
    # The sum of the legs' times has been rounded, so the last leg could otherwise end a little short.
    since = jnp.where(time[..., None] >= motion.duration[..., None], own.duration, time[..., None] - begun)
    part, rate = progress(own, since)
    first, last = (jnp.take_along_axis(motion.qpos, leg[..., None] + k, axis=-2)[..., 0, :] for k in range(2))
    change = last - first
    qpos = jnp.where(part < 0.5, first + part * change, last - (1 - part) * change)
    if motion._system is not None:
        qpos = carry(
            motion._held, Configuration(qpos=motion.qpos[..., 0, :], mocap=None), motion._system, qpos
        )
    qvel = jnp.zeros((*time.shape, motion._nv), qpos.dtype)
    return qpos, qvel.at[..., np.array(motion._dofs)].set(rate * change[..., np.array(motion._coordinates)])
