"""Whether float32 has enough digits for a model's dynamics."""

import mujoco
import numpy as np

from pallas_sim.rigid.model.tables import FREE, SLIDE

# Relative, of an acceleration. Cables stay sound in float32 at four times this, and blow up at twenty times.
_MOST_ERROR = 3e-3


def needs_float64(model: mujoco.MjModel) -> bool:
    return bool(np.finfo(np.float32).eps * condition(model) > _MOST_ERROR)


def condition(model: mujoco.MjModel) -> float:
    """By how much the mass matrix's solve magnifies rounding, in the DoF where that is worst.

    A DoF's entry in the matrix is a sum of terms as large as the inertia of all that it carries, taken about
    the tree's origin, and has their rounding error. What must outweigh that error is the inertia that is left
    when the other joints give way, which is the reciprocal of MuJoCo's dof_invweight0. Distances are taken
    along the limbs, so that the estimate holds in every pose.
    """
    turns = np.zeros(model.nbody, bool)
    turns[model.jnt_bodyid[model.jnt_type != SLIDE]] = True
    is_below_a_turn = np.zeros(model.nbody, bool)
    reach = np.zeros(model.nbody)
    for body, parent in enumerate(model.body_parentid):
        is_below_a_turn[body] = turns[parent] or is_below_a_turn[parent]
        if is_below_a_turn[body]:
            reach[body] = reach[parent] + np.linalg.norm(model.body_pos[body])

    mass = model.body_mass.copy()
    inertia = mass * (reach + np.linalg.norm(model.body_ipos, axis=1)) ** 2 + model.body_inertia.max(axis=1)
    for body in range(model.nbody - 1, 0, -1):
        mass[model.body_parentid[body]] += mass[body]
        inertia[model.body_parentid[body]] += inertia[body]

    body = model.dof_bodyid
    kind = model.jnt_type[model.dof_jntid]
    is_translation = np.arange(model.nv) < model.jnt_dofadr[model.dof_jntid] + 3
    slides = (kind == SLIDE) | ((kind == FREE) & is_translation)
    terms = np.where(slides, mass[body], inertia[body] + mass[body] * reach[body] ** 2)
    return float(np.max(terms * model.dof_invweight0))
