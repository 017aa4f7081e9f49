"""The implicit part of Euler, implicitfast and implicit: the acceleration solves (M + dt D) qacc = force.

D holds the joints' damping. Under implicitfast it also holds that of actuators, tendons and fluid, and the
gyroscopic terms of loose bodies, which are not symmetric. Under implicit it holds the whole slope of the bias
force in their place.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.quaternions import quat_to_mat
from pallas_sim.geometry.vectors import cross, dot, matvec
from pallas_sim.kernels import Index, indexed, loop, over, plain
from pallas_sim.rigid.model.records import Joint
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import IMPLICIT, System
from pallas_sim.rigid.model.tables import Pattern
from pallas_sim.rigid.pipeline import unsymmetric
from pallas_sim.rigid.pipeline.unsymmetric import Triangles
from pallas_sim.rigid.smooth import ellipsoids, fluid, inertia, sparse_jacobian
from pallas_sim.rigid.smooth.actuation import over_damping_blocks
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.smooth.forces import bias_forces
from pallas_sim.rigid.smooth.kinematics import quat_at
from pallas_sim.rigid.smooth.spatial import inertia_times


def is_implicit(system: System) -> bool:
    return system.opt.integrator in IMPLICIT or system.topology.enabled("eulerdamp", "damper")


def solver(state: State, system: System, smooth: Smooth, mass: Array) -> Callable[..., Array]:
    """Factorises M + dt D, and returns the function that solves with it or with its transpose."""
    tree = system.topology
    matrix = _with_ellipsoids(system, smooth, _damped_mass(state, system, smooth, mass))
    if system.opt.integrator == "implicit":
        matrix = unsymmetric.add_bias_slope(system, smooth.poses, smooth.links, state.qvel, matrix)
        return unsymmetric.solver(tree, matrix)
    factor = inertia.factorize(tree, matrix.lower)

    def solve(force: Array, transposed: bool = False) -> Array:
        force = indexed(force)

        def solve_loose_body(at: Joint, qacc: Array) -> Array:
            gyroscopic = _gyroscopic_slope(state, smooth, at)
            block = _free_block(matrix, at.dofadr) + system.opt.timestep * gyroscopic
            dofs = ds(at.dofadr, 6)
            return qacc.at[dofs].set(solve_small(block.T if transposed else block, force[dofs]))

        qacc = inertia.back_solve(tree, factor, force)
        if system.opt.integrator != "implicitfast":
            return qacc
        return over(tree.loose_bodies, solve_loose_body, qacc)

    return solve


def _damped_mass(state: State, system: System, smooth: Smooth, mass: Array) -> Array:
    """M + dt D, with the terms that are always symmetric, in the layout of `inertia`."""
    tree = system.topology
    dt = system.opt.timestep
    damping = indexed(smooth.damping)

    def add_joint(dof: Index, matrix: Array) -> Array:
        return matrix.at[dof, tree.dof_depth[dof]].add(dt * damping[dof])

    def add_block(dof: Index, block: Array, matrix: Array) -> Array:
        for k, entries in enumerate(block):
            matrix = matrix.at[dof + k, ds(tree.dof_depth[dof], k + 1)].add(dt * entries[: k + 1])
        return matrix

    matrix = loop(0, tree.nv, add_joint, mass)
    if system.opt.integrator not in IMPLICIT:
        return matrix
    matrix = over_damping_blocks(system, state.qpos, smooth.actuation.damping, add_block, matrix)
    for pattern, values, weights in _sparse_dampers(system, smooth):
        matrix = sparse_jacobian.add_coupling(pattern, values, dt * weights, matrix)
    if smooth.drag is not None:
        matrix = fluid.add_damping(system, smooth.poses, smooth.drag, matrix)
    return matrix


def _with_ellipsoids(system: System, smooth: Smooth, matrix: Array) -> Triangles:
    if smooth.ellipsoid_damping is None:
        return Triangles(lower=matrix, upper=matrix)
    add = functools.partial(ellipsoids.add_damping, system, smooth.poses, smooth.ellipsoid_damping, matrix)
    return Triangles(lower=add(transposed=False), upper=add(transposed=True))


def times(state: State, system: System, smooth: Smooth, x: Array) -> Array:
    """D x."""
    x = indexed(x)

    def add_block(dof: Index, block: Array, product: Array) -> Array:
        run = ds(dof, len(block))
        return product.at[run].add(matvec(block, x[run]))

    def add_loose_body(at: Joint, product: Array) -> Array:
        return add_block(at.dofadr, _gyroscopic_slope(state, smooth, at), product)

    def bias(qvel: Array) -> Array:
        return plain(bias_forces(system, smooth.poses, smooth.links, indexed(qvel)))

    product = smooth.damping * x
    if system.opt.integrator not in IMPLICIT:
        return product
    product = over_damping_blocks(system, state.qpos, smooth.actuation.damping, add_block, product)
    for pattern, values, weights in _sparse_dampers(system, smooth):
        product = sparse_jacobian.add_coupled(pattern, values, weights, x, product)
    if smooth.drag is not None:
        product += fluid.damping_times(system, smooth.poses, smooth.drag, x)
    if smooth.ellipsoid_damping is not None:
        product += ellipsoids.damping_times(system, smooth.poses, smooth.ellipsoid_damping, x)
    if system.opt.integrator == "implicit":
        return product + jax.jvp(bias, (plain(state.qvel),), (plain(x),))[1]
    return over(system.topology.loose_bodies, add_loose_body, product)


def _sparse_dampers(system: System, smooth: Smooth) -> Iterator[tuple[Pattern, Array, Array]]:
    """The Jacobian and the damping of the tendons, and of the actuators that are not on joints."""
    tree = system.topology

    def kept(pattern: Pattern) -> Pattern:
        if system.opt.integrator == "implicit":
            return pattern
        return pattern._replace(
            couplings=pattern.couplings.select(pattern.couplings.columns.is_off_simple == 0)
        )

    if tree.tendons is not None and smooth.tendons is not None and smooth.tendon_damping is not None:
        yield kept(tree.tendons.pattern), smooth.tendons.jacobian, smooth.tendon_damping
    if tree.drives is not None and smooth.actuation.moments is not None:
        damping = smooth.actuation.damping[tree.drives.actuators]
        yield kept(tree.drives.pattern), smooth.actuation.moments, damping


def _free_block(matrix: Triangles, dof: Index) -> Array:
    """The dense 6 x 6 block of the free joint that starts at this DoF."""
    lower, upper = ([list(triangle[dof + i, ds(0, i + 1)]) for i in range(6)] for triangle in matrix)
    return jnp.stack(
        [jnp.stack([lower[i][j] if j <= i else upper[j][i] for j in range(6)]) for i in range(6)]
    )


def _gyroscopic_slope(state: State, smooth: Smooth, free: Joint) -> Array:
    """The derivative of a free body's bias force by its velocity; left out, a tumbling body gains energy.

    With C and I the coupling and rotational blocks of its mass matrix, the bias is ((R w) x C w, w x I w).
    """
    dof = free.dofadr
    axes = quat_to_mat(quat_at(state.qpos, free.qposadr + 3))
    spin = state.qvel[ds(dof + 3, 3)]
    turns = [smooth.poses.motion[dof + 3 + k] for k in range(3)]
    momenta = [inertia_times(smooth.links[dof + 5], turn) for turn in turns]
    coupling = jnp.stack([momentum[3:] for momentum in momenta], axis=1)
    rotational = jnp.array([[dot(turn, momentum) for momentum in momenta] for turn in turns])
    columns = [jnp.zeros(6, spin.dtype)] * 3
    for k, direction in enumerate(jnp.eye(3, dtype=spin.dtype)):
        force = cross(axes[:, k], matvec(coupling, spin)) + cross(matvec(axes, spin), coupling[:, k])
        torque = cross(direction, matvec(rotational, spin)) + cross(spin, rotational[:, k])
        columns.append(jnp.concatenate([force, torque]))
    return jnp.stack(columns, axis=1)


def solve_small(matrix: Array, b: Array) -> Array:
    """Gauss-Jordan elimination. The matrix is close to a mass matrix, so it needs no pivoting."""
    rows = list(jnp.concatenate([matrix, b[:, None]], axis=1))
    for k in range(len(rows)):
        pivot_row = rows[k] * (1 / rows[k][k])
        rows = [pivot_row if i == k else row - row[k] * pivot_row for i, row in enumerate(rows)]
    return jnp.stack([row[-1] for row in rows])
