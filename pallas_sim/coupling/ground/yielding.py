"""The ground's load in one step, as a yield limit.

Resistive force theory gives the wrench on a body that moves in some direction, at any speed. Here that
is a limit: each body gets the share of it, from 0 to 1, that just stops its motion against it within the
step. So the ground only ever takes energy, however stiff it is, and a body that it can carry stands still.
"""

import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import rigid
from pallas_sim.coupling.ground import law
from pallas_sim.coupling.ground.depths import Terrain
from pallas_sim.coupling.ground.elements import Element, Placed, covered_by, may_be_buried, over_elements
from pallas_sim.coupling.ground.patches import (
    LEAST_SPEED,
    Patch,
    motion_at,
    point_moments,
    steadying,
    wrench_about,
)
from pallas_sim.coupling.ground.response import (
    Response,
    along_path,
    link_accelerations,
    on_path,
    reduced,
    response_of,
)
from pallas_sim.coupling.ground.surfaces import Body, Surfaces
from pallas_sim.geometry.vectors import cross, dot
from pallas_sim.health import Monitored
from pallas_sim.kernels import Index, empty, indexed, loop, loop_used, over, over_numbered, when, with_row
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.tables import CAPSULE, SPHERE
from pallas_sim.rigid.model.variants import shape_number
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.smooth.forces import body_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame
from pallas_sim.rigid.smooth.motion import carried

_SWEEPS = 2  # over the bodies, there and back


class Memory(Struct, Monitored):
    """What the last step leaves for the next. It has a row for each of `Surfaces.bodies`."""

    share: Array  # (bodies,) of the yield limit that was used
    slip: Array  # (bodies, 6) the direction, as a motion about the centre of mass whose size is its weight
    reaction: Array  # (nv,) the generalised force of the constraints

    def _frame(self) -> None:
        return None

    def _must_be_finite(self) -> Self:
        return None  # type: ignore[return-value]  # the robot's own state shows the fault


class Scene(NamedTuple):
    """One environment at the start of a step."""

    system: rigid.System
    smooth: Smooth  # without the ground
    surfaces: Surfaces
    terrain: Terrain

    @property
    def longest_path(self) -> int:
        """The most DoFs that carry one of the bodies."""
        return int(np.asarray(self.system.topology.dof_depth)[self.surfaces.bodies.columns.lastdof].max()) + 1


class Limits(NamedTuple):
    """The yield limit of each body."""

    wrench: Array  # (bodies, 6) torque and force, about the centre of mass
    power: Array  # (bodies,) of that wrench at the present velocity
    forces: Array  # (bodies, path) its reduced forces
    slip: Array  # (bodies, 6) to remember, for a share of 1


def ground_load(state: rigid.State, scene: Scene, load: Array, memory: Memory) -> tuple[Array, Memory]:
    """(nbody, 6) this step's load and memory, from those of the last. The reaction is left as it is."""
    bodies, system, smooth = scene.surfaces.bodies, scene.system, scene.smooth
    is_near = _bodies_near(scene)

    def resisted(none: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        response = response_of(state, system, smooth)
        # The constraints are solved later, so their force is taken to stay as it was.
        qfrc = smooth.qfrc + memory.reaction
        as_before = reduced(system, response, qfrc + body_forces(system, smooth.poses, lambda k: load[k]))
        velocities = link_motions(system.topology, smooth.poses, state.qvel)
        trends = link_accelerations(system, response, as_before)
        limits = _limits(scene, response, (velocities, trends), memory.slip, is_near)
        share = _shares(scene, response, limits, reduced(system, response, qfrc), memory.share, is_near)

        def apply(k: Index, at: Body, known: tuple[Array, Array]) -> tuple[Array, Array]:
            torque, force = jnp.split(share[k] * limits.wrench[k], 2)
            return known[0].at[at.body].set(jnp.concatenate([force, torque])), known[1].at[k].set(
                share[k] * limits.slip[k]
            )

        return share, *over_numbered(bodies, apply, none[1:])

    none = jnp.zeros_like(memory.share), jnp.zeros_like(load), jnp.zeros_like(memory.slip)
    share, new_load, slip = when(jnp.any(is_near != 0), resisted, none)
    return new_load, memory.replace(share=share, slip=slip)


def _placed(scene: Scene, geom: Index) -> Placed:
    center, axes = geom_frame(scene.system, scene.smooth.poses, geom)
    shape = scene.surfaces.shapes[shape_number(scene.system, geom)]
    return Placed(
        shape=shape,
        center=center,
        axes=axes,
        size=scene.system.geom_size[geom],
        bare_ends=jnp.ones(2, center.dtype),
    )


def _exposed(scene: Scene, at: Body, number: Index) -> Placed:
    """The geom, less what the spheres on its own body cover."""
    geom, shapes = _placed(scene, number), scene.surfaces.shapes
    if not {SPHERE, CAPSULE} <= scene.surfaces.kinds:
        return geom

    def cover(k: Index, bare_ends: Array) -> Array:
        def by_sphere(bare_ends: Array) -> Array:
            return covered_by(geom._replace(bare_ends=bare_ends), _placed(scene, at.first + k)).bare_ends

        is_sphere = shapes[shape_number(scene.system, at.first + k)].kind == SPHERE
        return when(is_sphere & (geom.shape.kind == CAPSULE), by_sphere, bare_ends)

    most = int(scene.surfaces.bodies.columns.count.max())
    return geom._replace(bare_ends=loop_used(at.count, most, cover, geom.bare_ends))


def _bodies_near(scene: Scene) -> Array:
    """(bodies,) how many geoms of each may be buried."""
    bodies = scene.surfaces.bodies
    members = [(k, geom) for k, at in enumerate(bodies) for geom in range(at.first, at.first + at.count)]
    kinds = np.asarray(scene.surfaces.shapes.columns.kind).reshape(-1, scene.system.topology.ngeom)

    def count(member: Array, counts: Array) -> Array:
        is_near = may_be_buried(_placed(scene, member[1]), scene.terrain)
        return counts.at[member[0]].add(is_near.astype(jnp.int32))

    meeting = np.array([x for x in members if kinds[:, x[1]].max() >= 0], np.int32)
    return over(meeting, count, jnp.zeros(len(bodies), jnp.int32))


def _at_center(poses: Poses, motions: Array, at: Body) -> Array:
    return jnp.concatenate(carried(poses, motions, at.lastdof, poses.xipos[at.body]))


def _limits(
    scene: Scene, response: Response, rates: tuple[Array, Array], slips: Array, is_near: Array
) -> Limits:
    """`rates` are the links' velocities, and the accelerations that they would have under the last load."""
    system, poses, bodies = scene.system, scene.smooth.poses, scene.surfaces.bodies
    dt, length = system.opt.timestep, scene.longest_path

    def find(k: Index, at: Body, limits: Limits) -> Limits:
        velocity, trend = (_at_center(poses, x, at) for x in rates)
        heading = velocity + dt * trend + slips[k]
        wrench, moments = _resistance(scene, at, velocity, heading)
        return with_row(
            limits, k, _limit(scene, response, at, Patch.of(moments), (wrench, velocity, heading, slips[k]))
        )

    def visit(k: Index, at: Body, limits: Limits) -> Limits:
        return when(is_near[k] != 0, functools.partial(find, k, at), limits)

    none = Limits(*(jnp.zeros((len(bodies), *shape), dt.dtype) for shape in ((6,), (), (length,), (6,))))
    return over_numbered(bodies, visit, none)


def _limit(scene: Scene, response: Response, at: Body, patch: Patch, vectors: tuple[Array, ...]) -> Limits:
    """Of one body, from the theory's wrench, its velocity, its heading and its remembered slip."""
    system, poses, length = scene.system, scene.smooth.poses, scene.longest_path
    stiffness = scene.terrain.soil.stiffness
    wrench = wrench_about(patch.center, vectors[0])
    velocity, heading, slip = (motion_at(patch.center, x) for x in vectors[1:])
    arm = poses.xipos[at.body] + patch.center - poses.origin[at.lastdof]
    slopes, inverse_inertia = on_path(system, response, at.lastdof, length, arm)
    wrench = stiffness * (wrench + steadying(patch, inverse_inertia, wrench, heading, slip))

    def project(level: Index, forces: Array) -> Array:
        return forces.at[level].set(dot(slopes[level], wrench))

    # Bodies that are welded together all answer to the same motion, so each must answer less.
    most_force = stiffness * patch.weight * at.sharing.astype(arm.dtype)
    weight = system.opt.timestep * most_force * patch.ease(inverse_inertia)
    return Limits(
        wrench=wrench_about(-patch.center, wrench),
        power=dot(wrench, velocity),
        forces=loop(0, length, project, empty((length,), arm.dtype)),
        slip=vectors[2] * (weight * lax.rsqrt(patch.squared_speed(heading))),
    )


def _resistance(scene: Scene, at: Body, velocity: Array, heading: Array) -> tuple[Array, Array]:
    """For a unit of stiffness: the wrench against this motion, and the moments of the elements' weights."""
    center = scene.smooth.poses.xipos[at.body]
    spin, slide = heading[:3], heading[3:]
    blur = dot(spin, spin) / 16

    def add(element: Element, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        motion = slide + cross(spin, element.point)
        # An element at the axis of a turn moves in all directions at once.
        way = motion * lax.rsqrt(dot(motion, motion) + blur * element.area + LEAST_SPEED**2)
        stress = law.resistance(element.normal, way, scene.terrain.soil.friction)
        force = (element.weight * element.leading(way)) * stress
        wrench = jnp.concatenate([cross(element.point, force), force])
        return sums[0] + wrench, sums[1] + point_moments(element.weight, element.point)

    def on_geom(k: Index, sums: Any) -> Any:
        geom = _exposed(scene, at, at.first + k)
        geom, terrain = geom._replace(center=geom.center - center), scene.terrain.about(center)
        # RK4 holds the load for a whole step. With the depth at its start, a body would sink too far.
        if scene.system.opt.integrator == "rk4":
            travel = scene.system.opt.timestep / 2 * (velocity[3:] + cross(velocity[:3], geom.center))
            terrain = terrain.about(travel)
        return over_elements(geom, scene.surfaces, terrain, add, sums)

    most = int(scene.surfaces.bodies.columns.count.max())
    return loop_used(at.count, most, on_geom, (jnp.zeros(6, center.dtype), jnp.zeros(10, center.dtype)))


def _shares(
    scene: Scene, response: Response, limits: Limits, forces: Array, guess: Array, is_near: Array
) -> Array:
    """Minimises the kinetic energy after the step, by projected Gauss-Seidel from the last step's shares.

    `forces` are the reduced forces without the ground.
    """
    system, bodies, length = scene.system, scene.surfaces.bodies, limits.forces.shape[1]

    def pushed(k: Index, change: Array, forces: Array) -> Array:
        def add(level: Index, forces: Array) -> Array:
            return forces.at[along_path(system, bodies[k].lastdof, level)[0]].add(
                change * limits.forces[k, level]
            )

        return loop(0, length, add, forces)

    def begin(k: Index, known: tuple[Array, Array]) -> tuple[Array, Array]:
        return known[0].at[k].set(guess[k]), pushed(k, guess[k], known[1])

    def improve(k: Index, known: tuple[Array, Array]) -> tuple[Array, Array]:
        shares, forces = known

        def add(level: Index, sums: Array) -> Array:
            dof, own = along_path(system, bodies[k].lastdof, level)[0], limits.forces[k, level]
            return sums + own * response.mobility[dof] * jnp.stack([forces[dof], own])

        gained, slope = system.opt.timestep * loop(0, length, add, jnp.zeros(2, forces.dtype))
        share = jnp.clip(shares[k] - _bounded_ratio(limits.power[k] + gained, slope), 0, 1)
        return shares.at[k].set(share), pushed(k, share - shares[k], forces)

    def where_near(update: Any) -> Any:
        return lambda k, known: when(is_near[k] != 0, functools.partial(update, k), known)

    forwards = np.arange(len(bodies), dtype=np.int32)
    order = (
        np.concatenate([forwards[:1], *[forwards[1:], forwards[-2::-1]] * _SWEEPS])
        if len(bodies) > 1
        else forwards
    )
    known = over(forwards, where_near(begin), (jnp.zeros_like(guess), indexed(forces)))
    return over(order, where_near(improve), known)[0]


def _bounded_ratio(x: Array, y: Array) -> Array:
    """x / y, within -2 and 2, with a finite slope as y vanishes."""
    is_within = (jnp.abs(x) < 2 * y) & (y > 1e-18)
    return jnp.where(is_within, x / jnp.where(is_within, y, 1), jnp.where(x < 0, -2, 2))
