"""Makes a System of a compiled MuJoCo model: its numbers become leaves, and its Source gives the tables."""

import warnings
from typing import Any

import jax
import mujoco
import numpy as np

from pallas_sim.rigid.loading.anchors import edited_equalities
from pallas_sim.rigid.loading.building.patterns import TRN_SLIDERCRANK, TRN_TENDON
from pallas_sim.rigid.loading.building.sensors import uses_cameras
from pallas_sim.rigid.loading.building.topology import build_topology
from pallas_sim.rigid.loading.conditioning import needs_float64
from pallas_sim.rigid.loading.extraction import enum_name, source_of
from pallas_sim.rigid.loading.unsupported import unsupported_features, unsupported_sensors
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import CAMERA_LEAVES, DELAY_LEAVES, Options, System, declared_leaves
from pallas_sim.rigid.model.tables import AFFINE_LAW, MUSCLE_LAW

_FLUID = ("density", "viscosity", "wind")
_SHARES = ("actuator_armature", "actuator_damping", "actuator_dampingpoly")
_CALLER = 4  # the stack level, from a function that `system_of` calls, of whoever called `load`


def system_of(model: mujoco.MjModel) -> System:
    source = source_of(model)
    _check_features(model, source)
    optional = _optional_leaves(model, source)
    system = System(
        opt=Options(**_choices(model), **_leaves(Options, model.opt, {}, optional)),
        params={},
        topology=build_topology(source, optional),
        **_leaves(System, model, _adapted(model, source), optional),
    )
    return jax.device_put(system)


def _optional_leaves(model: mujoco.MjModel, source: Source) -> tuple[str, ...]:
    """Those that the model has a use for. The others are None, which costs the step nothing."""
    in_fluid = model.opt.density or model.opt.viscosity
    on_tendons = model.actuator_trntype == TRN_TENDON
    uses = {
        _FLUID: in_fluid,
        _SHARES: any(np.any(getattr(model, name)) for name in _SHARES),
        ("geom_fluid",): in_fluid and source.geom_fluidshape.any(),
        ("geom_surfacevel",): model.geom_surfacevel.any(),
        ("geom_adhesion", "pair_adhesion"): model.geom_adhesion.any() or model.pair_adhesion.any(),
        ("tendon_armature",): model.tendon_armature.any() or model.actuator_armature[on_tendons].any(),
        ("actuator_lengthrange", "actuator_acc0"): source.has_muscles,
        ("actuator_cranklength",): TRN_SLIDERCRANK in model.actuator_trntype,
        DELAY_LEAVES: model.nhistory > 0,
        CAMERA_LEAVES: uses_cameras(source),
    }
    return tuple(name for names, is_used in uses.items() if is_used for name in names)


def _check_features(model: mujoco.MjModel, source: Source) -> None:
    if problems := unsupported_features(model, source):
        lines = ["this model uses features that are not simulated:", *problems]
        raise NotImplementedError("\n  - ".join(lines))
    if model.nv == 0:
        raise ValueError(
            "nothing in this model can move; give a body a <joint> or a <freejoint>, or a URDF floating=True"
        )
    if unknown := unsupported_sensors(model, source.disabled):
        lines = ["these sensors are not simulated, and read NaN:", *unknown]
        warnings.warn("\n  - ".join(lines), stacklevel=_CALLER)


def _choices(model: mujoco.MjModel) -> dict[str, Any]:
    """The static fields of the Options."""
    solver = enum_name(mujoco.mjtSolver, model.opt.solver)
    if solver == "pgs":
        message = "the model asks for the PGS solver; Newton solves the same problem instead"
        warnings.warn(message, stacklevel=_CALLER)
        solver = "newton"
    return {
        "integrator": enum_name(mujoco.mjtIntegrator, model.opt.integrator),
        "solver": solver,
        "iterations": int(model.opt.iterations),
        "noslip_iterations": max(int(model.opt.noslip_iterations), 0),
        "noslip_tolerance": float(model.opt.noslip_tolerance),
        "cone": enum_name(mujoco.mjtCone, model.opt.cone),
        "fricmix": enum_name(mujoco.mjtFricMix, model.opt.fricmix),
        "solmix": enum_name(mujoco.mjtSolMix, model.opt.solmix),
        "float64": needs_float64(model),
    }


def _leaves(
    kind: type, owner: object, adapted: dict[str, np.ndarray], optional: tuple[str, ...]
) -> dict[str, Any]:
    """The arrays of a System or its Options: those `adapted`, or else the owner's of the same names."""
    real = jax.dtypes.canonicalize_dtype(float)
    leaves: dict[str, Any] = {}
    for name, leaf in declared_leaves(kind).items():
        if leaf.is_optional and name not in optional:
            leaves[name] = None
        else:
            # The copy keeps later edits of the MjModel out of the System.
            leaves[name] = np.array(adapted[name] if name in adapted else getattr(owner, name), real)
    return leaves


def _adapted(model: mujoco.MjModel, source: Source) -> dict[str, np.ndarray]:
    """The leaves that differ from MuJoCo's arrays."""
    # All but muscles are affine once the terms that their types ignore are zero.
    gain = np.array(model.actuator_gainprm[:, : source.ngain])
    gain[~np.isin(model.actuator_gaintype, (AFFINE_LAW, MUSCLE_LAW)), 1:] = 0
    bias = np.array(model.actuator_biasprm[:, : source.ngain])
    bias[~np.isin(model.actuator_biastype, (AFFINE_LAW, MUSCLE_LAW))] = 0
    eq_data = np.array(model.eq_data)
    eq_data[edited_equalities(model, source), 11] = -1  # so that `inverse_weights` does not derive them again
    return {
        "actuator_gainprm": gain,
        "actuator_biasprm": bias,
        "actuator_dynprm": model.actuator_dynprm[:, : source.ndyn],
        "geom_fluid": model.geom_fluid[:, :6],
        "eq_data": eq_data,
        "cam_quat0": _quaternions(model.cam_mat0),
    }


def _quaternions(matrices: np.ndarray) -> np.ndarray:
    quats = np.zeros((len(matrices), 4))
    for quat, matrix in zip(quats, matrices):
        mujoco.mju_mat2Quat(quat, matrix)
    return quats
