"""What a contact of two convex solids is made of, and how it moves with them.

The search that finds a contact has no useful derivative. It leaves a Feature, from which `moved` gives the
contact again with the slopes of the implicit function theorem.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.geometry.vectors import cross, dot, matvec, unit, vecmat
from pallas_sim.kernels import choose
from pallas_sim.rigid.collision.convex.solids import Nearest, Solid, across, curved_part
from pallas_sim.rigid.model.tables import CAPSULE, CYLINDER, ELLIPSOID

# Whose a slide is, or whose face sets the normal. With BOTH the normal is B's, and `toward` is A's.
NEITHER, A, B, BOTH = range(4)
_SLANT = 1e-3  # directions closer than this count as one


class Feature(NamedTuple):
    on_a: Array  # (3,) on A's core
    toward: Array  # (3,) the unit vector along which B's core is `gap` further
    gap: Array  # ()
    normal: Array  # (3,)
    slides: Array  # (2, 3) unit vectors along the edges or faces over which the contact can move
    owners: Array  # (2,) int32, of the slides
    face: Array  # () int32

    def touch(self, a: Solid, b: Solid) -> Touch:
        return _touch(a, b, self.on_a, self.gap * dot(self.toward, self.normal), self.normal)


def _touch(a: Solid, b: Solid, on_a: Array, gap: Array, normal: Array) -> Touch:
    dist = gap - a.radius - b.radius
    return Touch(
        dist=dist, pos=on_a + normal * (a.radius + dist / 2), normal=normal, tangent=jnp.zeros_like(normal)
    )


def _on_cap(solid: Solid, normal: Array) -> Array:
    sideways = cross(normal, unit(solid.place.axes[:, 2])[0])
    return solid.is_any(CYLINDER) & (dot(sideways, sideways) < _SLANT**2)


def _flat_directions(solid: Solid, nearest: Nearest, side: int) -> list[Array]:
    """Two vectors that span the edge or face on which the contact is, or are zero."""
    first, *others = (corner.on_a - side * corner.point for corner in nearest.corners)
    vertex, *vertices = (corner.vertices[side] for corner in nearest.corners)
    is_tube = solid.is_any(CAPSULE, CYLINDER)
    on_cap = _on_cap(solid, nearest.normal)
    *in_cap, axis = solid.place.axes.T
    chords = [jnp.where(is_tube, axis, other - first) for other in others]
    return [jnp.where(on_cap, x, jnp.where(k != vertex, y, 0)) for x, y, k in zip(in_cap, chords, vertices)]


def lone_feature(a: Solid, b: Solid, nearest: Nearest) -> Feature:
    """The one contact at the nearest points."""
    normal = nearest.normal
    flats = [*_flat_directions(a, nearest, 0), *_flat_directions(b, nearest, 1)]
    options = [(*unit(flat), jnp.int32(owner)) for flat, owner in zip(flats, (A, A, B, B))]
    first = across(normal), jnp.int32(NEITHER)
    for direction, length, owner in options:
        first = choose((first[1] == NEITHER) & (length > 0), (direction, owner), first)
    square = cross(normal, first[0])
    second = (square, jnp.int32(NEITHER))
    widest = jnp.asarray(_SLANT, normal.dtype)
    for direction, length, owner in options:
        sine = jnp.where(length > 0, jnp.abs(dot(direction, square)), 0)
        second, widest = choose(sine > widest, ((direction, owner), sine), (second, widest))
    slides, owners = (jnp.stack(both) for both in zip(first, second))
    return Feature(
        on_a=nearest.on_a,
        toward=normal,
        gap=nearest.gap,
        normal=normal,
        slides=slides,
        owners=owners,
        face=jnp.int32(NEITHER),
    )


def _change(x: Array) -> Array:
    """Zero, with the slope of x."""
    return x - lax.stop_gradient(x)


def _over(x: Array, divisor: Array, least: Array | float) -> Array:
    is_safe = jnp.abs(divisor) > least
    return jnp.where(is_safe, x / jnp.where(is_safe, divisor, 1), 0)


class _Side(NamedTuple):
    """One solid's part in a contact."""

    solid: Solid
    point: Array  # (3,) in the unit form, held fixed
    rolls: Array  # () bool: whether that is on a curved surface, and so follows the normal

    def at(self, outward: Array) -> Array:
        way = jnp.where(self.rolls, vecmat(outward, self.solid.place.axes), 1)
        return self.solid.place.at(
            self.point + jnp.where(self.rolls, _change(curved_part(self.solid, way)[0]), 0)
        )

    def carried(self, vector: Array) -> Array:
        place = self.solid.place
        return matvec(place.axes, vecmat(vector, lax.stop_gradient(place.duals)))

    def carried_normal(self, normal: Array) -> Array:
        return self.solid.place.normal(vecmat(normal, lax.stop_gradient(self.solid.place.axes)))

    def curvature_radii(self, outward: Array, basis: Array) -> Array:
        """(2, 2): how far the point rolls as the normal turns."""
        axes = lax.stop_gradient(self.solid.place.axes)
        middle, length = curved_part(self.solid, vecmat(outward, axes))
        turns = [jnp.multiply(*curved_part(self.solid, vecmat(tangent, axes))) for tangent in basis]
        turns = [turn - middle * dot(middle, turn) for turn in turns]
        radii = jnp.stack([jnp.stack([dot(x, y) for y in turns]) for x in turns])
        return jnp.where(self.rolls, _over(radii, length, 0.0), 0)


def _side(solid: Solid, point: Array, feature: Feature, who: int) -> _Side:
    is_curved = (
        solid.is_any(ELLIPSOID, CYLINDER) & ~_on_cap(solid, feature.normal) & (feature.face & who == 0)
    )
    return _Side(solid=solid, point=lax.stop_gradient(solid.place.coordinates(point)), rolls=is_curved)


def _free_turn(sides: list[_Side], feature: Feature, slides: Array, basis: Array) -> Array:
    """(2,): how a normal that no face sets turns. It stays square to the slides, and joins the points."""
    a, b = sides
    normal = feature.normal
    has_first, has_second = feature.owners != NEITHER
    miss = _change(matvec(basis, b.at(-normal) - a.at(normal)))
    tilts = _change(matvec(slides, normal))
    radii = a.curvature_radii(normal, basis) + b.curvature_radii(-normal, basis)
    (xx, xy), (_, yy) = radii + feature.gap * jnp.eye(2, dtype=normal.dtype)
    least = 1e-6 * lax.stop_gradient(a.solid.extent + b.solid.extent)
    x = jnp.where(has_first, -tilts[0], _over(yy * miss[0] - xy * miss[1], xx * yy - xy**2, least**2))
    along, square = matvec(basis, feature.slides[1])
    y = jnp.where(
        has_second, _over(-tilts[1] - along * x, square, _SLANT), _over(miss[1] - xy * x, yy, least)
    )
    return jnp.stack([x, y])


def moved(a: Solid, b: Solid, feature: Feature) -> Touch:
    """The feature's contact, with its slopes by both solids. The feature itself is held fixed."""
    on_b = feature.on_a + feature.gap * feature.toward
    first, second = sides = [_side(a, feature.on_a, feature, A), _side(b, on_b, feature, B)]
    pairs = zip(feature.owners, feature.slides)
    slides = jnp.stack([jnp.where(who == A, first.carried(x), second.carried(x)) for who, x in pairs])
    square = unit(cross(feature.toward, feature.slides[0]))[0]
    basis = jnp.stack([cross(square, feature.toward), square])

    free = feature.normal + vecmat(_free_turn(sides, feature, slides, basis), basis)
    of_a, of_b = first.carried_normal(feature.toward), second.carried_normal(feature.normal)
    normal = jnp.where(feature.face == NEITHER, free, jnp.where(feature.face == A, of_a, of_b))
    toward = jnp.where(feature.face == BOTH, of_a, normal)

    # The points slide until they face each other again.
    on_a = first.at(normal)
    on_b = second.at(-normal)
    miss = _change(matvec(basis, on_b - on_a - feature.gap * toward))
    (length, _), (along, across_first) = (matvec(basis, slide) for slide in feature.slides)
    t = _over(miss[1], across_first, _SLANT)
    for who, slide, amount in zip(
        feature.owners, feature.slides, (_over(miss[0] - along * t, length, _SLANT), t)
    ):
        on_a, on_b = (
            on_a + jnp.where(who == A, amount * slide, 0),
            on_b - jnp.where(who == B, amount * slide, 0),
        )
    return _touch(a, b, on_a, dot(on_b - on_a, normal), normal)
