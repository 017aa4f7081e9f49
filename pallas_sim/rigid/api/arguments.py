"""Checks the arguments of the public calls, and brings them to their full shapes."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_sim.rigid.model.state import State, field_dtype, field_shapes
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system

Array = jax.Array


def per_env(name: str, value: Any, batch: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> Array:
    """`value` for each environment, given for each or once for all."""
    if not (isinstance(value, jax.Array) and value.dtype == dtype):
        value = jnp.asarray(value, dtype)
    if value.shape == batch + shape:
        return value
    if value.shape != shape:
        either = f"{batch + shape}, or {shape} for all environments alike" if batch else str(shape)
        raise ValueError(f"{name} has shape {value.shape}, but this model and state need {either}")
    return jnp.broadcast_to(value, batch + shape)


def checked(state: State, system: System) -> tuple[State, System]:
    """The arguments with every field of the state in full shape, in the precision of qpos."""
    if not (isinstance(state, State) and isinstance(system, System)):
        found = f"({type(state).__name__}, {type(system).__name__})"
        raise TypeError(f"expected (state, system), from rigid.make_state and rigid.load, but found {found}")
    state = checked_state(state, system)
    return state, checked_system(system, state.qpos.shape[:-1])


def real_array(value: Any) -> Array:
    array = jnp.asarray(value)
    real = jnp.promote_types(jnp.result_type(array, float), jnp.float32)
    return array if array.dtype == real else array.astype(real)


def checked_state(state: State, system: System) -> State:
    qpos = real_array(state.qpos)
    batch, real = qpos.shape[:-1], qpos.dtype
    fields = {
        name: per_env(f"state.{name}", getattr(state, name), batch, shape, field_dtype(name, real))
        for name, shape in field_shapes(system).items()
    }
    return state.replace(**fields)
