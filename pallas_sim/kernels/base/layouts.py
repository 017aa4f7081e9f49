"""Memory layouts for arrays that lead with an item axis. A kernel's code is the same for all of them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.pytree import Struct, static

TILE = 32  # items per tile of the "blocks" layout: a GPU's warp, and whole cache lines on a CPU
LAYOUTS = ("batch_first", "batch_last", "blocks", "records")
_RECORD_BYTES = 16  # records are padded to whole 128-bit loads


class Packed(Struct):
    """A pytree of arrays of `count` items, stored in another layout. Kernels see the pytree itself."""

    data: list[jax.Array]  # one for each leaf; for "records", one for each dtype
    layout: str = static()
    count: int = static()
    tree: Any = static()
    items: tuple[tuple[tuple[int, ...], np.dtype], ...] = static()  # each leaf's shape and dtype for one item


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def check_layout(layout: Any) -> None:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; choose one of {', '.join(map(repr, LAYOUTS))}")


def pack(tree: Any, layout: str) -> Any:
    """Stores per-item arrays in another memory layout. A kernel's function still sees the plain tree.

    Args:
        tree: A pytree of arrays, each of shape (n, ...) for the same number of items n.
        layout: "batch_first" is the plain tree. "batch_last" moves the item axis last. "blocks" does so
            within tiles of 32 items, which is fastest for per-item data. "records" keeps all of an item's
            leaves side by side, which is fastest for shared data that items look up by index.

    Returns:
        A pytree to pass to a kernel or to `unpack`; for "batch_first", the plain tree.
    """
    check_layout(layout)
    tree = unpack(tree)
    leaves, structure = jax.tree.flatten(tree)
    if layout == "batch_first" or not leaves:
        return tree
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    if len({leaf.shape[:1] for leaf in leaves}) > 1 or not leaves[0].ndim:
        found = ", ".join(
            f"{jax.tree_util.keystr(p)} {np.shape(x)}" for p, x in jax.tree.leaves_with_path(tree)
        )
        raise ValueError(
            f"pack needs leaves that all lead with the same item axis, but the shapes are: {found}"
        )
    data = join_records(leaves, 1) if layout == "records" else [store(leaf, layout) for leaf in leaves]
    return Packed(data, layout, len(leaves[0]), structure, tuple((x.shape[1:], x.dtype) for x in leaves))


def unpack(tree: Any) -> Any:
    """Undoes `pack`, or a kernel's `out_layout`.

    Args:
        tree: Any pytree, of which any parts may be packed.

    Returns:
        The same tree with each packed part as plain arrays of shape (n, ...). Axes that `vmap` or `scan`
        have added stay in front.
    """

    def plain(node: Any) -> Any:
        if not is_packed(node):
            return node
        if node.layout == "records":
            return split_records(node)
        if node.layout == "batch_last":
            axes = (-1 - len(shape) for shape, _ in node.items)
            return node.tree.unflatten([jnp.moveaxis(x, -1, axis) for x, axis in zip(node.data, axes)])
        return node.tree.unflatten(
            [untile(x, node.count, len(s)) for x, (s, _) in zip(node.data, node.items)]
        )

    return jax.tree.map(plain, tree, is_leaf=is_packed)


def _places(packed: Packed, index: jax.Array) -> Any:
    return (index // TILE, ..., index % TILE) if packed.layout == "blocks" else index


def items_at(packed: Packed, index: jax.Array) -> list[jax.Array]:
    """The stored data of some items of "blocks" or "records". An index beyond the end gives some item."""
    return [x.at[_places(packed, index)].get(mode="clip") for x in packed.data]


def with_items(packed: Packed, index: jax.Array, items: list[jax.Array]) -> Packed:
    """Stores a result of `items_at`. An index far beyond the end stores nothing."""
    return packed.replace(
        data=[x.at[_places(packed, index)].set(new, mode="drop") for x, new in zip(packed.data, items)]
    )


def stored_shape(item: tuple[int, ...], count: int, layout: str) -> tuple[int, ...]:
    if layout == "blocks":
        return -(-count // TILE), *item, TILE
    return (*item, count) if layout == "batch_last" else (count, *item)


def store(x: jax.Array, layout: str) -> jax.Array:
    """One batch-first array in the layout given."""
    if layout != "blocks":
        return jnp.moveaxis(x, 0, -1) if layout == "batch_last" else x
    tiles = -(-len(x) // TILE)
    padded = jnp.concatenate([x, jnp.zeros((-len(x) % TILE, *x.shape[1:]), x.dtype)])  # jnp.pad refuses keys
    return jnp.moveaxis(padded.reshape(tiles, TILE, *x.shape[1:]), 1, -1)


def restore(x: jax.Array, count: int, layout: str) -> jax.Array:
    """The inverse of `store`."""
    if layout != "blocks":
        return jnp.moveaxis(x, -1, 0) if layout == "batch_last" else x
    return untile(x, count, x.ndim - 2)


def without_keys(x: jax.Array, layout: str | None) -> jax.Array:
    """Random keys as their data, whose added axis is the last of each item. Other arrays stay as they are."""
    if not compat.is_key(x.dtype):
        return x
    data = jax.random.key_data(x)
    return data if layout in (None, "batch_first") else data.mT


def with_keys(x: jax.Array, layout: str, dtype: Any) -> jax.Array:
    """The inverse of `without_keys`."""
    if not compat.is_key(dtype):
        return x
    return jax.random.wrap_key_data(x if layout == "batch_first" else x.mT, impl=compat.key_generator(dtype))


def untile(x: jax.Array, count: int, rank: int) -> jax.Array:
    """Leaves any axes in front of the tiles alone, such as those that vmap and scan add."""
    axis = x.ndim - rank - 2
    merged = (*x.shape[:axis], x.shape[axis] * TILE, *x.shape[axis + 1 : -1])
    return jax.lax.slice_in_dim(jnp.moveaxis(x, -1, axis + 1).reshape(merged), 0, count, axis=axis)


def _record_dtypes(dtypes: list[np.dtype]) -> list[np.dtype]:
    return list(dict.fromkeys(dtypes))


def join_records(leaves: list[jax.Array], leading: int) -> list[jax.Array]:
    """One array for each dtype, whose last axis holds the leaves' elements behind their `leading` axes."""
    records = []
    for dtype in _record_dtypes([leaf.dtype for leaf in leaves]):
        parts = [
            x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in leaves if x.dtype == dtype
        ]
        width = sum(part.shape[-1] for part in parts)
        spare = -width % max(1, _RECORD_BYTES // dtype.itemsize) if width > 2 else 0
        records.append(jnp.concatenate([*parts, jnp.zeros((*parts[0].shape[:-1], spare), dtype)], axis=-1))
    return records


def split_records(packed: Packed) -> Any:
    records = dict(zip(_record_dtypes([dtype for _, dtype in packed.items]), packed.data))
    used = dict.fromkeys(records, 0)
    leaves = []
    for shape, dtype in packed.items:
        start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
        leaves.append(records[dtype][..., start : used[dtype]].reshape(*records[dtype].shape[:-1], *shape))
    return packed.tree.unflatten(leaves)
