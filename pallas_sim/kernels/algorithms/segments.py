"""Runs of entries by owner, such as the grains of each clump, which a kernel sums without atomics."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.kernels.indexing import row
from pallas_sim.kernels.lanes import ragged_loop
from pallas_sim.pytree import Struct, static


class Members(Struct):
    """For each of some owners, a run of entries."""

    starts: Array  # (owners + 1,)
    entries: Array
    most: int = static()


def grouped(owner: np.ndarray, owners: int) -> Members:
    """For each owner, the indices at which `owner` names it. A negative one names none."""
    entries = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    counts = np.bincount(owner[entries], minlength=owners)
    starts = np.concatenate([[0], np.cumsum(counts)])
    return Members(
        jnp.asarray(starts, jnp.int32), jnp.asarray(entries, jnp.int32), int(counts.max(initial=1))
    )


def fold(members: Members, owner: Array, add: Callable[[Array, Any], Any], total: Any) -> Any:
    start, end = row(members.starts, owner), row(members.starts, owner + 1)
    return ragged_loop(
        end - start, members.most, lambda k, total: add(row(members.entries, start + k), total), total
    )
