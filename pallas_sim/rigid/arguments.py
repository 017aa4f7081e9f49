"""Checks the arguments of the public calls, and brings them to their full shapes."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_sim.rigid.state import State, field_dtype, field_shapes
from pallas_sim.rigid.system import System

Array = jax.Array

# Leaves that are None in a model without the feature, so that it costs nothing, and how to get them.
_OPTIONAL = {
    ("density", "viscosity", "wind"): "a fluid; give its <option> a density or a viscosity",
    ("actuator_armature", "actuator_damping", "actuator_dampingpoly"): "these; give an actuator some",
}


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
    qpos = jnp.asarray(state.qpos)
    batch, real = qpos.shape[:-1], jnp.promote_types(jnp.result_type(qpos, float), jnp.float32)
    fields = {
        name: per_env(f"state.{name}", getattr(state, name), batch, shape, field_dtype(name, real))
        for name, shape in field_shapes(system).items()
    }
    return state.replace(**fields), checked_system(system, batch)


def checked_system(system: System, batch: tuple[int, ...]) -> System:
    shapes = system.topology.leaf_shapes
    if tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(system)) == shapes:
        return system
    # A list or a tuple, as in gravity=(0, 0, -1), stands for one array.
    fixed = jax.tree.map(
        jnp.asarray, system.replace(params={}), is_leaf=lambda x: isinstance(x, list | tuple)
    )
    system = fixed.replace(params=jax.tree.map(jnp.asarray, system.params))
    leaves = jax.tree.leaves_with_path(system)
    if len(leaves) != len(shapes):
        raise ValueError(_other_leaves(system))
    for (path, array), shape in zip(leaves, shapes):
        if array.shape not in (shape, batch + shape):
            each = f", or {batch + shape} for a value in each environment" if batch else ""
            raise ValueError(
                f"system{jax.tree_util.keystr(path)} has shape {array.shape}, but needs {shape}{each}"
            )
    return system


def _other_leaves(system: System) -> str:
    loaded = system.topology.optional_leaves
    for names, cure in _OPTIONAL.items():
        for name in names:
            is_set = getattr(system if hasattr(system, name) else system.opt, name) is not None
            if is_set and name not in loaded:
                return f"{name} is set, but the model was loaded without {cure}, and load it again"
    return (
        "the system has gained or lost leaves; replace arrays with arrays, and add parameters with add_force"
    )
