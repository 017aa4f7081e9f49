"""Keeping several hosts in step. With one, these do nothing."""

import jax
import numpy as np


def wait_for_hosts() -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices("pallas_sim")


def shared(data: np.ndarray, is_source: bool) -> np.ndarray:
    """One host's array, bit for bit. The others give any array of its shape and type."""
    if jax.process_count() == 1:
        return data
    from jax.experimental import multihost_utils

    raw = multihost_utils.broadcast_one_to_all(np.ravel(data).view(np.uint8), is_source)
    return np.asarray(raw, np.uint8).view(data.dtype).reshape(data.shape)


def agreed(seconds: float) -> float:
    """The first host's reading of a clock, so that all of them decide alike."""
    return float(shared(np.array(seconds), jax.process_index() == 0))
