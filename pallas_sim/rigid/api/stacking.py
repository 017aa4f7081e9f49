"""One System for environments that each have a model of their own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.geometry.quaternions import UPRIGHT
from pallas_sim.rigid.api.arguments import numbers
from pallas_sim.rigid.model.system import Options, System, declared_leaves, leaf_shapes
from pallas_sim.rigid.model.validation import checked_system


def stack(systems: Sequence[System], which: ArrayLike | None = None) -> System:
    """Gives each environment its own model, such as a robot with another object to pick up.

    The models may differ in all physical numbers, and in their geoms: in types, meshes, `contype` and
    `conaffinity`, colours, and how many each body has. All else must be alike. Names are the first model's.
    A leaf that is the same in all stays shared, and the others lead with the shape of `which`.

    Args:
        systems: the models, from `load`. The same one may come several times.
        which: (n_envs,) integers, each environment's place in `systems`. It may be traced, so that a reset
            under `jit` can choose again. By default there is one environment for each entry of `systems`.

    Returns:
        The system, for a state with that many environments.

    Raises:
        ValueError: the models differ in something else. The message says in what.
    """
    from pallas_sim.rigid.loading.building.merging import merged  # SciPy is slow to import
    from pallas_sim.rigid.loading.building.topology import build_topology

    distinct, rows = _distinct(systems)
    chosen = jnp.asarray(rows)[_checked_choice(which, len(rows))]
    first = next(iter(distinct.values()))
    source, variants, geoms = merged({place: x.topology.source for place, x in distinct.items()})
    _require_same_choices(distinct)

    optional = first.topology.optional_leaves + (("_variant",) if source.varied else ())
    topology = build_topology(source, optional)
    of_params = first.topology.leaf_shapes[
        len(leaf_shapes(first.topology.source, first.topology.optional_leaves)) :
    ]
    topology = dataclasses.replace(topology, leaf_shapes=topology.leaf_shapes + of_params)
    float64 = any(x.opt.float64 for x in distinct.values())
    alike = [
        system.replace(
            opt=system.opt.replace(float64=float64),
            topology=topology,
            _variant=np.asarray(variant, first.qpos0.dtype) if source.varied else None,
            **_geom_leaves(system, own),
        )
        for system, variant, own in zip(distinct.values(), variants, geoms)
    ]

    def stacked(*leaves: Any) -> Array:
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            return jnp.stack(leaves)[chosen]
        values = np.stack(leaves)
        return jnp.asarray(values[0]) if (values == values[:1]).all() else jnp.asarray(values)[chosen]

    return jax.tree.map(stacked, *alike)


def _distinct(systems: Sequence[System]) -> tuple[dict[int, System], np.ndarray]:
    """Each system once, by its first place in the list; and for each place, which of those it has."""
    if not isinstance(systems, Sequence) or not systems or not all(isinstance(x, System) for x in systems):
        raise TypeError("stack needs a list of one or more systems, each from rigid.load")
    rows: dict[int, int] = {}
    distinct = {}
    for place, system in enumerate(systems):
        if id(system) in rows:
            continue
        rows[id(system)] = len(rows)
        if system._variant is not None:
            raise ValueError(f"systems[{place}] is a stack already; stack all the models in one call")
        try:
            distinct[place] = checked_system(system, ())
        except ValueError as error:
            raise ValueError(
                f"systems[{place}] must be the model of one environment, but {str(error).split(';')[0]}"
            ) from None
    return distinct, np.array([rows[id(system)] for system in systems])


def _checked_choice(which: ArrayLike | None, count: int) -> Array | np.ndarray:
    chosen = np.arange(count) if which is None else numbers("which", which)
    if not jnp.issubdtype(chosen.dtype, jnp.integer):
        raise TypeError(f"which must hold places in the list of systems, but its type is {chosen.dtype}")
    if not isinstance(chosen, jax.core.Tracer) and np.any((chosen < 0) | (chosen >= count)):
        raise ValueError(
            f"which must hold numbers from 0 to {count - 1}, but has {chosen.min()} to {chosen.max()}"
        )
    return chosen


def _static_parts(system: System) -> dict[str, Any]:
    choices = [
        x.name for x in dataclasses.fields(Options) if x.metadata.get("static") and x.name != "float64"
    ]
    return {f"opt.{name}": getattr(system.opt, name) for name in choices} | {
        "the optional leaves that they were loaded with": sorted(system.topology.optional_leaves),
        "the functions of add_force and set_actuator": system._custom,
        "the shapes of their params": jax.tree.map(np.shape, system.params),
    }


def _require_same_choices(systems: dict[int, System]) -> None:
    (first, expected), *others = ((place, _static_parts(x)) for place, x in systems.items())
    for place, parts in others:
        for name, value in parts.items():
            if value != expected[name]:
                raise ValueError(
                    f"systems[{first}] and systems[{place}] differ in {name}, {expected[name]!r} and "
                    f"{value!r}; all environments must share that"
                )


def _geom_leaves(system: System, geoms: np.ndarray) -> dict[str, Any]:
    """With a row for each geom of the stack. One that this model lacks is a point at its body's origin."""
    leaves = {}
    for name, leaf in declared_leaves(System).items():
        if leaf.shape[:1] == ("ngeom",) and (rows := getattr(system, name)) is not None:
            xp = jnp if isinstance(rows, jax.core.Tracer) else np
            blank = np.full((1, *rows.shape[1:]), UPRIGHT if name == "geom_quat" else 0, rows.dtype)
            leaves[name] = xp.concatenate([rows, blank])[geoms]
    return leaves
