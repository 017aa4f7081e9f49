"""The step: its stages, and the loop over them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks, toolkit
from pallas_sim.geometry.box_tree import z_order
from pallas_sim.geometry.walls import motion
from pallas_sim.geometry.walls.shapes import Plane
from pallas_sim.geometry.walls.tables import Walls, tabulated
from pallas_sim.kernels import pack, unpack
from pallas_sim.mpm import nodes, transfer
from pallas_sim.mpm.grid import Grid, Layout, Room, laid_out
from pallas_sim.mpm.surfaces import Colliders, near_anchor
from pallas_sim.mpm.transfer import Body, Kinematics, Setting
from pallas_sim.mpm.types import Clock, State, System, check_fit
from pallas_sim.toolkit import Struct, builtin_kernel

_SAMPLE = 8  # particles, whose velocities set the frame's


class Scene(Struct):
    """What stays the same during one call."""

    setting: Setting  # with the walls where they are at the start
    walls: Walls | None  # as they were described
    face_order: Array | None
    bodies: Any = None  # a `Body` for each particle, in blocks
    typical_mass: Any = None


class Work(Struct):
    """What a step changes."""

    particles: Any  # the `Kinematics` of each, in blocks
    memory: Any
    layout: Layout
    has_strayed: Array
    clock: Clock
    courant: Array


def surroundings(system: System, origin: Array) -> Scene:
    """The system in the form that kernels read. It has no particles yet, and its walls are not placed."""
    dim, count, dtype = len(system.period), len(system.walls), origin.dtype
    anchor, length = (system._as_given(name).astype(dtype) for name in ("box_anchor", "box_length"))
    walls = tabulated([wall._in_precision(dtype) for wall in system.walls])
    system, walls = jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, (system, walls)
    )
    colliders = walls and Colliders(
        walls=walls,
        triangles=None,
        friction=jnp.broadcast_to(system.wall_friction, (count,)),
        sticky=tuple(map(bool, np.broadcast_to(system.sticky, (count,)))),
        two_sided=not all(isinstance(wall, Plane) or getattr(wall, "inside", False) for wall in system.walls),
    )
    grid = Grid.near(origin, anchor, length, system.cell, system.period)
    setting = Setting(
        dt=system.dt,
        gravity=system.gravity,
        grid=grid,
        materials=tuple((material, material._constants(dim)) for material in system._materials),
        colliders=colliders,
    )
    faces = walls and walls.faces
    order = None
    if faces:
        order = z_order(lax.stop_gradient((faces.vertices - grid.anchor[None]).high)[faces.corners])
    return Scene(setting=setting, walls=walls, face_order=order)


def _body(mass: Array, volume: Array, material: Array | None, typical_mass: Array, dim: int) -> Body:
    return Body(
        weight=mass / typical_mass, density=mass / volume, radius=volume ** (1 / dim) / 2, material=material
    )


_bodies = builtin_kernel(_body, (0, 0, 0, None, None), out_layout="blocks")


def prepared(state: State, system: System) -> Scene:
    check_fit(state, system)
    scene = surroundings(system, state.origin.astype(state.r.dtype))
    typical_mass = lax.stop_gradient(state.mass.max())
    bodies = _bodies(state.mass, state.volume, state.material, typical_mass, state.r.shape[1])
    return scene.replace(
        setting=with_walls_placed(scene, state.clock), bodies=bodies, typical_mass=typical_mass
    )


def with_walls_placed(scene: Scene, clock: Clock) -> Setting:
    setting = scene.setting
    if scene.walls is None or setting.colliders is None:
        return setting
    posed = motion.at_time(scene.walls, clock.pose, clock.time)
    walls, triangles = near_anchor(posed, setting.grid.anchor, scene.face_order)
    return setting.replace(colliders=setting.colliders.replace(walls=walls, triangles=triangles))


_places = builtin_kernel(lambda particle, grid: grid.place(particle.r), (0, None))


def _layout(particles: Any, room: Room, setting: Setting) -> Layout:
    particles, grid = lax.stop_gradient((particles, setting.grid))
    node, _, inside = _places(particles, grid)
    return laid_out(grid, node, inside, room, with_columns=setting.colliders is not None)


def entered(state: State, scene: Scene) -> Work:
    if state.room is None:
        raise ValueError(
            "this state is a frame, which cannot be stepped; continue from the rollout's final state, or "
            "record whole states with record=lambda state: state"
        )
    state = state._completed()
    particles = pack(Kinematics(state._as_given("r"), state._as_given("v"), state.gradient), "blocks")
    assert state.room is not None
    return Work(
        particles=particles,
        memory=pack(state.memory, "blocks"),
        layout=_layout(particles, state.room, scene.setting),
        has_strayed=jnp.zeros((), bool),
        clock=state.clock,
        courant=state.courant,
    )


def left(work: Work, state: State, scene: Scene) -> State:
    particles = unpack(work.particles)
    return state._with_precise(r=particles.r, v=particles.v).replace(
        gradient=particles.gradient,
        memory=unpack(work.memory),
        lost=~_places(*lax.stop_gradient((work.particles, scene.setting.grid))).inside,
        courant=work.courant,
        clock=work.clock,
        room=work.layout.room,
    )


def _frame_velocity(particles: Any) -> Array:
    """The velocity nearest to zero within the range of a few particles'.

    Any frame gives the same physics. In this one a fast body does not round its small accelerations away.
    """
    velocity = lax.stop_gradient(unpack(particles).v.high)
    sample = velocity[:: -(-len(velocity) // _SAMPLE)]
    return jnp.nan_to_num(jnp.clip(0, sample.min(0), sample.max(0)))


def setting_for_step(work: Work, scene: Scene) -> Setting:
    """With the walls in their places, and nodes wherever particles are."""
    is_still = scene.walls is None or (scene.walls.velocity is None and scene.walls.switches is None)
    setting = scene.setting if is_still else with_walls_placed(scene, work.clock)
    layout = toolkit.rarely(
        work.has_strayed,
        lambda layout, particles, setting: _layout(particles, layout.room, setting),
        work.layout,
        *lax.stop_gradient((work.particles, scene.setting)),
    )
    return setting.replace(layout=layout, frame=_frame_velocity(work.particles))


def ticked(clock: Clock, scene: Scene) -> Clock:
    dt = scene.setting.dt
    pose = motion.advanced(scene.walls, clock.pose, clock.time, dt) if scene.walls else clock.pose
    return Clock(time=clock.time.plus_small(dt), steps=clock.steps + 1, pose=pose)


def _with_faults(work: Work, before: Work, courant: Array) -> Work:
    """Only the first fault is recorded. After it the motion is wrong, and would suggest the wrong cure."""
    room, blew_up = work.layout.room, before.courant > 1
    is_sound = ~blew_up & (room.nodes_needed == 0) & (room.span_needed == 0).all()
    room = jax.tree.map(lambda old, new: jnp.where(blew_up, old, new), before.layout.room, room)
    courant = jnp.where(is_sound, jnp.fmax(before.courant, lax.stop_gradient(courant).max()), before.courant)
    return work.replace(layout=work.layout.replace(room=room), courant=courant)


def advance(work: Work, scene: Scene, pushes: Any = None) -> Work:
    """One step, in which each particle may also get an impulse: in blocks, and over its mass."""
    setting = setting_for_step(work, scene)
    spread = transfer.to_grid(work.particles, work.memory, scene.bodies, pushes, setting)
    velocities, _ = nodes.on_grid(spread, setting)
    particles, strayed = transfer.to_particles(work.particles, scene.bodies, velocities, setting)
    after = work.replace(
        particles=particles,
        memory=spread.memory,
        layout=setting.layout,
        has_strayed=strayed.any(),
        clock=ticked(work.clock, scene),
    )
    return _with_faults(after, work, spread.courant)


def _run(state: State, system: System, n: int | Array) -> State:
    scene = prepared(state, system)
    work = toolkit.iterate(lambda work: advance(work, scene), entered(state, scene), n)
    return left(work, state, scene)


_looped = jax.jit(_run)
_scanned = jax.jit(_run, static_argnames="n")


def _lacking(state: State) -> dict[str, int]:
    peaks = [(buffer, int(np.max(buffer.needed))) for buffer in state.buffers()]
    return dict(
        sorted(
            (buffer.option, min(needed, 8 * buffer.capacity))
            for buffer, needed in peaks
            if needed > buffer.capacity
        )
    )


def _with_enough_room(state: State, system: System, n: int | Array) -> State:
    """Repeats the steps with more room, unless the state had overflowed before them."""
    result = _looped(state, system, n)
    if checks.is_traced(result) or not (lacking := _lacking(result)) or _lacking(state):
        return result
    return _with_enough_room(state.with_room(lacking), system, n)


@toolkit.repeats
def step(state: State, system: System, n: int | Array = 1) -> State:
    """Advances the particles by `n` steps of MLS-MPM. It works under `jit`, `vmap` and `grad`.

    Outside those, it makes more room for the grid's nodes if the particles spread that far.

    Args:
        state: the `State`.
        system: the `System`.
        n: how many steps. One call equals `n` calls bit for bit, and is faster. Under `grad` it must not be
            traced.

    Returns:
        The state `n * system.dt` later. Pass it to `ps.check`.
    """
    check_fit(state, system)
    checks.require_steps("n", n)
    if not checks.is_traced(state, system, n):
        return _with_enough_room(state, system, n)
    plain = toolkit.independent(_looped)
    if checks.is_traced(n):
        return toolkit.differentiated_as(_looped, plain)(state, system, n)
    twin = functools.partial(_scanned, n=int(n))
    return toolkit.differentiated_as(twin, lambda *args: plain(*args, n))(state, system)
