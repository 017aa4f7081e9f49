"""The distance between two convex cores, by the method of Gilbert, Johnson and Keerthi.

The simplex is always three corners, some of which may repeat, so every environment runs the same code.
Directions come from cross products, which stay accurate when the distance is tiny beside the simplex.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import choose, loop_while, when
from pallas_sim.rigid.collision.convex.solids import Corner, Nearest, Solid, furthest

_ITERATIONS = 64


class _Part(NamedTuple):
    """The point nearest to the origin of an edge or a triangle that has the newest corner."""

    square: Array  # of its distance
    point: Array  # (3,)
    weights: Array  # (2,) of the other two corners
    turn: Array  # () int32, which of the old corners comes first


def _on_edge(new: Array, old: Array, turn: int) -> _Part:
    edge = old - new
    length2, along = dot(edge, edge), -dot(new, edge)
    inside = (along > 0) & (along < length2)
    scale = 1 / jnp.where(inside, length2, 1)
    point = jnp.where(inside, cross(edge * scale, cross(new, edge)), new)
    weight = jnp.where(inside, along * scale, 0)
    return _Part(dot(point, point), point, jnp.stack([weight, jnp.zeros_like(weight)]), jnp.int32(turn))


def _on_triangle(new: Array, first: Array, second: Array, turn: int) -> tuple[_Part, Array]:
    """The part, which is FAR unless the point is inside, and its signed volume with the origin."""
    u, v = first - new, second - new
    normal = cross(u, v)
    area2 = dot(normal, normal)
    is_proper = area2 > (16 * jnp.finfo(new.dtype).eps) ** 2 * dot(u, u) * dot(v, v)
    scaled = normal * (1 / jnp.where(is_proper, area2, 1))
    lever, volume = cross(scaled, new), dot(normal, new)
    s, t = -dot(lever, v), dot(lever, u)
    point = scaled * volume
    square = jnp.where(is_proper & (s > 0) & (t > 0) & (s + t < 1), dot(point, point), FAR)
    return _Part(square, point, jnp.stack([s, t]), jnp.int32(turn)), jnp.where(is_proper, volume, 0)


def _reduced(new: Corner, old: tuple[Corner, Corner, Corner]) -> tuple[Nearest, Array]:
    """The nearest part of the tetrahedron, and whether the origin is in the cone at its new corner."""
    points = [corner.point for corner in old]
    triangles, volumes = zip(*(_on_triangle(new.point, points[k], points[(k + 1) % 3], k) for k in range(3)))
    best, *edges = (_on_edge(new.point, point, k) for k, point in enumerate(points))
    for part in edges:
        best = choose(part.square < best.square, part, best)
    for part in triangles:  # an inner point is nearer than the edges, even where rounding hides that
        best = choose(part.square <= best.square * (1 + 8 * jnp.finfo(new.point.dtype).eps), part, best)

    first, second = choose(best.turn == 0, old[:2], choose(best.turn == 1, old[1:], (old[2], old[0])))
    first = choose(best.weights[0] > 0, first, new)
    second = choose(best.weights[1] > 0, second, first)
    normal, gap = unit(-best.point)
    weights = jnp.append(1 - jnp.sum(best.weights), best.weights)
    holds = jnp.all(jnp.stack(volumes) > 0) | jnp.all(jnp.stack(volumes) < 0)
    return Nearest(gap, normal, (new, first, second), weights), holds


class Outcome(NamedTuple):
    nearest: Nearest  # if they overlap, only its corners count: they are near the origin
    apart: Array  # () bool: by more than `reach`
    overlap: Array  # () bool


def distance(a: Solid, b: Solid, guess: Array, reach: Array, tolerance: Array) -> Outcome:
    """`guess` is a unit vector from A to B. The search stops once the gap is known to exceed `reach`."""
    Carry = tuple[Array, Array, Outcome]

    def step(carry: Carry) -> Carry:
        count, _, (nearest, _, _) = carry
        new = furthest(a, b, nearest.normal)
        at_least = -dot(new.point, nearest.normal)
        apart = at_least > reach

        def go_on(_: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
            found, holds = _reduced(new, choose(count == 0, (new, new, new), nearest.corners))
            closer = ~(holds & (at_least < 0)) & (found.gap < nearest.gap)
            # If rounding stalls the search before it has shown a gap, the depth must decide.
            overlap = (found.gap <= tolerance) | (~closer & (at_least < 0))
            return closer & ~overlap, Outcome(choose(closer, found, nearest), apart, overlap)

        stopped = jnp.bool(False), Outcome(nearest, apart, jnp.bool(False))
        return count + 1, *when(~apart & (nearest.gap - at_least > tolerance), go_on, stopped)

    nowhere = Corner(guess, guess, jnp.zeros(2, jnp.int32))
    unknown = Nearest(jnp.asarray(FAR, guess.dtype), guess, (nowhere,) * 3, jnp.zeros_like(guess))
    start = jnp.int32(0), jnp.bool(True), Outcome(unknown, jnp.bool(False), jnp.bool(False))
    return loop_while(lambda carry: carry[1] & (carry[0] < _ITERATIONS), step, start)[2]
