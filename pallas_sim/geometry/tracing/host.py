"""A scene whose tree is built in NumPy, with tables that may be longer than it needs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_sim.geometry.tracing.primitives import BALLS, MESH, NOTHING
from pallas_sim.geometry.tracing.scene import Scene, Shapes, Trees
from pallas_sim.geometry.tracing.trees import ENDLESS, Forest, halved_on_host, leaves_for, rows_over


def scene_on_host(
    shapes: Shapes, meshes: Forest, balls: Forest, padded: Callable[[np.ndarray], Any]
) -> Scene:
    """Of meshes, and of one cloud of balls, none of them stretched. `padded` lengthens a table."""
    is_mesh = shapes.kind == MESH
    roots = np.where(
        is_mesh[:, None], meshes.boxes[meshes.spans[shapes.source * is_mesh, 0]], balls.boxes[:1]
    )
    center = shapes.pos + np.einsum("nij,nj->ni", shapes.mat, roots[:, :3])
    half = np.einsum("nij,nj->ni", abs(shapes.mat), roots[:, 3:6])
    leaves = leaves_for(len(center))
    order = halved_on_host(center, center, leaves, leaves)
    is_used = np.isin(np.arange(leaves), np.unique(order, return_index=True)[1])  # some come twice
    is_used = (is_used & (shapes.kind[order] != NOTHING))[:, None]
    lower, upper = (
        np.where(is_used, (center - half)[order], ENDLESS),
        np.where(is_used, (center + half)[order], -ENDLESS),
    )
    boxes = rows_over(lower, upper).astype(np.float32)
    trees = Trees(boxes=padded(boxes), leaves=padded(order), used=np.int32(leaves))
    shapes = jax.tree.map(padded, shapes)
    return Scene(shapes, (NOTHING, MESH, BALLS), len(shapes.kind), trees=trees, meshes=meshes, balls=balls)
