"""Stress, the loads on walls, and the time step that a state allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.mpm import nodes, stepping, transfer
from pallas_sim.mpm.surfaces import over_surfaces
from pallas_sim.mpm.transfer import Body, Setting
from pallas_sim.mpm.types import Clock, State, System
from pallas_sim.toolkit import Struct, builtin_kernel

SAFETY = 0.6  # of the longest stable step, which leaves room for the material to speed up
_MOST_TRIALS = 20


class WallLoads(Struct):
    """What the material does to each wall, and where that is. In 2D, loads are for each metre of depth.

    Attributes:
        force: (walls, dim) in N.
        torque: (walls, 3), or (walls,) in 2D: about the pivot, in N m.
        pivot: (walls, dim) where that now is, in m.
        orientation: (walls, 4) quaternions (w, x, y, z) of the rotation since the state was made.
    """

    force: Array
    torque: Array
    pivot: Array
    orientation: Array


def _survey(v: Array, gradient: Array, memory: Array, body: Body, setting: Setting) -> tuple[Array, Array]:
    found = transfer.response(setting, body, memory, gradient)
    return found.stress / found.volume, transfer.courant(found, body, v, setting.dt, setting.grid.cell)


_surveyed = builtin_kernel(_survey, (0, 0, 0, 0, None))


def _of_particles(state: State, system: System) -> tuple[Array, Array]:
    scene = stepping.prepared(state, system)
    return _surveyed(
        state.v, state.gradient, state.memory, scene.bodies, scene.setting.replace(colliders=None)
    )


@jax.jit
def stress(state: State, system: System) -> Array:
    """The true stress of each particle. For the frames of a rollout, use `jax.vmap(stress, (0, None))`.

    Args:
        state: the particles, or one frame.
        system: their `System`.

    Returns:
        (n, dim, dim) in Pa, positive in tension.
    """
    return _of_particles(state, system)[0]


@jax.jit
def largest_courant(state: State, system: System) -> Array:
    return _of_particles(state, system)[1].max()


def suggest_dt(state: State, system: System) -> float:
    """A time step that is stable, for the present stiffness and for speeds up to a third of that of sound.

    Args:
        state: the particles.
        system: their `System`, whose own time step does not matter.

    Returns:
        The time step, in s.
    """
    checks.on_host("suggest_dt", state, system)
    for _ in range(_MOST_TRIALS):  # a viscous material of the user's own seems stiffer in a shorter step
        if not 0 < (courant := float(largest_courant(state, system))) < np.inf:
            raise ValueError("no time step follows from a state that is not finite, or that has no stiffness")
        dt = SAFETY * float(system.dt) / courant
        if abs(courant / SAFETY - 1) < 0.01:
            break
        system = system.replace(dt=dt)
    return dt


def positions(state: State) -> np.ndarray:
    """The particles' positions with all the digits that the simulation keeps, of which `state.r` shows seven.

    Args:
        state: a state, a batch of them, or the frames of a rollout.

    Returns:
        A NumPy float64 array shaped as `state.r`, in m. `make_state` and `replace` take it without loss.
    """
    checks.on_host("positions", state)
    return state._as_given("r").on_host()


@jax.jit
def wall_loads(state: State, system: System) -> WallLoads:
    """The force and torque on each wall during the next step, and where each wall is.

    Args:
        state: the particles. To follow the loads through a rollout, call this in its `record`.
        system: their `System`.

    Returns:
        A row for each of `system.walls`, in their order.
    """
    scene, turn = stepping.prepared(state, system), state.clock.pose.turn.high
    if (colliders := scene.setting.colliders) is None:
        none = state.clock.pose.shift.high
        return WallLoads(
            force=none, torque=jnp.zeros((0, *spin_shape(none.shape[1]))), pivot=none, orientation=turn
        )
    work = stepping.entered(state, scene)
    setting = stepping.setting_for_step(work, scene)
    spread = transfer.to_grid(work.particles, work.memory, scene.bodies, None, setting)
    _, loads = nodes.on_grid(spread, setting)
    assert loads is not None
    scale = scene.typical_mass / setting.dt
    pivot = (setting.grid.anchor[None] + colliders.walls.pivot.high).high
    return WallLoads(force=scale * loads.force, torque=scale * loads.torque, pivot=pivot, orientation=turn)


def _is_in_solid(r: Twofold, setting: Setting) -> Array:
    assert setting.colliders is not None
    depth = -1e-3 * setting.grid.cell
    solids = setting.colliders.replace(triangles=None)
    return over_surfaces(
        solids, setting.grid.local(r), depth, lambda *_: jnp.ones((), bool), jnp.zeros((), bool)
    )


_are_in_solids = builtin_kernel(_is_in_solid, (0, None))


@jax.jit
def are_in_solids(r: Twofold, clock: Clock, system: System) -> Array:
    return _are_in_solids(r, stepping.with_walls_placed(stepping.surroundings(system, r.high[0]), clock))
