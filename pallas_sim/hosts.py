"""Keeping several hosts in step. With one, these do nothing."""

import jax
import numpy as np


def wait_for_hosts() -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices("pallas_sim")


def agreed(seconds: float) -> float:
    """The first host's reading of a clock, so that all of them decide alike."""
    if jax.process_count() == 1:
        return seconds
    from jax.experimental import multihost_utils

    return float(multihost_utils.broadcast_one_to_all(np.float32(seconds)))
