"""Reads format 1, which held derived tables, by working out the saved forms that they follow from.

Everything here describes files that already exist, so it never changes with the physics and imports none of
it. The types of format 1 are read as plain namespaces, and the saved forms are made by name.
"""

import itertools
from types import SimpleNamespace as Old
from typing import Any

import numpy as np

from pallas_sim.saving import decode
from pallas_sim.saving.encode import Node, Slot
from pallas_sim.saving.forms import by_shard
from pallas_sim.saving.rows import Permutation, untiled

Fields = dict[str, Any]

# One of these that was saved by itself, outside a System, comes back as a namespace of its fields.
ROBOT_TABLES = {
    "rigid.Appearance",
    "rigid.DriveTables",
    "rigid.Hulls",
    "rigid.LineTables",
    "rigid.Pairs",
    "rigid.Pattern",
    "rigid.Scenery",
    "rigid.SensorTables",
    "rigid.TendonTables",
    "rigid.Topology",
}


class Decoder(decode.Decoder):
    def _as_record(self, node: Node) -> Any:
        name = node["type"]["name"] if node["type"]["is"] == "own" else None
        plain = _PlainDecoder(self.read, self.foreign)
        if name in ROBOT_TABLES:
            return plain.node(node)
        if name == "rigid.System":
            parts = dict(node["fields"])
            topology = self._topology(plain.node(parts.pop("topology")), plain.node(parts.pop("_appearance")))
            return self.made(name, {key: self.node(x) for key, x in parts.items()} | {"topology": topology})
        if name == "particles.Neighbors" and _is_list(node["fields"]):
            return self._neighbors(plain.node(node))
        return super()._as_record(node)

    def _topology(self, old: Old, looks: Old) -> Any:
        built_in = _SYSTEM_LEAVES + len(old.optional_leaves)
        fields = {
            "source": self.made("rigid.Source", _source(old, looks)),
            "optional_leaves": old.optional_leaves,
            "param_shapes": old.leaf_shapes[built_in:],
        }
        return self.made("rigid.SavedTopology", fields)

    def _neighbors(self, old: Old) -> Any:
        fields = _neighbor_tables(old)
        for key, name in (("pairs", "SavedPairs"), ("large_pairs", "SavedPairs"), ("faces", "SavedFaces")):
            if key in fields:
                fields[key] = self.made(f"particles.{name}", fields[key])
        return self.made("particles.SavedNeighbors", fields)


class _PlainDecoder(decode.Decoder):
    """Makes none of today's types."""

    def _as_record(self, node: Node) -> Old:
        return Old(**{key: self.node(x) for key, x in node["fields"].items()})

    def _as_treedef(self, node: Node) -> Old:
        return self.node(node["tree"])


# Grains. Format 1 held the list by slot, in tiles of 32 grains.


def _is_list(fields: Fields) -> bool:
    """False of a tree that only has a list's form, such as the `in_axes` of a vmap."""
    has_arrays = isinstance(fields["order"], dict) and fields["order"]["is"] in ("jax", "numpy")
    return has_arrays and fields["links"]["type"]["name"] == "kernels.Packed"


def _neighbor_tables(old: Old) -> Fields:
    tiles = {"order": old.order, "links": _named_tiles(old.links), "anchors": _named_tiles(old.anchors)}
    if old.large:
        tiles["large"] = _named_tiles(old.large.links)

    def by_row(tiles: Fields) -> Fields:
        sorting = Permutation(tiles["order"])
        tables = {}
        for part, count in (("links", old.links.count), ("anchors", old.anchors.count)):
            by_slot = {key: untiled(x, count, sorting.batch_rank) for key, x in tiles[part].items()}
            tables[part] = {key: sorting.by_row(x) for key, x in by_slot.items()}
        tables["links"]["index"] = sorting.rows(tables["links"]["index"])
        if old.large:
            count = old.large.links.count
            tables["large"] = {
                key: untiled(x, count, sorting.batch_rank) for key, x in tiles["large"].items()
            }
            tables["large"]["index"] = sorting.rows(tables["large"]["index"])
        return tables

    tables = by_shard(by_row, tiles, old.order, old.order.ndim - 1)
    links = tables["links"]
    fields = {name: getattr(old, name) for name in ("order", "period", "skin", "needed", "levels")}
    fields |= {"pairs": _pairs(links), "wall_history": links.get("wall_history")}
    fields |= {"group": None} | tables["anchors"]
    if old.frame:
        fields |= vars(old.frame)
    if old.large:
        fields["large_rows"] = old.large.rows
        fields["large_pairs"] = _pairs(tables["large"])
        fields["large_needed"] = old.large.needed
    if old.faces:
        fields["faces"] = vars(old.faces) | {
            "touching": links["faces.held"],
            "normal": links["faces.normal"],
            "history": links.get("faces.history"),
            "near": links["faces.count"],
            "faces": links["faces.index"],
        }
    return fields


def _named_tiles(packed: Old) -> Fields:
    named: Fields = {}
    for key, part in vars(packed.tree).items():
        slots = (
            {f"{key}.{inner}": x for inner, x in vars(part).items()} if isinstance(part, Old) else {key: part}
        )
        named |= {name: packed.data[slot] for name, slot in slots.items() if isinstance(slot, Slot)}
    return named


def _pairs(links: Fields) -> Fields:
    return {
        "partners": links["index"],
        "touching": links["held"],
        "near": links["count"],
        "history": links.get("history"),
    }


# Robots. Where the tables do not tell what the model said, any value serves that gives the same tables.

_SYSTEM_LEAVES = 86  # of a System and its Options, without the optional ones and the user's
_HFIELD_DATA = 42  # where that leaf was among them, in a model without a fluid
_PLANE, _HFIELD = 0, 1  # mjtGeom
_WRAP_JOINT, _WRAP_PULLEY, _WRAP_SITE = 1, 2, 3  # mjtWrap
_CONNECT, _WELD, _JOINT, _TENDON = 0, 1, 2, 3  # mjtEq
_TRN_TENDON, _TRN_SITE = 3, 4  # mjtTrn
_OBJ_BODY, _OBJ_SITE = 1, 6  # mjtObj


def _source(old: Old, looks: Old) -> Fields:
    """The fields of a Source, from a Topology and an Appearance."""
    fields = {
        "name": looks.name,
        "names": {kind: names for kind, names in old.names.items() if kind != "mocap"},
        "disabled": old.disabled,
        "override": old.override,
        "nkey": len(old.names["key"]),
        "nsite": len(old.site_type),
        "site_type": old.site_type,
        "site_bodyid": old.site_bodyid,
    }
    fields |= {name: getattr(old, name) for name in ("nq", "nv", "nu", "na", "nbody", "ngeom")}
    fields |= _bodies(old) | _joints(old) | _geoms(old, looks) | _meshes(old, looks) | _height_fields(old)
    return fields | _geom_pairs(old) | _tendons(old) | _equalities(old) | _actuators(old) | _sensors(old)


def _ints(count: int | tuple[int, ...], fill: int = 0) -> np.ndarray:
    return np.full(count, fill, np.int32)


def _mask(count: int, members: Any) -> np.ndarray:
    return np.isin(np.arange(count), members)


def _starts(lengths: Any) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)[:-1]


def _joint_at(old: Old, field: str, address: Any) -> Any:
    """The joint that has this address in "qpos" or "qvel"."""
    return np.searchsorted(old.spans[field][:, 0], address, side="right") - 1


def _bodies(old: Old) -> Fields:
    dofnum = np.bincount(old.dof_bodyid, minlength=old.nbody).astype(np.int32)
    weldid = _ints(old.nbody)
    for body in range(1, old.nbody):
        weldid[body] = body if dofnum[body] else weldid[old.body_parentid[body]]
    mocapid = _ints(old.nbody, -1)
    mocapid[old.mocap_bodies[:, 0]] = old.mocap_bodies[:, 1]
    first_dofs, last_dofs = old.tree_dofs.T
    return {
        "nmocap": len(old.mocap_bodies),
        "ntree": len(old.tree_dofs),
        "body_parentid": old.body_parentid,
        "body_simple": old.body_simple,
        "body_weldid": weldid,
        "body_mocapid": mocapid,
        "body_dofnum": dofnum,
        "body_dofadr": np.where(dofnum > 0, _starts(dofnum), -1),
        "tree_dofnum": last_dofs - first_dofs,
    }


def _joints(old: Old) -> Fields:
    count = len(old.jnt_type)
    dofadr = old.spans["qvel"][:, 0]
    return {
        "njnt": count,
        "jnt_type": old.jnt_type,
        "jnt_bodyid": old.dof_bodyid[dofadr],
        "jnt_qposadr": old.spans["qpos"][:, 0],
        "jnt_dofadr": dofadr,
        "jnt_limited": old.jnt_limited != 0,
        "jnt_actfrclimited": _mask(count, old.clamped_joints[:, 0]),
        "jnt_actgravcomp": old.dof_actgravcomp[dofadr] != 0,
        "dof_bodyid": old.dof_bodyid,
        "dof_jntid": old.dof_axes[:, 0],
        "dof_parentid": old.dof_parentid,
        "dof_treeid": old.dof_treeid,
        "dof_simplenum": old.dof_simplenum,
    }


def _geoms(old: Old, looks: Old) -> Fields:
    """Each geom gets a material of its own, since a material's alpha decides whether rays see the geom."""
    materials = np.array(looks.geom_rgba)
    if scenery := old.sensors.scenery:
        alpha = np.where(materials[:, 3] == 0, 1, materials[:, 3])
        materials[:, 3] = alpha * _mask(old.ngeom, scenery.geoms[:, 0])
    return {
        "geom_type": old.geom_type,
        "geom_bodyid": old.geom_bodyid,
        "geom_condim": old.geom_condim,
        "geom_priority": old.geom_priority,
        "geom_dataid": looks.geom_dataid,
        "geom_size": looks.geom_size,
        "geom_group": looks.geom_group,
        "geom_rgba": looks.geom_rgba,
        "geom_rbound": old.hulls.geom_loaded[:, 3] if old.hulls else np.zeros(old.ngeom),  # for meshes only
        "geom_matid": np.arange(old.ngeom, dtype=np.int32),
        "nmat": old.ngeom,
        "mat_rgba": materials,
    }


def _height_fields(old: Old) -> Fields:
    count = len(old.names["hfield"])
    grids = _ints((count, 3))
    for field, *grid in old.geom_grid[old.geom_type == _HFIELD]:
        grids[field] = grid
    fluid_leaves = 3 if "density" in old.optional_leaves else 0
    (points,) = old.leaf_shapes[_HFIELD_DATA + fluid_leaves]
    return {
        "nhfield": count,
        "nhfielddata": points,
        "hfield_adr": grids[:, 0],
        "hfield_nrow": grids[:, 1],
        "hfield_ncol": grids[:, 2],
    }


def _meshes(old: Old, looks: Old) -> Fields:
    """The Appearance has every mesh's triangles, and the Hulls have the polygons of those that collide."""
    vertadr, vertnum, faceadr, facenum = looks.mesh_spans.T
    polygons: list[list[np.ndarray]] = [[] for _ in vertadr]
    normals = [np.zeros((0, 3)) for _ in vertadr]
    hulls = old.hulls
    geoms = np.flatnonzero(hulls.geom_guide[:, 0]) if hulls else _ints(0)
    forms = _hull_forms(hulls) if len(geoms) else []
    for geom in geoms:
        mesh = looks.geom_dataid[geom]
        if polygons[mesh]:
            continue
        some_vertex = hulls.guide[hulls.geom_guide[geom, 0]]
        (form,) = (x for x in forms if x.first <= some_vertex < x.end)
        size = hulls.geom_loaded[geom, :3]
        points = looks.mesh_vert[vertadr[mesh] :][: vertnum[mesh]].astype(float) / size[None]
        numbers = _places_in(points, hulls.vertices[form.first : form.end])
        polygons[mesh] = [numbers[np.array(x) - form.first] for x in form.outlines.values()]
        normals[mesh] = _quotient(hulls.face_normals[list(form.outlines)], size[None])

    every = list(itertools.chain.from_iterable(polygons))
    polynum = np.array([len(x) for x in polygons], np.int32)
    polyvertnum = np.array([len(x) for x in every], np.int32)
    return {
        "nmesh": len(vertadr),
        "nmeshvert": len(looks.mesh_vert),
        "nmeshface": len(looks.mesh_face),
        "nmeshpoly": len(every),
        "nmeshpolyvert": int(polyvertnum.sum()),
        "mesh_vertadr": vertadr,
        "mesh_vertnum": vertnum,
        "mesh_faceadr": faceadr,
        "mesh_facenum": facenum,
        "mesh_vert": looks.mesh_vert,
        "mesh_face": looks.mesh_face,
        "mesh_polyadr": _starts(polynum),
        "mesh_polynum": polynum,
        "mesh_polyvertadr": _starts(polyvertnum),
        "mesh_polyvertnum": polyvertnum,
        "mesh_polyvert": np.concatenate([_ints(0), *every]),
        "mesh_polynormal": np.concatenate([np.zeros((0, 3)), *normals]),
    }


def _hull_forms(hulls: Old) -> list[Old]:
    """For each convex form, its span of the vertices, and the vertices round each of its faces."""
    owners = np.repeat(np.arange(len(hulls.vertices)), np.diff(hulls.corner_spans).ravel())
    corners = zip(hulls.corners[:, 0].tolist(), owners.tolist())
    vertex_at = {(face, hulls.vertices[vertex].tobytes()): vertex for face, vertex in corners}
    caps = 2  # the cylinder's, which come first and have no vertices round them
    forms: list[Old] = []
    outlines = [
        [vertex_at[face, point.tobytes()] for point in hulls.outlines[start:stop]]
        for face, (start, stop) in enumerate(hulls.face_spans[caps:].tolist(), caps)
    ]
    # A form begins at a face from which on no face uses an earlier face's vertices.
    least_to_come = np.minimum.accumulate([min(x) for x in outlines[::-1]])[::-1]
    for face, (outline, least) in enumerate(zip(outlines, least_to_come), caps):
        if not forms or least >= forms[-1].end:
            forms.append(Old(first=least, end=least, outlines={}))
        forms[-1].outlines[face] = outline
        forms[-1].end = max(forms[-1].end, max(outline) + 1)
    return forms


def _places_in(points: np.ndarray, some: np.ndarray) -> np.ndarray:
    """The indices of `some` of the points, which are in the same order."""
    remaining = enumerate(points.tolist())
    places = [next((k for k, point in remaining if point == wanted), -1) for wanted in some.tolist()]
    if -1 in places:
        raise ValueError("a hull has a vertex that its mesh lacks")
    return np.array(places, np.int32)


def _quotient(product: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """A number whose rounded product with `factor` is `product` to the last bit."""
    guess = product / factor
    for neighbor in (np.nextafter(guess, np.inf), np.nextafter(guess, -np.inf)):
        guess = np.where((guess * factor != product) & (neighbor * factor == product), neighbor, guess)
    return guess


def _geom_pairs(old: Old) -> Fields:
    """The masks and exclusions are lost, so the Source lists the pairs that they allowed."""
    rows = np.concatenate([_ints((0, 3)), *(group.table for group in old.pairs)])
    explicit = rows[rows[:, 2] >= 0]
    allowed = np.sort(rows[rows[:, 2] < 0, :2], axis=1)
    # An explicit pair that is in no table had geoms that cannot touch. One such geom stands for both.
    is_idle = (old.body_lastdof[old.geom_bodyid] < 0) | np.isin(old.geom_type, (_PLANE, _HFIELD))
    geoms = _ints((len(old.pair_dim), 2), int(is_idle.argmax()) if old.ngeom else 0)
    geoms[explicit[:, 2]] = explicit[:, :2]
    return {
        "npair": len(old.pair_dim),
        "pair_dim": old.pair_dim,
        "pair_geom1": geoms[:, 0],
        "pair_geom2": geoms[:, 1],
        "allowed_pairs": allowed[np.lexsort(allowed.T[::-1])],
    }


def _tendons(old: Old) -> Fields:
    count = len(old.names["tendon"])
    paths: list[list[tuple[int, int]]] = [[] for _ in range(count)]  # of (wrap_type, wrap_objid)
    pulleys = [-1] * count
    for tendon, address, _ in old.tendons.joints if count else ():
        paths[tendon].append((_WRAP_JOINT, _joint_at(old, "qpos", address)))
    for tendon, start, end, pulley in old.tendons.stretches if count else ():
        path = paths[tendon]
        if pulley != pulleys[tendon]:
            pulleys[tendon] = pulley
            path.append((_WRAP_PULLEY, -1))
        if not path or path[-1][0] == _WRAP_PULLEY:
            path.append((_WRAP_SITE, start))
        path.append((_WRAP_SITE, end))
    wraps = np.array(list(itertools.chain.from_iterable(paths)), np.int32).reshape(-1, 2)
    lengths = np.array([len(path) for path in paths], np.int32)
    return {
        "ntendon": count,
        "nwrap": len(wraps),
        "tendon_adr": _starts(lengths),
        "tendon_num": lengths,
        "tendon_limited": _mask(count, old.lines.tendon_limits[:, 1] if old.lines else []),
        "tendon_actfrclimited": _mask(count, old.tendons.clamped[:, 1] if count else []),
        "wrap_type": wraps[:, 0],
        "wrap_objid": wraps[:, 1],
    }


def _equalities(old: Old) -> Fields:
    """Those that are in no table are disabled, and become equalities of no joints."""
    count = len(old.eq_active0)
    types = _ints(count, _JOINT)
    objtypes = _ints(count)
    objects = _ints((count, 2), -1)
    for eq, is_weld, *bodies in old.eq_anchors:
        types[eq] = _WELD if is_weld else _CONNECT
        objtypes[eq] = _OBJ_BODY
        objects[eq] = bodies
    for kind, rows in ((_CONNECT, old.lines.connects), (_WELD, old.lines.welds)) if old.lines else ():
        for _, eq, _, _, *sites in rows[rows[:, 4] >= 0]:
            types[eq] = kind
            objtypes[eq] = _OBJ_SITE
            objects[eq] = sites
    # Coordinates count through qpos and then the tendons.
    for _, eq, *coordinates in old.lines.couplers[:, :4] if old.lines else ():
        types[eq] = _JOINT if coordinates[0] < old.nq else _TENDON
        objects[eq] = [_joint_at(old, "qpos", x) if x < old.nq else x - old.nq for x in coordinates]
    return {
        "neq": count,
        "eq_type": types,
        "eq_objtype": objtypes,
        "eq_obj1id": objects[:, 0],
        "eq_obj2id": objects[:, 1],
        "eq_active0": old.eq_active0 != 0,
    }


def _actuators(old: Old) -> Fields:
    trntype = np.array(old.actuator_inparent)  # mjTRN_JOINT or mjTRN_JOINTINPARENT
    trnid = _ints((old.nu, 2), -1)
    for actuator, _, dof in np.concatenate(old.actuators):
        trnid[actuator, 0] = _joint_at(old, "qvel", dof)
    for actuator, tendon in old.drives.tendons if old.drives else ():
        trntype[actuator] = _TRN_TENDON
        trnid[actuator, 0] = tendon
    for _, actuator, *sites in old.drives.sites if old.drives else ():
        trntype[actuator] = _TRN_SITE
        trnid[actuator] = sites
    dynamics = np.tile(np.array([-1, 0, 0, 0], np.int32), (old.nu, 1))
    dynamics[old.activations[:, 0]] = old.activations[:, 1:]
    actadr, dyntype, is_limited, is_early = dynamics.T
    return {
        "nactuator": old.nu,
        "actuator_trntype": trntype,
        "actuator_trnid": trnid,
        "actuator_dyntype": dyntype,
        "actuator_actadr": actadr,
        "actuator_actnum": np.diff(old.spans["act"]).ravel(),
        "actuator_actlimited": is_limited != 0,
        "actuator_actearly": is_early != 0,
        "actuator_ctrllimited": old.actuator_ctrllimited != 0,
        "actuator_forcelimited": old.actuator_forcelimited != 0,
        # The leaves make every gain and bias affine. Only a servo on a circle must have a fixed gain.
        "actuator_gaintype": np.int32(~_mask(old.nu, old.circular_servos[:, 0])),
        "actuator_biastype": _ints(old.nu, 1),
        "actuator_group": np.int32(old.actuator_on == 0),
        "disableactuator": 0b10,  # group 1
    }


# The sensors that copy entries of an array, by the array's name: their type, and that of their object.
_COPIES = {
    "qpos": ("jointpos", "joint"),
    "qvel": ("jointvel", "joint"),
    "qfrc_actuator": ("jointactfrc", "joint"),
    "ten_length": ("tendonpos", "tendon"),
    "ten_velocity": ("tendonvel", "tendon"),
    "ten_actuator_force": ("tendonactfrc", "tendon"),
    "actuator_length": ("actuatorpos", "actuator"),
    "actuator_velocity": ("actuatorvel", "actuator"),
    "actuator_force": ("actuatorfrc", "actuator"),
    "subtree_com": ("subtreecom", "body"),
    "subtree_linvel": ("subtreelinvel", "body"),
    "subtree_angmom": ("subtreeangmom", "body"),
    "time": ("clock", "unknown"),
    "kinetic_energy": ("e_kinetic", "unknown"),
}
_LIMIT_VALUES = ("pos", "vel", "frc")


def _sensors(old: Old) -> Fields:
    """A sensor that is in no group read zero."""
    addresses = old.spans["sensordata"][:, 0]
    dims = np.diff(old.spans["sensordata"]).ravel()
    sensor_at = {address: k for k, address in enumerate(addresses.tolist()) if dims[k]}
    sensors = [_sensor("zero") for _ in addresses]
    for group, rows in old.sensors.groups.items():
        for address, *row in rows.tolist():
            if address in sensor_at:
                sensors[sensor_at[address]] = _sensor_in(old, group, row, dims[sensor_at[address]])

    datatypes = _ints(len(sensors), 2)  # mjtDataType: real, positive, or an axis, which has no cutoff
    datatypes[old.sensors.cutoffs[:, 1]] = 1 - old.sensors.cutoffs[:, 2]
    cameras = len(old.names["camera"])
    fields = {
        "nsensor": len(sensors),
        "nsensordata": old.sensors.size,
        "sensor_adr": addresses,
        "sensor_dim": dims,
        "sensor_datatype": datatypes,
        "ncam": cameras,
        "cam_bodyid": old.sensors.frame_bodyid[len(old.sensors.frame_bodyid) - cameras :],
    }
    for name, blank in _sensor("zero").items():
        fields[f"sensor_{name}"] = np.array(
            [x[name] for x in sensors], str if type(blank) is str else np.int32
        )
    return fields


def _sensor(
    kind: str, target: tuple[str, int] = ("unknown", -1), reference: tuple[str, int] = ("unknown", -1)
) -> Fields:
    return {
        "type": kind,
        "objtype": target[0],
        "objid": target[1],
        "reftype": reference[0],
        "refid": reference[1],
    }


def _sensor_in(old: Old, group: str, row: list[int], dim: int) -> Fields:
    """From the sensor's first row in a group, without the address."""
    if group == "unknown":
        return _sensor(group)
    if group in _COPIES:
        kind, objtype = _COPIES[group]
        if objtype != "joint":
            return _sensor(kind, (objtype, row[0] // dim))
        joint = _joint_at(old, "qpos" if group == "qpos" else "qvel", row[0])
        return _sensor("ballangvel" if dim == 3 else kind, (objtype, joint))
    if group.startswith("frame"):
        kind = f"frame{'xyz'[row[2]]}axis" if group == "frameaxis" else group
        return _sensor(kind, _frame(old, row[0]), _frame(old, row[1]))
    if group == "ballquat":
        return _sensor(group, ("joint", _joint_at(old, "qpos", row[0])))
    if group == "scalar_limit":
        return _sensor(f"jointlimit{_LIMIT_VALUES[row[0]]}", ("joint", row[1]))
    if group == "line_limit":
        limits = {line: ("joint", joint) for line, joint in old.lines.ball_limits[:, :2].tolist()}
        limits |= {line: ("tendon", tendon) for line, tendon in old.lines.tendon_limits[:, :2].tolist()}
        target = limits[row[1]]
        return _sensor(f"{target[0]}limit{_LIMIT_VALUES[row[0]]}", target)
    return _sensor(group, ("site", row[0]))


def _frame(old: Old, number: int) -> tuple[str, int]:
    """Frames were numbered through these kinds of element, and then the cameras."""
    counts = {"xbody": old.nbody, "body": old.nbody, "geom": old.ngeom, "site": len(old.site_type)}
    for kind, count in counts.items():
        if number < count:
            return kind, number
        number -= count
    return "camera", number
