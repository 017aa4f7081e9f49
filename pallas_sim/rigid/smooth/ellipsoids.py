"""MuJoCo's ellipsoid fluid model: drag, lift and added mass for each geom that asks for it.

A flow is a geom's velocity through the fluid and then its spin, and a load is a force and then a torque. Both
are along the geom's own axes. The formulas are those of MuJoCo's documentation, under "Fluid forces".
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, unit, vecmat
from pallas_sim.kernels import Index, empty, indexed, loop, over, over_numbered
from pallas_sim.rigid.model.records import Immersed
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import CAPSULE, CYLINDER, SPHERE, table
from pallas_sim.rigid.model.variants import batch_geom_types, geom_type
from pallas_sim.rigid.smooth.forces import joint_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame
from pallas_sim.rigid.smooth.motion import carried

# The 15-point Gauss-Kronrod rule on (-1, 1), from its middle outwards. MuJoCo's added masses are those of
# this rule, which for a thin wing differ from the exact integral.
_NODES: tuple[float, ...] = (0.0, 0.207784955007898, 0.405845151377397, 0.586087235467691, 0.741531185599394)
_NODES += (0.864864423359769, 0.949107912342759, 0.991455371120813)
_WEIGHTS: tuple[float, ...] = (
    0.209482141084728,
    0.204432940075298,
    0.190350578064785,
    0.169004726639267,
    0.140653259715525,
)
_WEIGHTS += (0.104790010322250, 0.063092092629979, 0.022935322010529)
_STILL = 1e-9  # m/s or rad/s. Below this, the second derivatives of a direction overflow in float32.


def _semi_axes(kind: Index, size: Array) -> tuple[Array, Array, Array]:
    x, y, z = (size[..., k] for k in range(3))
    is_round = (kind == SPHERE) | (kind == CAPSULE) | (kind == CYLINDER)
    half_length = jnp.where(kind == SPHERE, x, jnp.where(kind == CAPSULE, x + y, y))
    return x, jnp.where(is_round, x, y), jnp.where(is_round, half_length, z)


def added_masses(system: System) -> Array | None:
    """For each immersed geom in turn, three masses and three moments of inertia, for a unit density.

    They follow from its size (Tuckerman, 1925). This runs outside the kernel, on any batch of sizes.
    """
    geoms = np.asarray(system.topology.immersed_geoms.columns.geom)
    if not len(geoms):
        return None
    size, kind = system.geom_size[..., geoms, :], batch_geom_types(system)[..., geoms]
    shape = np.broadcast_shapes(size.shape[:-1], kind.shape)
    size, kind = jnp.broadcast_to(size, (*shape, 3)), jnp.broadcast_to(kind, shape)
    a = jnp.stack(_semi_axes(kind, size), axis=-1)
    b, c = (jnp.roll(a, -k, axis=-1) for k in (1, 2))
    kappa = _shape_integral(b / a, c / a)
    difference = jnp.roll(kappa, -1, axis=-1) - jnp.roll(kappa, -2, axis=-1)
    gap = b**2 - c**2
    moment = gap**2 * abs(difference) / jnp.maximum(abs(2 * gap + (b**2 + c**2) * difference), 1e-14) / 5
    volume = 4 / 3 * jnp.pi * a * b * c
    added = jnp.concatenate([volume * kappa / jnp.maximum(2 - kappa, 1e-14), volume * moment], axis=-1)
    return added.reshape(*size.shape[:-2], -1)


def _shape_integral(b: Array, c: Array) -> Array:
    """The integral of ((1 + t)^3 (1 + t / b^2) (1 + t / c^2))^-1/2 over all positive t."""
    x = (1 + np.concatenate([-np.array(_NODES[:0:-1]), _NODES])) / 2
    weights = np.array(_WEIGHTS[:0:-1] + _WEIGHTS) / 2 * x**2 * (3 - x) / (1 - x) ** 3
    places, weights = (np.reshape(y, (-1,) + (1,) * b.ndim) for y in (x**3 / (1 - x) ** 2, weights))
    b, c = b[None], c[None]
    scale = (b * c) ** 0.4
    t = scale * places.astype(b.dtype)
    integrand = 1 / (1 + t) / jnp.sqrt(1 + t) / jnp.sqrt(1 + t / b**2) / jnp.sqrt(1 + t / c**2)
    return jnp.sum(scale * weights.astype(b.dtype) * integrand, axis=0)


def _direction(vector: Array) -> tuple[Array, Array]:
    return unit(jnp.where(dot(vector, vector) > _STILL**2, vector, 0))


def _load(system: System, k: Index, immersed: Immersed, flow: Array) -> Array:
    density, viscosity, added = system.opt.density, system.opt.viscosity, system._invweight.added_mass
    assert density is not None and viscosity is not None and added is not None
    assert system.geom_fluid is not None
    interaction, blunt, slender, angular, kutta, magnus = system.geom_fluid[immersed.geom]
    sizes = jnp.stack(_semi_axes(geom_type(system, immersed.geom), system.geom_size[immersed.geom]))
    # Powers of the sizes of an insect's wing would underflow, so they are in units of the largest.
    largest = jnp.max(sizes)
    x, y, z = shape = sizes / largest
    middle = jnp.maximum(jnp.minimum(x, y), jnp.minimum(jnp.maximum(x, y), z))
    velocity, spin = flow[:3], flow[3:]

    heading, speed = _direction(velocity)
    normal = jnp.stack([y * z, z * x, x * y]) ** 2 * heading
    facing = jnp.maximum(dot(normal, heading), TINY)
    normal /= facing
    projected = jnp.sqrt(facing * dot(normal, normal))  # the area that the flow meets, over pi largest^2
    area = jnp.pi * largest**2
    lift = kutta * area * projected / dot(normal, normal) * cross(cross(normal, velocity), velocity)
    lift += magnus * 4 / 3 * area * largest * x * y * z * cross(spin, velocity)
    drag = area * speed * (blunt * projected + slender * (middle - projected))

    swept = shape * jnp.stack([jnp.maximum(y, z), jnp.maximum(z, x), jnp.maximum(x, y)]) ** 4
    turning = (
        8 / 15 * area * largest**3 * _direction(spin * (angular * swept + slender * (middle - swept)))[1]
    )

    momenta = indexed(added)[jax.ds(6 * k, 6)] * flow
    diameter = 2 / 3 * jnp.sum(sizes)
    force = lift + cross(momenta[:3], spin) - drag * velocity
    torque = cross(momenta[:3], velocity) + cross(momenta[3:], spin) - turning * spin
    viscous = jnp.pi * diameter * jnp.concatenate([3 * velocity, diameter**2 * spin])
    load = density * jnp.concatenate([force, torque]) - viscosity * viscous
    return jnp.where(system.body_mass[immersed.body] < TINY, 0, interaction) * load


class _Frame(NamedTuple):
    """Of a geom that the DoF `lastdof` moves."""

    poses: Poses
    lastdof: Index
    pos: Array
    axes: Array

    def local(self, linear: Array, angular: Array) -> Array:
        return jnp.concatenate([vecmat(linear, self.axes), vecmat(angular, self.axes)])

    def flow(self, motions: Array, wind: Array | int = 0) -> Array:
        spin, velocity = carried(self.poses, motions, self.lastdof, self.pos)
        return self.local(velocity - wind, spin)

    def flow_of(self, dof: Index) -> Array:
        motion = self.poses.motion[dof]
        return self.local(motion[3:] + cross(motion[:3], self.pos - self.poses.origin[dof]), motion[:3])

    def add_load(self, load: Array, wrenches: Array) -> Array:
        force = matvec(self.axes, load[:3])
        moment = matvec(self.axes, load[3:]) + cross(self.pos - self.poses.origin[self.lastdof], force)
        return wrenches.at[self.lastdof].add(jnp.concatenate([moment, force]))


def _frame(system: System, poses: Poses, immersed: Immersed) -> _Frame:
    pos, axes = geom_frame(system, poses, immersed.geom)
    return _Frame(poses=poses, lastdof=immersed.lastdof, pos=pos, axes=axes)


def ellipsoid_forces(system: System, poses: Poses, qvel: Array) -> Array:
    tree, wind = system.topology, system.opt.wind
    assert wind is not None
    velocities = link_motions(tree, poses, qvel)

    def resist(k: Index, immersed: Immersed, wrenches: Array) -> Array:
        frame = _frame(system, poses, immersed)
        return frame.add_load(_load(system, k, immersed, frame.flow(velocities, wind)), wrenches)

    wrenches = over_numbered(tree.immersed_geoms, resist, jnp.zeros((tree.nv, 6), qvel.dtype))
    return joint_forces(system, poses, wrenches)


def ellipsoid_damping(system: System, poses: Poses, qvel: Array) -> Array:
    """(geoms, 6, 6): minus each load's slope in the flow, or what the integrator keeps of that."""
    tree, wind = system.topology, system.opt.wind
    assert wind is not None
    velocities = link_motions(tree, poses, qvel)
    directions = table(np.eye(6), qvel.dtype.type)

    def differentiate(k: Index, immersed: Immersed, damping: Array) -> Array:
        flow = _frame(system, poses, immersed).flow(velocities, wind)

        def along(j: Index, columns: Array) -> Array:
            _, slope = jax.jvp(lambda flow: _load(system, k, immersed, flow), (flow,), (directions[j],))
            return columns.at[j].set(-slope)

        own = loop(0, 6, along, jnp.zeros((6, 6), flow.dtype)).T
        if system.opt.integrator == "implicitfast":
            own = jnp.where(immersed.is_loose != 0, own, (own + own.T) / 2)
        return damping.at[k].set(own)

    return over_numbered(
        tree.immersed_geoms, differentiate, empty((len(tree.immersed_geoms), 6, 6), qvel.dtype)
    )


def _is_diagonal(system: System, immersed: Immersed) -> Index:
    """Where the mass matrix is diagonal, MuJoCo's implicitfast keeps only the diagonal of the damping too."""
    is_simple = (system.topology.dof_simplenum[immersed.lastdof] > 0) & (immersed.is_loose == 0)
    return is_simple & (system.opt.integrator == "implicitfast")


def damping_times(system: System, poses: Poses, damping: Array, x: Array) -> Array:
    """The product of x with that damping, as the DoFs feel it."""
    tree, geoms = system.topology, system.topology.immersed_geoms
    motions = link_motions(tree, poses, x)
    is_diagonal = _is_diagonal(system, geoms.columns)

    def resist(k: Index, wrenches: Array) -> Array:
        frame = _frame(system, poses, geoms[k])
        return frame.add_load(matvec(damping[k], frame.flow(motions)), wrenches)

    def add_diagonal(place: Array, product: Array) -> Array:
        k, dof = place
        flow = _frame(system, poses, geoms[k]).flow_of(dof)
        return product.at[dof].add(dot(flow, matvec(damping[k], flow)) * x[dof])

    wrenches = over(table(np.flatnonzero(~is_diagonal)), resist, jnp.zeros((tree.nv, 6), x.dtype))
    paths = tree.dof_path[geoms.columns.lastdof]
    places = [(k, dof) for k in np.flatnonzero(is_diagonal) for dof in np.unique(paths[k])]
    return over(table(places), add_diagonal, joint_forces(system, poses, wrenches))


def add_damping(system: System, poses: Poses, damping: Array, matrix: Array, *, transposed: bool) -> Array:
    """Adds the lower triangle of that matrix or of its transpose, times the time step."""
    tree = system.topology

    def of_geom(k: Index, immersed: Immersed, matrix: Array) -> Array:
        frame = _frame(system, poses, immersed)

        def of_row(level: Index, matrix: Array) -> Array:
            dof = tree.dof_path[immersed.lastdof, level]
            flow = system.opt.timestep * frame.flow_of(dof)
            load = matvec(damping[k], flow) if transposed else vecmat(flow, damping[k])

            def couple(above: Index, matrix: Array) -> Array:
                return matrix.at[dof, above].add(dot(frame.flow_of(tree.dof_path[dof, above]), load))

            return loop(jnp.where(_is_diagonal(system, immersed), level, 0), level + 1, couple, matrix)

        return loop(0, tree.dof_depth[immersed.lastdof] + 1, of_row, matrix)

    return over_numbered(tree.immersed_geoms, of_geom, matrix)
