"""Whether a joint or a tendon has limits is settled at load, so a range for any other would do nothing."""

from typing import Any

import jax
import numpy as np

from pallas_sim.rigid.model.source import Source

RANGES = {"jnt_range": ("joint", "jnt_limited"), "tendon_range": ("tendon", "tendon_limited")}


def check_range(model: Source, name: str, value: Any) -> None:
    """Traced values cannot be looked at. What has the wrong shape is left to `checked_system`."""
    kind, flag = RANGES[name]
    loaded, is_free = getattr(model, name), getattr(model, flag) == 0
    if not is_free.any() or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        return
    ranges = np.asarray(value)
    if ranges.shape[-2:] != loaded.shape or ranges.dtype.kind not in "fi":
        return
    ranges = ranges.reshape(-1, *loaded.shape)
    # A range may have come with limited="false", and older files do not say which did.
    is_new = np.any(abs(ranges - loaded[None]) > 1e-6 * abs(loaded[None]), axis=2)
    is_bound = (ranges[..., 0] < ranges[..., 1]) & np.isfinite(ranges).any(axis=2)
    if len(idle := np.flatnonzero(is_free & np.any(is_new & is_bound, axis=0))):
        listed = ", ".join(repr(model.names[kind][k]) if model.names[kind][k] else str(k) for k in idle[:4])
        raise ValueError(
            f"{name} is set for {kind} {listed}, which was loaded without limits, so it would do nothing; "
            f"give the {kind} a range in the model, however wide, and load it again"
        )
