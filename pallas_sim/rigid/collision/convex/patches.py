"""Turns the nearest points of two solids into several contacts, where a face meets a face or an edge.

As in MuJoCo, features within about five degrees of each other count as lying flat.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import cross, dot, matvec, unit, vecmat
from pallas_sim.kernels import Index, choose, get, loop, put
from pallas_sim.rigid.collision.convex.features import BOTH, NEITHER, A, B, Feature
from pallas_sim.rigid.collision.convex.polygons import Outline, Overlap, four_corners, overlap
from pallas_sim.rigid.collision.convex.solids import Nearest, Placement, Solid, across
from pallas_sim.rigid.model.tables import CAPSULE, CYLINDER, Hulls

_COSINE, _SINE = math.cos(0.0889), math.sin(0.0889)


class Flats(NamedTuple):
    """A face and an edge of a solid that may lie flat at a contact."""

    place: Placement
    face: Array  # () int32
    normal: Array  # (3,) the face's; zero if there is none
    ends: Array  # (2, 3) of the edge; for a cylinder, of its axis
    vertices: Array  # () int32, how many the nearest feature has
    is_cylinder: Array  # () bool


def _flats(solid: Solid, nearest: Nearest, side: int) -> list[Flats]:
    """If the nearest feature is an edge, that with each of its faces. Otherwise the flattest face, twice."""
    hulls, place, outward = solid.hulls, solid.place, (1 - 2 * side) * nearest.normal
    vertex, other, count = nearest.vertices(side)
    start = solid.vertex(vertex)

    def try_corner(k: Index, bests: list[Any]) -> list[Any]:
        face, *ends = get(hulls.corners, k)
        normal, end = place.normal(get(hulls.face_normals, face)), solid.vertex(ends[0])
        bonuses = [2 * ((count == 2) & (end == other)) for end in ends]
        options: list[Any] = [(dot(normal, outward) + bonus, face, normal) for bonus in bonuses]
        # At a vertex, the first edge that is level enough is taken.
        options.append((jnp.minimum(dot(unit(end - start)[0], outward), -_SINE) + bonuses[0], end))
        return [choose(option[0] > best[0], option, best) for option, best in zip(options, bests)]

    worst = jnp.asarray(-2, start.dtype)
    nothing = [*[(worst, jnp.int32(0), jnp.zeros_like(start))] * 2, (worst, start)]
    first, stop = get(hulls.corner_spans, vertex)
    *faces, (_, end) = loop(first, stop, try_corner, nothing)
    rest = jnp.stack([start, end]), count, solid.is_any(CYLINDER)
    return [
        Flats(
            place, face, jnp.where(solid.is_any(CAPSULE) | (dot(normal, outward) <= _SINE), 0, normal), *rest
        )
        for _, face, normal in faces
    ]


def _facing(options: list[Flats], direction: Array) -> Flats:
    first, second = options
    return choose(dot(second.normal, direction) > dot(first.normal, direction), second, first)


def _edge_lies_on(edge: Flats, face: Flats, outward: Array) -> Array:
    direction, length = unit(edge.ends[1] - edge.ends[0])
    is_level = (length > 0) & (jnp.abs(dot(direction, face.normal)) < _SINE)
    return (edge.vertices < 3) & is_level & (dot(face.normal, outward) > _COSINE)


class Meeting(NamedTuple):
    face: Array  # () int32: whose face the other solid lies on, BOTH, or NEITHER
    base: Flats  # with BOTH, A's
    upper: Flats


def meeting(a: Solid, b: Solid, nearest: Nearest) -> Meeting:
    normal, all_a, all_b = nearest.normal, _flats(a, nearest, 0), _flats(b, nearest, 1)
    of_a, of_b = _facing(all_a, normal), _facing(all_b, -normal)
    on_a, on_b = _edge_lies_on(of_b, of_a, normal), _edge_lies_on(of_a, of_b, -normal)
    on_a &= ~on_b | (of_b.vertices < of_a.vertices)
    by_edge = choose(
        on_a, Meeting(jnp.int32(A), of_a, of_b), Meeting(jnp.where(on_b, B, jnp.int32(NEITHER)), of_b, of_a)
    )
    by_faces = [Meeting(jnp.int32(BOTH), flats, _facing(all_b, -flats.normal)) for flats in all_a]
    first, second = (dot(meets.base.normal, meets.upper.normal) for meets in by_faces)
    return choose(jnp.minimum(first, second) < -_COSINE, choose(second < first, *by_faces[::-1]), by_edge)


class Patch(NamedTuple):
    """The contacts of a Meeting."""

    origin: Array  # (3,) on the base face
    basis: Array  # (3, 3) rows: x, y, and the base face's normal
    base: Outline
    upper: Outline
    found: Overlap
    corners: Array  # (4,) int32, of `found`, or -1


def _outline(
    hulls: Hulls, flats: Flats, origin: Array, basis: Array, count: Array, *, reverse: bool
) -> Outline:
    axes = jnp.stack([vecmat(row, flats.place.axes) for row in basis])
    offset, (start, stop) = matvec(basis, flats.place.origin - origin), get(hulls.face_spans, flats.face)

    def fill(k: Index, points: Array) -> Array:
        step = jnp.where(k < count, k, 0)
        point = get(hulls.outlines, stop - 1 - step if reverse else start + step)
        return put(points, offset + matvec(axes, point), k)

    return Outline(count, loop(0, count + 1, fill, lax.empty((hulls.widest_face + 1, 3), origin.dtype)))


def _edge_ends(flats: Flats, down: Array) -> Array:
    """(2, 3). A cylinder's edge is the line of its side that is lowest."""
    way = vecmat(down, flats.place.axes)
    sideways = matvec(flats.place.axes[:, :2], unit(way[:2])[0])
    return flats.ends + jnp.where(flats.is_cylinder, sideways, 0)[None]


def make_patch(hulls: Hulls, meets: Meeting, near: Array, reach: Array, slack: Array) -> Patch:
    """`near` is a point close to the contacts, and `reach` the largest gap between the cores that counts."""
    base, upper, up, is_edge = meets.base, meets.upper, meets.base.normal, meets.face != BOTH
    (start, stop), (first, last) = get(hulls.face_spans, base.face), get(hulls.face_spans, upper.face)
    origin = near + up * dot(base.place.at(get(hulls.outlines, stop - 1)) - near, up)
    basis = jnp.stack([across(up), cross(up, across(up)), up])

    below = _outline(hulls, base, origin, basis, stop - start, reverse=False)
    count, points = _outline(hulls, upper, origin, basis, jnp.where(is_edge, 2, last - first), reverse=True)
    for k, end in enumerate(_edge_ends(upper, -up)):
        points = put(points, jnp.where(is_edge, matvec(basis, end - origin), get(points, k)), k)
    tilt = matvec(basis, upper.normal)
    above, slope = Outline(count, points), -tilt[:2] / jnp.where(is_edge, 1, tilt[2])
    found = overlap(below, above, slope, reach, slack)
    return Patch(origin, basis, below, above, found, four_corners(found))


def patch_feature(meets: Meeting, patch: Patch, corner: Index) -> Feature:
    point, (of_base, of_upper) = get(patch.found.points, corner), get(patch.found.edges, corner)
    flipped, up = meets.face == B, patch.basis[2]
    on_base = patch.origin + vecmat(point[:2], patch.basis[:2])
    toward = jnp.where(flipped, -up, up)
    normal = jnp.where(meets.face == BOTH, -meets.upper.normal, toward)

    def along(outline: Outline, k: Index) -> Array:
        start, end = outline.edge(jnp.maximum(k, 0))
        return unit(vecmat(end - start, patch.basis))[0]

    # A corner of one outline slides over the other's face, and a crossing slides along both edges.
    in_base, in_upper = along(patch.base, of_base), along(patch.upper, of_upper)
    first = jnp.where(of_upper < 0, cross(in_upper, meets.upper.normal), in_base)
    second = jnp.where(of_base < 0, cross(in_base, up), in_upper)
    is_upper = jnp.stack([of_upper < 0, of_base >= 0])
    owners = jnp.where(is_upper != flipped, B, jnp.int32(A))
    on_a = on_base + jnp.where(flipped, point[2] * up, 0)
    return Feature(on_a, toward, point[2], normal, jnp.stack([first, second]), owners, meets.face)
