"""Copies the Source out of a compiled MuJoCo model. Whatever is derived from it needs no MuJoCo."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.building.patterns import WRAP_GEOMS
from pallas_sim.rigid.loading.building.probes import DISTANCES
from pallas_sim.rigid.loading.building.sensors import SUPPORTED
from pallas_sim.rigid.loading.finishes import finishes_of
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import MESH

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
        "varied": {},
        "taxels": _taxels(model, is_unknown),
        "sensor_type": np.where(is_unknown, "unknown", _enum_names(mujoco.mjtSensor, model.sensor_type)),
        "sensor_objtype": _enum_names(mujoco.mjtObj, model.sensor_objtype),
        "sensor_reftype": _enum_names(mujoco.mjtObj, model.sensor_reftype),
        **finishes_of(model),
    }
    for field in dataclasses.fields(Source):
        if field.name not in fields:
            # The copy keeps later edits of the MjModel out of the System.
            copy = int if field.type is int else np.array
            fields[field.name] = copy(getattr(model, field.name))
    return Source(**fields)


def _taxels(model: mujoco.MjModel, is_unknown: np.ndarray) -> np.ndarray | None:
    pads = []
    for mesh in model.sensor_objid[(model.sensor_type == mujoco.mjtSensor.mjSENS_TACTILE) & ~is_unknown]:
        count = model.mesh_vertnum[mesh]
        pads.append(np.zeros((count, 3, 3)))
        if model.mesh_normalnum[mesh] == 3 * count:  # each vertex has a normal and two tangents
            pads[-1][:] = model.mesh_normal[model.mesh_normaladr[mesh] :][: 3 * count].reshape(-1, 3, 3)
        pads[-1][:, 0] = model.mesh_vert[model.mesh_vertadr[mesh] :][:count]
    return np.concatenate(pads) if pads else None


def _names(model: mujoco.MjModel, kind: str) -> tuple[str, ...]:
    objects = getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}")
    return tuple(mujoco.mj_id2name(model, objects, k) or "" for k in range(getattr(model, _COUNTS[kind])))


def unreadable_sensors(model: mujoco.MjModel) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind of sensor that is not simulated, with a mask of those that are such."""
    kinds = _enum_names(mujoco.mjtSensor, model.sensor_type)
    for kind in sorted(set(kinds) - SUPPORTED):
        yield f"{kind} sensors", kinds == kind

    has_sdf = np.any(model.geom_type > MESH)
    yield "rangefinders among sdf geoms", (kinds == "rangefinder") & has_sdf
    yield "distances among sdf geoms", np.isin(kinds, DISTANCES) & has_sdf
    yield "tactile sensors among meshes with an sdf", (kinds == "tactile") & np.any(model.mesh_octadr >= 0)
