"""Turns a compiled MuJoCo model into the index tables that the kernels loop over."""

from typing import Any

import numpy as np

from pallas_sim.rigid.system import BALL, FREE, HINGE, PLANE, SLIDE, TILE, Pairs, Table, Topology

Model = Any  # mujoco.MjModel; the package is imported only when a model is loaded
HFIELD = 1  # mjtGeom


def flag_names(bits: int, enum: Any) -> tuple[str, ...]:
    """The lower-case names of the flags of a MuJoCo enum that are set in `bits`."""
    flags = [(name.partition("_")[2], int(flag)) for name, flag in enum.__members__.items()]
    return tuple(name.lower() for name, flag in flags if name and bits & flag)


def _table(rows: Any, columns: int | None = None) -> Table:
    table = np.array(rows, np.int32)
    return table if columns is None else table.reshape(-1, columns)


def build_topology(model: Model, disabled: tuple[str, ...], override: bool) -> Topology:
    copied = ["body_simple", "jnt_type", "dof_bodyid", "dof_simplenum"]
    copied += ["dof_parentid", "geom_type", "geom_bodyid", "geom_condim", "geom_priority", "pair_dim"]
    lastdof = last_dofs(model)
    tables: dict[str, Any] = {name: _table(getattr(model, name)) for name in copied}
    tables |= _joint_tables(model, disabled) | _dof_tables(model) | _actuator_tables(model, disabled)
    return Topology(
        nq=model.nq,
        nv=model.nv,
        nu=model.nu,
        nbody=model.nbody,
        ngeom=model.ngeom,
        disabled=disabled,
        override=override,
        key_names=tuple(model.key(k).name for k in range(model.nkey)),
        leaf_shapes=(),
        segments=_segments(model),
        body_lastdof=lastdof,
        moving_bodies=_table([(body, dof) for body, dof in enumerate(lastdof) if dof >= 0], 2),
        pairs=geom_pairs(model, disabled),
        **tables,
    )


def last_dofs(model: Model) -> Table:
    weld = model.body_weldid
    return _table(
        np.where(model.body_dofnum[weld], model.body_dofadr[weld] + model.body_dofnum[weld] - 1, -1)
    )


def _segments(model: Model) -> Table:
    rows = []
    for body in range(1, model.nbody):
        first, *later = np.flatnonzero(model.jnt_bodyid == body).tolist() or [model.njnt]
        is_free = first < model.njnt and model.jnt_type[first] == FREE
        rows += [(body, model.body_parentid[body], not is_free, first), *((body, body, 0, j) for j in later)]
    return _table(rows, 4)


def _joint_tables(model: Model, disabled: tuple[str, ...]) -> dict[str, Table]:
    rows = _table(np.stack([np.arange(model.njnt), model.jnt_qposadr, model.jnt_dofadr], axis=1))
    scalar, ball, free = (
        np.isin(model.jnt_type, (SLIDE, HINGE)),
        model.jnt_type == BALL,
        model.jnt_type == FREE,
    )
    limited = model.jnt_limited.astype(bool) & ({"limit", "constraint"}.isdisjoint(disabled))
    alone = model.tree_dofnum[model.dof_treeid[model.jnt_dofadr]] == 6
    return {
        "scalar_joints": rows[scalar],
        "rotations": _table(np.concatenate([rows[ball], rows[free] + np.array([[0, 3, 3]])])),
        "translations": rows[free],
        "scalar_limits": rows[scalar & limited],
        "ball_limits": rows[ball & limited],
        "loose_bodies": rows[free & alone],
        "clamped_joints": rows[model.jnt_actfrclimited.astype(bool)][:, [0, 2]],
    }


def _dof_tables(model: Model) -> dict[str, Table]:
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
    return {
        "dof_axes": _table(np.column_stack([model.dof_jntid, axis, (kind != SLIDE) & ~in_world, in_world])),
        "dof_carrier": _table(model.dof_parentid[first]),
        "dof_rootbody": _table(model.tree_bodyadr[model.dof_treeid]),
        "dof_depth": _table([len(path) - 1 for path in paths]),
        "dof_end": end,
        "dof_path": _table([path + path[-1:] * (width - len(path)) for path in paths]),
        "dof_actgravcomp": _table(model.jnt_actgravcomp[model.dof_jntid]),
    }


def _actuator_tables(model: Model, disabled: tuple[str, ...]) -> dict[str, Any]:
    joint = model.actuator_trnid[:, 0]
    rows = _table(np.stack([np.arange(model.nu), model.jnt_qposadr[joint], model.jnt_dofadr[joint]], axis=1))
    group_off = [
        0 <= group <= 30 and model.opt.disableactuator >> group & 1 for group in model.actuator_group
    ]
    on = ~np.array(group_off, bool) & ("actuation" not in disabled)
    kind, clamped = model.jnt_type[joint], model.jnt_actfrclimited[joint].astype(bool)
    servo = (model.actuator_gaintype == 0) & (model.actuator_biastype == 1)  # fixed gain, affine bias
    return {
        "actuators": tuple(rows[on & np.isin(kind, kinds)] for kinds in ((SLIDE, HINGE), (BALL,), (FREE,))),
        "clamped_actuators": _table(np.column_stack([rows[:, 0], joint, rows[:, 2]])[clamped]),
        "actuator_inparent": _table(model.actuator_trntype == 1),  # mjTRN_JOINTINPARENT
        "actuator_ctrllimited": _table(
            model.actuator_ctrllimited.astype(bool) & ("clampctrl" not in disabled)
        ),
        "actuator_forcelimited": _table(model.actuator_forcelimited),
        "actuator_wraps": _table(servo & (kind == BALL)),
    }


def geom_pairs(model: Model, disabled: tuple[str, ...]) -> tuple[Pairs, ...]:
    """Every pair that MuJoCo's filters let through, grouped by shapes, with the simpler shape first."""
    if not {"contact", "constraint"}.isdisjoint(disabled):
        return ()
    explicit = np.stack([model.pair_geom1, model.pair_geom2, np.arange(model.npair)], axis=1)
    rows = _table(np.concatenate([explicit, _filtered_pairs(model, "filterparent" not in disabled)]))
    moves = last_dofs(model)[model.geom_bodyid] >= 0
    rows = rows[moves[rows[:, :2]].any(axis=1)]
    swap = model.geom_type[rows[:, 0]] > model.geom_type[rows[:, 1]]
    rows[swap] = rows[swap][:, [1, 0, 2]]
    shapes = model.geom_type[rows[:, :2]]
    kinds = [(int(a), int(b)) for a, b in np.unique(shapes, axis=0) if b not in (PLANE, HFIELD)]
    return tuple(Pairs(kind, rows[(shapes == [kind]).all(axis=1)]) for kind in kinds)


def _filtered_pairs(model: Model, filter_parent: bool) -> Table:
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
    return _table(np.stack([a, b, np.full_like(a, -1)], axis=1)[keep])
