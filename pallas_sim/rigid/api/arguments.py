"""Checks the arguments of the public calls, and brings them to their full shapes."""

import functools
import operator
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_sim.checks import wrong_pair
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.state import State, field_dtype, field_shapes
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.model.validation import checked_system

_MOST_COUNT = 2**31 - 1  # of steps, environments or iterations: counters are int32


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= _MOST_COUNT:
        raise ValueError(f"{name} must be a whole number, 1 or more and below 2**31, but is {value!r}")
    return int(value)


def element_number(kind: str, value: SupportsIndex) -> int:
    """Python would take True for element 1, and so a mask for a list of elements 0 and 1."""
    if isinstance(value, bool | np.bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a {kind} is chosen by its name or its number, not by {value!r}")
    return operator.index(value)


def step_count(n: int | Array) -> int | Array:
    if isinstance(n, Array):
        is_whole = n.ndim == 0 and jnp.issubdtype(n.dtype, jnp.integer)
    else:
        is_whole = isinstance(n, int | np.integer) and not isinstance(n, bool)
    if not is_whole or not (isinstance(n, jax.core.Tracer) or 0 <= int(n) <= _MOST_COUNT):
        raise ValueError(
            f"n is a number of steps, so it must be a whole number, 0 or more and below 2**31, but is {n!r}"
        )
    return n if isinstance(n, Array) else int(n)


def numbers(name: str, value: ArrayLike) -> Array | np.ndarray:
    """`value` as an array. Refuses what a conversion to real numbers would misread or cut short."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(...)")
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    array = jnp.asarray(value) if is_traced or isinstance(value, Array) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        found = "None" if value is None else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold real numbers, but holds {found}")
    return array


def real_array(name: str, value: ArrayLike) -> Array:
    """In the precision that it has, but at least float32."""
    array = (
        value if isinstance(value, Array) and value.dtype.kind == "f" else jnp.asarray(numbers(name, value))
    )
    real = jnp.promote_types(jnp.result_type(array, float), jnp.float32)
    return array if array.dtype == real else array.astype(real)


def per_env(
    name: str, value: ArrayLike, batch: tuple[int, ...], shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """`value` for each environment, given for each or once for all."""
    if not (isinstance(value, Array) and value.dtype == dtype):
        value = _converted(name, value, dtype)
    if value.shape == batch + shape:
        return value
    if value.shape != shape:
        either = f"{batch + shape}, or {shape} for all environments alike" if batch else str(shape)
        raise ValueError(f"{name} has shape {value.shape}, but this model and state need {either}")
    return jnp.broadcast_to(value, batch + shape)


def _converted(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    array = numbers(name, value)
    if (
        np.dtype(dtype) == bool
        and not isinstance(array, jax.core.Tracer)
        and not np.isin(array, (0, 1)).all()
    ):
        raise ValueError(f"{name} must hold booleans, or 0 and 1, but is {value!r}")
    return jnp.asarray(array, dtype)


def checked(state: State, system: System) -> tuple[State, System]:
    """The arguments with every field of the state in full shape, in the precision of qpos."""
    if not (isinstance(state, State) and isinstance(system, System)):
        raise wrong_pair("rigid", state, system)
    state = checked_state(state, system)
    return state, checked_system(system, state.qpos.shape[:-1])


def checked_state(state: State, system: System) -> State:
    if (state.history is None) != (system.topology.history is None):
        raise ValueError("only one of the state and the system has delays; make the state from this system")
    if _is_whole(state, system):
        return state
    qpos = real_array("state.qpos", state.qpos)
    batch = qpos.shape[:-1]
    fields = {
        name: per_env(f"state.{name}", getattr(state, name), batch, shape, field_dtype(name, qpos.dtype))
        for name, shape in field_shapes(system.topology).items()
    }
    return state.replace(**fields, **fitted_internals(state, qpos.shape, qpos.dtype))


def _is_whole(state: State, system: System) -> bool:
    """Whether every field is right already, as after a step."""
    qpos = state.qpos
    if not (isinstance(qpos, Array) and qpos.dtype in (np.float32, np.float64)):
        return False
    kind = type(qpos)
    for name, shape, dtype in _signature(system.topology, qpos.shape[:-1], qpos.dtype):
        field = getattr(state, name)
        if type(field) is not kind or field.shape != shape or field.dtype != dtype:
            return False
    return True


@functools.lru_cache(maxsize=8)
def _signature(
    topology: Topology, batch: tuple[int, ...], real: np.dtype
) -> list[tuple[str, tuple[int, ...], np.dtype]]:
    public = [(name, shape, field_dtype(name, real)) for name, shape in field_shapes(topology).items()]
    internal = (
        ("_time_parts", (2,), real),
        ("_qpos_parts", (topology.nq, 2), real),
        ("_precision_loss", (), "i4"),
    )
    return [(name, batch + shape, np.dtype(dtype)) for name, shape, dtype in (*public, *internal)]


def fitted_internals(state: State, shape: tuple[int, ...], real: DTypeLike) -> dict[str, Array]:
    """The internal fields for a qpos of this shape and type, since users change the batch without them."""
    batch = shape[:-1]

    def fitted(value: Array, own: tuple[int, ...], dtype: DTypeLike, field: ArrayLike | None = None) -> Array:
        found = getattr(value, "shape", None)
        if found == batch + own and value.dtype == dtype:
            return value
        full = jnp.full(batch + own, value if found in (own, batch + own) else 0, dtype)
        return full if field is None else digits.with_digits_of(field, full)

    return {
        "_time_parts": fitted(state._time_parts, (2,), real, state.time),
        "_qpos_parts": fitted(state._qpos_parts, (*shape[-1:], 2), real, state.qpos),
        "_precision_loss": fitted(state._precision_loss, (), np.int32),
    }
