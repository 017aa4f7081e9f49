"""What a file holds of the neighbour list: contact history by pair of rows, in plain tables.

Forces are summed in the order of a grain's list, and a sum's last bit depends on that order. So a file also
keeps the order, and where the grains were when the list was built, which decides when it is built again.

The fields of the three saved types are part of the file format. Any axes of a batch lead every array.
"""

from typing import Any

import jax
import numpy as np

from pallas_sim.kernels import TILE, Packed
from pallas_sim.particles.model.neighbor_list import Anchor, Frame, Large, Links, Neighbors
from pallas_sim.particles.walls.meshes import FaceLinks, FaceList
from pallas_sim.pytree import Struct, static
from pallas_sim.saving.forms import SavedForm, by_shard, saved_form
from pallas_sim.saving.rows import Permutation, tiled, untiled

Table = Any  # a NumPy array while it is converted, and otherwise one that lies where the state's arrays do


class SavedPairs(Struct):
    """For k < touching[i], `history[i, k]` is that of the contact of grain i with row `partners[i, k]`."""

    partners: Table  # (n, capacity) rows: those that touch, then those that are only near
    touching: Table  # (n,)
    near: Table  # (n,) how many partners there are of both kinds
    history: Table | None  # (n, capacity, size); None for a law without history


class SavedFaces(Struct):
    """The contacts with meshes, by row. Each goes by its normal, so that it can pass from face to face."""

    touching: Table  # (n,) how many contacts the next two hold
    normal: Table  # (n, capacity, d)
    history: Table | None  # (n, capacity, size)
    near: Table  # (n,) how many of `faces` are in use
    faces: Table  # (n, capacity)
    needed: Table  # () the most that have been near any grain
    order: Table  # (faces,) in which they are searched
    vertices: Table  # of the meshes when the list was built
    corners: Table


class SavedNeighbors(Struct, SavedForm):
    pairs: SavedPairs
    wall_history: Table | None  # (n, parts of walls, size) by row
    needed: Table  # () the most neighbours that any grain has had
    order: Table  # (n,) the rows, in the order in which they were sorted

    # The grains by row, and the box, when the list was built.
    r: Table  # (n, d)
    rad: Table  # (n,)
    frozen: Table  # (n,) 1.0 or 0.0
    group: Table | None  # (n,) the clump; -1 for none, and -2 in an empty row
    period: Table  # (d,)
    skin: Table  # () negative if there is no list yet
    center: Table | None = None  # (d,)
    tilt: Table | None = None  # ()
    largest: Table | None = None  # () of the grains' extents

    faces: SavedFaces | None = None
    large_rows: Table | None = None  # (m,) the grains whose long lists are kept apart
    large_pairs: SavedPairs | None = None  # of those
    large_needed: Table | None = None
    levels: int = static(default=1)  # classes of size

    def restored(self) -> Neighbors:
        return by_shard(_list_of, self, self.order, self.order.ndim - 1)


@saved_form.register
def _(neighbors: Neighbors) -> object:
    if not (isinstance(neighbors.links, Packed) and hasattr(neighbors.order, "ndim")):
        return neighbors  # no list, but a tree of its form, such as the `in_axes` of a vmap
    return by_shard(_tables_of, neighbors, neighbors.order, neighbors.order.ndim - 1)


def _tables_of(neighbors: Any) -> SavedNeighbors:
    sorting = Permutation(neighbors.order)

    def unpacked(packed: Any) -> Any:
        return packed.tree.unflatten([untiled(x, packed.count, sorting.batch_rank) for x in packed.data])

    def pairs_of(links: Any) -> SavedPairs:
        partners = sorting.rows(links.index)
        return SavedPairs(partners=partners, touching=links.held, near=links.count, history=links.history)

    links = jax.tree.map(sorting.by_row, unpacked(neighbors.links))
    anchors = jax.tree.map(sorting.by_row, unpacked(neighbors.anchors))
    saved = SavedNeighbors(
        pairs=pairs_of(links),
        wall_history=links.wall_history,
        needed=neighbors.needed,
        order=neighbors.order,
        r=anchors.r,
        rad=anchors.rad,
        frozen=anchors.frozen,
        group=anchors.group,
        period=neighbors.period,
        skin=neighbors.skin,
        levels=neighbors.levels,
    )
    if frame := neighbors.frame:
        saved = saved.replace(center=frame.center, tilt=frame.tilt, largest=frame.largest)
    if large := neighbors.large:
        pairs = pairs_of(unpacked(large.links))
        saved = saved.replace(large_rows=large.rows, large_pairs=pairs, large_needed=large.needed)
    if meshes := neighbors.faces:
        faces = SavedFaces(
            touching=links.faces.held,
            normal=links.faces.normal,
            history=links.faces.history,
            near=links.faces.count,
            faces=links.faces.index,
            needed=meshes.needed,
            order=meshes.order,
            vertices=meshes.vertices,
            corners=meshes.corners,
        )
        saved = saved.replace(faces=faces)
    return saved


def _list_of(saved: Any) -> Neighbors:
    sorting = Permutation(saved.order)

    def links_of(pairs: SavedPairs) -> Links:
        index: Table = sorting.slots(pairs.partners)
        return Links(
            count=pairs.near, held=pairs.touching, index=index, history=pairs.history, wall_history=None
        )

    links = links_of(saved.pairs).replace(wall_history=saved.wall_history)
    anchors = Anchor(r=saved.r, rad=saved.rad, frozen=saved.frozen, group=saved.group)
    frame = meshes = large = None
    if saved.center is not None:
        frame = Frame(center=saved.center, tilt=saved.tilt, largest=saved.largest)
    if faces := saved.faces:
        meshes = FaceList(
            order=faces.order, vertices=faces.vertices, corners=faces.corners, needed=faces.needed
        )
        near = FaceLinks(
            count=faces.near,
            index=faces.faces,
            held=faces.touching,
            normal=faces.normal,
            history=faces.history,
        )
        links = links.replace(faces=near)
    if saved.large_pairs:
        large = Large(
            rows=saved.large_rows,
            place=_places(saved.large_rows, sorting),
            links=_packed(links_of(saved.large_pairs), sorting.batch_rank),
            needed=saved.large_needed,
        )
    slot: Table = sorting.inverse
    return Neighbors(
        order=saved.order,
        slot=slot,
        links=_packed(jax.tree.map(sorting.by_slot, links), sorting.batch_rank),
        anchors=_packed(jax.tree.map(sorting.by_slot, anchors), sorting.batch_rank),
        period=saved.period,
        skin=saved.skin,
        needed=saved.needed,
        frame=frame,
        faces=meshes,
        large=large,
        levels=saved.levels,
    )


def _packed(tables: Links | Anchor, batch_rank: int) -> Packed:
    """As `pack(tables, "blocks")` for each member of the batch, but with nothing to compile."""
    leaves, structure = jax.tree.flatten(tables)
    data: list[Table] = [tiled(x, TILE, batch_rank) for x in leaves]
    # The gradient of a whole number has no type of its own, but describes its items as the state does.
    kinds = [np.dtype(np.int32) if x.dtype == jax.dtypes.float0 else x.dtype for x in leaves]
    items = tuple((x.shape[batch_rank + 1 :], kind) for x, kind in zip(leaves, kinds))
    return Packed(data=data, layout="blocks", count=leaves[0].shape[batch_rank], tree=structure, items=items)


def _places(rows: np.ndarray, sorting: Permutation) -> Table:
    """For each row of the state, where it is among `rows`, or -1."""
    if not sorting.is_real:
        return sorting.order
    places = np.full_like(sorting.order, -1)
    np.put_along_axis(places, rows, np.indices(rows.shape)[-1], axis=-1)
    return places
