"""The Topology of a model: the index tables that the kernels loop over."""

from typing import Any

import numpy as np

from pallas_sim.kernels import Records
from pallas_sim.rigid.loading.building import patterns
from pallas_sim.rigid.loading.building.common import last_dofs, spans_of
from pallas_sim.rigid.loading.building.history import history_tables
from pallas_sim.rigid.loading.building.pairs import geom_pairs
from pallas_sim.rigid.loading.building.sensors import sensor_tables
from pallas_sim.rigid.loading.building.shapes import shape_tables
from pallas_sim.rigid.model import records
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import leaf_shapes
from pallas_sim.rigid.model.tables import (
    BALL,
    FREE,
    HINGE,
    MUSCLE_LAW,
    SLIDE,
    JointDrives,
    geoms_of,
    joined,
    table,
)
from pallas_sim.rigid.model.topology import TILE, Topology

Fields = dict[str, Any]  # some of a Topology's

# Below about this many DoFs, or if one tree has most of them, one solve for all is faster than islands.
_ISLAND_DOFS, _ISLAND_SHARE = 36, 0.7
_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom")
_COPIED = (
    "body_simple",
    "site_bodyid",
    "site_type",
    "jnt_type",
    "dof_parentid",
    "dof_bodyid",
    "dof_treeid",
    "dof_simplenum",
    "geom_type",
    "geom_bodyid",
    "geom_condim",
    "geom_priority",
    "pair_dim",
    "actuator_forcelimited",
    "eq_active0",
)


def build_topology(model: Source, optional_leaves: tuple[str, ...]) -> Topology:
    """For a System without parameters of the user's, in which these optional leaves are not None."""
    fields: Fields = {name: int(getattr(model, name)) for name in _SIZES}
    fields |= {name: table(getattr(model, name)) for name in _COPIED}
    for build in (_name_tables, _body_tables, _joint_tables, _dof_tables, _contact_tables, _actuator_tables):
        fields |= build(model)
    tendons = patterns.tendon_tables(model, has_armature="tendon_armature" in optional_leaves)
    sparse_rows = patterns.sparse_row_tables(model, tendons)
    is_crowd = model.nv >= _ISLAND_DOFS and model.tree_dofnum.max() <= _ISLAND_SHARE * model.nv
    return Topology(
        source=model,
        disabled=model.disabled,
        override=model.override,
        islands=bool(is_crowd) and "island" not in model.disabled,
        optional_leaves=optional_leaves,
        leaf_shapes=leaf_shapes(model, optional_leaves),
        body_equalities=patterns.body_equalities(model),
        immersed_geoms=_immersed_geoms(model, in_fluid="geom_fluid" in optional_leaves),
        tendons=tendons,
        drives=patterns.drive_tables(model, tendons),
        sparse_rows=sparse_rows,
        history=history_tables(model),
        sensors=sensor_tables(model, sparse_rows),
        **fields,
    )


def _name_tables(model: Source) -> Fields:
    names = dict(model.names)
    names["mocap"] = tuple(name for name, k in zip(names["body"], model.body_mocapid) if k >= 0)
    lengths = {
        "qpos": np.diff(model.jnt_qposadr, append=model.nq),
        "qvel": np.diff(model.jnt_dofadr, append=model.nv),
        "act": model.actuator_actnum,
        "sensordata": model.sensor_dim,
    }
    return {"names": names, "spans": {field: spans_of(x) for field, x in lengths.items()}}


def _branches(children: np.ndarray, parents: np.ndarray) -> Records[records.Branch]:
    return Records.from_columns(records.Branch(child=children[::-1], parent=parents[children[::-1]]))


def _body_tables(model: Source) -> Fields:
    lastdof = last_dofs(model)
    moving = np.flatnonzero(lastdof >= 0)
    mocap = np.flatnonzero(model.body_mocapid >= 0)
    return {
        "segments": _segments(model),
        "body_branches": _branches(np.arange(1, model.nbody), model.body_parentid),
        "body_lastdof": lastdof,
        "moving_bodies": Records.from_columns(records.MovingBody(body=moving, lastdof=lastdof[moving])),
        "mocap_bodies": Records.from_columns(
            records.MocapBody(body=mocap, mocapid=model.body_mocapid[mocap])
        ),
        "tree_dofs": spans_of(model.tree_dofnum),
    }


def _segments(model: Source) -> Records[records.Segment]:
    rows = []
    for body in range(1, model.nbody):
        first, *later = np.flatnonzero(model.jnt_bodyid == body).tolist() or [model.njnt]
        is_free = first < model.njnt and model.jnt_type[first] == FREE
        rows.append(
            records.Segment(body=body, base=model.body_parentid[body], is_offset=not is_free, joint=first)
        )
        rows += [records.Segment(body=body, base=body, is_offset=False, joint=joint) for joint in later]
    return Records.of(records.Segment, rows)


def _joint_tables(model: Source) -> Fields:
    each = records.Joint(joint=np.arange(model.njnt), qposadr=model.jnt_qposadr, dofadr=model.jnt_dofadr)
    joints = Records.from_columns(each)
    second_halves = Records.from_columns(each._replace(qposadr=each.qposadr + 3, dofadr=each.dofadr + 3))
    is_scalar = np.isin(model.jnt_type, (SLIDE, HINGE))
    is_free = model.jnt_type == FREE
    is_limited = model.jnt_limited.astype(bool) & {"limit", "constraint"}.isdisjoint(model.disabled)
    is_alone = model.tree_dofnum[model.dof_treeid[model.jnt_dofadr]] == 6
    return {
        "scalar_joints": joints.select(is_scalar),
        "rotations": joints.select(model.jnt_type == BALL) + second_halves.select(is_free),
        "translations": joints.select(is_free),
        "scalar_limits": joints.select(is_scalar & is_limited),
        "loose_bodies": joints.select(is_free & is_alone),
        "clamped_joints": joints.select(model.jnt_actfrclimited.astype(bool)),
    }


def _dof_tables(model: Source) -> Fields:
    paths: list[list[int]] = []
    end = np.zeros(model.nv, np.int32)
    for dof, parent in enumerate(model.dof_parentid):
        paths.append([*(paths[parent] if parent >= 0 else []), dof])
        end[paths[dof]] = dof + 1
    width = -(-max(map(len, paths)) // TILE) * TILE

    kind = model.jnt_type[model.dof_jntid]
    within = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    in_world = (kind == FREE) & (within < 3)
    axes = records.DofAxis(
        joint=model.dof_jntid,
        axis=np.where(np.isin(kind, (SLIDE, HINGE)), -1, within % 3),
        turns=(kind != SLIDE) & ~in_world,
        in_world=in_world,
    )
    # The three DoFs of a rotation turn together, so each is carried by whatever precedes the first.
    first = np.arange(model.nv) - within % 3
    trees = np.split(np.arange(model.nv), np.cumsum(model.tree_dofnum)[:-1])
    first_turns = [dofs[np.argmax(axes.turns[dofs])] for dofs in trees]
    return {
        "dof_branches": _branches(np.flatnonzero(model.dof_parentid >= 0), model.dof_parentid),
        "dof_axes": Records.from_columns(axes),
        "dof_carrier": table(model.dof_parentid[first]),
        "dof_rootbody": table(model.dof_bodyid[first_turns][model.dof_treeid]),
        "dof_depth": table([len(path) - 1 for path in paths]),
        "dof_end": table(end),
        "dof_path": table([path + path[-1:] * (width - len(path)) for path in paths]),
        "dof_actgravcomp": table(model.jnt_actgravcomp[model.dof_jntid]),
    }


def _contact_tables(model: Source) -> Fields:
    fields = shape_tables(model, geom_pairs)
    pairs = joined(fields["pairs"])
    explicit = pairs.columns.explicit
    mixed = geoms_of(pairs)[explicit < 0]
    heard = mixed[model.geom_priority[mixed] >= model.geom_priority[mixed[:, ::-1]]]
    condims = np.concatenate([model.geom_condim[heard], model.pair_dim[explicit[explicit >= 0]]])
    return fields | {"condim": int(condims.max(initial=3))}


def _immersed_geoms(model: Source, *, in_fluid: bool) -> Records[records.Immersed]:
    body = model.geom_bodyid
    lastdof = last_dofs(model)[body]
    is_free = model.jnt_type[model.dof_jntid[lastdof]] == FREE
    is_loose = is_free & (model.tree_dofnum[model.dof_treeid[lastdof]] == 6) & (model.body_dofnum[body] == 6)
    each = records.Immersed(geom=np.arange(model.ngeom), body=body, lastdof=lastdof, is_loose=is_loose)
    return Records.from_columns(each).select((model.geom_fluidshape != 0) & (lastdof >= 0) & in_fluid)


def _actuator_tables(model: Source) -> Fields:
    each = np.arange(model.nu)
    target, refsite = model.actuator_trnid.T
    on_joint = np.isin(model.actuator_trntype, (patterns.TRN_JOINT, patterns.TRN_JOINTINPARENT))
    joint = np.where(on_joint, target, 0)
    joint_type = np.where(on_joint, model.jnt_type[joint], -1)
    drives = Records.from_columns(
        records.JointDrive(
            actuator=each, joint=joint, qposadr=model.jnt_qposadr[joint], dofadr=model.jnt_dofadr[joint]
        )
    )
    activations = records.Activation(
        actuator=each,
        address=model.actuator_actadr,
        dyntype=model.actuator_dyntype,
        is_limited=model.actuator_actlimited,
        is_early=model.actuator_actearly,
    )
    is_servo = (model.actuator_gaintype == 0) & (model.actuator_biastype == 1)  # fixed gain, affine bias
    is_between_sites = (model.actuator_trntype == patterns.TRN_SITE) & (refsite >= 0)
    servos = Records.from_columns(records.CircularServo(actuator=each, is_between_sites=is_between_sites))
    actuator, dof = np.nonzero(on_joint[:, None] & (joint[:, None] == model.dof_jntid[None]))
    on_tendon = np.flatnonzero(model.actuator_trntype == patterns.TRN_TENDON)
    has_gain, has_bias = model.actuator_gaintype == MUSCLE_LAW, model.actuator_biastype == MUSCLE_LAW
    muscles = Records.from_columns(records.Muscle(actuator=each, has_gain=has_gain, has_bias=has_bias))
    on_bodies = Records.from_columns(records.BodyDrive(actuator=each, body=target))
    is_off = [0 <= group <= 30 and model.disableactuator >> group & 1 for group in model.actuator_group]
    return {
        "joint_drives": JointDrives(
            scalar=drives.select(np.isin(joint_type, (SLIDE, HINGE))),
            ball=drives.select(joint_type == BALL),
            free=drives.select(joint_type == FREE),
        ),
        "body_drives": on_bodies.select(model.actuator_trntype == patterns.TRN_BODY),
        "muscles": muscles.select(has_gain | has_bias),
        "clamped_actuators": drives.select(on_joint & model.jnt_actfrclimited[joint].astype(bool)),
        "actuator_inparent": table(model.actuator_trntype == patterns.TRN_JOINTINPARENT),
        "actuator_ctrllimited": table(
            model.actuator_ctrllimited.astype(bool) & ("clampctrl" not in model.disabled)
        ),
        "actuator_on": table(~np.array(is_off, bool)),
        "circular_servos": servos.select(is_servo & ((joint_type == BALL) | is_between_sites)),
        "activations": Records.from_columns(activations).select(model.actuator_actnum > 0),
        "reflections": {
            "dof": Records.from_columns(records.Reflection(actuator=actuator, driven=dof)),
            "tendon": Records.from_columns(records.Reflection(actuator=on_tendon, driven=target[on_tendon])),
        },
    }
