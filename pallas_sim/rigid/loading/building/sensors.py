"""Sorts the sensors into groups that are read alike, and gathers the tables that they share."""

import collections
from collections.abc import Iterator

import numpy as np

from pallas_sim.kernels import Index, Records
from pallas_sim.rigid.loading.building import probes
from pallas_sim.rigid.model.records import (
    Camera,
    ContactSlot,
    Cutoff,
    DistanceSensor,
    Enclosure,
    FrameSensor,
    InsideSensor,
    JointLimitSensor,
    Projection,
    RaySensor,
    RowLimitSensor,
    Sensor,
    TactileSensor,
)
from pallas_sim.rigid.model.scenery import opaque_shapes, scenery_of
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import (
    BALL,
    CONTACT_FIELDS,
    NETFORCE,
    RAY_FIELDS,
    Pads,
    Probes,
    SensorTables,
    SparseRowTables,
    chosen_fields,
    table,
)

AnySensor = tuple[Index, ...]  # a row of one of the kinds in `records`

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
    "e_potential": "potential_energy",
}
_QUANTITIES = ("pos", "vel", "frc")  # of a limit
_AXES = ("framexaxis", "frameyaxis", "framezaxis")
LIMITS = [f"{what}limit{quantity}" for what in ("joint", "tendon") for quantity in _QUANTITIES]
FRAMES = ["framepos", "framequat", *_AXES, "framelinvel", "frameangvel", "framelinacc", "frameangacc"]
SITES = ["accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer", "touch"]
_OTHERS = ["ballquat", "contact", "rangefinder", "camprojection", "insidesite", "tactile"]
SUPPORTED = {*COPIES, *LIMITS, *FRAMES, *SITES, *probes.DISTANCES, *_OTHERS}
_NEVER_CUT_OFF = ("contact", "geomfromto")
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
    has_rays = any(name.startswith("rangefinder") for name in groups)
    return SensorTables(
        size=model.nsensordata,
        groups={name: Records.of(type(rows[0]), rows) for name, rows in sorted(groups.items())},
        cutoffs=Records.of(Cutoff, cutoffs),
        frame_bodyid=table(owners),
        cameras=_cameras(model) if uses_cameras(model) else Records.of(Camera, []),
        scenery=scenery_of(model, opaque_shapes(model)) if has_rays else None,
        probes=_probes(model, set(groups)),
        mesh_sites=probes.mesh_sites(model) if groups else None,
        pads=_pads(model) if "tactile" in groups else None,
    )


def uses_cameras(model: Source) -> bool:
    """Whether a sensor needs more of a camera than its pose on its body."""
    kinds = np.concatenate([model.sensor_objtype, model.sensor_reftype])
    used = np.concatenate([model.sensor_objid, model.sensor_refid])[kinds == "camera"]
    has_image = np.isin(np.tile(model.sensor_type, 2), ("camprojection", "rangefinder"))[kinds == "camera"]
    return bool(has_image.any() or model.cam_mode[used].any())


def _cameras(model: Source) -> Records[Camera]:
    columns = Camera(
        camera=np.arange(model.ncam),
        body=model.cam_bodyid,
        mode=model.cam_mode,
        target=model.cam_targetbodyid,
        width=model.cam_resolution[:, 0],
        height=model.cam_resolution[:, 1],
        is_orthographic=model.cam_projection == 1,
    )
    return Records.from_columns(columns)


def _probes(model: Source, groups: set[str]) -> dict[str, Probes]:
    found = {}
    if "distance" in groups:
        found["distance"] = probes.distance_probes(
            model, np.flatnonzero(np.isin(model.sensor_type, probes.DISTANCES))
        )
    if "enclosure" in groups:
        encloses = (model.sensor_type == "insidesite") & (model.sensor_intprm[:, 0] != 0)
        found["enclosure"] = probes.enclosure_probes(model, np.flatnonzero(encloses))
    return found


def _pads(model: Source) -> Pads:
    assert model.taxels is not None
    return Pads(taxels=table(model.taxels, float), geom_weldid=table(model.body_weldid[model.geom_bodyid]))


def _records(
    model: Source, sensor: int, sparse_rows: SparseRowTables | None
) -> Iterator[tuple[str, AnySensor]]:
    """A sensor's records, each with the name of its group. One that has none reads zero."""
    kind = str(model.sensor_type[sensor])
    address, size = model.sensor_adr[sensor], model.sensor_dim[sensor]
    target, reference = max(model.sensor_objid[sensor], 0), model.sensor_refid[sensor]
    if kind in COPIES:
        vector = COPIES[kind]
        starts = {"qpos": model.jnt_qposadr, "qvel": model.jnt_dofadr, "qfrc_actuator": model.jnt_dofadr}
        start = starts[vector][target] if vector in starts else target * size
        yield from ((vector, Sensor(address=address + k, source=start + k)) for k in range(size))
    elif kind in FRAMES:
        record = FrameSensor(
            address=address,
            frame=_frame(model, model.sensor_objtype[sensor], target),
            reference=_frame(model, model.sensor_reftype[sensor], reference),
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
    elif kind == "rangefinder":
        yield from _rays(model, sensor)
    elif kind == "insidesite":
        yield from _inside_records(model, sensor)
    elif kind == "camprojection":
        frame = _frame(model, "camera", reference)
        yield kind, Projection(address=address, site=target, frame=frame, camera=reference)
    elif kind in probes.DISTANCES:
        own, _ = probes.probed(model, sensor)
        yield (
            "distance",
            DistanceSensor(address=address, size=size, sensor=sensor, start=own.start, stop=own.stop),
        )
    elif kind == "tactile":
        start = model.sensor_dim[:sensor][model.sensor_type[:sensor] == kind].sum() // 3
        yield kind, TactileSensor(address=address, geom=reference, start=start, points=size // 3)


def _rays(model: Source, sensor: int) -> Iterator[tuple[str, AnySensor]]:
    kind, target = model.sensor_objtype[sensor], model.sensor_objid[sensor]
    fields = model.sensor_intprm[sensor, 0] or 1  # older files have only distances, and do not say so
    size = sum(chosen_fields(RAY_FIELDS, fields).values())
    width = model.cam_resolution[target, 0] if kind == "camera" else 1
    frame = _frame(model, kind, target)
    for k in range(model.sensor_dim[sensor] // size):
        record = RaySensor(
            address=model.sensor_adr[sensor] + k * size,
            fields=fields,
            frame=frame,
            camera=target if kind == "camera" else -1,
            column=k % width,
            row=k // width,
        )
        yield f"rangefinder {kind} {fields}", record


def _inside_records(model: Source, sensor: int) -> Iterator[tuple[str, AnySensor]]:
    address, kind, target = model.sensor_adr[sensor], model.sensor_objtype[sensor], model.sensor_objid[sensor]
    if model.sensor_intprm[sensor, 0]:
        shapes, (site,) = probes.probed(model, sensor)
        for shape in shapes:
            yield (
                "enclosure",
                Enclosure(address=address, inner=shape, outer=site, is_first=shape == shapes[0]),
            )
    else:
        frame, body = _frame(model, kind, target), target if kind == "body" else 0
        yield (
            "insidesite",
            InsideSensor(address=address, frame=frame, site=model.sensor_refid[sensor], body=body),
        )


def _contact_slots(model: Source, sensor: int) -> Iterator[tuple[str, AnySensor]]:
    fields, reduce, _ = model.sensor_intprm[sensor]
    size = sum(chosen_fields(CONTACT_FIELDS, fields).values())
    kind, target = model.sensor_objtype[sensor], model.sensor_objid[sensor]
    first = probes.geoms_in(model, kind, target)
    second = probes.geoms_in(model, model.sensor_reftype[sensor], model.sensor_refid[sensor])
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
