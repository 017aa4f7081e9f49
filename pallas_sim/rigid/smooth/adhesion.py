"""Forces that pull along the normals of contacts: those of adhesion actuators, and of sticky geoms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot
from pallas_sim.kernels import Index, loop_used, over, row
from pallas_sim.rigid.model.records import BodyDrive
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.forces import joint_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.motion import carried


class Grip(NamedTuple):
    """A contact, which may be in its gap."""

    bodies: Array  # (2,) int32
    pos: Array  # (3,)
    normal: Array  # (3,) from the first body to the second
    stickiness: Array  # the pull of the geoms themselves


class Grips(NamedTuple):
    used: Array  # () int32
    each: Grip  # each field leads with the slots
    shares: Array  # (nbody,) one over the number of each body's contacts


def actuator_speeds(system: System, poses: Poses, grips: Grips, qvel: Array, velocity: Array) -> Array:
    """Sets the velocity of each adhesion actuator: the mean speed at which its body's contacts close."""
    tree = system.topology
    motions = link_motions(tree, poses, qvel)

    def add_up(slot: Index, speeds: Array) -> Array:
        grip = row(grips.each, slot)
        first, second = (carried(poses, motions, tree.body_lastdof[body], grip.pos) for body in grip.bodies)
        closing = dot(grip.normal, first.linear - second.linear)
        return speeds.at[grip.bodies[0]].add(closing).at[grip.bodies[1]].add(closing)

    speeds = loop_used(grips.used, len(grips.each.pos), add_up, jnp.zeros(tree.nbody, qvel.dtype))

    def of_drive(drive: BodyDrive, velocity: Array) -> Array:
        return velocity.at[drive.actuator].set(speeds[drive.body] * grips.shares[drive.body])

    return over(tree.body_drives, of_drive, velocity)


def actuator_pull(system: System, poses: Poses, grips: Grips, force: Array) -> Array:
    """The generalised force of the adhesion actuators, each of which its body's contacts share equally."""

    def share_out(drive: BodyDrive, pulls: Array) -> Array:
        return pulls.at[drive.body].add(force[drive.actuator] * grips.shares[drive.body])

    pulls = over(system.topology.body_drives, share_out, jnp.zeros(system.nbody, force.dtype))
    return _pull(system, poses, grips, pulls)


def sticky_pull(system: System, poses: Poses, grips: Grips) -> Array:
    return _pull(system, poses, grips, None)


def _pull(system: System, poses: Poses, grips: Grips, of_bodies: Array | None) -> Array:
    """Each contact pulls with the sum of its two bodies' values, or else with its stickiness."""
    tree = system.topology

    def apply(slot: Index, wrenches: Array) -> Array:
        grip = row(grips.each, slot)
        size = grip.stickiness if of_bodies is None else of_bodies[grip.bodies[0]] + of_bodies[grip.bodies[1]]
        for sign, body in zip((1, -1), grip.bodies):
            last, force = tree.body_lastdof[body], sign * size * grip.normal
            moment = cross(grip.pos - poses.origin[jnp.maximum(last, 0)], force)
            wrenches = wrenches.at[last + 1].add(jnp.concatenate([moment, force]))
        return wrenches

    zeros = jnp.zeros((tree.nv + 1, 6), poses.xpos.dtype)
    return joint_forces(system, poses, loop_used(grips.used, len(grips.each.pos), apply, zeros)[1:])
