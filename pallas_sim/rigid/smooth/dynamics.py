"""All that acts on one environment before any constraint does."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import indexed
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import IMPLICIT, System
from pallas_sim.rigid.smooth import adhesion, ellipsoids, fluid, forces, inertia, sparse_jacobian
from pallas_sim.rigid.smooth.actuation import Actuation, actuate
from pallas_sim.rigid.smooth.custom import add_custom_forces
from pallas_sim.rigid.smooth.kinematics import Poses, local_kinematics
from pallas_sim.rigid.smooth.tendons import Tendons, measure_tendons, tendon_springs


class Smooth(NamedTuple):
    """All that needs no equation solved. What a model does not have is None."""

    poses: Poses
    links: Array  # (nv, 10) their inertias
    qfrc_bias: Array
    qfrc_passive: Array
    qfrc_gravcomp: Array
    qfrc_fluid: Array
    damping: Array  # (nv,) of the joints
    actuation: Actuation
    qfrc: Array  # every force but the constraints'
    drag: fluid.Drag | None
    ellipsoid_damping: Array | None  # (immersed geoms, 6, 6)
    tendons: Tendons | None
    tendon_force: Array | None  # (ntendon,) of springs and dampers
    tendon_damping: Array | None  # (ntendon,)


def smooth_dynamics(state: State, system: System) -> Smooth:
    """Without adhesion, which needs the contacts."""
    return dynamics_at(state, system, local_kinematics(system, state._whole_qpos, state._mocap), None)


def dynamics_at(state: State, system: System, poses: Poses, grips: adhesion.Grips | None) -> Smooth:
    tree, qpos, qvel = system.topology, state.qpos, state.qvel
    links = inertia.link_inertias(system, poses)
    tendons = measure_tendons(system, poses, qpos, qvel)
    bias = forces.bias_forces(system, poses, links, qvel)

    gravcomp = forces.gravity_compensation(system, poses)
    by_actuators = tree.dof_actgravcomp != 0
    dampers, damping = forces.damper_forces(system, system.dof_damping, system.dof_dampingpoly, qvel)
    passive = forces.spring_forces(system, qpos) + dampers + jnp.where(by_actuators, 0, gravcomp)
    drag = ellipsoid_damping = tendon_force = tendon_damping = None
    by_fluid = jnp.zeros_like(qvel)
    if tree.tendons is not None and tendons is not None:
        tendon_force, tendon_damping = forces.damper_forces(
            system, system.tendon_damping, system.tendon_dampingpoly, tendons.velocity
        )
        tendon_force += tendon_springs(system, tendons.length)
        passive = sparse_jacobian.add_forces(tree.tendons.pattern, tendons.jacobian, tendon_force, passive)
        if system.tendon_armature is not None:
            inertial = system.tendon_armature * forces.tendon_drift(system, poses, qvel)
            bias = sparse_jacobian.add_forces(tree.tendons.pattern, tendons.jacobian, inertial, bias)
    if system.opt.density is not None and tree.has_passive_forces:
        drag = fluid.fluid_drag(system, poses, qvel)
        by_fluid = fluid.drag_forces(system, poses, drag)
        if len(tree.immersed_geoms):
            by_fluid += ellipsoids.ellipsoid_forces(system, poses, qvel)
            if system.opt.integrator in IMPLICIT:
                ellipsoid_damping = ellipsoids.ellipsoid_damping(system, poses, qvel)
        passive += by_fluid
    if system.geom_adhesion is not None and grips is not None and tree.has_passive_forces:
        passive += adhesion.sticky_pull(system, poses, grips)
    passive = add_custom_forces(state, system, poses, passive)

    actuation = actuate(state, system, poses, tendons, grips, jnp.where(by_actuators, gravcomp, 0))
    applied = state.qfrc_applied + forces.applied_forces(system, poses, state.xfrc_applied)
    smooth = Smooth(
        poses=poses,
        links=links,
        qfrc_bias=bias,
        qfrc_passive=passive,
        qfrc_gravcomp=gravcomp,
        qfrc_fluid=by_fluid,
        damping=damping,
        actuation=actuation,
        qfrc=passive + actuation.qfrc + applied - bias,
        drag=drag,
        ellipsoid_damping=ellipsoid_damping,
        tendons=tendons,
        tendon_force=tendon_force,
        tendon_damping=tendon_damping,
    )
    return indexed(smooth)
