"""A tree of bounding boxes over runs of faces, which all lanes of a block walk together."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Index, loop, row, when
from pallas_sim.pytree import Struct

T = TypeVar("T")
AnyArray = TypeVar("AnyArray", Array, np.ndarray)
_BRANCH_BITS = 3
_BRANCHES = 1 << _BRANCH_BITS


class BoxTree(Struct):
    """The last level has a box for each face, and a node above it encloses eight that follow each other."""

    levels: tuple[Array | np.ndarray, ...]  # the widest first, each (nodes, 2, d): lower and upper corners

    def walk(
        self,
        first: Index,
        stop: Index,
        enters: Callable[[Array, Array, T], Array],
        visit: Callable[[Array, T], T],
        carry: T,
    ) -> T:
        """Runs `carry = visit(face, carry)` for the faces from `first` up to `stop`.

        It skips all that lies in a box for which `enters(lower, upper, carry)` is false.
        """

        def descend(depth: int, parent: Index, carry: T) -> T:
            if depth == len(self.levels):
                return visit(parent, carry)

            def child(node: Array, carry: T) -> T:
                lower, upper = row(self.levels[depth], node)
                return when(enters(lower, upper, carry), lambda carry: descend(depth + 1, node, carry), carry)

            below = _BRANCH_BITS * (len(self.levels) - 1 - depth)
            start = lax.max(parent * _BRANCHES, first >> below)
            end = lax.min((parent + 1) * _BRANCHES, ((stop - 1) >> below) + 1)
            return loop(start, end, child, carry)

        return descend(0, np.int32(0), carry)


def z_order(corners: AnyArray) -> AnyArray:
    """An order of faces (n, corners, d) along a Z-curve, which makes the tree's boxes small."""
    xp = corners.__array_namespace__()
    centers = corners.mean(1)
    centers = centers - centers.min(0, keepdims=True)
    cell = (1023 * centers / xp.maximum(centers.max(), np.finfo(centers.dtype).tiny)).astype(np.int32)
    bit, axis = np.indices((1, 10, cell.shape[1]), np.int32)[1:]
    code = (((cell[:, None] >> bit) & 1) << (3 * bit + axis)).sum((1, 2))
    return xp.argsort(code, stable=True).astype(np.int32)


def box_tree(corners: AnyArray) -> BoxTree:
    """Over faces (n, corners, d) in their given order. NumPy faces give a constant tree."""
    xp = corners.__array_namespace__()
    lower, upper = corners.min(1), corners.max(1)
    levels = [xp.stack([lower, upper], 1)]
    while len(lower) > _BRANCHES:
        spare = [(0, -len(lower) % _BRANCHES), (0, 0)]
        groups = -1, _BRANCHES, corners.shape[2]
        lower = xp.pad(lower, spare, mode="edge").reshape(groups).min(1)
        upper = xp.pad(upper, spare, mode="edge").reshape(groups).max(1)
        levels.append(xp.stack([lower, upper], 1))
    return BoxTree(levels=tuple(reversed(levels)))
