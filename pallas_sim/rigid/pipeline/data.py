"""What `forward`, `step_with_data` and `inverse` report."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import Index, with_row
from pallas_sim.pytree import Struct
from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.constraints.assemble import mechanism_rows
from pallas_sim.rigid.constraints.reactions import Pressed, Reactions
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.adhering import with_adhesion
from pallas_sim.rigid.pipeline.body_frames import body_axes, centered_inertias, centered_motion, joint_axes
from pallas_sim.rigid.pipeline.stages import Dynamics, reactions_of
from pallas_sim.rigid.pipeline.step import forward_dynamics
from pallas_sim.rigid.sensors import Readings, read_sensors
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics
from pallas_sim.rigid.smooth.forces import mass_times
from pallas_sim.rigid.smooth.kinematics import geom_frames, site_frames


class Contacts(Struct):
    """The contacts of one environment, as `Data.contact`. With `n_envs`, every field leads with that axis.

    The first `Data.ncon` slots are contacts. The others have geoms -1 and are zero elsewhere.

    Attributes:
        geom: (max_contacts, 2) int32, the two geoms.
        dist: (max_contacts,) their distance in m, negative when they overlap.
        pos: (max_contacts, 3) the point midway between them, in m.
        frame: (max_contacts, 3, 3) unit vectors as rows: the normal, from the first geom to the second, and
            two tangents.
        force: (max_contacts, 3) on the second geom, along those vectors, in N.
        torque: (max_contacts, 3) likewise, in N m. It is zero unless condim is 4 or 6.
    """

    geom: Array
    dist: Array
    pos: Array
    frame: Array
    force: Array
    torque: Array


def _added() -> Any:
    """A field that is None in a file from before it existed."""
    return dataclasses.field(default=None)


class Data(Struct, Monitored):
    """What `forward` and `step_with_data` report. The fields mean what those of MuJoCo's mjData do.

    Shapes are those of one environment; with `n_envs`, every field leads with that axis. Positions and
    orientations are in the world's frame. A generalised force is in N along a DoF that slides and in N m
    about one that turns, and an acceleration is in m/s^2 or rad/s^2.

    Attributes:
        qacc: (nv,) the acceleration.
        xpos: (nbody, 3) the origin of each body's frame, in m.
        xquat: (nbody, 4) each body's orientation, as (w, x, y, z).
        xipos: (nbody, 3) each body's centre of mass, in m.
        geom_xpos: (ngeom, 3) each geom's centre, in m.
        geom_xmat: (ngeom, 3, 3) each geom's axes, as columns.
        site_xpos: (nsite, 3) each site's position, in m.
        site_xmat: (nsite, 3, 3) each site's axes, as columns.
        subtree_com: (nbody, 3) the centre of mass of each body together with all below it, in m.
        ten_length: (ntendon,) in m for a spatial tendon, and in its joints' units for a fixed one.
        actuator_length: (nu,) each actuator's position, which includes its gear.
        act_dot: (na,) the rates of the activations, per second.
        qfrc_bias: (nv,) the force that would balance gravity and the Coriolis and centrifugal forces.
        qfrc_passive: (nv,) the force of springs, dampers, fluid, gravity compensation and `add_force`.
        qfrc_actuator: (nv,) the force of the actuators.
        qfrc_constraint: (nv,) the force of contacts, limits, equalities and friction loss.
        qacc_smooth: (nv,) the acceleration that there would be without those constraints.
        actuator_force: (nu,) each actuator's force, before its gear.
        sensordata: (nsensordata,) all sensors' readings, in SI units. `system.index("sensordata", name)`
            is the slice of one.
        ncon: () int32, the number of contacts. If it is above `max_contacts`, some were dropped.
        contact: the contacts, with their forces.
        solver_niter: () int32, the constraint solver's iterations; with islands, the most that one took.
        xmat: (nbody, 3, 3) each body's axes, as columns.
        ximat: (nbody, 3, 3) each body's principal axes of inertia, as columns.
        xanchor: (njnt, 3) each joint's anchor, in m.
        xaxis: (njnt, 3) each joint's axis, as a unit vector.
        cinert: (nbody, 10) each body's inertia about the same point as `cvel`: xx, yy, zz, xy, xz and yz in
            kg m^2, its first moment in kg m, and its mass in kg.
        cvel: (nbody, 6) each body's angular velocity in rad/s, and then the velocity in m/s that it has at
            the `subtree_com` of its root, which is its ancestor just below the world.
        cdof: (nv, 6) the `cvel` that a unit velocity of each DoF causes.
        cdof_dot: (nv, 6) the rate at which that changes, per second.
        ten_velocity: (ntendon,) the rate of `ten_length`, per second.
        actuator_velocity: (nu,) the rate of `actuator_length`, per second.
        qfrc_gravcomp: (nv,) the force of gravity compensation.
        qfrc_fluid: (nv,) the force of the fluid.
        qfrc_smooth: (nv,) the sum of all forces but the constraints', less `qfrc_bias`.
    """

    qacc: Array
    xpos: Array
    xquat: Array
    xipos: Array
    geom_xpos: Array
    geom_xmat: Array
    site_xpos: Array
    site_xmat: Array
    subtree_com: Array
    ten_length: Array
    actuator_length: Array
    act_dot: Array
    qfrc_bias: Array
    qfrc_passive: Array
    qfrc_actuator: Array
    qfrc_constraint: Array
    qacc_smooth: Array
    actuator_force: Array
    sensordata: Array
    ncon: Array
    contact: Contacts
    solver_niter: Array
    xmat: Array = _added()
    ximat: Array = _added()
    xanchor: Array = _added()
    xaxis: Array = _added()
    cinert: Array = _added()
    cvel: Array = _added()
    cdof: Array = _added()
    cdof_dot: Array = _added()
    ten_velocity: Array = _added()
    actuator_velocity: Array = _added()
    qfrc_gravcomp: Array = _added()
    qfrc_fluid: Array = _added()
    qfrc_smooth: Array = _added()

    def _buffers(self) -> list[Buffer]:
        return [Buffer("contacts per environment", "max_contacts", self.contact.dist.shape[-1], self.ncon)]

    def _must_be_finite(self) -> Self:
        # A sensor that is not simulated reads NaN. The others follow from fields that are checked.
        return self.replace(sensordata=None)


def observe(state: State, system: System) -> Data:
    return report(state, system, forward_dynamics(state, system))


def report(state: State, system: System, dynamics: Dynamics) -> Data:
    problem, solution = dynamics
    reactions = reactions_of(state, system, dynamics)
    data = assemble(state, problem.smooth, reactions, problem.qacc_smooth, solution.qfrc_constraint)
    return data.replace(solver_niter=solution.iterations)


def assemble(
    state: State, smooth: Smooth, reactions: Reactions, qacc_smooth: Array, qfrc_constraint: Array
) -> Data:
    system = reactions.system
    poses = smooth.poses
    geom_xpos, geom_xmat = geom_frames(system, poses, np.arange(system.topology.ngeom))
    site_xpos, site_xmat = site_frames(system, poses)
    readings = Readings(state=state, smooth=smooth, reactions=reactions)
    xmat, ximat = body_axes(system, poses)
    xanchor, xaxis = joint_axes(system, poses, state.qpos)
    motion = centered_motion(system.topology, poses, readings.rates.velocities, readings.subtree_centers)
    no_tendons = jnp.zeros(0, state.qpos.dtype)
    return Data(
        qacc=reactions.qacc,
        xpos=poses.in_world(poses.xpos),
        xquat=poses.xquat,
        xipos=poses.in_world(poses.xipos),
        geom_xpos=poses.in_world(geom_xpos),
        geom_xmat=geom_xmat,
        site_xpos=poses.in_world(site_xpos),
        site_xmat=site_xmat,
        subtree_com=readings.subtree_com,
        ten_length=no_tendons if smooth.tendons is None else smooth.tendons.length,
        actuator_length=smooth.actuation.length,
        act_dot=smooth.actuation.act_dot,
        qfrc_bias=smooth.qfrc_bias,
        qfrc_passive=smooth.qfrc_passive,
        qfrc_actuator=smooth.actuation.qfrc,
        qfrc_constraint=qfrc_constraint,
        qacc_smooth=qacc_smooth,
        actuator_force=smooth.actuation.force,
        sensordata=read_sensors(readings),
        ncon=reactions.found.total,
        contact=_contacts(reactions),
        solver_niter=jnp.int32(0),
        xmat=xmat,
        ximat=ximat,
        xanchor=xanchor,
        xaxis=xaxis,
        cinert=centered_inertias(system, poses, readings.subtree_centers),
        cvel=motion.cvel,
        cdof=motion.cdof,
        cdof_dot=motion.cdof_dot,
        ten_velocity=no_tendons if smooth.tendons is None else smooth.tendons.velocity,
        actuator_velocity=smooth.actuation.velocity,
        qfrc_gravcomp=smooth.qfrc_gravcomp,
        qfrc_fluid=smooth.qfrc_fluid,
        qfrc_smooth=smooth.qfrc,
    )


def _contacts(reactions: Reactions) -> Contacts:
    room = len(reactions.found.pair)

    def zeros(*shape: int) -> Array:
        return jnp.zeros((room, *shape), reactions.qacc.dtype)

    def fill(slot: Index, pressed: Pressed, contacts: Contacts) -> Contacts:
        contact = Contacts(
            geom=jnp.stack(pressed.contact.geoms),
            dist=pressed.touch.dist,
            pos=reactions.poses.in_world(pressed.touch.pos),
            frame=pressed.contact.frame,
            force=pressed.force,
            torque=pressed.torque,
        )
        return with_row(contacts, slot, contact)

    no_geoms = jnp.full((room, 2), -1, jnp.int32)
    none = Contacts(
        geom=no_geoms, dist=zeros(), pos=zeros(3), frame=zeros(3, 3), force=zeros(3), torque=zeros(3)
    )
    return reactions.over_contacts(fill, none)


def inverse_dynamics(state: State, system: System) -> Array:
    """The force that causes the acceleration in `qacc_warmstart`, or NaN if some contacts found no room."""
    qacc = state.qacc_warmstart
    smooth = smooth_dynamics(state, system)
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, system.nv)
    found = collide(*lax.stop_gradient((system, smooth.poses)), state.max_contacts)
    smooth = with_adhesion(state, system, smooth, found, differentiable=True)
    reactions = Reactions(
        system=system,
        poses=smooth.poses,
        qvel=state.qvel,
        qacc=qacc,
        found=found,
        rows=rows,
        residuals=None,
        differentiable=True,
    )
    needed = mass_times(system, smooth.poses, smooth.links, qacc) + smooth.qfrc_bias
    supplied = reactions.added_to(smooth.qfrc_passive)
    return jnp.where(found.total > found.kept, jnp.nan, needed - supplied)
