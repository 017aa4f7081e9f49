"""What `forward` reports."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_sim.health import Buffer, Monitored
from pallas_sim.pytree import Struct
from pallas_sim.rigid.collision import Found, contact_frame, pair_table
from pallas_sim.rigid.dynamics import Dynamics, Smooth, forward_dynamics
from pallas_sim.rigid.kinematics import geom_frames
from pallas_sim.rigid.loops import Array, Index, get, get_all, loop_used, put_all
from pallas_sim.rigid.rows import pyramid_sum
from pallas_sim.rigid.shapes import Touch
from pallas_sim.rigid.softness import contact_surface
from pallas_sim.rigid.solver import row_force
from pallas_sim.rigid.state import State
from pallas_sim.rigid.system import System

ContactAt = Callable[[Index], tuple[Touch, Array]]  # a contact, and the forces on its pyramid's edges


class Contacts(Struct):
    """The first `ncon` slots are contacts. The others have geoms -1 and are zero elsewhere."""

    geom: Array  # (max_contacts, 2) int32
    dist: Array  # (max_contacts,) m, negative when the geoms overlap
    pos: Array  # (max_contacts, 3) m
    frame: Array  # (max_contacts, 3, 3) rows: the normal, from the first geom to the second, and two tangents
    force: Array  # (max_contacts, 3) N, on the second geom, in that frame


class Data(Struct, Monitored):
    """Fields mean what those of mjData do. Shapes are for one environment; positions are in the world."""

    qacc: Array  # (nv,)
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3)
    geom_xpos: Array  # (ngeom, 3)
    geom_xmat: Array  # (ngeom, 3, 3)
    qfrc_bias: Array  # (nv,)
    qfrc_passive: Array  # (nv,)
    qfrc_actuator: Array  # (nv,)
    qfrc_constraint: Array  # (nv,)
    qacc_smooth: Array  # (nv,)
    actuator_force: Array  # (nu,)
    sensordata: Array  # (0,) sensors are not evaluated
    ncon: Array  # () int32; above max_contacts, contacts were dropped
    contact: Contacts
    solver_niter: Array  # () int32

    def _buffers(self) -> list[Buffer]:
        return [Buffer("contacts per environment", "max_contacts", self.contact.dist.shape[-1], self.ncon)]


def observe(state: State, system: System) -> Data:
    return report(system, forward_dynamics(state, system))


def report(system: System, dynamics: Dynamics) -> Data:
    found, rows, solution = dynamics.found, dynamics.constraints.contacts, dynamics.solution

    def contact(k: Index) -> tuple[Touch, Array]:
        assert rows is not None
        slot = k + len(system.topology.ball_limits)
        return get_all(found.touch, k), row_force(rows, slot, get(solution.residuals[-1], slot))[0]

    solved = solution.qacc, dynamics.qacc_smooth, solution.qfrc_constraint
    return assemble(system, dynamics.smooth, solved, found, contact).replace(solver_niter=solution.iterations)


def assemble(
    system: System, smooth: Smooth, solved: tuple[Array, Array, Array], found: Found, contact: ContactAt
) -> Data:
    poses, (qacc, qacc_smooth, qfrc_constraint) = smooth.poses, solved
    geom_xpos, geom_xmat = geom_frames(system, poses, np.arange(system.topology.ngeom))
    return Data(
        qacc=qacc,
        xpos=poses.xpos,
        xquat=poses.xquat,
        xipos=poses.xipos,
        geom_xpos=geom_xpos,
        geom_xmat=geom_xmat,
        qfrc_bias=smooth.qfrc_bias,
        qfrc_passive=smooth.qfrc_passive,
        qfrc_actuator=smooth.actuation.qfrc,
        qfrc_constraint=qfrc_constraint,
        qacc_smooth=qacc_smooth,
        actuator_force=smooth.actuation.force,
        sensordata=jnp.zeros(0, qacc.dtype),
        ncon=found.total,
        contact=_contacts(system, found, contact),
        solver_niter=jnp.int32(0),
    )


def _contacts(system: System, found: Found, contact: ContactAt) -> Contacts:
    tree, room, dtype = system.topology, len(found.pair), found.touch.dist.dtype
    zeros = (jnp.zeros((room, *shape), dtype) for shape in ((), (3,), (3, 3), (3,)))
    contacts = Contacts(jnp.full((room, 2), -1, jnp.int32), *zeros)

    def fill(k: Index, contacts: Contacts) -> Contacts:
        (touch, edges), (a, b, explicit) = contact(k), get(pair_table(tree), get(found.pair, k))
        force = pyramid_sum(edges) * contact_surface(system, a, b, explicit)[0].scale
        row = Contacts(jnp.stack([a, b]), touch.dist, touch.pos, contact_frame(touch), force)
        return put_all(contacts, row, k)

    return loop_used(found.kept, room, fill, contacts) if tree.pairs else contacts
