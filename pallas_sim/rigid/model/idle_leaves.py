"""Refuses numbers that would do nothing, because the element was loaded without what they belong to."""

from typing import Any

import jax
import numpy as np

from pallas_sim.rigid.model.topology import Topology

# By leaf: the kind of element, and the field of the Source that settles at load whether one has a use for it.
_RANGES = {"jnt_range": ("joint", "jnt_limited"), "tendon_range": ("tendon", "tendon_limited")}
_DELAYS = {"sensor_delay": ("sensor", "sensor_history"), "actuator_delay": ("actuator", "actuator_history")}
_ARMATURES = ("tendon_armature", "actuator_armature")
SETTLED = (*_RANGES, *_DELAYS, *_ARMATURES)


def check_used(tree: Topology, name: str, value: Any) -> None:
    """Traced values cannot be looked at. What has the wrong shape is left to `checked_system`."""
    if value is None or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        return
    model = tree.source
    kind, field = (_RANGES | _DELAYS).get(name) or name.split("_")
    if name in _ARMATURES:
        is_idle = (_of_each(value, (len(model.names[kind]),)) != 0).any(axis=0) & _lacks_armature(tree, kind)
        lacking, cure = "armature along its tendon", "some, on a tendon that does not wrap around a geom,"
    elif name in _RANGES:
        is_idle = _has_new_range(value, getattr(model, name), getattr(model, field) == 0)
        lacking, cure = "limits", "a range in the model, however wide,"
    else:
        is_idle = (_of_each(value, (len(model.names[kind]),)) > 0).any(axis=0) & (
            getattr(model, field)[:, 0] == 0
        )
        lacking, cure = "samples", "an nsample in the model, at least its delay in steps,"
    if is_idle.any():
        names = model.names[kind]
        listed = ", ".join(repr(names[k]) if names[k] else str(k) for k in np.flatnonzero(is_idle)[:4])
        raise ValueError(
            f"{name} is set for {kind} {listed}, which was loaded without {lacking}, so it would do nothing; "
            f"give the {kind} {cure} and load it again"
        )


def _lacks_armature(tree: Topology, kind: str) -> np.ndarray:
    """A mask of the tendons, or of the actuators on tendons, that can have none."""
    lacks = np.full(tree.source.ntendon, "tendon_armature" not in tree.optional_leaves)
    if tree.tendons is not None:
        lacks[tree.tendons.wraps.columns.tendon] = True
    if kind == "tendon":
        return lacks
    on_tendons = tree.reflections["tendon"].columns
    return np.isin(np.arange(tree.nu), on_tendons.actuator[lacks[on_tendons.driven]])


def _of_each(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """With a first axis of environments, which is empty if these are no numbers of that shape."""
    array = np.asarray(value)
    fits = array.size and array.shape[-len(shape) :] == shape and array.dtype.kind in "fi"
    return array.reshape(-1, *shape) if fits else np.zeros((0, *shape))


def _has_new_range(value: Any, loaded: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """A range may have come with limited="false". In older files `loaded` is NaN, and none is new."""
    if not is_free.any():
        return is_free
    ranges = _of_each(value, loaded.shape)
    is_new = np.any(abs(ranges - loaded[None]) > 1e-6 * abs(loaded[None]), axis=2)
    is_bound = (ranges[..., 0] < ranges[..., 1]) & np.isfinite(ranges).any(axis=2)
    return is_free & np.any(is_new & is_bound, axis=0)
