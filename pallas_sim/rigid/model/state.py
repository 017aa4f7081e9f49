"""The state of one environment or of many, and how to make and reset it."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, Self, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import require_memory
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.capacity import default_capacity
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system

Array = jax.Array
BLOWN_UP = 1e10  # MuJoCo's mjMAXVAL
MOST_COUNT = 2**31 - 1  # of steps, environments or iterations: counters are int32


def is_sane(vector: Array) -> Array:
    return jnp.all(jnp.abs(vector) < BLOWN_UP, axis=-1)


class Frame(Struct):
    """What `ps.rollout` records of a State."""

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    ctrl: Array
    mocap_pos: Array
    mocap_quat: Array
    ncon: Array
    diverged: Array


class State(Struct, Monitored):
    """Shapes are those of one environment. With `n_envs`, every field leads with that axis."""

    time: Array  # () s
    qpos: Array  # (nq,)
    qvel: Array  # (nv,)
    act: Array  # (na,) the activations of actuators with dynamics
    ctrl: Array  # (nu,) held until it is replaced, as are the applied forces
    qfrc_applied: Array  # (nv,)
    xfrc_applied: Array  # (nbody, 6) force then torque, in world axes, at each centre of mass
    mocap_pos: Array  # (nmocap, 3)
    mocap_quat: Array  # (nmocap, 4)
    eq_active: Array  # (neq,) bool
    qacc_warmstart: Array  # (nv,) where the solver starts
    ncon: Array  # () int32, the contacts in the last step
    contacts_needed: Array  # () int32, the most in any step; above max_contacts, some were dropped
    diverged: Array  # () bool, set for good once a value is NaN or beyond 1e10
    max_contacts: int = static()

    @property
    def _mocap(self) -> tuple[Array, Array]:
        return self.mocap_pos, self.mocap_quat

    def _headline(self) -> str:
        batch = " x ".join(f"{size:,}" for size in self.qpos.shape[:-1])
        return f"{batch} environments" if batch else f"one environment at {float(self.time):g} s"

    def _buffers(self) -> list[Buffer]:
        return [Buffer("contacts per environment", "max_contacts", self.max_contacts, self.contacts_needed)]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        # Spare room costs little and each new capacity costs a compile, so grow generously.
        wanted = max(64, 2 * needed["max_contacts"]) if "max_contacts" in needed else 0
        return self.replace(max_contacts=max(self.max_contacts, wanted))

    def _faults(self) -> list[str]:
        diverged = np.asarray(self.diverged)
        if not diverged.any():
            return []
        first = np.flatnonzero(diverged)[:5].tolist()
        which = f"{diverged.sum()} of {diverged.size} environments, first {first},"
        return [
            f"{which if diverged.ndim else 'the simulation'} blew up (see state.diverged); check the "
            "controls and forces, shorten system.opt.timestep, or start again with rigid.reset"
        ]

    def _for_policy(self) -> Self:
        """A healthy environment stands in for any that blew up, whose NaN would reach every weight."""
        if jnp.ndim(self.qpos) != 2 or jnp.ndim(self.qvel) != 2:
            return self
        sick = ~(is_sane(self.qpos) & is_sane(self.qvel))

        def healed(x: Array) -> Array:
            return jnp.where(sick[:, None], jax.lax.stop_gradient(jnp.asarray(x)[jnp.argmin(sick)])[None], x)

        names = [
            name for name in ("qpos", "qvel", "act", "qacc_warmstart") if jnp.ndim(getattr(self, name)) == 2
        ]
        return self.replace(**{name: healed(getattr(self, name)) for name in names})

    def _frame(self) -> Frame:
        return Frame(
            self.time, self.qpos, self.qvel, self.act, self.ctrl, *self._mocap, self.ncon, self.diverged
        )


def field_shapes(system: System) -> dict[str, tuple[int, ...]]:
    """The shape of each field for one environment."""
    tree, nv, nmocap = system.topology, (system.nv,), len(system.topology.mocap_bodies)
    vectors = {"qpos": (tree.nq,), "qvel": nv, "act": (tree.na,), "ctrl": (tree.nu,), "qacc_warmstart": nv}
    given = {"mocap_pos": (nmocap, 3), "mocap_quat": (nmocap, 4), "eq_active": tree.eq_active0.shape}
    scalars = dict.fromkeys(("time", "ncon", "contacts_needed", "diverged"), ())
    return {**vectors, **given, "qfrc_applied": nv, "xfrc_applied": (system.nbody, 6), **scalars}


def field_dtype(name: str, real: Any) -> Any:
    if name in ("diverged", "eq_active"):
        return jnp.bool
    return jnp.int32 if name in ("ncon", "contacts_needed") else real


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= MOST_COUNT:
        raise ValueError(f"{name} must be a whole number, 1 or more and below 2**31, but is {value!r}")
    return int(value)


def element_number(kind: str, value: SupportsIndex) -> int:
    """Python would take True for element 1, and so a mask for a list of elements 0 and 1."""
    if isinstance(value, bool | np.bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a {kind} is chosen by its name or its number, not by {value!r}")
    return operator.index(value)


def make_state(
    system: System,
    n_envs: int | None = None,
    keyframe: str | int | None = None,
    *,
    max_contacts: int | None = None,
) -> State:
    """The model's default pose at rest, or the keyframe of that name or number, in `n_envs` copies.

    `max_contacts` is the room for contacts in each environment. The default suits a robot or a pile. On a
    CPU, room that is not used costs no time.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state needs the result of rigid.load, not {type(system).__name__}")
    batch = () if n_envs is None else (positive_int("n_envs", n_envs),)
    usual = min(default_capacity(system.topology), system.topology.most_contacts)
    room = usual if max_contacts is None else max_contacts
    key = None if keyframe is None else _key_index(system, keyframe)
    one = sum(map(math.prod, field_shapes(system).values())) * system.qpos0.dtype.itemsize
    # A step holds the old state and the new one.
    require_memory(
        2 * one * math.prod(batch), f"stepping {math.prod(batch):,} environments", "use fewer at once"
    )
    return _filled(checked_system(system, batch), batch, key, positive_int("max_contacts", room))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # one program compiles sooner than one for each field
def _filled(system: System, batch: tuple[int, ...], key: int | None, room: int) -> State:
    bodies = system.topology.mocap_bodies[:, 0]
    given: dict[str, Any] = {"qpos": system.qpos0, "eq_active": system.topology.eq_active0 != 0}
    given |= {"mocap_pos": system.body_pos[..., bodies, :], "mocap_quat": system.body_quat[..., bodies, :]}
    if key is not None:
        given |= {
            name: getattr(system, f"key_{name}")[..., key, :] for name in ("qpos", "qvel", "act", "ctrl")
        }
        given["time"] = system.key_time[..., key]
        for name, flat, size in (("mocap_pos", system.key_mpos, 3), ("mocap_quat", system.key_mquat, 4)):
            given[name] = flat[..., key, :].reshape(*flat.shape[:-2], len(bodies), size)
    fields = {
        name: jnp.full(batch + shape, given.get(name, 0), field_dtype(name, system.qpos0.dtype))
        for name, shape in field_shapes(system).items()
    }
    return State(max_contacts=room, **fields)


def _key_index(system: System, keyframe: str | int) -> int:
    names = system.topology.key_names
    if isinstance(keyframe, str):
        index = names.index(keyframe) if keyframe and keyframe in names else -1
    else:
        index = element_number("keyframe", keyframe)
    if not 0 <= index < len(names):
        known = ", ".join(f"{k} ({name!r})" if name else str(k) for k, name in enumerate(names))
        raise ValueError(f"there is no keyframe {keyframe!r}; the model has {known or 'none'}")
    return index


def reset(state: State, mask: Any, initial: State) -> State:
    """Puts the environments where `mask` is true back to `initial`: one state, or one for each environment.

    Works inside jit. The record of contact overflow survives, so that `ps.check` still reports it.
    """
    mask, batch = jnp.asarray(mask), jnp.shape(state.qpos)[:-1]
    if mask.dtype != bool or mask.shape not in (batch, ()):
        raise ValueError(
            f"mask must hold one boolean for each environment, shape {batch}, but is {mask.dtype} of shape "
            f"{mask.shape}; for a list of indices use jnp.zeros({batch}, bool).at[indices].set(True)"
        )

    def select(path: Any, old: Array, new: Array) -> Array:
        shape = jnp.shape(old)
        if jnp.shape(new) not in (shape, shape[len(batch) :]):
            name = jax.tree_util.keystr(path)
            raise ValueError(f"initial{name} has shape {jnp.shape(new)} but state{name} has shape {shape}")
        chosen = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
        return jnp.where(chosen, jnp.full(shape, new, jnp.result_type(old)), old)

    initial = initial.replace(max_contacts=state.max_contacts, contacts_needed=state.contacts_needed)
    return jax.tree.map_with_path(select, state, initial)
