"""Finds the features of a MuJoCo model that would change its motion or its readings but are not simulated."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.building import patterns
from pallas_sim.rigid.loading.building.pairs import geom_pairs
from pallas_sim.rigid.loading.extraction import enum_name, flag_names, unreadable_sensors
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import CHOICES
from pallas_sim.rigid.model.tables import MESH, geoms_of, joined

Obj = mujoco.mjtObj
Finding = tuple[str, Any, Any]  # what it is, the kind of element, and which elements (a mask or indices)

# These only add outputs, or act only together with something that is refused anyway.
_HARMLESS_FLAGS = ("override", "energy", "fwdinv", "ipc", "primalnoslip")


def unsupported_features(model: mujoco.MjModel, source: Source) -> list[str]:
    """One line for each feature, naming the first few elements that use it."""
    findings = [
        *_mechanisms(model, source.disabled),
        *_actuators(model),
        *_contacts(model, source),
        *_tendons(model),
    ]
    return [*_options(model), *_described(model, findings)]


def unsupported_sensors(model: mujoco.MjModel, disabled: tuple[str, ...]) -> list[str]:
    found = [] if "sensor" in disabled else unreadable_sensors(model)
    return _described(model, [(feature, Obj.mjOBJ_SENSOR, which) for feature, which in found])


def _described(model: mujoco.MjModel, findings: list[Finding]) -> list[str]:
    lines = []
    for feature, kind, which in findings:
        ids = np.flatnonzero(which) if which.dtype == bool else np.unique(which)
        if len(ids):
            names = [mujoco.mj_id2name(model, kind, int(i)) or f"#{i}" for i in ids[:4]]
            more = f" and {len(ids) - 4} more" if len(ids) > 4 else ""
            lines.append(f"{feature}: {', '.join(names)}{more}")
    return lines


def _options(model: mujoco.MjModel) -> Iterator[str]:
    opt = model.opt
    integrator = enum_name(mujoco.mjtIntegrator, opt.integrator)
    if integrator not in CHOICES["integrator"]:
        yield f'integrator="{integrator}" (use Euler, implicitfast, implicit or RK4)'
    if opt.noslip_iterations > 0 and "primalnoslip" in flag_names(opt.enableflags, mujoco.mjtEnableBit):
        yield 'the flag primalnoslip="enable" (leave it out, for the usual noslip pass)'
    for flag in flag_names(opt.enableflags, mujoco.mjtEnableBit):
        if flag not in _HARMLESS_FLAGS:
            yield f'the flag {flag}="enable"'


def _mechanisms(model: mujoco.MjModel, disabled: tuple[str, ...]) -> Iterator[Finding]:
    if {"equality", "constraint"}.isdisjoint(disabled):
        yield "equalities on flexes", Obj.mjOBJ_EQUALITY, model.eq_type > patterns.TENDON
    yield "flexes", Obj.mjOBJ_FLEX, np.arange(model.nflex)
    yield "plastic joint springs", Obj.mjOBJ_JOINT, model.jnt_plasticadr >= 0
    yield "plugins on bodies", Obj.mjOBJ_BODY, model.body_plugin >= 0
    plugins = [model.body_plugin, model.geom_plugin, model.actuator_plugin, model.sensor_plugin]
    yield "plugins", Obj.mjOBJ_PLUGIN, np.setdiff1d(np.arange(model.nplugin), np.concatenate(plugins))


def _tendons(model: mujoco.MjModel) -> Iterator[Finding]:
    owners = np.repeat(np.arange(model.ntendon), model.tendon_num)
    is_geom = model.wrap_type > patterns.WRAP_SITE
    yield (
        "tendons wound on spools",
        Obj.mjOBJ_TENDON,
        owners[is_geom & ~np.isin(model.wrap_type, patterns.WRAP_GEOMS)],
    )
    yield (
        "tendons that wrap around several geoms in a row (put a site between them)",
        Obj.mjOBJ_TENDON,
        owners[1:][is_geom[1:] & is_geom[:-1]],
    )
    yield "capstan friction on tendons", Obj.mjOBJ_TENDON, model.tendon_capnum > 0
    yield "plastic tendon springs", Obj.mjOBJ_TENDON, model.tendon_plasticadr >= 0


def _actuators(model: mujoco.MjModel) -> Iterator[Finding]:
    transmissions = ("joint", "jointinparent", "tendon", "site", "slidercrank", "body")
    for what, enum, types, supported in (
        ("transmission", mujoco.mjtTrn, model.actuator_trntype, transmissions),
        (
            "dynamics",
            mujoco.mjtDyn,
            model.actuator_dyntype,
            ("none", "integrator", "filter", "filterexact", "muscle"),
        ),
        ("gain", mujoco.mjtGain, model.actuator_gaintype, ("fixed", "affine", "muscle")),
        ("bias", mujoco.mjtBias, model.actuator_biastype, ("none", "affine", "muscle")),
    ):
        for value in np.unique(types):
            if enum_name(enum, value) not in supported:
                yield f"actuators with {enum_name(enum, value)} {what}", Obj.mjOBJ_ACTUATOR, types == value
    yield "actuators with several inputs or none", Obj.mjOBJ_ACTUATOR, model.actuator_ctrlnum != 1
    yield "actuators with several activations", Obj.mjOBJ_ACTUATOR, model.actuator_actnum > 1
    damps = (model.actuator_gaintype != 0) & (model.actuator_gainprm[:, 2] != 0)
    damps |= (model.actuator_biastype != 0) & (model.actuator_biasprm[:, 2] != 0)
    is_implicit = enum_name(mujoco.mjtIntegrator, model.opt.integrator).startswith("implicit")
    yield (
        "actuators on bodies whose force depends on their velocity, under an implicit integrator (use Euler)",
        Obj.mjOBJ_ACTUATOR,
        damps & (model.actuator_trntype == patterns.TRN_BODY) & is_implicit,
    )
    yield "actuator plugins", Obj.mjOBJ_ACTUATOR, model.actuator_plugin >= 0


def _contacts(model: mujoco.MjModel, source: Source) -> Iterator[Finding]:
    pairs = joined(geom_pairs(source))
    geoms = np.unique(geoms_of(pairs))
    yield "collisions with sdf geoms", Obj.mjOBJ_GEOM, geoms[model.geom_type[geoms] > MESH]
