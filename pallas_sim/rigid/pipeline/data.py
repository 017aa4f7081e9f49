"""What `forward` and `inverse` report."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import Index, put_all
from pallas_sim.pytree import Struct
from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.constraints.assemble import mechanism_rows
from pallas_sim.rigid.constraints.reactions import Pressed, Reactions
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.forward import Dynamics, forward_dynamics
from pallas_sim.rigid.sensors import Readings, read_sensors
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics
from pallas_sim.rigid.smooth.forces import mass_times
from pallas_sim.rigid.smooth.kinematics import geom_frames, site_frames


class Contacts(Struct):
    """The first `ncon` slots are contacts. The others have geoms -1 and are zero elsewhere."""

    geom: Array  # (max_contacts, 2) int32
    dist: Array  # (max_contacts,) m, negative when the geoms overlap
    pos: Array  # (max_contacts, 3) m
    frame: Array  # (max_contacts, 3, 3) rows: the normal, from the first geom to the second, and two tangents
    force: Array  # (max_contacts, 3) N, on the second geom, in that frame
    torque: Array  # (max_contacts, 3) N m, likewise; zero unless condim is 4 or 6


class Data(Struct, Monitored):
    """Fields mean what those of mjData do. Shapes are for one environment; positions are in the world."""

    qacc: Array  # (nv,)
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3)
    geom_xpos: Array  # (ngeom, 3)
    geom_xmat: Array  # (ngeom, 3, 3)
    site_xpos: Array  # (nsite, 3)
    site_xmat: Array  # (nsite, 3, 3)
    subtree_com: Array  # (nbody, 3)
    ten_length: Array  # (ntendon,)
    actuator_length: Array  # (nu,)
    act_dot: Array  # (na,)
    qfrc_bias: Array  # (nv,)
    qfrc_passive: Array  # (nv,)
    qfrc_actuator: Array  # (nv,)
    qfrc_constraint: Array  # (nv,)
    qacc_smooth: Array  # (nv,)
    actuator_force: Array  # (nu,)
    sensordata: Array  # (nsensordata,)
    ncon: Array  # () int32; above max_contacts, contacts were dropped
    contact: Contacts
    solver_niter: Array  # () int32

    def _buffers(self) -> list[Buffer]:
        return [Buffer("contacts per environment", "max_contacts", self.contact.dist.shape[-1], self.ncon)]

    def _must_be_finite(self) -> Self:
        # A sensor that is not simulated reads NaN. The others follow from fields that are checked.
        return self.replace(sensordata=None)


def observe(state: State, system: System) -> Data:
    return report(state, system, forward_dynamics(state, system))


def report(state: State, system: System, dynamics: Dynamics) -> Data:
    smooth, solution = dynamics.smooth, dynamics.solution
    constraints = dynamics.found, dynamics.constraints, solution.residuals
    reactions = Reactions(system, smooth.poses, state.qvel, solution.qacc, *constraints, False)
    data = assemble(state, smooth, reactions, dynamics.qacc_smooth, solution.qfrc_constraint)
    return data.replace(solver_niter=solution.iterations)


def assemble(state: State, smooth: Smooth, reactions: Reactions, qacc_smooth: Array, qfrc: Array) -> Data:
    system, poses = reactions.system, smooth.poses
    geom_xpos, geom_xmat = geom_frames(system, poses, np.arange(system.topology.ngeom))
    (site_xpos, site_xmat), readings = site_frames(system, poses), Readings(state, smooth, reactions)
    return Data(
        qacc=reactions.qacc,
        xpos=poses.xpos,
        xquat=poses.xquat,
        xipos=poses.xipos,
        geom_xpos=geom_xpos,
        geom_xmat=geom_xmat,
        site_xpos=site_xpos,
        site_xmat=site_xmat,
        subtree_com=readings.subtree_com,
        ten_length=jnp.zeros(0, qfrc.dtype) if smooth.tendons is None else smooth.tendons.length,
        actuator_length=smooth.actuation.length,
        act_dot=smooth.actuation.act_dot,
        qfrc_bias=smooth.qfrc_bias,
        qfrc_passive=smooth.qfrc_passive,
        qfrc_actuator=smooth.actuation.qfrc,
        qfrc_constraint=qfrc,
        qacc_smooth=qacc_smooth,
        actuator_force=smooth.actuation.force,
        sensordata=read_sensors(readings),
        ncon=reactions.found.total,
        contact=_contacts(reactions),
        solver_niter=jnp.int32(0),
    )


def _contacts(reactions: Reactions) -> Contacts:
    room, dtype = len(reactions.found.pair), reactions.qacc.dtype
    zeros = (jnp.zeros((room, *shape), dtype) for shape in ((), (3,), (3, 3), (3,), (3,)))

    def fill(k: Index, pressed: Pressed, contacts: Contacts) -> Contacts:
        touch, contact, force, torque = pressed
        row = Contacts(jnp.stack(contact.geoms), touch.dist, touch.pos, contact.frame, force, torque)
        return put_all(contacts, row, k)

    return reactions.over_contacts(fill, Contacts(jnp.full((room, 2), -1, jnp.int32), *zeros))


def inverse_dynamics(state: State, system: System) -> Array:
    """The force that causes the acceleration in `qacc_warmstart`, or NaN if some contacts found no room."""
    smooth, qacc = smooth_dynamics(state, system), state.qacc_warmstart
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, system.nv)
    found = collide(*lax.stop_gradient((system, smooth.poses)), state.max_contacts)
    reactions = Reactions(system, smooth.poses, state.qvel, qacc, found, rows, None, True)
    needed = mass_times(system, smooth.poses, smooth.links, qacc) + smooth.qfrc_bias
    return jnp.where(found.total > found.kept, jnp.nan, needed - reactions.added_to(smooth.qfrc_passive))
