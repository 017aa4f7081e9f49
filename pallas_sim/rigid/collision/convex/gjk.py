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
    length2 = dot(edge, edge)
    along = -dot(new, edge)
    inside = (along > 0) & (along < length2)
    scale = 1 / jnp.where(inside, length2, 1)
    point = jnp.where(inside, cross(edge * scale, cross(new, edge)), new)
    weight = jnp.where(inside, along * scale, 0)
    return _Part(
        square=dot(point, point),
        point=point,
        weights=jnp.stack([weight, jnp.zeros_like(weight)]),
        turn=jnp.int32(turn),
    )


def _on_triangle(new: Array, first: Array, second: Array, turn: int) -> tuple[_Part, Array]:
    """The part, which is FAR unless the point is inside, and its signed volume with the origin."""
    u, v = first - new, second - new
    normal = cross(u, v)
    area2 = dot(normal, normal)
    is_proper = area2 > (16 * jnp.finfo(new.dtype).eps) ** 2 * dot(u, u) * dot(v, v)
    scaled = normal * (1 / jnp.where(is_proper, area2, 1))
    lever, volume = cross(scaled, new), dot(normal, new)
    s = -dot(lever, v)
    t = dot(lever, u)
    point = scaled * volume
    square = jnp.where(is_proper & (s > 0) & (t > 0) & (s + t < 1), dot(point, point), FAR)
    part = _Part(square=square, point=point, weights=jnp.stack([s, t]), turn=jnp.int32(turn))
    return part, jnp.where(is_proper, volume, 0)


def reduced(new: Corner, old: tuple[Corner, Corner, Corner]) -> tuple[Nearest, Array]:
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
    return Nearest(gap=gap, normal=normal, corners=(new, first, second), weights=weights), holds


class Outcome(NamedTuple):
    nearest: Nearest  # if they overlap, only its corners count: they are near the origin
    apart: Array  # () bool: by more than `reach`
    overlap: Array  # () bool


class _Search(NamedTuple):
    iterations: Array
    going: Array
    outcome: Outcome


def distance(a: Solid, b: Solid, guess: Array, reach: Array, tolerance: Array) -> Outcome:
    """`guess` is a unit vector from A to B. The search stops once the gap is known to exceed `reach`."""

    def step(search: _Search) -> _Search:
        nearest = search.outcome.nearest
        new = furthest(a, b, nearest.normal)
        at_least = -dot(new.point, nearest.normal)
        apart = at_least > reach

        def go_on(_: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
            found, holds = reduced(new, choose(search.iterations == 0, (new, new, new), nearest.corners))
            closer = ~(holds & (at_least < 0)) & (found.gap < nearest.gap)
            # If rounding stalls the search before it has shown a gap, the depth must decide.
            overlap = (found.gap <= tolerance) | (~closer & (at_least < 0))
            outcome = Outcome(nearest=choose(closer, found, nearest), apart=apart, overlap=overlap)
            return closer & ~overlap, outcome

        stopped = jnp.bool(False), Outcome(nearest=nearest, apart=apart, overlap=jnp.bool(False))
        going, outcome = when(~apart & (nearest.gap - at_least > tolerance), go_on, stopped)
        return _Search(iterations=search.iterations + 1, going=going, outcome=outcome)

    nowhere = Corner(point=guess, on_a=guess, vertices=jnp.zeros(2, jnp.int32))
    unknown = Nearest(
        gap=jnp.asarray(FAR, guess.dtype), normal=guess, corners=(nowhere,) * 3, weights=jnp.zeros_like(guess)
    )
    outcome = Outcome(nearest=unknown, apart=jnp.bool(False), overlap=jnp.bool(False))
    start = _Search(iterations=jnp.int32(0), going=jnp.bool(True), outcome=outcome)
    return loop_while(lambda search: search.going & (search.iterations < _ITERATIONS), step, start).outcome
