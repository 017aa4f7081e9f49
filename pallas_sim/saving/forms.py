"""Saved forms: what a file holds in place of a type whose fields are derived tables.

A package defines a `SavedForm` with the data that the tables follow from, and registers with `saved_form` the
function that makes it. The type itself is then free to change.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pallas_sim import kernels
from pallas_sim.files import naming
from pallas_sim.health import on_host

_CHUNK = 2**26  # bytes of frames that are converted at a time


class SavedForm:
    """A dataclass that holds none of the user's own classes or functions."""

    def restored(self) -> object:
        """What it stands for, with its tables derived."""
        raise NotImplementedError


@functools.singledispatch
def saved_form(record: object) -> object:
    """Most types are saved as they are, field by field."""
    return record


def by_shard(convert: Callable[[Any], Any], tree: Any, guide: Any, batch_rank: int) -> Any:
    """Applies a NumPy function to a tree whose leaves all lead with the same `batch_rank` axes.

    The results lie where the array `guide` does. A batch that is split over devices is converted one shard at
    a time, and frames on the disk a few at a time.
    """
    leaves, structure = kernels.flatten(tree)
    sharding = getattr(guide, "sharding", None)
    # Nothing is computed, so float64 arrays can be kept whatever the present setting is.
    with jax.enable_x64(True):
        if isinstance(sharding, NamedSharding) and len(sharding.device_set) > 1:
            across = NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:batch_rank]))
            return _by_device(convert, tree, across, guide.shape[:batch_rank])
        if isinstance(guide, np.memmap) and batch_rank and len(guide):
            return _by_frame(convert, tree, len(guide))
        hosted = [x if isinstance(x, np.ndarray) else on_host(x) for x in leaves]
        # What `convert` hands back untouched stays the array that it was, weakly typed or not.
        originals = {id(x): leaf for x, leaf in zip(hosted, leaves)}
        placed = jax.device_put if isinstance(guide, jax.Array) else np.asanyarray
        results = convert(structure.unflatten(hosted))
        return jax.tree.map(lambda x: originals[id(x)] if id(x) in originals else placed(x), results)


def _by_device(
    convert: Callable[[Any], Any], tree: Any, across: NamedSharding, batch: tuple[int, ...]
) -> Any:
    def shards(x: Any) -> dict[jax.Device, jax.Array]:
        if not (isinstance(x, jax.Array) and x.sharding.is_equivalent_to(across, x.ndim)):
            x = jax.device_put(x, across)
        return {shard.device: shard.data for shard in x.addressable_shards}

    def joined(*parts: jax.Array) -> jax.Array:
        shape = batch + parts[0].shape[len(batch) :]
        return jax.make_array_from_single_device_arrays(shape, across, list(parts))

    leaves, structure = kernels.flatten(tree)
    held = [shards(x) for x in leaves]
    results = []
    for device in across.addressable_devices:
        own = structure.unflatten([np.asarray(x[device]) for x in held])
        results.append(jax.device_put(convert(own), device))
    return jax.tree.map(joined, *results)


def _by_frame(convert: Callable[[Any], Any], tree: Any, count: int) -> Any:
    """The results are maps of nameless temporary files, since the frames may not fit into memory."""
    stride = max(1, _CHUNK * count // sum(x.nbytes for x in jax.tree.leaves(tree)))

    def converted(start: int, stop: int) -> tuple[list[np.ndarray], Any]:
        return kernels.flatten(convert(jax.tree.map(lambda x: np.asarray(x[start:stop]), tree)))

    blanks, structure = converted(0, 0)
    with naming(tempfile.gettempdir()), contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in blanks]
        for start in range(0, count, stride):
            for file, part in zip(files, converted(start, start + stride)[0]):
                file.write(part.tobytes())
                file.flush()
        maps = []
        for file, blank in zip(files, blanks):
            shape = (count, *blank.shape[1:])
            maps.append(np.memmap(file, blank.dtype, "r", 0, shape) if file.tell() else blank.reshape(shape))
    return structure.unflatten(maps)
