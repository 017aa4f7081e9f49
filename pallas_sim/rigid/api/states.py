"""Making a state, and resetting some of its environments."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.kernels import require_memory
from pallas_sim.rigid.api.arguments import element_number, fitted_internals, numbers, positive_int
from pallas_sim.rigid.model.capacity import default_capacity
from pallas_sim.rigid.model.history import initial_history
from pallas_sim.rigid.model.state import State, field_dtype, field_shapes
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system

# The fields that `reset` replaces, with the number of axes that each has in one environment.
_RANKS = {
    **dict.fromkeys(("time", "ncon", "diverged", "_precision_loss"), 0),
    **dict.fromkeys(("qpos", "qvel", "act", "ctrl", "qfrc_applied", "eq_active", "qacc_warmstart"), 1),
    **dict.fromkeys(("xfrc_applied", "mocap_pos", "mocap_quat"), 2),
    "_time_parts": 1,
    "_qpos_parts": 2,
}


def make_state(
    system: System,
    n_envs: int | None = None,
    keyframe: str | int | None = None,
    *,
    max_contacts: int | None = None,
) -> State:
    """A state at the model's default pose and at rest, or at one of its keyframes.

    Args:
        system: the model, from `load`. The state takes its precision.
        n_envs: the number of environments, which becomes the first axis of every field. By default there is
            one environment, and no such axis.
        keyframe: the name or the number of one of the model's keyframes.
        max_contacts: the room for contacts in each environment. The default suits a robot or a pile. On a
            CPU, room that is not used costs no time.

    Returns:
        The state, with all environments alike.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state needs the result of rigid.load, not {type(system).__name__}")
    batch = () if n_envs is None else (positive_int("n_envs", n_envs),)
    if max_contacts is None:
        max_contacts = min(default_capacity(system.topology), system.topology.most_contacts)
    key = None if keyframe is None else _key_index(system, keyframe)
    each = sum(map(math.prod, field_shapes(system.topology).values())) + 2 * system.nq
    count = math.prod(batch)
    size = 2 * each * system.qpos0.dtype.itemsize * count  # a step holds the old state and the new one
    require_memory(size, f"stepping {count:,} environments", "use fewer at once")
    return _filled(checked_system(system, batch), batch, key, positive_int("max_contacts", max_contacts))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # one program compiles sooner than one for each field
def _filled(system: System, batch: tuple[int, ...], key: int | None, room: int) -> State:
    bodies = system.topology.mocap_bodies.columns.body
    given: dict[str, ArrayLike] = {
        "qpos": system.qpos0,
        "eq_active": system.topology.eq_active0 != 0,
        "mocap_pos": system.body_pos[..., bodies, :],
        "mocap_quat": system.body_quat[..., bodies, :],
    }
    if system.topology.history is not None:
        given["history"] = initial_history(system)
    if key is not None:
        given["time"] = system.key_time[..., key]
        for name in ("qpos", "qvel", "act", "ctrl"):
            given[name] = getattr(system, f"key_{name}")[..., key, :]
        for name, flat, size in (("mocap_pos", system.key_mpos, 3), ("mocap_quat", system.key_mquat, 4)):
            given[name] = flat[..., key, :].reshape(*flat.shape[:-2], len(bodies), size)
    fields = {
        name: jnp.full(batch + shape, given.get(name, 0), field_dtype(name, system.qpos0.dtype))
        for name, shape in field_shapes(system.topology).items()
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


def reset(state: State, mask: ArrayLike, initial: State) -> State:
    """Puts some environments back to an initial state. It works inside `jit`.

    `contacts_needed` is left as it is, so that `ps.check` still reports an overflow in an earlier episode.

    Args:
        state: the environments.
        mask: one boolean for each environment, true where it is to be reset; or one for all.
        initial: one state for all of them, or one for each environment.

    Returns:
        The state with those environments replaced.
    """
    if not (isinstance(state, State) and isinstance(initial, State)):
        found = ", ".join(type(x).__name__ for x in (state, mask, initial))
        raise TypeError(f"expected (state, mask, initial state), but found ({found})")
    qpos = jnp.asarray(state.qpos)
    batch = qpos.shape[:-1]
    chosen = jnp.asarray(numbers("mask", mask))
    if chosen.dtype != bool or chosen.shape not in (batch, ()):
        raise ValueError(
            f"mask must hold one boolean for each environment, shape {batch}, but is {chosen.dtype} of shape "
            f"{chosen.shape}; for a list of indices use jnp.zeros({batch}, bool).at[indices].set(True)"
        )

    def select(name: str, rank: int, old: ArrayLike, new: ArrayLike) -> Array:
        old, new = jnp.asarray(old), jnp.asarray(new)
        own = old.shape[old.ndim - rank :]
        if not {old.shape, new.shape} <= {own, batch + own}:
            raise ValueError(f"initial.{name} has shape {new.shape} but state.{name} has shape {old.shape}")
        shape = jnp.broadcast_shapes(chosen.shape + own, old.shape, new.shape)
        where = jnp.broadcast_to(chosen.reshape(chosen.shape + (1,) * rank), shape)
        return jnp.where(where, jnp.full(shape, new, old.dtype), jnp.broadcast_to(old, shape))

    old, new = (vars(x) | fitted_internals(x, qpos.shape, qpos.dtype) for x in (state, initial))
    ranks = _RANKS if state.history is None else _RANKS | {"history": 1}
    return state.replace(**{name: select(name, rank, old[name], new[name]) for name, rank in ranks.items()})
