"""What force the rows of one constraint exert at the residual r = J qacc - aref, and at what convex cost."""

import itertools

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY, dot, unit
from pallas_sim.pytree import Struct

Matrix = list[list[Array | None]]  # of scalars, with None for each zero


class Law(Struct):
    """Each row exerts -stiffness r, held within its bounds, whatever the other rows do."""

    stiffness: Array  # () or one for each row

    def limit(self, force: Array) -> tuple[Array, Array]:
        """The forces within their bounds, and which were within them already: only those have a slope."""
        raise NotImplementedError

    def force(self, residual: Array) -> Array:
        return self.limit(-self.stiffness * residual)[0]

    def cost(self, residual: Array) -> Array:
        force = self.force(residual)
        return -dot(force, residual + force / (2 * jnp.maximum(self.stiffness, TINY)))

    def weights(self, residual: Array) -> Array:
        """Numbers in which the cost's Hessian is linear."""
        return jnp.where(self.limit(-self.stiffness * residual)[1], self.stiffness, 0)

    @staticmethod
    def weight_count(rows: int) -> int:
        return rows

    def along(self, residual: Array, rate: Array, length: Array) -> tuple[Array, Array]:
        """The slope at 0 and the curvature of the parabola that fits the cost at residual + length rate."""
        force, active = self.limit(-self.stiffness * (residual + length * rate))
        slope = dot(jnp.where(active, self.stiffness * residual, -force), rate)
        if self.stiffness.ndim:
            return slope, dot(jnp.where(active, self.stiffness * rate, 0), rate)
        return slope, self.stiffness * dot(jnp.where(active, rate, 0), rate)


class Bounded(Law):
    bounds: Array  # (2,)

    def limit(self, force: Array) -> tuple[Array, Array]:
        low, high = self.bounds
        held = jnp.where(force >= high, high, jnp.where(force <= low, low, force))
        return held, (force > low) & (force < high)


class Pyramid(Law):
    """A contact whose rows are the edges of a friction pyramid: the normal, plus or minus each other axis.

    Without friction those axes are zero, and four equal edges share the stiffness of the single row.
    """

    def limit(self, force: Array) -> tuple[Array, Array]:
        return jnp.where(force <= 0, 0, force), force > 0

    @staticmethod
    def spread(vector: Array) -> Array:
        """From the contact's axes to its rows."""
        normal, *others = vector
        return jnp.stack([edge for other in others for edge in (normal + other, normal - other)])

    @staticmethod
    def collect(rows: Array) -> Array:
        """The transpose of `spread`."""
        first, *rest = edges = list(rows)
        return jnp.stack([sum(rest, first), *(a - b for a, b in zip(edges[::2], edges[1::2]))])

    @staticmethod
    def hessian(weights: Array) -> Matrix:
        """Along the contact's axes."""
        edges = list(weights)
        top: list[Array | None] = list(Pyramid.collect(weights))
        rows = [top, *([skew, *[None] * (len(top) - 1)] for skew in top[1:])]
        for k in range(1, len(top)):
            rows[k][k] = edges[2 * k - 2] + edges[2 * k - 1]
        return rows


class Cone(Law):
    """A contact with an elliptic cone. Its axes are scaled so that the cone is round and all are as stiff.

    The force is then the point nearest to -stiffness r in the cone |tangential| <= friction * normal.
    """

    friction: Array  # ()

    def _zones(self, residual: Array) -> tuple[Array, Array, Array, Array]:
        """Whether it sticks, whether it slides, the direction of the cone's side, and the slip's size."""
        way, slip = unit(residual[1:])
        apart = residual[0] >= self.friction * slip
        sticks = ~apart & (self.friction * residual[0] + slip <= 0)
        side = jnp.concatenate([jnp.ones(1, way.dtype), -self.friction * way])
        return sticks, ~apart & ~sticks, side, slip

    def force(self, residual: Array) -> Array:
        sticks, slides, side, _ = self._zones(residual)
        on_side = side * (dot(side, residual) / (1 + self.friction**2))
        return -self.stiffness * jnp.where(sticks, residual, jnp.where(slides, on_side, 0))

    def _parts(self, residual: Array) -> tuple[Array, ...]:
        """The Hessian is a I + b side side^T + c (the projection across the normal and the slip)."""
        sticks, slides, side, slip = self._zones(residual)
        b = jnp.where(slides, self.stiffness / (1 + self.friction**2), 0)
        c = -b * dot(side, residual) * self.friction / jnp.maximum(slip, TINY)
        return jnp.where(sticks, self.stiffness, 0), b, c, side, unit(residual[1:])[0]

    def weights(self, residual: Array) -> Array:
        a, b, c, side, way = self._parts(residual)
        sides, ways = list(side), list(way)

        def entry(i: int, j: int) -> Array:
            across = c * (int(i == j) - ways[i - 1] * ways[j - 1]) if i else 0
            return b * sides[i] * sides[j] + across + (a if i == j else 0)

        pairs = itertools.combinations_with_replacement(range(len(sides)), 2)
        return jnp.stack([entry(i, j) for i, j in pairs])

    @staticmethod
    def weight_count(rows: int) -> int:
        return rows * (rows + 1) // 2

    def along(self, residual: Array, rate: Array, length: Array) -> tuple[Array, Array]:
        there = residual + length * rate
        a, b, c, side, way = self._parts(there)
        across = rate[1:] - way * dot(way, rate[1:])
        curvature = a * dot(rate, rate) + b * dot(side, rate) ** 2 + c * dot(across, across)
        return -dot(self.force(there), rate) - length * curvature, curvature

    @staticmethod
    def spread(vector: Array) -> Array:
        return vector

    @staticmethod
    def collect(rows: Array) -> Array:
        return rows

    @staticmethod
    def hessian(weights: Array) -> Matrix:
        size = int((2 * len(weights)) ** 0.5)
        upper = dict(zip(itertools.combinations_with_replacement(range(size), 2), weights))
        return [[upper[min(i, j), max(i, j)] for j in range(size)] for i in range(size)]
