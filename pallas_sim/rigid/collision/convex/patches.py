"""Turns the nearest points of two solids into several contacts, where a face meets a face or an edge.

As in MuJoCo, features within about five degrees of each other count as lying flat.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot, matvec, unit, vecmat
from pallas_sim.kernels import Index, choose, empty, loop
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


class _Face(NamedTuple):
    score: Array
    number: Array
    normal: Array


class _Edge(NamedTuple):
    score: Array
    end: Array


def _flats(solid: Solid, nearest: Nearest, side: int) -> list[Flats]:
    """If the nearest feature is an edge, that with each of its faces. Otherwise the flattest face, twice."""
    hulls = solid.hulls
    outward = (1 - 2 * side) * nearest.normal
    vertex, other, count = nearest.vertices(side)
    start = solid.vertex(vertex)

    def try_corner(k: Index, best: tuple[list[_Face], _Edge]) -> tuple[list[_Face], _Edge]:
        best_faces, best_edge = best
        corner = hulls.corners[k]
        normal = solid.place.normal(hulls.face_normals[corner.face])
        end = solid.vertex(corner.before)
        bonuses = [2 * ((count == 2) & (beside == other)) for beside in (corner.before, corner.after)]
        faces = [
            _Face(score=dot(normal, outward) + bonus, number=corner.face, normal=normal) for bonus in bonuses
        ]
        # At a vertex, the first edge that is level enough is taken.
        edge = _Edge(score=jnp.minimum(dot(unit(end - start)[0], outward), -_SINE) + bonuses[0], end=end)
        faces = [choose(face.score > so_far.score, face, so_far) for face, so_far in zip(faces, best_faces)]
        return faces, choose(edge.score > best_edge.score, edge, best_edge)

    worst = jnp.asarray(-2, start.dtype)
    no_face = _Face(score=worst, number=jnp.int32(0), normal=jnp.zeros_like(start))
    first, stop = hulls.corner_spans[vertex]
    faces, edge = loop(first, stop, try_corner, ([no_face, no_face], _Edge(score=worst, end=start)))

    def with_face(face: _Face) -> Flats:
        is_none = solid.is_any(CAPSULE) | (dot(face.normal, outward) <= _SINE)
        return Flats(
            place=solid.place,
            face=face.number,
            normal=jnp.where(is_none, 0, face.normal),
            ends=jnp.stack([start, edge.end]),
            vertices=count,
            is_cylinder=solid.is_any(CYLINDER),
        )

    return [with_face(face) for face in faces]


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
    normal = nearest.normal
    all_a = _flats(a, nearest, 0)
    all_b = _flats(b, nearest, 1)
    of_a = _facing(all_a, normal)
    of_b = _facing(all_b, -normal)
    on_a = _edge_lies_on(of_b, of_a, normal)
    on_b = _edge_lies_on(of_a, of_b, -normal)
    on_a &= ~on_b | (of_b.vertices < of_a.vertices)
    by_edge = choose(
        on_a,
        Meeting(face=jnp.int32(A), base=of_a, upper=of_b),
        Meeting(face=jnp.where(on_b, B, jnp.int32(NEITHER)), base=of_b, upper=of_a),
    )
    by_faces = [
        Meeting(face=jnp.int32(BOTH), base=flats, upper=_facing(all_b, -flats.normal)) for flats in all_a
    ]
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
    offset = matvec(basis, flats.place.origin - origin)
    start, stop = hulls.face_spans[flats.face]

    def fill(k: Index, points: Array) -> Array:
        step = jnp.where(k < count, k, 0)
        point = hulls.outlines[stop - 1 - step if reverse else start + step]
        return points.at[k].set(offset + matvec(axes, point))

    return Outline(
        size=count, points=loop(0, count + 1, fill, empty((hulls.widest_face + 1, 3), origin.dtype))
    )


def _edge_ends(flats: Flats, down: Array) -> Array:
    """(2, 3). A cylinder's edge is the line of its side that is lowest."""
    way = vecmat(down, flats.place.axes)
    sideways = matvec(flats.place.axes[:, :2], unit(way[:2])[0])
    return flats.ends + jnp.where(flats.is_cylinder, sideways, 0)[None]


def make_patch(hulls: Hulls, meets: Meeting, near: Array, reach: Array, slack: Array) -> Patch:
    """`near` is a point close to the contacts, and `reach` the largest gap between the cores that counts."""
    base = meets.base
    upper = meets.upper
    up = meets.base.normal
    is_edge = meets.face != BOTH
    start, stop = hulls.face_spans[base.face]
    first, last = hulls.face_spans[upper.face]
    origin = near + up * dot(base.place.at(hulls.outlines[stop - 1]) - near, up)
    basis = jnp.stack([across(up), cross(up, across(up)), up])

    below = _outline(hulls, base, origin, basis, stop - start, reverse=False)
    count, points = _outline(hulls, upper, origin, basis, jnp.where(is_edge, 2, last - first), reverse=True)
    for k, end in enumerate(_edge_ends(upper, -up)):
        points = points.at[k].set(jnp.where(is_edge, matvec(basis, end - origin), points[k]))
    tilt = matvec(basis, upper.normal)
    above = Outline(size=count, points=points)
    slope = -tilt[:2] / jnp.where(is_edge, 1, tilt[2])
    found = overlap(below, above, slope, reach, slack)
    return Patch(
        origin=origin, basis=basis, base=below, upper=above, found=found, corners=four_corners(found)
    )


def patch_feature(meets: Meeting, patch: Patch, corner: Index) -> Feature:
    point = patch.found.points[corner]
    of_base, of_upper = patch.found.edges[corner]
    flipped = meets.face == B
    up = patch.basis[2]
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
    return Feature(
        on_a=on_a,
        toward=toward,
        gap=point[2],
        normal=normal,
        slides=jnp.stack([first, second]),
        owners=owners,
        face=meets.face,
    )
