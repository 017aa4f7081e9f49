"""Makes a call from a Python loop cheap, by checking, weighing and packing each system only once.

A system has about a hundred leaves. To check them and to hand them to XLA takes ten times as long as a
small robot's step.
"""

import dataclasses
import itertools
import math
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import kernels
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.api.arguments import checked, checked_state
from pallas_sim.rigid.api.launch import batch_shapes, weighed
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System

_MOST_ENVIRONMENTS = 64  # a larger batch hides the cost of the call
_LARGEST_LEAF = 4096  # numbers. To unpack a leaf copies it


@dataclasses.dataclass(frozen=True, eq=False)  # so that jit compares it by identity
class _Contents:
    structure: Any
    shapes: tuple[tuple[int, ...] | None, ...]  # None for a leaf that is not packed


class Bundle(Struct):
    """A `weighed` system in few arrays."""

    packed: Array
    apart: list[Array]
    contents: _Contents = static()

    def opened(self) -> System:
        shapes = self.contents.shapes
        ends = itertools.accumulate(math.prod(shape) for shape in shapes if shape is not None)
        pieces, apart = iter(jnp.split(self.packed, list(ends))), iter(self.apart)
        leaves = [next(apart) if shape is None else next(pieces).reshape(shape) for shape in shapes]
        return self.contents.structure.unflatten(leaves)


class _Known(NamedTuple):
    bundle: Bundle
    settings: tuple[Any, ...]  # under which it was made
    params: tuple[list[Any], Any]  # flattened. Their dict, unlike the rest, can be changed in place


_known: dict[int, _Known] = {}  # by the id of each living system


def checked_for_step(state: State, system: System) -> tuple[State, System | Bundle]:
    """`checked`, with the system in a bundle where that pays."""
    if not (isinstance(state, State) and _is_at_hand(state.qpos)):
        return checked(state, system)
    settings = jax.config.jax_enable_x64, kernels.requested_backend("auto")  # type: ignore[attr-defined]
    known = _known.get(id(system))
    if known and known.settings == settings and _has_params(system, known.params):
        return checked_state(state, system), known.bundle
    state, whole = checked(state, system)
    if any(batch_shapes(whole)) or not _is_constant(system):
        return state, whole
    bundle = _bundled(whole)
    if _is_on_one_device(bundle.packed):
        if known is None:
            weakref.finalize(system, _known.pop, id(system))
        _known[id(system)] = _Known(bundle, settings, jax.tree.flatten(system.params))
    return state, bundle


def ready(system: System | Bundle) -> System:
    """The `weighed` system."""
    return system.opened() if isinstance(system, Bundle) else weighed(system)


@jax.jit
def _bundled(system: System) -> Bundle:
    leaves, structure = kernels.flatten(weighed(system))
    real = jnp.result_type(float)
    shapes = tuple(x.shape if x.dtype == real and x.size <= _LARGEST_LEAF else None for x in leaves)
    return Bundle(
        packed=jnp.concatenate([x.ravel() for x, shape in zip(leaves, shapes) if shape is not None]),
        apart=[x for x, shape in zip(leaves, shapes) if shape is None],
        contents=_Contents(structure, shapes),
    )


def _is_at_hand(qpos: Any) -> bool:
    return _is_on_one_device(qpos) and math.prod(qpos.shape[:-1]) <= _MOST_ENVIRONMENTS


def _is_on_one_device(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and x.sharding.num_devices == 1


def _is_constant(system: System) -> bool:
    """A list or a NumPy array could be changed in place."""
    leaves = jax.tree.leaves(system, is_leaf=lambda x: isinstance(x, list))
    return all(isinstance(x, float | int | np.generic) or _is_on_one_device(x) for x in leaves)


def _has_params(system: System, params: tuple[list[Any], Any]) -> bool:
    leaves, structure = jax.tree.flatten(system.params)
    return structure == params[1] and [*map(id, leaves)] == [*map(id, params[0])]
