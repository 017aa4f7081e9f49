"""Copies the Source out of a compiled MuJoCo model. Whatever is derived from it needs no MuJoCo."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.building.patterns import WRAP_GEOMS
from pallas_sim.rigid.loading.building.sensors import SUPPORTED
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import BOX, MESH

# The kinds of element that have names, with the mjModel field that counts each.
_COUNTS = {
    "body": "nbody",
    "joint": "njnt",
    "geom": "ngeom",
    "site": "nsite",
    "camera": "ncam",
    "hfield": "nhfield",
    "pair": "npair",
    "equality": "neq",
    "tendon": "ntendon",
    "actuator": "nactuator",
    "sensor": "nsensor",
    "key": "nkey",
}


def flag_names(bits: int, enum: Any) -> tuple[str, ...]:
    """The lower-case names of the flags of a MuJoCo enum that are set in `bits`."""
    flags = [(name.partition("_")[2], int(flag)) for name, flag in enum.__members__.items()]
    return tuple(name.lower() for name, flag in flags if name and bits & flag)


def enum_name(enum: Any, value: int) -> str:
    return str(enum(int(value)).name).partition("_")[2].lower()


def _enum_names(enum: Any, values: np.ndarray) -> np.ndarray:
    return np.array([enum_name(enum, value) for value in values], str)


def source_of(model: mujoco.MjModel) -> Source:
    is_unknown = np.any([which for _, which in unreadable_sensors(model)], axis=0)
    fields: dict[str, Any] = {
        "name": model.names.partition(b"\0")[0].decode(errors="replace"),
        "names": {kind: _names(model, kind) for kind in _COUNTS},
        "disabled": flag_names(model.opt.disableflags, mujoco.mjtDisableBit),
        "override": "override" in flag_names(model.opt.enableflags, mujoco.mjtEnableBit),
        "disableactuator": int(model.opt.disableactuator),
        "allowed_pairs": None,
        "geom_fluidshape": model.geom_fluid[:, 0] > 0,
        "wrap_sidesite": np.where(np.isin(model.wrap_type, WRAP_GEOMS), model.wrap_prm, -1)
        .round()
        .astype(int),
        "sensor_type": np.where(is_unknown, "unknown", _enum_names(mujoco.mjtSensor, model.sensor_type)),
        "sensor_objtype": _enum_names(mujoco.mjtObj, model.sensor_objtype),
        "sensor_reftype": _enum_names(mujoco.mjtObj, model.sensor_reftype),
    }
    for field in dataclasses.fields(Source):
        if field.name not in fields:
            # The copy keeps later edits of the MjModel out of the System.
            copy = int if field.type is int else np.array
            fields[field.name] = copy(getattr(model, field.name))
    return Source(**fields)


def _names(model: mujoco.MjModel, kind: str) -> tuple[str, ...]:
    objects = getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}")
    return tuple(mujoco.mj_id2name(model, objects, k) or "" for k in range(getattr(model, _COUNTS[kind])))


def unreadable_sensors(model: mujoco.MjModel) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind of sensor that is not simulated, with a mask of those that are such."""
    kinds = _enum_names(mujoco.mjtSensor, model.sensor_type)
    for kind in sorted(set(kinds) - SUPPORTED):
        yield f"{kind} sensors", kinds == kind

    is_ray = kinds == "rangefinder"
    is_on_site = model.sensor_objtype == mujoco.mjtObj.mjOBJ_SITE
    is_plain = is_on_site & (model.sensor_intprm[:, 0] == 1)
    yield "rangefinders on cameras, or with data other than dist", is_ray & ~is_plain
    yield "rangefinders among sdf geoms", is_ray & np.any(model.geom_type > MESH)

    on_mesh = np.isin(model.sensor_objid, np.flatnonzero(model.site_type > BOX))
    yield "touch sensors on mesh sites", (kinds == "touch") & on_mesh
    yield "contact sensors on mesh sites", (kinds == "contact") & on_mesh & is_on_site

    targets = (model.sensor_objtype, model.sensor_objid)
    references = (model.sensor_reftype, model.sensor_refid)
    for types, ids in (targets, references):
        tracks = (types == mujoco.mjtObj.mjOBJ_CAMERA) & np.isin(ids, np.flatnonzero(model.cam_mode))
        yield "sensors on cameras that track a body", tracks
    yield "sensors with a delay or an interval", (model.sensor_delay != 0) | (model.sensor_interval[:, 0] > 0)
