"""Linear solves by a whole warp. The factor stays in registers, and lanes exchange values by shuffles."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base.flat import WARP
from pallas_sim.kernels.items.cooperative.warp import Column, Warp

_LEAST = 16  # rows: with fewer, most of a warp would idle
_BUDGET = 160  # of a thread's 255 registers


def _fits(rows: int, numbers: int, dtype: Any) -> bool:
    return rows >= _LEAST and numbers * dtype.itemsize <= 4 * _BUDGET


def _total(terms: list[Array]) -> Array:
    return lax.reduce_sum(functools.reduce(lax.add, terms), (0,))


@dataclasses.dataclass(frozen=True)
class CholeskySolve:
    """(H, b) to H^-1 b. H is an upper triangle, as panels of columns that each end with the diagonal."""

    size: int
    panel: int

    def applies(self, dtype: Any) -> bool:
        return _fits(self.size, sum(min(self.size, end + WARP) for end in range(0, self.size, WARP)), dtype)

    def __call__(self, warp: Warp) -> None:
        lower, diagonal = self._lower_triangle(warp)
        x, scales = warp.vector(1, self.size), list(diagonal)
        for k in range(self.size):
            own = k // WARP
            # A pivot lost to rounding is replaced by the size of that rounding.
            floor = np.finfo(warp.dtype).eps * abs(diagonal[own])
            scale = lax.rsqrt(warp.dialect.substitutes.get("max", lax.max)(lower[k][own], floor))
            scales, x = warp.with_row(scales, k, scale), warp.with_row(x, k, x[own] * scale)
            scale, solved = warp.pick(scale, k), warp.pick(x[own], k)
            column = lower[k] = {p: warp.where(warp.rows[p] > k, a * scale) for p, a in lower[k].items()}
            x[own:] = [x[p] - a * solved for p, a in column.items()]
            for j in range(k + 1, self.size):
                factor = warp.pick(column[j // WARP], j)
                lower[j] = {p: a - column[p] * factor for p, a in lower[j].items()}
        for k in reversed(range(self.size)):
            rest = x[k // WARP] - _total([a * x[p] for p, a in lower[k].items()])
            x = warp.with_row(x, k, rest * scales[k // WARP])
        warp.write(x)

    def _lower_triangle(self, warp: Warp) -> tuple[list[dict[int, Array]], Column]:
        """Each column as the parts that reach the diagonal or lie below it, and the diagonal itself."""
        panel, n = np.int32(self.panel), self.size

        def start_of(rows: Array) -> Array:
            before = lax.div(rows, panel)
            return before * (before + 1) * (panel * panel // 2) + lax.rem(rows, panel)

        starts = list(map(start_of, warp.rows))

        def entry(j: int, part: int) -> Array:
            return warp.read(0, starts[part], j * self.panel, (warp.rows[part] >= j) & (warp.rows[part] < n))

        columns = [{part: entry(j, part) for part in range(j // WARP, len(starts))} for j in range(n)]
        return columns, [
            warp.read(0, start + rows * panel, 0, rows < n) for start, rows in zip(starts, warp.rows)
        ]


@dataclasses.dataclass(frozen=True)
class TreeSolve:
    """(D L, 1 / D, b) to the x of L^T D L x = b, for a matrix that couples only a node and its ancestors.

    Row i of D L holds its entry for each ancestor at that one's depth. Entries of b past the nodes are kept.
    """

    depths: tuple[int, ...]
    ends: tuple[int, ...]  # the descendants of node k are those from k + 1 up to this
    width: int  # of a row

    def applies(self, dtype: Any) -> bool:
        return _fits(len(self.depths), -(-len(self.depths) // WARP) * (self.width + 2), dtype)

    def __call__(self, warp: Warp) -> None:
        count = len(self.depths)
        inverse, x = warp.vector(1, count), warp.vector(2, warp.length)

        @functools.cache
        def entries(part: int, depth: int) -> Array:
            return warp.read(0, warp.rows[part] * np.int32(self.width), depth, warp.rows[part] < count)

        def below(k: int) -> list[tuple[int, Array, Array]]:
            """For each part with descendants of k: which lanes they are, and their entries for k."""
            end = self.ends[k]
            parts = range((k + 1) // WARP, (end - 1) // WARP + 1) if end > k + 1 else ()
            return [(p, (warp.rows[p] > k) & (warp.rows[p] < end), entries(p, self.depths[k])) for p in parts]

        for k in reversed(range(count)):
            terms = [warp.where(mask, a * x[p]) for p, mask, a in below(k)]
            rest = x[k // WARP] - _total(terms) if terms else x[k // WARP]
            x = warp.with_row(x, k, rest * inverse[k // WARP])
        for k in range(count):
            solved = warp.pick(x[k // WARP], k)
            for p, mask, a in below(k):
                x[p] -= warp.where(mask, a * inverse[p] * solved)
        warp.write(x)
