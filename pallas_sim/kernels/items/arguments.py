"""From a call's pytrees and `in_axes` to flat arrays with layouts, and back inside the item function."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from pallas_sim.kernels.base import layouts
from pallas_sim.kernels.base.layouts import Packed, is_packed


def broadcast_prefix(
    prefix: Any, tree: Any, what: str, is_entry: Any = lambda node: node is None
) -> list[Any]:
    """One entry of `prefix` for each leaf of `tree`, where a packed part is one leaf.

    Unlike JAX's own prefixes, a dataclass of entries need not repeat the static fields of its argument.
    """
    found: list[Any] = []

    def children(node: Any) -> list[tuple[Any, Any]]:
        return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]

    def visit(entry: Any, node: Any, path: tuple[Any, ...]) -> None:
        if is_entry(entry) or jax.tree_util.all_leaves([entry]) or node is None:
            found.extend([entry] * len(jax.tree.leaves(node, is_leaf=is_packed)))
            return
        entries, nodes = children(entry), children(node)
        alike = type(entry) is type(node) or (not path and isinstance(entry, tuple | list))
        if not alike or is_packed(node) or [key for key, _ in entries] != [key for key, _ in nodes]:
            raise ValueError(
                f"{what}{keystr(path)} is {_sketch(entry)} but stands for {_sketch(node)}; give one "
                "entry for that whole part, or one for each of its members"
            )
        for (key, inner), (_, child) in zip(entries, nodes):
            visit(inner, child, path + key)

    visit(prefix, tree, ())
    return found


def _sketch(node: Any) -> str:
    if isinstance(node, dict):
        return f"a dict with the keys {sorted(node)}"
    return f"a {type(node).__name__}" + (f" of {len(node)}" if isinstance(node, tuple | list) else "")


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | bool | int | float | complex) or is_packed(
        leaf
    )


def is_size(x: Any) -> bool:
    """Whether `x` can be a length or a position. A boolean is taken for a mistake."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool) and bool(x >= 0)


@dataclasses.dataclass
class Arguments:
    """A call's leaves. Each is per item or shared, and a packed one stands for several arrays."""

    leaves: list[Any]
    per_item: list[bool]
    arrays: list[Any]
    layouts: list[str | None]
    owners: list[int]  # the leaf that each array belongs to
    count: int

    def item_types(self) -> list[jax.ShapeDtypeStruct]:
        inner = {
            None: slice(None),
            "batch_first": slice(1, None),
            "batch_last": slice(-1),
            "blocks": slice(1, -1),
        }
        return [
            jax.ShapeDtypeStruct(aval.shape[inner[layout]], aval.dtype, weak_type=aval.weak_type)
            for aval, layout in zip(map(jax.typeof, self.arrays), self.layouts)
        ]

    def static(self) -> "Static":
        owners = set(self.owners)
        leaves = [
            leaf.replace(data=()) if is_packed(leaf) else None if k in owners else leaf
            for k, leaf in enumerate(self.leaves)
        ]
        return Static(tuple(leaves), tuple(self.per_item), tuple(self.owners))


class Static(NamedTuple):
    """`Arguments` without their arrays: all that a trace depends on besides their types."""

    leaves: tuple[Any, ...]
    per_item: tuple[bool, ...]
    owners: tuple[int, ...]

    def item_leaves(self, items: Sequence[jax.Array]) -> list[Any]:
        """The leaves that the item function sees, given one value for each of `item_types`."""
        parts: list[list[jax.Array]] = [[] for _ in self.leaves]
        for owner, item in zip(self.owners, items):
            parts[owner].append(item)
        return [_item_leaf(*entry) for entry in zip(self.leaves, self.per_item, parts)]


def _item_leaf(leaf: Any, per_item: bool, parts: list[jax.Array]) -> Any:
    if not is_packed(leaf):
        return parts[0] if parts else leaf
    if per_item and leaf.layout != "records":
        return leaf.tree.unflatten(parts)
    return layouts.unpack(leaf.replace(data=parts))


def gather(
    leaves: Sequence[Any], axes: Sequence[Any], names: Sequence[str], fixed: Sequence[bool]
) -> Arguments:
    """`fixed` marks the shared leaves that the item function sees as they are, instead of as operands."""
    result = Arguments(list(leaves), [axis is not None for axis in axes], [], [], [], 0)
    counts: dict[int, str] = {}
    for owner, (leaf, axis, name) in enumerate(zip(leaves, axes, names)):
        if fixed[owner]:
            continue
        arrays, layout = (leaf.data if is_packed(leaf) else [leaf]), None
        if axis is not None:
            if not isinstance(axis, int | np.integer) or isinstance(axis, bool):
                raise TypeError(
                    f"in_axes for {name} is {axis!r}; use an axis number for per-item data or None for shared"
                )
            arrays, layout, count = (
                _packed_items(leaf, axis, name) if is_packed(leaf) else _items(leaf, axis, name)
            )
            counts.setdefault(count, name)
        result.arrays += arrays
        result.layouts += [layout] * len(arrays)
        result.owners += [owner] * len(arrays)
    if not counts:
        raise ValueError("a kernel needs at least one per-item array; give some argument 0 in in_axes")
    if len(counts) > 1:
        (first, one), (second, other), *_ = counts.items()
        raise ValueError(
            f"{one} has {first} items but {other} has {second}; give every per-item array the same "
            "length, or mark shared data with None in in_axes"
        )
    (result.count,) = counts
    return result


def _items(leaf: Any, axis: Any, name: str) -> tuple[list[Any], str, int]:
    shape = np.shape(leaf) if is_array(leaf) else ()
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"{name} has shape {shape}, so no item axis {axis}; if it is shared, give it None in in_axes"
        )
    axis = int(axis) % len(shape)
    if 0 < axis == len(shape) - 1:
        return [leaf], "batch_last", shape[axis]
    return [jnp.moveaxis(leaf, axis, 0) if axis else leaf], "batch_first", shape[axis]


def _packed_items(packed: Packed, axis: Any, name: str) -> tuple[list[Any], str, int]:
    if axis != 0:
        raise ValueError(
            f"{name} is packed and knows its item axis; give it 0 or None in in_axes, not {axis!r}"
        )
    if packed.layout == "records":
        fits = all(x.shape[:-1] == (packed.count,) for x in packed.data)
    else:
        wanted = [layouts.stored_shape(shape, packed.count, packed.layout) for shape, _ in packed.items]
        fits = [x.shape for x in packed.data] == wanted
    if not fits:
        raise ValueError(
            f"{name} was packed with {packed.count} items but its arrays now have the shapes "
            f"{[x.shape for x in packed.data]}; use jax.vmap over added axes, and ps.unpack before slicing"
        )
    return packed.data, "batch_first" if packed.layout == "records" else packed.layout, packed.count
