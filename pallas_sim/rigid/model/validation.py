"""Checks the leaves of a System, which may hold one value for all environments or one for each."""

import jax
import jax.numpy as jnp

from pallas_sim.rigid.model.idle_leaves import SETTLED, check_used
from pallas_sim.rigid.model.system import CAMERA_LEAVES, DELAY_LEAVES, System

# Leaves that are None in a model without the feature, so that it costs nothing, and how to get them.
_OPTIONAL = {
    ("density", "viscosity", "wind"): "a fluid; give its <option> a density or a viscosity",
    ("actuator_armature", "actuator_damping", "actuator_dampingpoly"): "these; give an actuator some",
    ("tendon_armature",): "it; give a tendon some armature",
    ("geom_fluid",): 'it; give a geom fluidshape="ellipsoid" and the <option> a density or a viscosity',
    ("geom_surfacevel",): "it; give a geom a surfacevel",
    ("geom_adhesion", "pair_adhesion"): "adhesion; give a geom or a pair some",
    ("actuator_lengthrange", "actuator_acc0"): "muscles; give it a <muscle>",
    ("actuator_cranklength",): "a slider-crank; give an actuator a cranksite and a slidersite",
    DELAY_LEAVES: "delays; give a sensor or an actuator an nsample",
    CAMERA_LEAVES: "a sensor that reads it; add one",
}


def without_lists(system: System) -> System:
    """A list or a tuple, as in gravity=(0, 0, -1), stands for one array. Parameters may be any pytree."""

    def is_list(x: object) -> bool:
        return isinstance(x, list | tuple)

    built_in = system.replace(params={})
    built_in = jax.tree.map(lambda x: jnp.asarray(x) if is_list(x) else x, built_in, is_leaf=is_list)
    return built_in.replace(params=system.params)


def checked_system(system: System, batch: tuple[int, ...]) -> System:
    shapes = system.topology.leaf_shapes
    if tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(system)) == shapes:
        return system
    system = jax.tree.map(jnp.asarray, without_lists(system))
    leaves = jax.tree.leaves_with_path(system)
    if len(leaves) != len(shapes):
        raise ValueError(_other_leaves(system))
    for (path, array), shape in zip(leaves, shapes):
        if array.shape not in (shape, batch + shape):
            each = (
                f", or {batch + shape} for a value in each environment"
                if batch
                else "; for a value in each environment, give the state n_envs"
            )
            raise ValueError(
                f"system{jax.tree_util.keystr(path)} has shape {array.shape}, but needs {shape}{each}"
            )
    for name in SETTLED:  # which a tree.map may have set
        check_used(system.topology, name, getattr(system, name))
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
