"""The quantities that sensors share. Each is computed when a sensor first asks for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.quaternions import UPRIGHT
from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, vecmat
from pallas_sim.kernels import Index, empty, indexed, loop, over, row, with_row
from pallas_sim.rigid.constraints.reactions import Pressed, Reactions
from pallas_sim.rigid.model.records import BodyLoad, Branch, Camera, TendonDrive, TendonPull
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import Pattern
from pallas_sim.rigid.sensors.cameras import tracking_pose
from pallas_sim.rigid.sensors.energy import potential_energy
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.smooth.forces import gravity_of, mass_times, tendon_drift
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached, inertial_axes
from pallas_sim.rigid.smooth.motion import LinkRates, PointMotion, carried, link_rates, point_acceleration
from pallas_sim.rigid.smooth.tendons import inertial_jacobian


class SensedFrame(NamedTuple):
    pose: Pose
    lastdof: Index  # the last DoF that moves it


class _Subtrees(NamedTuple):
    mass: Array  # (nbody, 1) at least TINY
    center: Array  # (nbody, 3) of mass, as seen from that of the first body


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
        """An array from which sensors copy entries: one that is at hand, or the property of this name."""
        actuation, tendons = self.smooth.actuation, self.smooth.tendons
        at_hand = {
            "qpos": self.state.qpos,
            "qvel": self.state.qvel,
            "time": self.state.time,
            "qfrc_actuator": actuation.qfrc,
            "actuator_force": actuation.force,
            "actuator_length": actuation.length,
            "actuator_velocity": actuation.velocity,
        }
        if tendons is not None:
            at_hand |= {"ten_length": tendons.length, "ten_velocity": tendons.velocity}
        return indexed((at_hand[name] if name in at_hand else getattr(self, name)).reshape(-1))

    @functools.cached_property
    def frames(self) -> Callable[[Index], SensedFrame]:
        """A function of a frame's number, as `SensorTables.frame_bodyid` counts them."""
        system, cameras = self.system, self.system.topology.sensors.cameras
        mounts = Pose(pos=system.cam_pos, quat=system.cam_quat)
        if not len(tracking := cameras.select(cameras.columns.mode != 0)):
            return self.frames_with(mounts)
        centers = self.subtree_centers

        def track(camera: Camera, mounts: Pose) -> Pose:
            return with_row(mounts, camera.camera, tracking_pose(system, self.poses, centers, camera))

        return self.frames_with(over(tracking, track, mounts))

    def frames_with(self, cameras: Pose) -> Callable[[Index], SensedFrame]:
        """`frames`, if the cameras have these poses on their bodies."""
        system, tree = self.system, self.system.topology
        origins = jnp.zeros_like(system.body_pos)
        upright = jnp.tile(jnp.array(UPRIGHT, origins.dtype), (tree.nbody, 1))
        local = Pose(
            pos=jnp.concatenate([origins, system.body_ipos, system.geom_pos, system.site_pos, cameras.pos]),
            quat=jnp.concatenate(
                [upright, system.body_iquat, system.geom_quat, system.site_quat, cameras.quat]
            ),
        )

        def frame(k: Index) -> SensedFrame:
            body = tree.sensors.frame_bodyid[k]
            return SensedFrame(
                pose=attached(self.poses, body, row(local, k)), lastdof=tree.body_lastdof[body]
            )

        return frame

    @functools.cached_property
    def rates(self) -> LinkRates:
        return link_rates(self.system.topology, self.poses, self.state.qvel, self.reactions.qacc)

    def felt(self, rates: LinkRates, last: Index, point: Array) -> PointMotion:
        """The acceleration of a point, less gravity."""
        angular, linear = point_acceleration(self.poses, rates, last, point)
        return PointMotion(angular=angular, linear=linear - gravity_of(self.system))

    def _per_body(self, size: int, value: Callable[[Index], Array]) -> Array:
        room = empty((self.system.nbody, size), self.state.qpos.dtype)
        return loop(0, self.system.nbody, lambda body, out: out.at[body].set(value(body)), room)

    def _over_subtrees(self, values: Array, shifted: Callable[[Array, Array], Array]) -> Array:
        """Sums up the tree. `shifted(value, arm)` refers a child's value to its parent's centre of mass."""

        def pass_up(branch: Branch, values: Array) -> Array:
            arm = self.poses.xipos[branch.child] - self.poses.xipos[branch.parent]
            return values.at[branch.parent].add(shifted(values[branch.child], arm))

        return over(self.system.topology.body_branches, pass_up, values)

    def _total_wrenches(self, wrenches: Array) -> Array:
        """(nbody, 6), torque first: each subtree's sum, about its first body's centre of mass."""

        def shifted(wrench: Array, arm: Array) -> Array:
            return jnp.concatenate([wrench[:3] + cross(arm, wrench[3:]), wrench[3:]])

        return self._over_subtrees(wrenches, shifted)

    @functools.cached_property
    def _subtrees(self) -> _Subtrees:
        # Each row is a first moment and then a mass.
        own = self._per_body(4, lambda body: jnp.pad(self.system.body_mass[ds(body, 1)], (3, 0)))
        sums = self._over_subtrees(own, lambda x, arm: jnp.append(x[:3] + x[3] * arm, x[3]))
        mass = jnp.maximum(sums[:, 3:], TINY)
        return _Subtrees(mass=mass, center=sums[:, :3] / mass)

    @functools.cached_property
    def subtree_centers(self) -> Array:
        """`subtree_com`, counted from the anchor of the poses."""
        return indexed(self.poses.xipos + self._subtrees.center)

    @property
    def subtree_com(self) -> Array:
        return self.poses.in_world(self.subtree_centers)

    def _spin_momentum(self, body: Index, spin: Array) -> Array:
        axes = inertial_axes(self.system, self.poses, body)
        return matvec(axes, self.system.body_inertia[body] * vecmat(spin, axes))

    @functools.cached_property
    def _momenta(self) -> Array:
        velocities = self.rates.velocities

        def momentum(body: Index) -> Array:
            last = self.system.topology.body_lastdof[body]
            spin, velocity = carried(self.poses, velocities, last, self.poses.xipos[body])
            return jnp.concatenate([self._spin_momentum(body, spin), self.system.body_mass[body] * velocity])

        return self._total_wrenches(self._per_body(6, momentum))

    @property
    def subtree_linvel(self) -> Array:
        given = self.system._invweight.subtree_mass
        mass = self._subtrees.mass if given is None else jnp.maximum(given, TINY)[:, None]
        return self._momenta[:, 3:] / mass

    @property
    def subtree_angmom(self) -> Array:
        return self._momenta[:, :3] - jnp.cross(self._subtrees.center, self._momenta[:, 3:])

    @property
    def kinetic_energy(self) -> Array:
        qvel = self.state.qvel
        return dot(qvel, mass_times(self.system, self.poses, self.smooth.links, qvel)) / 2

    @property
    def potential_energy(self) -> Array:
        tendons = self.smooth.tendons
        return potential_energy(self.system, self.poses, self.state.qpos, tendons and tendons.length)

    @property
    def ten_actuator_force(self) -> Array:
        def add_up(drive: TendonDrive, totals: Array) -> Array:
            return totals.at[drive.tendon].add(self.smooth.actuation.force[drive.actuator])

        drives = self.system.topology.drives
        zeros = jnp.zeros_like(self.system.tendon_margin)
        return zeros if drives is None else over(drives.tendons, add_up, zeros)

    @functools.cached_property
    def sparse_forces(self) -> Array:
        return self.reactions.on_sparse_rows()

    @functools.cached_property
    def limit_forces(self) -> tuple[Array, Array]:
        """The sizes of those at the lower and at the upper ends. With a wide margin, both act at once."""
        add_up = functools.partial(self.reactions.on_joints, "limits", jnp.zeros_like(self.state.qvel))
        return add_up(lambda x: jnp.where(x > 0, x, 0)), add_up(lambda x: jnp.where(x < 0, -x, 0))

    def _take(self, wrenches: Array, body: Index, torque: Array, force: Array, point: Array) -> Array:
        moment = torque + cross(point - self.poses.xipos[body], force)
        return wrenches.at[body].add(-jnp.concatenate([moment, force]))

    def _take_loads(self, wrenches: Array, pattern: Pattern, loads: Array, forces: Array) -> Array:
        def take(taken: BodyLoad, wrenches: Array) -> Array:
            torque, force, point = indexed(loads)[taken.load]
            size = forces[taken.row] * taken.sign.astype(forces.dtype)
            return self._take(wrenches, taken.body, size * torque, size * force, point)

        return over(pattern.bodies, take, wrenches)

    def _tendon_forces(self) -> Array:
        """The passive ones, and those of the actuators and the constraints that pull on tendons."""
        tree, sparse = self.system.topology, self.reactions.rows.sparse

        def add_pulls(pattern: Pattern, forces: Array, factors: Array, totals: Array) -> Array:
            forces, factors = indexed((forces, factors))

            def add_pull(pull: TendonPull, totals: Array) -> Array:
                return totals.at[pull.tendon].add(forces[pull.row] * factors[pull.factor])

            return over(pattern.tendons, add_pull, totals)

        totals = self.smooth.tendon_force
        assert totals is not None
        if self.system.tendon_armature is not None:
            speeding = sparse_jacobian.times(*inertial_jacobian(self.system, self.poses), self.reactions.qacc)
            drift = tendon_drift(self.system, self.poses, self.state.qvel)
            totals = indexed(totals - self.system.tendon_armature * (speeding + drift))
        if tree.drives is not None:
            forces = self.smooth.actuation.force[tree.drives.actuators]
            totals = add_pulls(tree.drives.pattern, forces, self.system.actuator_gear[:, 0], totals)
        if tree.sparse_rows is not None and sparse is not None:
            factors = sparse.terms.factors.reshape(-1)
            totals = add_pulls(tree.sparse_rows.pattern, self.sparse_forces, factors, totals)
        return totals

    @functools.cached_property
    def joint_wrenches(self) -> Array:
        """What each body's parent exerts on it: all that its subtree needs, less what acts from outside."""
        tree, rates = self.system.topology, self.rates
        sparse, tendons = self.reactions.rows.sparse, self.smooth.tendons

        def needed(body: Index) -> Array:
            last, center = tree.body_lastdof[body], self.poses.xipos[body]
            spin = carried(self.poses, rates.velocities, last, center).angular
            felt = self.felt(rates, last, center)
            torque = self._spin_momentum(body, felt.angular) + cross(spin, self._spin_momentum(body, spin))
            force = self.system.body_mass[body] * felt.linear
            applied = self.state.xfrc_applied[body]
            return jnp.concatenate([torque - applied[3:], force - applied[:3]])

        def press(_: Index, pressed: Pressed, wrenches: Array) -> Array:
            force, torque = pressed.in_world()
            for sign, geom in zip((-1, 1), pressed.contact.geoms):
                body = tree.geom_bodyid[geom]
                wrenches = self._take(wrenches, body, sign * torque, sign * force, pressed.contact.pos)
            return wrenches

        wrenches = self.reactions.over_contacts(press, self._per_body(6, needed))
        if tree.sparse_rows is not None and sparse is not None:
            loads = sparse.terms.loads.reshape(-1, 3, 3)
            wrenches = self._take_loads(wrenches, tree.sparse_rows.pattern, loads, self.sparse_forces)
        if tree.tendons is not None and tendons is not None:
            wrenches = self._take_loads(wrenches, tree.tendons.pattern, tendons.loads, self._tendon_forces())
        # As in MuJoCo, what acts on the world itself does not count.
        return self._total_wrenches(wrenches.at[0].set(0))
