"""Reordering the rows of NumPy tables. Any axes in front of the rows are a batch, each with its own order."""

from typing import Any

import numpy as np


class Permutation:
    """Moves tables between the order of rows and that of slots, where slot k holds the row `order[k]`.

    In a gradient, or in a tree of zeros, `order` is no permutation. Tables then stay as they are.
    """

    def __init__(self, order: np.ndarray) -> None:
        self.order = order
        self.batch_rank = order.ndim - 1
        inverse = _inverse(order)
        self.is_real = inverse is not None
        self.inverse = order if inverse is None else inverse

    def by_row(self, table: Any) -> Any:
        """Of a table by slot, or of None."""
        return self._taken(table, self.inverse) if self.is_real and table is not None else table

    def by_slot(self, table: Any) -> Any:
        return self._taken(table, self.order) if self.is_real and table is not None else table

    def rows(self, slots: np.ndarray) -> np.ndarray:
        """The row in each of these slots. A number beyond the last slot is kept."""
        return self._renumbered(slots, self.order)

    def slots(self, rows: np.ndarray) -> np.ndarray:
        return self._renumbered(rows, self.inverse)

    def _renumbered(self, numbers: np.ndarray, table: np.ndarray) -> np.ndarray:
        if not self.is_real:
            return numbers
        inside = (numbers >= 0) & (numbers < table.shape[-1])
        return np.where(inside, self._taken(table, np.where(inside, numbers, 0)), numbers)

    def _taken(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        if not self.batch_rank:
            return table.take(index, axis=0)  # which is faster
        members = np.indices(index.shape, sparse=True)[: self.batch_rank]
        return table[(*members, index)]


def _inverse(order: np.ndarray) -> np.ndarray | None:
    count = order.shape[-1]
    if order.dtype.kind != "i" or np.any((order < 0) | (order >= count)):
        return None
    inverse = np.full_like(order, -1)
    np.put_along_axis(inverse, order, np.arange(count), axis=-1)
    return inverse if np.all(inverse >= 0) else None


def untiled(tiles: np.ndarray, count: int, batch_rank: int) -> np.ndarray:
    """(*batch, count, *item) from (*batch, tiles, *item, width), which is the "blocks" layout."""
    batch = tiles.shape[:batch_rank]
    room = tiles.shape[batch_rank] * tiles.shape[-1]
    item = tiles.shape[batch_rank + 1 : -1]
    table = np.moveaxis(tiles, -1, batch_rank + 1).reshape(*batch, room, *item)
    return table[(slice(None),) * batch_rank + (slice(count),)]


def tiled(table: np.ndarray, width: int, batch_rank: int) -> np.ndarray:
    """The inverse of `untiled`. The last tile is filled with zeros."""
    batch = table.shape[:batch_rank]
    count, *item = table.shape[batch_rank:]
    tiles = -(-count // width)
    padded = np.zeros((*batch, tiles * width, *item), table.dtype)
    padded[(slice(None),) * batch_rank + (slice(count),)] = table
    return np.ascontiguousarray(np.moveaxis(padded.reshape(*batch, tiles, width, *item), batch_rank + 1, -1))
