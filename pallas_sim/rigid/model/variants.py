"""Which shape a geom has in one environment. In a system that is not stacked, these are plain lookups."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.kernels import Index
from pallas_sim.rigid.model.system import System


def variant_of(system: System) -> Index:
    if system.topology.variants is None:
        return 0
    assert system._variant is not None
    return jnp.clip(system._variant.astype(jnp.int32), 0, len(system.topology.variants.geom_type) - 1)


def shape_number(system: System, geom: Index) -> Index:
    """A geom's row in the tables of shapes, which have those of one variant after those of another."""
    return geom if system.topology.variants is None else variant_of(system) * system.topology.ngeom + geom


def own_rows(system: System, of_shapes: Any) -> Any:
    """The (ngeom, ...) rows of a table of shapes that are this environment's."""
    if system.topology.variants is None:
        return of_shapes
    return of_shapes[ds(shape_number(system, 0), system.topology.ngeom)]


def geom_type(system: System, geom: Index) -> Index:
    variants = system.topology.variants
    return (
        system.topology.geom_type[geom] if variants is None else variants.geom_type[variant_of(system), geom]
    )


def geom_types(system: System) -> Any:
    variants = system.topology.variants
    return system.topology.geom_type if variants is None else variants.geom_type[variant_of(system)]


def batch_geom_types(system: System) -> Array:
    """`geom_types` outside a kernel, where it may lead with the environments."""
    variants = system.topology.variants
    if variants is None:
        return jnp.asarray(system.topology.geom_type)
    return jnp.asarray(variants.geom_type)[variant_of(system)]


def if_paired(system: System, number: Index, condition: Array) -> Array:
    """The condition, if this environment has the pair of this number in `Topology.all_pairs`."""
    if (variants := system.topology.variants) is None:
        return condition
    return condition & (variants.has_rule[variant_of(system), variants.pair_rule[number]] != 0)


def is_always_paired(system: System) -> np.ndarray:
    """For each of `Topology.all_pairs`."""
    if (variants := system.topology.variants) is None:
        return np.ones(len(system.topology.all_pairs), bool)
    return variants.has_rule.min(axis=0)[variants.pair_rule] != 0
