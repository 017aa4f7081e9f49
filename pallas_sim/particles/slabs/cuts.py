"""Where to cut a box into slabs. All of this runs on the host."""

from typing import Any, NamedTuple

import numpy as np

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.particles.model.types import System

_SPARE = 1.01  # a default slab is so many reaches thick at least, so that rounding cannot squeeze it


def chosen_axis(axis: int | None, r: np.ndarray, system: System) -> int:
    dim = r.shape[1]
    if axis is None:
        first = int(system.shear_rate is not None)
        spread = np.ptp(r, axis=0) if len(r) else np.asarray(system.box_length)
        return first + int(spread[first:].argmax())
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not 0 <= axis < dim:
        raise ValueError(f"axis is {axis!r} but must be a whole number from 0 to {dim - 1}")
    return int(axis)


class Line(NamedTuple):
    """The box along the axis. Faces are in fractions of it, so that they follow a box that deforms."""

    anchor: float
    length: float
    periodic: bool
    reach: float  # the greatest distance between two neighbours

    def _fractions(self, x: np.ndarray) -> np.ndarray:
        fractions = (x - self.anchor) / self.length
        return fractions % 1 if self.periodic else fractions

    def faces(self, x: np.ndarray, edges: Any, count: int) -> np.ndarray:
        """Of `count` slabs. Along an open axis the first and the last only stand for infinity."""
        faces = np.array(
            [0, *(self._even(x, count) if edges is None else self._given(edges, count)), 1], float
        )
        widths = np.diff(faces) * self.length
        inner = widths if self.periodic else widths[1:-1]
        if count > 2 and inner.min() < self.reach:
            cure = "use fewer devices or another axis" if edges is None else "move the edges apart"
            raise ValueError(
                f"of {count} slabs one is {max(inner.min(), 0):g} thick, but each needs {self.reach:g}, the "
                f"largest diameter and the skin; {cure}"
            )
        if not self.periodic and count > 1:
            faces[[0, -1]] = faces[1] - 1, faces[-2] + 1
        return faces

    def _even(self, x: np.ndarray, count: int) -> np.ndarray:
        """Cuts for equal shares, pushed apart where the grains crowd."""
        shares, least = np.arange(1, count) / count, _SPARE * self.reach / self.length
        cuts, steps = (
            np.quantile(self._fractions(x), shares) if len(x) else shares,
            least * np.arange(1, count),
        )
        if not self.periodic:
            return np.maximum.accumulate(cuts - steps) + steps
        if count * least > 1:
            return shares
        return np.clip(np.maximum.accumulate(cuts - steps), 0, 1 - count * least) + steps

    def _given(self, edges: Any, count: int) -> np.ndarray:
        edges = in_two_parts("edges", edges).on_host()
        checks.require_shape("edges", edges, (count - 1,), f"so many cuts make slabs for {count} devices")
        checks.require("edges", edges, lambda x: np.diff(x, prepend=-np.inf) > 0, "above the one before it")
        cuts = (edges - self.anchor) / self.length
        if self.periodic:
            checks.require("edges", edges, lambda _: (cuts > 0) & (cuts < 1), "inside the periodic box")
        return cuts

    def owners(self, x: np.ndarray, faces: np.ndarray) -> np.ndarray:
        return np.searchsorted(faces[1:-1], self._fractions(x), side="right")

    def ghosts(self, x: np.ndarray, faces: np.ndarray) -> int:
        """The most grains within reach of one face, on one side."""
        fractions, reach, owner = self._fractions(x), self.reach / self.length, self.owners(x, faces)
        sides = fractions - faces[owner] < reach, faces[owner + 1] - fractions < reach
        return max(int(np.bincount(owner[near], minlength=1).max()) for near in sides)
