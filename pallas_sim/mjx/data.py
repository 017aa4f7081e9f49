"""MJX's Data, and the State that it stands for."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.health import Buffer, Monitored
from pallas_sim.mjx import binding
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


class DataJAX(PyTreeNode):
    """What MJX keeps in `data._impl`. Each field can also be read from the Data itself."""

    solver_niter: Array
    ten_velocity: Array
    actuator_velocity: Array
    _found: Contacts  # as rigid reports them
    _solved_qpos: Array  # the position and the velocity to which the poses and forces belong
    _solved_qvel: Array
    _rest: dict[str, Any]  # the State's fields that MJX does not have
    _slots: Slots = static()

    @property
    def ncon(self) -> int:
        """The number of slots for contacts, as in MJX, and not the number in use."""
        return len(self._slots)

    @property
    def contact(self) -> Contact:
        each = self._slots.spread(self._found)
        geom1, geom2 = each.geom[..., 0], each.geom[..., 1]
        return Contact(
            geom=each.geom, geom1=geom1, geom2=geom2, dist=each.dist, pos=each.pos, frame=each.frame
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise lacking(self, name)


class Data(PyTreeNode, Monitored):
    """A state together with what was last computed for it, from `make_data` or `put_data`.

    The fields are those of MJX's Data, which mean what those of `mujoco.MjData` do. They are `rigid.State`'s
    and `rigid.Data`'s, and also `userdata`, `cam_xpos`, `cam_xmat` and `qfrc_inverse`. Matrices are (3, 3).
    `contact` is a `Contact`.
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
    _impl: DataJAX

    def __getattr__(self, name: str) -> Any:
        if name not in (*PRIVATE, "contact", "ncon"):
            raise lacking(self, name)
        return getattr(self._impl, name)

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
        room, needed = self._impl._found.dist.shape[-1], self._impl._rest["contacts_needed"]
        return [Buffer("contacts per environment", "max_contacts", room, needed, "make_data")]

    def _faults(self) -> list[str]:
        return state_of(self)._faults()

    def _must_be_finite(self) -> Self:
        return self.replace(sensordata=None, _impl=None)  # a sensor that is not simulated reads NaN


PUBLIC = tuple(field.name for field in Data.fields() if field.name[0] != "_")
PRIVATE = tuple(field.name for field in DataJAX.fields() if field.name[0] != "_")


def state_of(d: Data) -> State:
    fields = {name: getattr(d, name) for name in (*MOTION, *INPUTS)}
    return State(max_contacts=d._impl._found.dist.shape[-1], **fields, **d._impl._rest)


def rest_of(state: State) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(state) if not field.metadata.get("static")]
    return {name: getattr(state, name) for name in names if name not in (*MOTION, *INPUTS)}


def with_fields(d: Data, fields: dict[str, Any]) -> Data:
    """`replace`, which also finds the fields of `_impl`."""
    public = {name: value for name, value in fields.items() if name in PUBLIC}
    private = {name: value for name, value in fields.items() if name not in PUBLIC}
    return d.replace(**public, _impl=d._impl.replace(**private))
