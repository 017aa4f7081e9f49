"""Sorts the sensors into groups that are read alike, and prepares what rangefinders see."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from pallas_sim.rigid.loading.building.common import spans_of
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import BALL, MESH, LineTables, Scenery, SensorTables, table

_CLUMP = 32  # triangles that share a bounding sphere
# The sensors that copy entries of one array, by the array's name in `sensors.Readings`.
COPIES = {
    **{"jointpos": "qpos", "jointvel": "qvel", "ballangvel": "qvel", "jointactfrc": "qfrc_actuator"},
    **{"tendonpos": "ten_length", "tendonvel": "ten_velocity", "tendonactfrc": "ten_actuator_force"},
    **{"actuatorpos": "actuator_length", "actuatorvel": "actuator_velocity", "actuatorfrc": "actuator_force"},
    **{"subtreecom": "subtree_com", "subtreelinvel": "subtree_linvel", "subtreeangmom": "subtree_angmom"},
    **{"clock": "time", "e_kinetic": "kinetic_energy"},
}
LIMITS = [f"{what}limit{value}" for what in ("joint", "tendon") for value in ("pos", "vel", "frc")]
FRAMES = [
    f"frame{x}" for x in ("pos", "quat", "xaxis", "yaxis", "zaxis", "linvel", "angvel", "linacc", "angacc")
]
SITES = ["accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer", "touch", "rangefinder"]
SUPPORTED = {*COPIES, *LIMITS, *FRAMES, *SITES, "ballquat"}


def sensor_tables(model: Source, disabled: tuple[str, ...], lines: LineTables | None) -> SensorTables:
    groups: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)
    cutoffs = []
    for sensor in range(0 if "sensor" in disabled else model.nsensor):
        if model.sensor_type[sensor] == "unknown":
            groups["unknown"] += [(model.sensor_adr[sensor] + k,) for k in range(model.sensor_dim[sensor])]
            continue
        for group, row in _rows(model, sensor, lines, {"limit", "constraint"}.isdisjoint(disabled)):
            groups[group].append(row)
        if (kind := model.sensor_datatype[sensor]) < 2:  # real or positive
            cutoffs += [
                (model.sensor_adr[sensor] + k, sensor, kind == 0) for k in range(model.sensor_dim[sensor])
            ]
    bodies = np.arange(model.nbody)
    owners = np.concatenate([bodies, bodies, model.geom_bodyid, model.site_bodyid, model.cam_bodyid])
    tables = {group: table(rows) for group, rows in sorted(groups.items())}
    scenery = _scenery(model) if "rangefinder" in groups else None
    return SensorTables(model.nsensordata, tables, table(cutoffs, 3), table(owners), scenery)


def _rows(model: Source, sensor: int, lines: LineTables | None, limits: bool) -> Iterator[tuple[str, Any]]:
    kind, address = str(model.sensor_type[sensor]), model.sensor_adr[sensor]
    target, size = max(model.sensor_objid[sensor], 0), model.sensor_dim[sensor]
    if kind in COPIES:
        starts = {"qpos": model.jnt_qposadr, "qvel": model.jnt_dofadr, "qfrc_actuator": model.jnt_dofadr}
        start = starts[COPIES[kind]][target] if COPIES[kind] in starts else target * size
        yield from ((COPIES[kind], (address + k, start + k)) for k in range(size))
    elif kind in FRAMES:
        frame = _frame(model, model.sensor_objtype[sensor], target)
        base = _frame(model, model.sensor_reftype[sensor], model.sensor_refid[sensor])
        yield (
            ("frameaxis", (address, frame, base, "xyz".index(kind[5])))
            if "axis" in kind
            else (kind, (address, frame, base))
        )
    elif kind == "ballquat":
        yield kind, (address, model.jnt_qposadr[target])
    elif kind in SITES:
        yield kind, (address, target)
    elif kind.startswith("joint") and model.jnt_type[target] != BALL:
        if limits and model.jnt_limited[target]:
            joint = target, model.jnt_qposadr[target], model.jnt_dofadr[target]
            yield "scalar_limit", (address, LIMITS.index(kind), *joint)
    elif kind in LIMITS and lines is not None:
        rows = lines.ball_limits if kind.startswith("joint") else lines.tendon_limits
        for row in rows[rows[:, 1] == target, 0][::-1]:  # so that the lower end wins if both are reached
            yield "line_limit", (address, LIMITS.index(kind) % 3, row)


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
    clumps: list[np.ndarray] = []
    spans: dict[int, tuple[int, int]] = {}
    for geom in visible[model.geom_type[visible] == MESH]:
        if (mesh := model.geom_dataid[geom]) not in spans:
            faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
            corners = model.mesh_vert[model.mesh_vertadr[mesh] + faces].astype(float)
            parts = list(_split(corners / np.maximum(model.geom_size[geom], 1e-15)[None, None]))
            spans[mesh] = len(clumps), len(clumps) + len(parts)
            clumps += parts
    geoms = [(g, *(spans[model.geom_dataid[g]] if model.geom_type[g] == MESH else (0, 0))) for g in visible]
    centers = [(clump.min(axis=(0, 1)) + clump.max(axis=(0, 1))) / 2 for clump in clumps]
    radii = [1.0001 * np.linalg.norm(clump - center, axis=2).max() for clump, center in zip(clumps, centers)]
    spheres = np.column_stack([np.reshape(centers, (-1, 3)), radii])
    triangles = np.concatenate([np.zeros((0, 3, 3)), *clumps])
    return Scenery(table(geoms, 3), spans_of([len(clump) for clump in clumps]), spheres, triangles)


def _split(triangles: np.ndarray) -> Iterator[np.ndarray]:
    """Halves a set of triangles along its longest axis until the parts are small."""
    if len(triangles) <= _CLUMP:
        yield triangles
        return
    centers = triangles.mean(axis=1)
    order = np.argsort(centers[:, np.ptp(centers, axis=0).argmax()], kind="stable")
    for half in np.array_split(order, 2):
        yield from _split(triangles[half])
