"""Making a Data, and copying one from and to MuJoCo."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import rigid
from pallas_sim.kernels import outside_traces
from pallas_sim.mjx.body_rates import Bodies
from pallas_sim.mjx.contacts import Slots
from pallas_sim.mjx.data import INPUTS, MOTION, PUBLIC, Data, motion_of, state_of
from pallas_sim.mjx.enums import Impl, mujoco
from pallas_sim.mjx.model import Model, check_impl, copied, put_model, system_of
from pallas_sim.rigid.api import history_forms
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.pipeline.data import Contacts
from pallas_sim.rigid.smooth.forces import gravity_of

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

defaults: dict[str, int | None] = {"max_contacts": None}  # which `install` sets, for programs that cannot

_COPIED = tuple(name for name in PUBLIC if name not in ("history", "solver_niter"))

# The parts of MuJoCo's state vector, in its order.
_STATE_FIELDS = {"WARMSTART": "qacc_warmstart", "PLUGIN": "plugin_state"}
_STATE_PARTS = {
    int(bit): _STATE_FIELDS.get(name[8:], name[8:].lower())
    for name, bit in sorted(mujoco.mjtState.__members__.items(), key=lambda item: int(item[1]))
    if name.startswith("mjSTATE_") and int(bit).bit_count() == 1
}


def make_data(
    m: "Model | MjModel",
    device: Any = None,
    impl: Impl | str | None = None,
    *,
    max_contacts: int | None = None,
    **sizes: Any,
) -> Data:
    """Data at the model's default pose and at rest. Poses, forces and sensors are zero until `forward`.

    Args:
        m: the model, or the `mujoco.MjModel`.
        device: where the arrays go. By default, that is JAX's default device.
        impl: as for `put_model`.
        max_contacts: the room for contacts that touch at once, as for `rigid.make_state`. A step that needs
            more warns.
        **sizes: `naconmax`, `naccdmax`, `njmax`, `nvmax` and `keepalive_refs` are for MJX's other engines,
            and have no effect.

    Returns:
        The data of one environment.
    """
    _check_settings(impl, sizes)
    model = _as_model(m)
    system = system_of(model)
    return jax.device_put(_blank(model, system, _first_state(system, max_contacts)), device)


def put_data(
    m: "MjModel",
    d: "MjData",
    device: Any = None,
    impl: Impl | str | None = None,
    *,
    max_contacts: int | None = None,
    **sizes: Any,
) -> Data:
    """Copies MuJoCo's data to the device, with its poses, forces and contacts.

    Args:
        m: the `mujoco.MjModel`.
        d: the `mujoco.MjData`.
        device: as for `make_data`.
        impl: as for `put_model`.
        max_contacts: as for `make_data`.
        **sizes: as for `make_data`.

    Returns:
        The data of one environment.
    """
    if not (isinstance(m, mujoco.MjModel) and isinstance(d, mujoco.MjData)):
        raise TypeError(f"put_data needs (MjModel, MjData), not ({type(m).__name__}, {type(d).__name__})")
    _check_settings(impl, sizes)
    model = _as_model(m)
    system = system_of(model)
    room = max(_first_state(system, max_contacts).max_contacts, d.ncon)
    data = _blank(model, system, rigid.from_mujoco(d, system).replace(max_contacts=room))
    fields = {name: _like(getattr(data, name), getattr(d, name)) for name in _COPIED}
    fields["solver_niter"] = np.asarray(d.solver_niter.max(), np.int32)
    return jax.device_put(data.replace(**fields, _found=_contacts(m, d, room)), device)


def _check_settings(impl: Impl | str | None, sizes: dict[str, Any]) -> None:
    check_impl(impl)
    known = {"naconmax", "nconmax", "naccdmax", "njmax", "nvmax", "keepalive_refs", "dummy_arg_for_batching"}
    if unknown := sizes.keys() - known:
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown))}")


def _as_model(m: "Model | MjModel") -> Model:
    if isinstance(m, Model):
        return m
    if not isinstance(m, mujoco.MjModel):
        raise TypeError(f"expected a mujoco.MjModel or the Model of pallas_sim.mjx, not {type(m)}")
    with outside_traces():
        return put_model(m)


def _first_state(system: rigid.System, room: int | None) -> rigid.State:
    return rigid.make_state(system, max_contacts=defaults["max_contacts"] if room is None else room)


def _like(example: Array, value: Any) -> np.ndarray:
    return np.array(value, example.dtype).reshape(example.shape)


def _shapes(m: Model) -> dict[str, tuple[int, ...]]:
    """Of the fields that a State does not have."""
    groups: list[tuple[tuple[int, ...], str]] = [
        ((m.nv,), "qacc qacc_smooth qfrc_smooth qfrc_constraint qfrc_inverse"),
        ((m.nv,), "qfrc_bias qfrc_gravcomp qfrc_fluid qfrc_passive qfrc_actuator"),
        ((m.nu,), "actuator_force actuator_length actuator_velocity"),
        ((m.na,), "act_dot"),
        ((m.ntendon,), "ten_length ten_velocity"),
        ((m.nsensordata,), "sensordata"),
        ((m.nuserdata,), "userdata"),
        ((0,), "history plugin_state plastic"),
        ((m.nbody, 3), "xpos xipos subtree_com"),
        ((m.nbody, 4), "xquat"),
        ((m.nbody, 6), "cvel"),
        ((m.nbody, 10), "cinert"),
        ((m.nbody, 3, 3), "xmat ximat"),
        ((m.njnt, 3), "xanchor xaxis"),
        ((m.nv, 6), "cdof cdof_dot"),
    ]
    for kind, count in (("geom", m.ngeom), ("site", m.nsite), ("cam", m.ncam)):
        groups += [((count, 3), f"{kind}_xpos"), ((count, 3, 3), f"{kind}_xmat")]
    return {name: shape for shape, names in groups for name in names.split()}


def _blank(m: Model, system: rigid.System, state: rigid.State) -> Data:
    real = state.qpos.dtype
    fields: dict[str, Any] = {name: np.zeros(shape, real) for name, shape in _shapes(m).items()}
    fields |= {name: getattr(state, name) for name in INPUTS} | motion_of(state)
    fields["solver_niter"] = np.int32(0)
    return Data(
        **fields,
        _found=_no_contacts(state.max_contacts, real),
        _solved_qpos=jnp.copy(state.qpos),  # an array of its own, so that a jit may donate every leaf
        _solved_qvel=jnp.copy(state.qvel),
        _gravity=jnp.array(gravity_of(system), real),
        _slots=Slots(system.topology),
        _bodies=Bodies(system.topology),
    )


def _no_contacts(room: int, real: np.dtype) -> Any:
    shapes = {"dist": (), "pos": (3,), "frame": (3, 3), "force": (3,), "torque": (3,)}
    zeros: dict[str, Any] = {name: np.zeros((room, *shape), real) for name, shape in shapes.items()}
    zeros["geom"] = np.full((room, 2), -1, np.int32)
    return Contacts(**zeros)


def _contacts(m: "MjModel", d: "MjData", room: int) -> Contacts:
    contacts = _no_contacts(room, copied(0.0).dtype)
    load = np.zeros(6)
    for k, contact in enumerate(d.contact):
        mujoco.mj_contactForce(m, d, k, load)
        contacts.geom[k] = contact.geom
        contacts.dist[k] = contact.dist
        contacts.pos[k] = contact.pos
        contacts.frame[k] = contact.frame.reshape(3, 3)
        contacts.force[k], contacts.torque[k] = load[:3], load[3:]
    return contacts


def get_data(m: "MjModel", d: Data, keepalive_refs: Any = None) -> "MjData | list[MjData]":
    """Copies data from the device into a new `mujoco.MjData`.

    Args:
        m: the `mujoco.MjModel`.
        d: one environment, or a batch with one leading axis.
        keepalive_refs: has no effect.

    Returns:
        The `mujoco.MjData`, or for a batch a list of them.
    """
    result = [mujoco.MjData(m) for _ in range(len(d.qpos))] if d.qpos.ndim > 1 else mujoco.MjData(m)
    get_data_into(result, m, d)
    return result


def get_data_into(result: "MjData | list[MjData]", m: "MjModel", d: Data, keepalive_refs: Any = None) -> None:
    """Copies data from the device into a `mujoco.MjData` that exists.

    MuJoCo computes what a Data does not hold, such as constraint rows and lights, and its own contacts.

    Args:
        result: the `mujoco.MjData`, or for a batch a list with one for each environment.
        m: the `mujoco.MjModel`.
        d: one environment, or a batch with one leading axis.
        keepalive_refs: has no effect.
    """
    batch = (len(result),) if isinstance(result, list) else ()
    if d.qpos.shape != (*batch, m.nq):
        raise ValueError(
            f"qpos has shape {d.qpos.shape}, but this model and destination need {(*batch, m.nq)}"
        )
    d = jax.device_get(d)
    if isinstance(result, list):
        for k, one in enumerate(result):
            _fill(one, m, d[k])
    else:
        _fill(result, m, d)


def _fill(result: "MjData", m: "MjModel", d: Data) -> None:
    def write(name: str, value: Any) -> None:
        setattr(result, name, np.reshape(value, np.shape(getattr(result, name)))[()])

    for name in (*MOTION, *INPUTS):
        write(name, getattr(d, name))
    write("qpos", d._solved_qpos)
    write("qvel", d._solved_qvel)
    if m.nhistory:
        result.history = rigid.to_mujoco(state_of(d), m).history  # type: ignore[union-attr]
    mujoco.mj_forward(m, result)
    for name in _COPIED:
        write(name, getattr(d, name))
    for name in ("time", "qpos"):
        write(name, digits.in_float64(np.asarray(getattr(d, name)), d._rest[f"_{name}_parts"]))


def _state_fields(spec: Any) -> list[str]:
    if not 0 <= int(spec) < 1 << int(mujoco.mjtState.mjNSTATE):
        raise ValueError(f"{spec} is no combination of the bits of mujoco.mjtState")
    return [name for bit, name in _STATE_PARTS.items() if bit & int(spec)]


def state_size(m: Model, spec: Any) -> int:
    """The length of a state vector.

    Args:
        m: the model.
        spec: bits of `mujoco.mjtState`, which choose the parts.

    Returns:
        The number of entries.
    """
    _state_fields(spec)
    return m._structure.state_size(int(spec))


def get_state(m: Model, d: Data, spec: Any) -> Array:
    """Parts of the state as one vector, as MuJoCo's mj_getState.

    Args:
        m: the model.
        d: the data of one environment.
        spec: bits of `mujoco.mjtState`, which choose the parts.

    Returns:
        The vector.
    """
    if m.nhistory:
        d = d.replace(history=history_forms.in_seconds(m, jnp.asarray(d.history), d.time, m.opt.timestep))
    parts = [jnp.ravel(getattr(d, name)) for name in _state_fields(spec)]
    return jnp.concatenate([jnp.zeros(0, d.qpos.dtype), *parts], dtype=d.qpos.dtype)


def set_state(m: Model, d: Data, state: Array, spec: Any) -> Data:
    """The reverse of `get_state`.

    Args:
        m: the model.
        d: the data of one environment.
        state: the vector.
        spec: bits of `mujoco.mjtState`, which say what parts it holds.

    Returns:
        The data with those parts replaced.
    """
    if state.size != state_size(m, spec):
        raise ValueError(f"the state has {state.size} entries, but these parts have {state_size(m, spec)}")
    changes, start = {}, 0
    for name in _state_fields(spec):
        old = jnp.asarray(getattr(d, name))
        changes[name] = state[start : start + old.size].reshape(old.shape).astype(old.dtype)
        start += old.size
    if m.nhistory and "history" in changes:
        time = changes.get("time", d.time)
        changes["history"] = history_forms.in_steps(m, jnp.asarray(changes["history"]), time, m.opt.timestep)
    return d.replace(**changes)
