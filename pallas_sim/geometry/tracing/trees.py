"""Balanced binary trees of boxes, which each ray walks on its own, nearest box first, without a stack.

Nodes are numbered as in a heap: the root is 1, and the children of k are 2k and 2k + 1. A tree with n leaves,
a power of two, takes n rows. Row k holds the boxes of both children of node k, and row 0 that of the root,
followed in a forest by the radii of an ellipsoid with the same centre that also holds the whole tree.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import TINY, ratio, sign
from pallas_sim.kernels import Index, choose, loop, loop_while, row, when
from pallas_sim.pytree import Struct

Best = TypeVar("Best", bound=Any)  # a NamedTuple with a `distance`
AnyArray = Any  # of NumPy or of JAX
_Axes = Callable[[np.ndarray, int], np.ndarray]  # from the items' boxes, (6, n), and the number of nodes

ENDLESS = 1e12  # the half-width of a box without end; minus that makes an empty one
_PER_LEAF = 6  # triangles or balls, at most
_ROUNDINGS = 8  # by which boxes are widened, so that no ray that meets an item misses its box


class Forest(Struct):
    """A tree for each of several meshes, or clouds of balls. Rows beyond those of the trees are ignored."""

    boxes: AnyArray  # (rows, 12) float32: the centre and the half-widths of one box, and then of another
    items: AnyArray  # in the leaves' order: (n, 3, 3) corners, or (n, 4) centres and radii
    numbers: AnyArray  # (n,) int32: each item's place in the given lists, counted through them all
    spans: AnyArray  # (trees, 4) int32: the first row, the leaves, the first item, and the items in each leaf

    def bounds(self, tree: Array) -> tuple[Array, Array, Array]:
        """Each (..., 3): the centres of whole trees, their boxes' half-widths, their ellipsoids' radii."""
        roots = jnp.asarray(self.boxes)[jnp.asarray(self.spans)[tree, 0]]
        return roots[..., :3], roots[..., 3:6], roots[..., 6:9]

    def search(
        self, tree: Index, start: Array, way: Array, meet: Callable[[Array, Array, Best], Best], best: Best
    ) -> Best:
        """Runs `best = meet(k, items[k], best)` for the items that the ray may meet before the best."""
        first_row, leaves, first_item, per_leaf = row(self.spans, tree)

        def visit(leaf: Array, best: Best) -> Best:
            def of_item(k: Array, best: Best) -> Best:
                place = first_item + leaf * per_leaf + k
                return meet(place, row(self.items, place).astype(way.dtype), best)

            return loop(0, per_leaf, of_item, best)

        return walk(self.boxes, first_row, leaves, start, way, visit, best)


class _Place(NamedTuple):
    node: Array  # 0 when the walk is over
    trail: Array  # a bit for the node and each ancestor, from the lowest up: whether its sibling is still due

    def next_due(self) -> "_Place":
        """The root's bit is set, so the walk ends at the root's sibling, which is 0."""
        lowest_bit = (self.trail & -self.trail).astype(jnp.float32)
        levels = (lax.bitcast_convert_type(lowest_bit, jnp.int32) >> 23) - 127  # its exponent
        return _Place(node=(self.node >> levels) ^ 1, trail=(self.trail >> levels) ^ 1)


def _later(a: Array, b: Array | float) -> Array:
    """One instruction. `jnp.maximum` takes four on x86, to pass NaN on."""
    return jnp.where(a > b, a, b)


def _sooner(a: Array, b: Array) -> Array:
    return jnp.where(a < b, a, b)


def walk(
    boxes: AnyArray,
    first_row: Index,
    leaves: Index,
    start: Array,
    way: Array,
    visit: Callable[[Array, Best], Best],
    best: Best,
) -> Best:
    """Runs `best = visit(leaf, best)` for the leaves whose boxes the ray enters before `best.distance`.

    A negative distance ends the walk.
    """
    pace = 1 / jnp.maximum(jnp.abs(way), 1e-15)
    slope = sign(way) * pace
    offset = start * slope
    slack = _ROUNDINGS * np.finfo(way.dtype).eps * jnp.max(jnp.abs(start)) * pace

    def entry(box: Array, limit: Array) -> tuple[Array, Array]:
        middle, half = box[:3] * slope - offset, box[3:] * pace + slack
        (x0, y0, z0), (x1, y1, z1) = middle - half, middle + half
        enter = _later(_later(x0, y0), _later(z0, 0))
        return enter, enter <= _sooner(_sooner(x1, y1), _sooner(z1, limit))

    def descend(place: _Place, limit: Array) -> _Place:
        pair = row(boxes, first_row + place.node).astype(way.dtype)
        (to_left, meets_left), (to_right, meets_right) = entry(pair[:6], limit), entry(pair[6:], limit)
        goes_right = meets_right & (~meets_left | (to_right < to_left))
        child = _Place(node=2 * place.node + goes_right, trail=2 * place.trail + (meets_left & meets_right))
        return choose(meets_left | meets_right, child, place.next_due())

    def to_next_leaf(carry: tuple[_Place, Any]) -> tuple[_Place, Any]:
        place, best = carry
        place = loop_while(
            lambda at: (at.node > 0) & (at.node < leaves), lambda at: descend(at, best.distance), place
        )
        best = when(place.node > 0, lambda best: visit(place.node - leaves, best), best)
        return choose(place.node > 0, place.next_due(), place), best

    root = _Place(node=jnp.int32(1), trail=jnp.int32(1))
    return loop_while(lambda now: (now[0].node > 0) & (now[1].distance >= 0), to_next_leaf, (root, best))[1]


def rows_over(lower: AnyArray, upper: AnyArray) -> AnyArray:
    """(..., n, 12): the rows of the trees whose leaves have the boxes (..., n, 3)."""
    xp, lead = lower.__array_namespace__(), lower.shape[:-2]
    lowers, uppers = [lower], [upper]
    while lowers[0].shape[-2] > 1:
        lowers.insert(0, xp.minimum(lowers[0][..., ::2, :], lowers[0][..., 1::2, :]))
        uppers.insert(0, xp.maximum(uppers[0][..., ::2, :], uppers[0][..., 1::2, :]))
    lower, upper = (xp.concat([levels[0], *levels], axis=-2) for levels in (lowers, uppers))
    center, half = (lower + upper) / 2, (upper - lower) / 2
    half = half + _ROUNDINGS * np.finfo(lower.dtype).eps * (abs(center) + abs(half))
    return xp.concat([center, half], axis=-1).reshape(*lead, lower.shape[-2] // 2, 12)


def leaves_for(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _spread(count: int, slots: int) -> np.ndarray:
    """An item for each slot. Those that come twice are evenly spaced."""
    return (np.arange(slots, dtype=np.int64) * count // slots).astype(np.int32)


def _widest_axes(edges: np.ndarray, nodes: int) -> np.ndarray:
    """(nodes,): along which each node's items spread the most."""
    centers, starts = edges[3:] - edges[:3], np.arange(0, edges.shape[1], edges.shape[1] // nodes)
    return (np.maximum.reduceat(centers, starts, 1) - np.minimum.reduceat(centers, starts, 1)).argmax(0)


def _tightest_axes(edges: np.ndarray, nodes: int) -> np.ndarray:
    """(nodes,): the cut that gives the halves' boxes the least area, so that the fewest rays enter them."""
    areas, starts = [], np.arange(0, edges.shape[1], edges.shape[1] // nodes // 2)
    for centers in edges[3:] - edges[:3]:
        most = np.maximum.reduceat(edges.take(_halves(centers.reshape(nodes, -1)), 1), starts, 1)
        x, y, z = most[:3] + most[3:]
        areas.append((x * y + y * z + z * x).reshape(nodes, 2).sum(1))
    return np.argmin(areas, 0)


def _halves(keys: np.ndarray) -> np.ndarray:
    """The flat order that puts the lower half of each row before its upper half."""
    count = keys.shape[1]
    return (np.argpartition(keys, count // 2, 1) + np.arange(0, keys.size, count)[:, None]).ravel()


def halved_on_host(
    lower: np.ndarray, upper: np.ndarray, leaves: int, slots: int, axes: _Axes = _widest_axes
) -> np.ndarray:
    """The item in each slot, after each node's items have been halved across an axis."""
    order = _spread(len(lower), slots)
    edges = np.ascontiguousarray(np.hstack([-lower, upper])[order].T)  # so that maxima give both corners
    for level in range(leaves.bit_length() - 1):
        nodes = np.arange(1 << level)
        centers = (edges[3:] - edges[:3]).reshape(3, len(nodes), -1)
        moves = _halves(centers[axes(edges, len(nodes)), nodes])
        order, edges = order[moves], edges.take(moves, 1)
    return order


@jax.custom_batching.custom_vmap
def halved(centers: Array) -> Array:
    """`halved_on_host` under jit, across the widest axes, with one item in each leaf, or -1 for none.

    A node, a place along the axis and a slot share one integer, since XLA sorts bare integers much faster.
    """
    slots = _spread(len(centers), leaves_for(len(centers)))
    count, depth = len(slots), len(slots).bit_length() - 1
    places = jnp.arange(count, dtype=jnp.int32)
    centers = jnp.nan_to_num(centers)[slots]

    def halve(level: Array, order: Array) -> Array:
        node, points = places >> (depth - level), centers[order]
        low = jax.ops.segment_min(points, node, count)[node]
        width = jax.ops.segment_max(points, node, count)[node] - low
        axis, bits = jnp.argmax(width, 1), jnp.minimum(31 - depth - level, 20)
        along = (ratio(points - low, width)[places, axis] * (1 << bits).astype(points.dtype)).astype(
            jnp.int32
        )
        return lax.sort((node << bits | jnp.clip(along, 0, (1 << bits) - 1)) << depth | order) & (count - 1)

    order = lax.fori_loop(np.int32(0), np.int32(min(depth, 31 - depth)), halve, places)
    return jnp.asarray(np.where(np.diff(slots, prepend=-1) > 0, slots, -1))[order]


@halved.def_vmap
def _as_the_first(size: int, is_batched: list[bool], centers: Array) -> tuple[Array, bool]:
    """Any order gives the right hits, and sorting each member of a batch would cost more than it saves."""
    return halved(centers[0] if size else jnp.zeros(centers.shape[1:], centers.dtype)), False


def _radii(lower: np.ndarray, upper: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Of an ellipsoid in the proportions of the root's box, around all boxes that are not empty."""
    center, half = root[:3], np.maximum(root[3:6], TINY)
    corners = np.maximum(upper - center, center - lower).clip(0) / half
    return 1.0001 * half * np.sqrt(np.einsum("ij,ij->i", corners, corners).max())


def _forest(
    lists: Sequence[np.ndarray], bounds: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], axes: _Axes
) -> Forest:
    boxes, items, numbers, spans = [], [], [], []
    rows = slots = given = 0
    for own in lists:
        count = len(own)
        own = own if count else np.zeros((1, *own.shape[1:]), own.dtype)  # which no ray meets
        leaves = leaves_for(-(-len(own) // _PER_LEAF))
        per_leaf = -(-len(own) // leaves)
        lower, upper = bounds(own.astype(np.float32, copy=False))
        order = halved_on_host(lower, upper, leaves, leaves * per_leaf, axes)
        by_leaf = order.reshape(leaves, per_leaf).T
        boxes.append(rows_over(lower[by_leaf].min(0), upper[by_leaf].max(0)))
        boxes[-1][0, 6:9] = _radii(lower, upper, boxes[-1][0])
        items.append(own[order])
        numbers.append(order + np.int32(given))
        spans.append((rows, leaves, slots, per_leaf))
        rows, slots, given = rows + leaves, slots + len(order), given + count
    return Forest(
        boxes=np.concatenate(boxes),
        items=np.concatenate(items),
        numbers=np.concatenate(numbers),
        spans=np.array(spans, np.int32),
    )


def mesh_forest(meshes: Sequence[np.ndarray], is_quick: bool = False) -> Forest:
    """Built on the host, for one or more meshes, each given as the corners of its triangles, (n, 3, 3).

    A quick forest is built sooner, and slower to search: it suits a few pictures.
    """

    def bounds(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, b, c = corners.swapaxes(0, 1)
        return np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)

    return _forest(meshes, bounds, _widest_axes if is_quick else _tightest_axes)


def ball_forest(clouds: Sequence[np.ndarray]) -> Forest:
    """Built on the host, for one or more clouds, each of centres and radii, (n, 4). Radius 0 hides a ball."""

    def bounds(balls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center, radius = balls[:, :3], balls[:, 3:]
        is_shown = (radius > 0) & np.isfinite(center.sum(1, keepdims=True))
        return np.where(is_shown, center - radius, ENDLESS), np.where(is_shown, center + radius, -ENDLESS)

    return _forest(clouds, bounds, _widest_axes)
