"""`step`, `forward` and their stages. Each turns (Model, Data) into (State, System) and calls rigid."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import rigid
from pallas_sim.kernels import in_any_member, report_only_in_last_trip
from pallas_sim.mjx.cameras import camera_frames
from pallas_sim.mjx.contacts import Slots
from pallas_sim.mjx.data import PUBLIC, Data, motion_of, state_of
from pallas_sim.mjx.model import Model, system_of, with_constants
from pallas_sim.rigid.api import calls
from pallas_sim.rigid.api.arguments import checked
from pallas_sim.rigid.api.step_forms import steps
from pallas_sim.rigid.smooth.forces import gravity_of

_FRAMES = ("xpos", "xquat", "xmat", "xipos", "ximat", "xanchor", "xaxis")
_KINEMATICS = (*_FRAMES, "geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "qpos", "_solved_qpos")
_CENTERS = ("subtree_com", "cinert", "cdof")
_CAMERAS = ("cam_xpos", "cam_xmat")
_VELOCITIES = ("cvel", "cdof_dot", "_solved_qvel")
_PASSIVE = ("qfrc_passive", "qfrc_gravcomp", "qfrc_fluid")


def step(m: Model, d: Data) -> Data:
    """Advances one time step, as MuJoCo's mj_step. It has first derivatives by the model and the data.

    Args:
        m: the model.
        d: the data.

    Returns:
        The next state, with the poses, forces and sensors of the step's start. After RK4, as in MuJoCo, the
        poses and forces are those of its last stage.
    """
    _check_types(m, d)
    return _mjx_step(m, d)


def forward(m: Model, d: Data) -> Data:
    """Computes poses, contacts, forces, sensors and accelerations, as MuJoCo's mj_forward.

    Args:
        m: the model.
        d: the data.

    Returns:
        The data with all of those, and with the quaternions in `qpos` normalised.
    """
    return _computed(m, d)


def inverse(m: Model, d: Data) -> Data:
    """Computes the force that causes the acceleration `d.qacc`, as MuJoCo's mj_inverse.

    Args:
        m: the model.
        d: the data.

    Returns:
        The data with `qfrc_inverse`, `qfrc_constraint`, and all that follows from position and velocity.
    """
    return _inverse(m, fwd_velocity(m, fwd_position(m, d)))


def kinematics(m: Model, d: Data) -> Data:
    """Computes the poses of bodies, joints, geoms and sites.

    Args:
        m: the model.
        d: the data.

    Returns:
        The data with those poses.
    """
    return _computed(m, d, _KINEMATICS)


def com_pos(m: Model, d: Data) -> Data:
    """Computes `subtree_com`, `cinert` and `cdof`, from `d.qpos`.

    Args:
        m: the model.
        d: the data.

    Returns:
        The data with those fields.
    """
    return _computed(m, d, _CENTERS)


def com_vel(m: Model, d: Data) -> Data:
    """Computes `cvel` and `cdof_dot`, from `d.qpos` and `d.qvel`.

    Args:
        m: the model.
        d: the data.

    Returns:
        The data with those fields.
    """
    return _computed(m, d, _VELOCITIES)


def _stage(name: str, *fields: str) -> Any:
    def stage(m: Model, d: Data) -> Data:
        return _computed(m, d, fields)

    stage.__name__ = stage.__qualname__ = name
    stage.__doc__ = f"MJX's `{name}`, computed from the state in `d`."
    return stage


camlight = _stage("camlight", *_CAMERAS)
tendon = _stage("tendon", "ten_length")
transmission = _stage("transmission", "actuator_length")
collision = _stage("collision", "_found")
crb = _stage("crb", "_solved_qpos")  # from which `full_m` computes
# What these three compute in MJX is computed here when it is read.
factor_m = _stage("factor_m")
subtree_vel = _stage("subtree_vel")
rne_postconstraint = _stage("rne_postconstraint", "_gravity")
passive = _stage("passive", *_PASSIVE)
rne = _stage("rne", "qfrc_bias")
fwd_position = _stage(
    "fwd_position", *_KINEMATICS, *_CENTERS, *_CAMERAS, "ten_length", "actuator_length", "_found"
)
fwd_velocity = _stage(
    "fwd_velocity", *_VELOCITIES, *_PASSIVE, "qfrc_bias", "ten_velocity", "actuator_velocity"
)
fwd_actuation = _stage("fwd_actuation", "act_dot", "actuator_force", "qfrc_actuator")


def _check_types(m: Model, d: Data) -> None:
    if isinstance(m, Model) and isinstance(d, Data):
        return
    found = ", ".join(f"{type(x).__module__}.{type(x).__name__}" for x in (m, d))
    raise TypeError(
        f"expected the (Model, Data) of pallas_sim.mjx, but found ({found}); make them with put_model and "
        "make_data, and if those are mujoco.mjx's, call pallas_sim.mjx.install() first"
    )


def arguments(m: Model, d: Data) -> tuple[rigid.State, rigid.System]:
    """An MJX program knows of no record of a blow-up, and mends one by replacing qpos. So it is cleared."""
    system = system_of(m)
    if d._slots != Slots(system.topology):
        raise ValueError("this data was made for a model in which other geoms collide; call make_data again")
    state = state_of(d)
    state, system = checked(state.replace(diverged=jnp.zeros_like(state.diverged)), system)
    return state, with_constants(system, m)


@jax.jit
def _mjx_step(m: Model, d: Data) -> Data:
    state, system = arguments(m, d)
    stepped, report = steps.run(state, system, 1, "mujoco")
    after = stepped.into(state)
    _warn_of_dropped_contacts(d, jnp.where(after.diverged, 0, report.ncon))
    return d.replace(**_reported(m, state, system, report), **motion_of(after))


# Programs take their substeps in a scan, of which they read only the last Data.
report_only_in_last_trip(_mjx_step.__name__)  # type: ignore[attr-defined]


def _computed(m: Model, d: Data, names: Iterable[str] | None = None) -> Data:
    _check_types(m, d)
    return _forward(m, d, names)


@functools.partial(jax.jit, static_argnums=2)
def _forward(m: Model, d: Data, names: tuple[str, ...] | None) -> Data:
    """The kernel drops the work that none of the named fields needs."""
    state, system = arguments(m, d)
    report = calls.solved(state, system)
    fields = _reported(m, state, system, report) | {"qpos": _normalized(system, state.qpos)}
    if names is None or "_found" in names:
        _warn_of_dropped_contacts(d, report.ncon)
    return d.replace(**{name: fields[name] for name in (fields if names is None else names)})


@jax.jit
def _inverse(m: Model, d: Data) -> Data:
    state, system = arguments(m, d)
    force = calls.inverted(state.replace(qacc_warmstart=d.qacc), system)
    inertial = jnp.einsum("...ij,...j->...i", rigid.mass_matrix(state, system_of(m)), d.qacc)
    return d.replace(qfrc_inverse=force, qfrc_constraint=inertial + d.qfrc_bias - d.qfrc_passive - force)


def _reported(m: Model, state: rigid.State, system: rigid.System, report: rigid.Data) -> dict[str, Any]:
    fields = {name: value for name, value in vars(report).items() if name in PUBLIC}
    fields["cam_xpos"], fields["cam_xmat"] = camera_frames(m, report.xpos, report.xquat, report.subtree_com)
    fields["_gravity"] = jnp.full(report.xpos[..., 0, :].shape, gravity_of(system), state.qpos.dtype)
    return fields | {"_found": report.contact, "_solved_qpos": state.qpos, "_solved_qvel": state.qvel}


def _normalized(system: rigid.System, qpos: Array) -> Array:
    """A quaternion that is a unit already keeps its bits, and so its further digits."""
    entries = np.asarray(system.topology.rotations.columns.qposadr)[:, None] + np.arange(4)[None]
    if not len(entries):
        return qpos
    quats = qpos[..., entries]
    square = jnp.sum(quats * quats, axis=-1, keepdims=True)
    is_off = (square > 0) & (jnp.abs(square - 1) > 8 * jnp.finfo(qpos.dtype).eps)
    return qpos.at[..., entries].set(quats * lax.rsqrt(jnp.where(is_off, square, 1)))


def _warn_of_dropped_contacts(d: Data, ncon: Array) -> None:
    """An MJX program never calls `ps.check`, since MJX has room for every pair."""
    room = d._found.dist.shape[-1]
    if room >= d.ncon:
        return

    def warn() -> None:
        message = (
            f"an environment has more than {room} contacts, so some were dropped; give a larger "
            "max_contacts to make_data, or to pallas_sim.mjx.install"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    lax.cond(in_any_member(jnp.any(ncon > room)), lambda: jax.debug.callback(warn), lambda: None)
