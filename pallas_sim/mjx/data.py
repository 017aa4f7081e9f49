"""MJX's Data, and the State that it stands for."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.health import Buffer, Monitored
from pallas_sim.mjx import binding
from pallas_sim.mjx.body_rates import Bodies
from pallas_sim.mjx.contacts import Contact, Slots
from pallas_sim.mjx.enums import Impl
from pallas_sim.mjx.model import Model
from pallas_sim.mjx.node import PyTreeNode, lacking
from pallas_sim.pytree import static
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.pipeline.data import Contacts

# The fields that a Data and a State have in common.
MOTION = ("time", "qpos", "qvel", "act", "qacc_warmstart")
INPUTS = ("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active")


class Data(PyTreeNode, Monitored):
    """A state together with what was last computed for it, from `make_data` or `put_data`.

    `contact`, `subtree_linvel`, `subtree_angmom`, `cacc`, `cfrc_ext` and `cfrc_int` are there too. They are
    computed from the other fields when they are read, so they cannot be replaced. `contact` is a `Contact`.

    Attributes:
        time: () as in `rigid.State`.
        qpos: (nq,) as in `rigid.State`.
        qvel: (nv,) as in `rigid.State`.
        act: (na,) as in `rigid.State`.
        history: (nhistory,) as in `rigid.State`.
        qacc_warmstart: (nv,) as in `rigid.State`.
        plugin_state: (0,) since plugins are not simulated.
        plastic: (0,) since plastic springs are not simulated.
        ctrl: (nu,) as in `rigid.State`.
        qfrc_applied: (nv,) as in `rigid.State`.
        xfrc_applied: (nbody, 6) as in `rigid.State`.
        eq_active: (neq,) as in `rigid.State`.
        mocap_pos: (nmocap, 3) as in `rigid.State`.
        mocap_quat: (nmocap, 4) as in `rigid.State`.
        qacc: (nv,) as in `rigid.Data`.
        act_dot: (na,) as in `rigid.Data`.
        userdata: (nuserdata,) the program's own numbers, which a step leaves alone.
        sensordata: (nsensordata,) as in `rigid.Data`.
        xpos: (nbody, 3) as in `rigid.Data`.
        xquat: (nbody, 4) as in `rigid.Data`.
        xmat: (nbody, 3, 3) as in `rigid.Data`.
        xipos: (nbody, 3) as in `rigid.Data`.
        ximat: (nbody, 3, 3) as in `rigid.Data`.
        xanchor: (njnt, 3) as in `rigid.Data`.
        xaxis: (njnt, 3) as in `rigid.Data`.
        ten_length: (ntendon,) as in `rigid.Data`.
        geom_xpos: (ngeom, 3) as in `rigid.Data`.
        geom_xmat: (ngeom, 3, 3) as in `rigid.Data`.
        site_xpos: (nsite, 3) as in `rigid.Data`.
        site_xmat: (nsite, 3, 3) as in `rigid.Data`.
        cam_xpos: (ncam, 3) each camera's position, in m.
        cam_xmat: (ncam, 3, 3) each camera's axes, as columns.
        subtree_com: (nbody, 3) as in `rigid.Data`.
        cvel: (nbody, 6) as in `rigid.Data`.
        cdof: (nv, 6) as in `rigid.Data`.
        cdof_dot: (nv, 6) as in `rigid.Data`.
        qfrc_bias: (nv,) as in `rigid.Data`.
        qfrc_gravcomp: (nv,) as in `rigid.Data`.
        qfrc_fluid: (nv,) as in `rigid.Data`.
        qfrc_passive: (nv,) as in `rigid.Data`.
        qfrc_actuator: (nv,) as in `rigid.Data`.
        actuator_force: (nu,) as in `rigid.Data`.
        actuator_length: (nu,) as in `rigid.Data`.
        qfrc_smooth: (nv,) as in `rigid.Data`.
        qacc_smooth: (nv,) as in `rigid.Data`.
        qfrc_constraint: (nv,) as in `rigid.Data`.
        qfrc_inverse: (nv,) the result of `inverse`, in N or N m.
        cinert: (nbody, 10) as in `rigid.Data`.
        ten_velocity: (ntendon,) as in `rigid.Data`.
        actuator_velocity: (nu,) as in `rigid.Data`.
        solver_niter: () as in `rigid.Data`.
    """

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    history: Array
    qacc_warmstart: Array
    plugin_state: Array
    plastic: Array
    ctrl: Array
    qfrc_applied: Array
    xfrc_applied: Array
    eq_active: Array
    mocap_pos: Array
    mocap_quat: Array
    qacc: Array
    act_dot: Array
    userdata: Array
    sensordata: Array
    xpos: Array
    xquat: Array
    xmat: Array
    xipos: Array
    ximat: Array
    xanchor: Array
    xaxis: Array
    ten_length: Array
    geom_xpos: Array
    geom_xmat: Array
    site_xpos: Array
    site_xmat: Array
    cam_xpos: Array
    cam_xmat: Array
    subtree_com: Array
    cvel: Array
    cdof: Array
    cdof_dot: Array
    qfrc_bias: Array
    qfrc_gravcomp: Array
    qfrc_fluid: Array
    qfrc_passive: Array
    qfrc_actuator: Array
    actuator_force: Array
    actuator_length: Array
    qfrc_smooth: Array
    qacc_smooth: Array
    qfrc_constraint: Array
    qfrc_inverse: Array
    cinert: Array
    ten_velocity: Array
    actuator_velocity: Array
    solver_niter: Array
    _found: Contacts  # as rigid reports them
    _solved_qpos: Array  # the position, the velocity and the gravity to which the poses and forces belong
    _solved_qvel: Array
    _gravity: Array
    _rest: dict[str, Any]  # the State's fields that MJX does not have
    _slots: Slots = static()
    _bodies: Bodies = static()

    def __getattr__(self, name: str) -> Any:
        if name == "contact":
            return Contact._of(self._slots.spread(self._found))
        if name not in Bodies.FIELDS:
            raise lacking(self, name)
        compute = getattr(self._bodies, name)
        for _ in self.qpos.shape[:-1]:
            compute = jax.vmap(compute)
        return compute(self)

    @property
    def _impl(self) -> Self:
        """Where MJX keeps the fields that its engines do not share."""
        return self

    @property
    def ncon(self) -> int:
        """The number of slots in `contact`, as in MJX, and not the number that are in use."""
        return len(self._slots)

    def __getitem__(self, key: Any) -> Self:
        return jax.tree.map(lambda x: x[key], self)

    @property
    def impl(self) -> Impl:
        """Always `Impl.JAX`."""
        return Impl.JAX

    def where(self, done: ArrayLike, other: Self) -> Self:
        """Chooses between two Data.

        Args:
            done: a boolean, or one for each environment of a batch.
            other: the data to take where it is true.

        Returns:
            `other` where `done`, and this data elsewhere.
        """
        done = jnp.asarray(done)

        def chosen(new: Array, old: Array) -> Array:
            return jnp.where(done.reshape(done.shape + (1,) * (jnp.ndim(old) - done.ndim)), new, old)

        return jax.tree.map(chosen, other, self)

    def bind(self, model: Model, obj: Any) -> binding.BoundData:
        """The fields of some elements, such as `data.bind(model, spec.body("hand")).xpos`.

        Args:
            model: the model.
            obj: an element of the `mujoco.MjSpec` that the model was compiled from, or a list of one kind.

        Returns:
            An object whose attributes are the data's entries for those elements. Its `set(name, value)`
            returns a Data with those entries replaced.
        """
        return binding.BoundData(self, model, obj)

    def _buffers(self) -> list[Buffer]:
        return [buffer._replace(maker="make_data") for buffer in state_of(self)._buffers()]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        state, batch = state_of(self), self.qpos.ndim - 1
        more = state._with_room(needed).max_contacts - state.max_contacts

        def padded(x: Array, blank: int = 0) -> Array:
            return jnp.pad(x, [(0, more * (axis == batch)) for axis in range(x.ndim)], constant_values=blank)

        return self.replace(
            _found=jax.tree.map(padded, self._found).replace(geom=padded(self._found.geom, -1))
        )

    def _faults(self) -> list[str]:
        return state_of(self)._faults()

    def _must_be_finite(self) -> Self:
        return self.replace(sensordata=None, _rest=None)  # a sensor that is not simulated reads NaN


PUBLIC = tuple(field.name for field in Data.fields() if field.name[0] != "_")


def state_of(d: Data) -> State:
    fields = {name: getattr(d, name) for name in (*MOTION, *INPUTS)}
    history = d.history if d.history.shape[-1] else None
    return State(max_contacts=d._found.dist.shape[-1], history=history, **fields, **d._rest)


def motion_of(state: State) -> dict[str, Any]:
    """The fields of a Data that a step takes from its State."""
    names = [field.name for field in dataclasses.fields(state) if not field.metadata.get("static")]
    fields = {name: getattr(state, name) for name in MOTION}
    fields["_rest"] = {name: getattr(state, name) for name in names if name not in PUBLIC}
    return fields if state.history is None else fields | {"history": state.history}
