"""Sorts the sensors into groups that are read alike, and prepares what rangefinders see."""

import collections
from collections.abc import Iterator

import numpy as np

from pallas_sim.geometry.box_tree import z_order
from pallas_sim.kernels import Records
from pallas_sim.rigid.model.records import (
    ContactSlot,
    Cutoff,
    FrameSensor,
    JointLimitSensor,
    RowLimitSensor,
    Sensor,
    VisibleGeom,
)
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import (
    BALL,
    CONTACT_FIELDS,
    MESH,
    NETFORCE,
    Scenery,
    SensorTables,
    SparseRowTables,
    chosen_fields,
    table,
)

AnySensor = Sensor | FrameSensor | JointLimitSensor | RowLimitSensor | ContactSlot

# The sensors that copy entries of one array, with that array's name in `sensors.Readings.vector`.
COPIES = {
    "jointpos": "qpos",
    "jointvel": "qvel",
    "ballangvel": "qvel",
    "jointactfrc": "qfrc_actuator",
    "tendonpos": "ten_length",
    "tendonvel": "ten_velocity",
    "tendonactfrc": "ten_actuator_force",
    "actuatorpos": "actuator_length",
    "actuatorvel": "actuator_velocity",
    "actuatorfrc": "actuator_force",
    "subtreecom": "subtree_com",
    "subtreelinvel": "subtree_linvel",
    "subtreeangmom": "subtree_angmom",
    "clock": "time",
    "e_kinetic": "kinetic_energy",
}
_QUANTITIES = ("pos", "vel", "frc")  # of a limit
_AXES = ("framexaxis", "frameyaxis", "framezaxis")
LIMITS = [f"{what}limit{quantity}" for what in ("joint", "tendon") for quantity in _QUANTITIES]
FRAMES = ["framepos", "framequat", *_AXES, "framelinvel", "frameangvel", "framelinacc", "frameangacc"]
SITES = ["accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer", "touch", "rangefinder"]
SUPPORTED = {*COPIES, *LIMITS, *FRAMES, *SITES, "ballquat", "contact"}
_NEVER_CUT_OFF = ("contact",)
_REAL, _POSITIVE = 0, 1  # mjtDataType; only these have a cutoff


def sensor_tables(model: Source, sparse_rows: SparseRowTables | None) -> SensorTables:
    groups: dict[str, list[AnySensor]] = collections.defaultdict(list)
    cutoffs = []
    for sensor in range(0 if "sensor" in model.disabled else model.nsensor):
        addresses = model.sensor_adr[sensor] + np.arange(model.sensor_dim[sensor])
        if model.sensor_type[sensor] == "unknown":
            groups["unknown"] += [Sensor(address=address, source=0) for address in addresses]
            continue
        for group, record in _records(model, sensor, sparse_rows):
            groups[group].append(record)
        datatype = model.sensor_datatype[sensor]
        if datatype in (_REAL, _POSITIVE) and model.sensor_type[sensor] not in _NEVER_CUT_OFF:
            cutoffs += [Cutoff(address=x, sensor=sensor, is_signed=datatype == _REAL) for x in addresses]
    bodies = np.arange(model.nbody)
    owners = np.concatenate([bodies, bodies, model.geom_bodyid, model.site_bodyid, model.cam_bodyid])
    return SensorTables(
        size=model.nsensordata,
        groups={name: Records.of(type(rows[0]), rows) for name, rows in sorted(groups.items())},
        cutoffs=Records.of(Cutoff, cutoffs),
        frame_bodyid=table(owners),
        scenery=_scenery(model) if "rangefinder" in groups else None,
    )


def _records(
    model: Source, sensor: int, sparse_rows: SparseRowTables | None
) -> Iterator[tuple[str, AnySensor]]:
    """A sensor's records, each with the name of its group. One that has none reads zero."""
    kind = str(model.sensor_type[sensor])
    address, size = model.sensor_adr[sensor], model.sensor_dim[sensor]
    target = max(model.sensor_objid[sensor], 0)
    if kind in COPIES:
        vector = COPIES[kind]
        starts = {"qpos": model.jnt_qposadr, "qvel": model.jnt_dofadr, "qfrc_actuator": model.jnt_dofadr}
        start = starts[vector][target] if vector in starts else target * size
        yield from ((vector, Sensor(address=address + k, source=start + k)) for k in range(size))
    elif kind in FRAMES:
        record = FrameSensor(
            address=address,
            frame=_frame(model, model.sensor_objtype[sensor], target),
            reference=_frame(model, model.sensor_reftype[sensor], model.sensor_refid[sensor]),
            axis=_AXES.index(kind) if kind in _AXES else 0,
        )
        yield "frameaxis" if kind in _AXES else kind, record
    elif kind == "ballquat":
        yield kind, Sensor(address=address, source=model.jnt_qposadr[target])
    elif kind in SITES:
        yield kind, Sensor(address=address, source=target)
    elif kind in LIMITS:
        yield from _limit_records(model, kind, address, target, sparse_rows)
    elif kind == "contact":
        yield from _contact_slots(model, sensor)


def _contact_slots(model: Source, sensor: int) -> Iterator[tuple[str, AnySensor]]:
    fields, reduce, _ = model.sensor_intprm[sensor]
    size = sum(chosen_fields(CONTACT_FIELDS, fields).values())
    kind, target = model.sensor_objtype[sensor], model.sensor_objid[sensor]
    first = _geoms_of(model, kind, target)
    second = _geoms_of(model, model.sensor_reftype[sensor], model.sensor_refid[sensor])
    group = "contact_count" if fields == 1 else f"contact_{'net' if reduce == NETFORCE else 'slot'} {fields}"
    for rank in range(1 if reduce == NETFORCE else model.sensor_dim[sensor] // size):
        record = ContactSlot(
            address=model.sensor_adr[sensor] + rank * size,
            start1=first.start,
            stop1=first.stop,
            start2=second.start,
            stop2=second.stop,
            site=target if kind == "site" else -1,
            fields=fields,
            reduce=reduce,
            rank=rank,
        )
        yield group, record


def _geoms_of(model: Source, kind: str, index: int) -> range:
    """Those of a geom, a body or its subtree ("xbody"), or else all. Geoms come in their bodies' order."""
    if kind == "geom":
        return range(index, index + 1)
    if kind not in ("body", "xbody"):
        return range(model.ngeom)
    end = index + 1
    while kind == "xbody" and end < model.nbody and model.body_parentid[end] >= index:
        end += 1
    return range(*np.searchsorted(model.geom_bodyid, [index, end]))


def _limit_records(
    model: Source, kind: str, address: int, target: int, sparse_rows: SparseRowTables | None
) -> Iterator[tuple[str, AnySensor]]:
    what, _, suffix = kind.partition("limit")
    quantity = _QUANTITIES.index(suffix)
    if what == "joint" and model.jnt_type[target] != BALL:
        if model.jnt_limited[target] and {"limit", "constraint"}.isdisjoint(model.disabled):
            record = JointLimitSensor(
                address=address,
                quantity=quantity,
                joint=target,
                qposadr=model.jnt_qposadr[target],
                dofadr=model.jnt_dofadr[target],
            )
            yield "scalar_limit", record
    elif sparse_rows is not None:
        if what == "joint":
            rows = [limit.row for limit in sparse_rows.ball_limits if limit.joint == target]
        else:
            rows = [limit.row for limit in sparse_rows.tendon_limits if limit.tendon == target]
        for row in reversed(rows):  # so that the lower end wins if both are reached
            yield "row_limit", RowLimitSensor(address=address, quantity=quantity, row=row)


def _frame(model: Source, kind: str, index: int) -> int:
    counts = {
        "xbody": model.nbody,
        "body": model.nbody,
        "geom": model.ngeom,
        "site": model.nsite,
        "camera": 0,
    }
    starts = dict(zip(counts, np.cumsum([0, *counts.values()])))
    return 0 if index < 0 else int(starts[kind] + index)


def _scenery(model: Source) -> Scenery:
    """As in MuJoCo, a ray meets a mesh's own triangles, not its hull, and passes through invisible geoms."""
    alpha = np.append(model.mat_rgba[:, 3], 0)[model.geom_matid]
    visible = np.flatnonzero(np.where(model.geom_matid < 0, model.geom_rgba[:, 3], alpha) != 0)
    triangles = [np.zeros((0, 3, 3))]
    spans: dict[int, tuple[int, int]] = {}
    geoms = []
    for geom in visible:
        mesh = model.geom_dataid[geom] if model.geom_type[geom] == MESH else None
        if mesh is not None and mesh not in spans:
            start = sum(map(len, triangles))
            triangles.append(_triangles(model, mesh, model.geom_size[geom]))
            spans[mesh] = start, start + len(triangles[-1])
        start, stop = (0, 0) if mesh is None else spans[mesh]
        geoms.append(VisibleGeom(geom=geom, start=start, stop=stop))
    return Scenery(geoms=Records.of(VisibleGeom, geoms), triangles=table(np.concatenate(triangles), float))


def _triangles(model: Source, mesh: int, size: np.ndarray) -> np.ndarray:
    faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    corners = model.mesh_vert[model.mesh_vertadr[mesh] + faces].astype(float) / np.maximum(size, 1e-15)
    return corners[z_order(corners)]
