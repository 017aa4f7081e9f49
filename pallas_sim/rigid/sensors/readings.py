"""The quantities that sensors share. Each is computed when a sensor first asks for it."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, vecmat
from pallas_sim.kernels import Index, add, get, get_all, loop, over, put
from pallas_sim.rigid.constraints.reactions import Pressed, Reactions
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import Pattern
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.smooth.forces import gravity_of, mass_times
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached, inertial_axes
from pallas_sim.rigid.smooth.motion import carried, link_rates, point_acceleration


@dataclasses.dataclass
class Readings:
    """Ask for a cached property before the loop that uses it, since a loop's tracers must not outlive it."""

    state: State
    smooth: Smooth
    reactions: Reactions

    @property
    def system(self) -> System:
        return self.reactions.system

    @property
    def poses(self) -> Poses:
        return self.smooth.poses

    def vector(self, name: str) -> Array:
        """An array from which sensors copy entries."""
        actuation, tendons = self.smooth.actuation, self.smooth.tendons
        known = {"qpos": self.state.qpos, "qvel": self.state.qvel, "time": self.state.time}
        known |= {"qfrc_actuator": actuation.qfrc, "actuator_force": actuation.force}
        known |= {"actuator_length": actuation.length, "actuator_velocity": actuation.velocity}
        if tendons is not None:
            known |= {"ten_length": tendons.length, "ten_velocity": tendons.velocity}
        return (known[name] if name in known else getattr(self, name)).reshape(-1)

    @functools.cached_property
    def frames(self) -> Callable[[Index], tuple[Index, Pose]]:
        """A function from a frame's number to the last DoF that moves it, and its pose."""
        system, tree = self.system, self.system.topology
        own = jnp.zeros_like(system.body_pos), jnp.zeros_like(system.body_quat).at[:, 0].set(1)
        pos = jnp.concatenate([own[0], system.body_ipos, system.geom_pos, system.site_pos, system.cam_pos])
        quat = jnp.concatenate(
            [own[1], system.body_iquat, system.geom_quat, system.site_quat, system.cam_quat]
        )

        def frame(k: Index) -> tuple[Index, Pose]:
            body = get(tree.sensors.frame_bodyid, k)
            return get(tree.body_lastdof, body), attached(self.poses, body, get_all((pos, quat), k))

        return frame

    @functools.cached_property
    def rates(self) -> tuple[Array, Array]:
        return link_rates(self.system.topology, self.poses, self.state.qvel, self.reactions.qacc)

    def felt(self, rates: tuple[Array, Array], last: Index, point: Array) -> tuple[Array, Array]:
        """The angular acceleration of a point, and the linear one less gravity."""
        angular, linear = point_acceleration(self.poses, rates, last, point)
        return angular, linear - gravity_of(self.system)

    def _per_body(self, size: int, value: Callable[[Index], Array]) -> Array:
        room = lax.empty((self.system.nbody, size), self.state.qpos.dtype)
        return loop(0, self.system.nbody, lambda body, out: put(out, value(body), body), room)

    def _over_subtrees(self, values: Array, shifted: Callable[[Array, Array], Array]) -> Array:
        """Sums up the tree. `shifted(value, arm)` refers a child's value to its parent's centre of mass."""
        tree, xipos = self.system.topology, self.poses.xipos

        def pass_up(body: Index, parent: Index, values: Array) -> Array:
            return add(values, shifted(get(values, body), get(xipos, body) - get(xipos, parent)), parent)

        edges = np.column_stack([np.arange(tree.nbody, dtype=np.int32), tree.body_parentid])
        return over(edges[:0:-1], pass_up, values)

    def _total_wrenches(self, wrenches: Array) -> Array:
        """(nbody, 6), torque first: each subtree's sum, about its first body's centre of mass."""
        return self._over_subtrees(
            wrenches, lambda x, arm: jnp.concatenate([x[:3] + cross(arm, x[3:]), x[3:]])
        )

    @functools.cached_property
    def _masses(self) -> tuple[Array, Array]:
        """Each subtree's mass, at least TINY, and its centre as seen from the first body's."""
        own = self._per_body(4, lambda body: jnp.pad(get(self.system.body_mass, body, size=1), (3, 0)))
        sums = self._over_subtrees(own, lambda x, arm: jnp.append(x[:3] + x[3] * arm, x[3]))
        mass = jnp.maximum(sums[:, 3:], TINY)
        return mass, sums[:, :3] / mass

    @property
    def subtree_com(self) -> Array:
        return self.poses.in_world(self.poses.xipos + self._masses[1])

    def _spin_momentum(self, body: Index, spin: Array) -> Array:
        axes = inertial_axes(self.system, self.poses, body)
        return matvec(axes, get(self.system.body_inertia, body) * vecmat(spin, axes))

    def _center(self, body: Index) -> tuple[Index, Array]:
        return get(self.system.topology.body_lastdof, body), get(self.poses.xipos, body)

    @functools.cached_property
    def _momenta(self) -> Array:
        velocities = self.rates[0]

        def momentum(body: Index) -> Array:
            spin, velocity = carried(self.poses, velocities, *self._center(body))
            return jnp.concatenate(
                [self._spin_momentum(body, spin), get(self.system.body_mass, body) * velocity]
            )

        return self._total_wrenches(self._per_body(6, momentum))

    @property
    def subtree_linvel(self) -> Array:
        return self._momenta[:, 3:] / self._masses[0]

    @property
    def subtree_angmom(self) -> Array:
        return self._momenta[:, :3] - jnp.cross(self._masses[1], self._momenta[:, 3:])

    @property
    def kinetic_energy(self) -> Array:
        return (
            dot(self.state.qvel, mass_times(self.system, self.poses, self.smooth.links, self.state.qvel)) / 2
        )

    @property
    def ten_actuator_force(self) -> Array:
        drives, force = self.system.topology.drives, self.smooth.actuation.force
        totals = jnp.zeros_like(self.system.tendon_margin)
        return (
            totals
            if drives is None
            else over(drives.tendons, lambda k, t, x: add(x, get(force, k), t), totals)
        )

    @functools.cached_property
    def line_forces(self) -> Array:
        return self.reactions.on_lines()

    @functools.cached_property
    def limit_forces(self) -> tuple[Array, Array]:
        """The sizes of those at the lower and at the upper ends. With a wide margin, both act at once."""
        add_up = functools.partial(self.reactions.on_joints, "limits", jnp.zeros_like(self.state.qvel))
        return add_up(lambda x: jnp.where(x > 0, x, 0)), add_up(lambda x: jnp.where(x < 0, -x, 0))

    def _take(self, wrenches: Array, body: Index, torque: Array, force: Array, point: Array) -> Array:
        moment = torque + cross(point - get(self.poses.xipos, body), force)
        return add(wrenches, -jnp.concatenate([moment, force]), body)

    def _take_loads(self, wrenches: Array, pattern: Pattern, loads: Array, forces: Array) -> Array:
        def take(row: Index, load: Index, body: Index, sign: Index, wrenches: Array) -> Array:
            (torque, force, point), size = get(loads, load), get(forces, row) * sign.astype(forces.dtype)
            return self._take(wrenches, body, size * torque, size * force, point)

        return over(pattern.bodies, take, wrenches)

    def _tendon_forces(self) -> Array:
        tree, total, lines = self.system.topology, self.smooth.tendon_force, self.reactions.rows.lines
        pulls = []
        if tree.drives is not None:
            forces = self.smooth.actuation.force[tree.drives.actuators]
            pulls.append((tree.drives.pattern, forces, self.system.actuator_gear[:, 0]))
        if tree.lines is not None and lines is not None:
            pulls.append((tree.lines.pattern, self.line_forces, lines.terms.factors.reshape(-1)))

        def pull(
            forces: Array, factors: Array, row: Index, tendon: Index, factor: Index, total: Array
        ) -> Array:
            return add(total, get(forces, row) * get(factors, factor), tendon)

        for pattern, forces, factors in pulls:
            total = over(pattern.tendons, functools.partial(pull, forces, factors), total)
        return total

    @functools.cached_property
    def joint_wrenches(self) -> Array:
        """What each body's parent exerts on it: all that its subtree needs, less what acts from outside."""
        tree, rates, lines = self.system.topology, self.rates, self.reactions.rows.lines

        def needed(body: Index) -> Array:
            spin, (angular, linear) = (
                carried(self.poses, rates[0], *self._center(body))[0],
                self.felt(rates, *self._center(body)),
            )
            torque = self._spin_momentum(body, angular) + cross(spin, self._spin_momentum(body, spin))
            applied = get(self.state.xfrc_applied, body)
            return jnp.concatenate(
                [torque - applied[3:], get(self.system.body_mass, body) * linear - applied[:3]]
            )

        def press(_: Index, pressed: Pressed, wrenches: Array) -> Array:
            force, torque = pressed.in_world()
            for sign, geom in zip((-1, 1), pressed.contact.geoms):
                body = get(tree.geom_bodyid, geom)
                wrenches = self._take(wrenches, body, sign * torque, sign * force, pressed.contact.pos)
            return wrenches

        wrenches = self.reactions.over_contacts(press, self._per_body(6, needed))
        if tree.lines is not None and lines is not None:
            loads = lines.terms.loads.reshape(-1, 3, 3)
            wrenches = self._take_loads(wrenches, tree.lines.pattern, loads, self.line_forces)
        if tree.tendons is not None and self.smooth.tendons is not None:
            wrenches = self._take_loads(
                wrenches, tree.tendons.pattern, self.smooth.tendons.loads, self._tendon_forces()
            )
        # As in MuJoCo, what acts on the world itself does not count.
        return self._total_wrenches(put(wrenches, jnp.zeros(6, wrenches.dtype), 0))
