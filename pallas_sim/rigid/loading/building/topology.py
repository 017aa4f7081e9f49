"""The Topology of a model: the index tables that the kernels loop over."""

from typing import Any

import numpy as np

from pallas_sim.rigid.loading.building import patterns
from pallas_sim.rigid.loading.building.common import last_dofs, spans_of
from pallas_sim.rigid.loading.building.hulls import build_hulls
from pallas_sim.rigid.loading.building.sensors import sensor_tables
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import TILE, Topology, leaf_shapes
from pallas_sim.rigid.model.tables import BALL, FREE, HFIELD, HINGE, PLANE, SLIDE, Pairs, Table, table

# Below about this many DoFs, or if one tree has most of them, one solve for all is faster than islands.
_ISLAND_DOFS, _ISLAND_SHARE = 36, 0.7


def build_topology(model: Source, optional_leaves: tuple[str, ...]) -> Topology:
    """For a System without parameters of the user's, in which these optional leaves are not None."""
    disabled = model.disabled
    copied = [
        "body_simple",
        "body_parentid",
        "jnt_type",
        "jnt_limited",
        "site_bodyid",
        "site_type",
        "eq_active0",
    ]
    copied += ["dof_bodyid", "dof_simplenum", "dof_parentid", "dof_treeid"]
    copied += ["geom_type", "geom_bodyid", "geom_condim", "geom_priority", "pair_dim"]
    lastdof, mocap = last_dofs(model), np.flatnonzero(model.body_mocapid >= 0)
    tables: dict[str, Any] = {name: table(getattr(model, name)) for name in copied}
    tables |= {name: int(getattr(model, name)) for name in ("nq", "nv", "nu", "na", "nbody", "ngeom")}
    tables |= _joint_tables(model, disabled) | _dof_tables(model) | _actuator_tables(model, disabled)
    tables |= _contact_tables(model, disabled) | _name_tables(model)
    tendons = patterns.tendon_tables(model)
    lines = patterns.line_tables(model, disabled, tendons)
    is_crowd = model.nv >= _ISLAND_DOFS and model.tree_dofnum.max() <= _ISLAND_SHARE * model.nv
    return Topology(
        source=model,
        disabled=disabled,
        override=model.override,
        islands=bool(is_crowd) and "island" not in disabled,
        optional_leaves=optional_leaves,
        leaf_shapes=leaf_shapes(model, optional_leaves),
        segments=_segments(model),
        body_lastdof=lastdof,
        moving_bodies=table([(body, dof) for body, dof in enumerate(lastdof) if dof >= 0], 2),
        mocap_bodies=table(np.column_stack([mocap, model.body_mocapid[mocap]])),
        tree_dofs=spans_of(model.tree_dofnum),
        eq_anchors=patterns.anchored_equalities(model),
        tendons=tendons,
        drives=patterns.drive_tables(model, tendons),
        lines=lines,
        sensors=sensor_tables(model, disabled, lines),
        **tables,
    )


def _name_tables(model: Source) -> dict[str, Any]:
    names = dict(model.names)
    names["mocap"] = tuple(name for name, k in zip(names["body"], model.body_mocapid) if k >= 0)
    lengths = {
        "qpos": np.diff(model.jnt_qposadr, append=model.nq),
        "qvel": np.diff(model.jnt_dofadr, append=model.nv),
    }
    lengths |= {"act": model.actuator_actnum, "sensordata": model.sensor_dim}
    return {"names": names, "spans": {field: spans_of(x) for field, x in lengths.items()}}


def _contact_tables(model: Source, disabled: tuple[str, ...]) -> dict[str, Any]:
    pairs = geom_pairs(model, disabled)
    rows = np.concatenate([table([], 3), *(group.table for group in pairs)])
    explicit, mixed = rows[rows[:, 2] >= 0, 2], rows[rows[:, 2] < 0, :2]
    heard = mixed[model.geom_priority[mixed] >= model.geom_priority[mixed[:, ::-1]]]
    grids = np.tile([0, 0, 2, 2], (model.ngeom, 1))
    for geom in np.flatnonzero(model.geom_type == HFIELD):
        k = model.geom_dataid[geom]
        grids[geom] = k, model.hfield_adr[k], model.hfield_nrow[k], model.hfield_ncol[k]
    condim = np.concatenate([model.geom_condim[heard], model.pair_dim[explicit]]).max(initial=3)
    hulls = build_hulls(model, np.unique(rows[:, :2]))
    return {"pairs": pairs, "condim": int(condim), "hulls": hulls, "geom_grid": table(grids)}


def _segments(model: Source) -> Table:
    rows = []
    for body in range(1, model.nbody):
        first, *later = np.flatnonzero(model.jnt_bodyid == body).tolist() or [model.njnt]
        is_free = first < model.njnt and model.jnt_type[first] == FREE
        rows += [(body, model.body_parentid[body], not is_free, first), *((body, body, 0, j) for j in later)]
    return table(rows, 4)


def _joint_tables(model: Source, disabled: tuple[str, ...]) -> dict[str, Table]:
    rows = table(np.stack([np.arange(model.njnt), model.jnt_qposadr, model.jnt_dofadr], axis=1))
    scalar, ball, free = (
        np.isin(model.jnt_type, (SLIDE, HINGE)),
        model.jnt_type == BALL,
        model.jnt_type == FREE,
    )
    limited = model.jnt_limited.astype(bool) & ({"limit", "constraint"}.isdisjoint(disabled))
    alone = model.tree_dofnum[model.dof_treeid[model.jnt_dofadr]] == 6
    return {
        "scalar_joints": rows[scalar],
        "rotations": table(np.concatenate([rows[ball], rows[free] + np.array([[0, 3, 3]])])),
        "translations": rows[free],
        "scalar_limits": rows[scalar & limited],
        "loose_bodies": rows[free & alone],
        "clamped_joints": rows[model.jnt_actfrclimited.astype(bool)][:, [0, 2]],
    }


def _dof_tables(model: Source) -> dict[str, Table]:
    paths: list[list[int]] = []
    end = np.zeros(model.nv, np.int32)
    for dof, parent in enumerate(model.dof_parentid):
        paths.append([*(paths[parent] if parent >= 0 else []), dof])
        end[paths[dof]] = dof + 1
    width = -(-max(map(len, paths)) // TILE) * TILE
    # The three DoFs of a rotation turn together, so each is carried by whatever precedes the first.
    kind, within = model.jnt_type[model.dof_jntid], np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    first, in_world = np.arange(model.nv) - within % 3, (kind == FREE) & (within < 3)
    axis = np.where(np.isin(kind, (SLIDE, HINGE)), -1, within % 3)
    turns = (kind != SLIDE) & ~in_world
    trees = np.split(np.arange(model.nv), np.cumsum(model.tree_dofnum)[:-1])
    first_turns = [dofs[np.argmax(turns[dofs])] for dofs in trees]
    return {
        "dof_axes": table(np.column_stack([model.dof_jntid, axis, (kind != SLIDE) & ~in_world, in_world])),
        "dof_carrier": table(model.dof_parentid[first]),
        "dof_rootbody": table(model.dof_bodyid[first_turns][model.dof_treeid]),
        "dof_depth": table([len(path) - 1 for path in paths]),
        "dof_end": end,
        "dof_path": table([path + path[-1:] * (width - len(path)) for path in paths]),
        "dof_actgravcomp": table(model.jnt_actgravcomp[model.dof_jntid]),
    }


def _actuator_tables(model: Source, disabled: tuple[str, ...]) -> dict[str, Any]:
    each, target = np.arange(model.nu), model.actuator_trnid[:, 0]
    on_joint = model.actuator_trntype <= 1  # mjTRN_JOINT or mjTRN_JOINTINPARENT
    joint = np.where(on_joint, target, 0)
    rows = table(np.stack([each, model.jnt_qposadr[joint], model.jnt_dofadr[joint]], axis=1))
    group_off = [0 <= group <= 30 and model.disableactuator >> group & 1 for group in model.actuator_group]
    kind, clamped = np.where(on_joint, model.jnt_type[joint], -1), on_joint & model.jnt_actfrclimited[joint]
    servo = (model.actuator_gaintype == 0) & (model.actuator_biastype == 1)  # fixed gain, affine bias
    relative = (model.actuator_trntype == patterns.TRN_SITE) & (model.actuator_trnid[:, 1] >= 0)
    dynamics = [
        model.actuator_actadr,
        model.actuator_dyntype,
        model.actuator_actlimited,
        model.actuator_actearly,
    ]
    reflections = {
        "dof": table(np.argwhere(on_joint[:, None] & (joint[:, None] == model.dof_jntid[None]))),
        "tendon": table(np.column_stack([each, target])[model.actuator_trntype == patterns.TRN_TENDON]),
    }
    return {
        "actuators": tuple(rows[np.isin(kind, kinds)] for kinds in ((SLIDE, HINGE), (BALL,), (FREE,))),
        "clamped_actuators": table(np.column_stack([each, joint, rows[:, 2]])[clamped]),
        "actuator_inparent": table(model.actuator_trntype == 1),
        "actuator_ctrllimited": table(
            model.actuator_ctrllimited.astype(bool) & ("clampctrl" not in disabled)
        ),
        "actuator_forcelimited": table(model.actuator_forcelimited),
        "actuator_on": table(~np.array(group_off, bool)),
        "circular_servos": table(np.column_stack([each, relative])[servo & ((kind == BALL) | relative)]),
        "activations": table(np.column_stack([each, *dynamics])[model.actuator_actnum > 0]),
        "reflections": reflections,
    }


def geom_pairs(model: Source, disabled: tuple[str, ...]) -> tuple[Pairs, ...]:
    """Every pair that MuJoCo's filters let through, grouped by shapes, with the simpler shape first."""
    if not {"contact", "constraint"}.isdisjoint(disabled):
        return ()
    explicit = np.stack([model.pair_geom1, model.pair_geom2, np.arange(model.npair)], axis=1)
    allowed = model.allowed_pairs
    if allowed is None:
        allowed = _filtered_pairs(model, "filterparent" not in disabled)
    mixed = np.column_stack([allowed, np.full(len(allowed), -1)])
    rows = table(np.concatenate([explicit, mixed]))
    moves = last_dofs(model)[model.geom_bodyid] >= 0
    rows = rows[moves[rows[:, :2]].any(axis=1)]
    swap = model.geom_type[rows[:, 0]] > model.geom_type[rows[:, 1]]
    rows[swap] = rows[swap][:, [1, 0, 2]]
    shapes = model.geom_type[rows[:, :2]]
    kinds = [(int(a), int(b)) for a, b in np.unique(shapes, axis=0) if b not in (PLANE, HFIELD)]
    return tuple(Pairs(kind, rows[(shapes == [kind]).all(axis=1)]) for kind in kinds)


def _filtered_pairs(model: Source, filter_parent: bool) -> Table:
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    a, b = (solid[index] for index in np.triu_indices(len(solid), 1))
    contype, affinity = model.geom_contype, model.geom_conaffinity
    keep = ((contype[a] & affinity[b]) | (contype[b] & affinity[a])) != 0

    body_a, body_b = model.geom_bodyid[a].astype(np.int64), model.geom_bodyid[b].astype(np.int64)
    weld_a, weld_b = model.body_weldid[body_a], model.body_weldid[body_b]
    keep &= weld_a != weld_b
    if filter_parent:
        above = model.body_weldid[model.body_parentid]
        keep &= (weld_a == 0) | (weld_b == 0) | ((above[weld_a] != weld_b) & (above[weld_b] != weld_a))
    keep &= ~np.isin((body_a << 16) + body_b, model.exclude_signature.astype(np.uint32))

    low, high = np.sort([model.pair_geom1, model.pair_geom2], axis=0).astype(np.int64)
    keep &= ~np.isin(a * model.ngeom + b, low * model.ngeom + high)
    return table(np.stack([a, b], axis=1)[keep])
