"""Finds the features of a MuJoCo model that would change its motion but are not simulated."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.system import BOX, CAPSULE, CHOICES, PLANE, SPHERE
from pallas_sim.rigid.topology import Model, flag_names, geom_pairs, last_dofs

Obj = mujoco.mjtObj
Finding = tuple[str, Any, Any]  # what it is, the kind of element, and which elements (a mask or indices)

# These only add outputs, or act only together with something that is refused anyway.
_HARMLESS_FLAGS = ("override", "energy", "fwdinv", "invdiscrete", "ipc", "primalnoslip")


def enum_name(enum: Any, value: int) -> str:
    return str(enum(int(value)).name).partition("_")[2].lower()


def unsupported_features(model: Model, disabled: tuple[str, ...]) -> list[str]:
    """One line for each feature, naming the first few elements that use it."""
    lines = list(_options(model))
    findings = [*_mechanisms(model, disabled), *_actuators(model), *_contacts(model, disabled)]
    for feature, kind, which in findings:
        ids = np.flatnonzero(which) if which.dtype == bool else np.unique(which)
        if len(ids):
            names = [mujoco.mj_id2name(model, kind, int(i)) or f"#{i}" for i in ids[:4]]
            more = f" and {len(ids) - 4} more" if len(ids) > 4 else ""
            lines.append(f"{feature}: {', '.join(names)}{more}")
    return lines


def _options(model: Model) -> Iterator[str]:
    opt = model.opt
    integrator = enum_name(mujoco.mjtIntegrator, opt.integrator)
    if integrator not in CHOICES["integrator"]:
        yield f'integrator="{integrator}" (use Euler, implicitfast or RK4)'
    if opt.noslip_iterations > 0:
        yield "the noslip solver (set noslip_iterations to 0)"
    if opt.density > 0 or opt.viscosity > 0:
        yield "fluid forces (set the options density and viscosity to 0)"
    for flag in flag_names(opt.enableflags, mujoco.mjtEnableBit):
        if flag not in _HARMLESS_FLAGS:
            yield f'the flag {flag}="enable"'


def _mechanisms(model: Model, disabled: tuple[str, ...]) -> Iterator[Finding]:
    if {"equality", "constraint"}.isdisjoint(disabled):
        yield "equality constraints", Obj.mjOBJ_EQUALITY, np.arange(model.neq)
    effects = ["limited", "stiffness", "stiffnesspoly", "damping", "dampingpoly", "frictionloss", "armature"]
    acts = np.column_stack([getattr(model, f"tendon_{name}") != 0 for name in effects]).any(axis=1)
    yield "tendons that exert force", Obj.mjOBJ_TENDON, acts
    yield "flexes", Obj.mjOBJ_FLEX, np.arange(model.nflex)
    yield "plastic joint springs", Obj.mjOBJ_JOINT, model.jnt_plasticadr >= 0
    yield "plugins on bodies", Obj.mjOBJ_BODY, model.body_plugin >= 0
    plugins = [model.body_plugin, model.geom_plugin, model.actuator_plugin, model.sensor_plugin]
    yield "plugins", Obj.mjOBJ_PLUGIN, np.setdiff1d(np.arange(model.nplugin), np.concatenate(plugins))
    carriers = model.body_rootid[last_dofs(model) >= 0]
    yield "mocap bodies that carry joints", Obj.mjOBJ_BODY, carriers[model.body_mocapid[carriers] >= 0]


def _actuators(model: Model) -> Iterator[Finding]:
    for what, enum, types, supported in (
        ("transmission", mujoco.mjtTrn, model.actuator_trntype, ("joint", "jointinparent")),
        ("dynamics", mujoco.mjtDyn, model.actuator_dyntype, ("none",)),
        ("gain", mujoco.mjtGain, model.actuator_gaintype, ("fixed", "affine")),
        ("bias", mujoco.mjtBias, model.actuator_biastype, ("none", "affine")),
    ):
        for value in np.unique(types):
            if enum_name(enum, value) not in supported:
                yield f"actuators with {enum_name(enum, value)} {what}", Obj.mjOBJ_ACTUATOR, types == value
    yield "actuators with several inputs or none", Obj.mjOBJ_ACTUATOR, model.actuator_ctrlnum != 1
    yield "actuator delays", Obj.mjOBJ_ACTUATOR, model.actuator_delay > 0
    yield "actuator plugins", Obj.mjOBJ_ACTUATOR, model.actuator_plugin >= 0


def _contacts(model: Model, disabled: tuple[str, ...]) -> Iterator[Finding]:
    rows = np.concatenate([np.zeros((0, 3), int), *(pairs.table for pairs in geom_pairs(model, disabled))])
    geoms = np.unique(rows[:, :2])
    for shape in np.setdiff1d(model.geom_type[geoms], (PLANE, SPHERE, CAPSULE, BOX)):
        feature = f"collisions with {enum_name(mujoco.mjtGeom, shape)} geoms"
        cure = "use spheres, capsules or boxes, or set contype and conaffinity to 0"
        yield f"{feature} ({cure})", Obj.mjOBJ_GEOM, geoms[model.geom_type[geoms] == shape]
    roots = model.body_rootid[model.geom_bodyid[geoms]]
    yield "mocap bodies that collide", Obj.mjOBJ_BODY, roots[model.body_mocapid[roots] >= 0]
    yield "surface velocity on geoms", Obj.mjOBJ_GEOM, geoms[model.geom_surfacevel[geoms].any(axis=1)]
    yield "adhesion on geoms", Obj.mjOBJ_GEOM, geoms[model.geom_adhesion[geoms] != 0]

    explicit, mixed = rows[rows[:, 2] >= 0, 2], rows[rows[:, 2] < 0, :2]
    yield "adhesion on pairs", Obj.mjOBJ_PAIR, explicit[model.pair_adhesion[explicit] != 0]
    heard = mixed[model.geom_priority[mixed] >= model.geom_priority[mixed[:, ::-1]]]
    elliptic = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    for what, kind, ids, condim in (
        ("geoms", Obj.mjOBJ_GEOM, heard, model.geom_condim[heard]),
        ("pairs", Obj.mjOBJ_PAIR, explicit, model.pair_dim[explicit]),
    ):
        yield f"condim 4 or 6 (use 1 or 3) on {what}", kind, ids[condim > 3]
        yield f'elliptic friction cones (use cone="pyramidal") on {what}', kind, ids[(condim > 1) & elliptic]
