"""Contact geometry of two boxes: a separating axis test, then a clipped face or a pair of edges."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.boxes import largest, next_axis, to_world
from pallas_sim.geometry.colliders.shapes import Segments, Shape, Touch
from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, sign, unit, vecmat
from pallas_sim.kernels import choose


class _Edges(NamedTuple):
    """An edge direction of each box, in the first box's frame."""

    separation: Array
    normal: Array  # (3,) across both, towards the second box
    first: Array  # (3,) one-hot
    second: Array  # (3,) one-hot


def _seen_from(frame: Shape, box: Shape) -> Shape:
    mat = jnp.stack([vecmat(axis, box.mat) for axis in frame.mat.T])
    return Shape(pos=vecmat(box.pos - frame.pos, frame.mat), mat=mat, size=box.size)


def _face_separations(size: Array, other: Shape) -> Array:
    return jnp.abs(other.pos) - size - matvec(jnp.abs(other.mat), other.size)


def box_box(a: Shape, b: Shape) -> list[Touch]:
    """Twelve candidates, of which at most eight apply."""
    b_in_a, a_in_b = _seen_from(a, b), _seen_from(b, a)
    faces_a, faces_b = _face_separations(a.size, b_in_a), _face_separations(b.size, a_in_b)
    on_a = jnp.max(faces_a) >= jnp.max(faces_b)
    owner, other, faces = choose(on_a, (a, b_in_a, faces_a), (b, a_in_b, faces_b))
    face = largest(faces)
    separation = jnp.max(faces)
    touches = _face_contacts(owner, other, face)
    normal = jnp.where(on_a, touches[0].normal, -touches[0].normal)

    # An edge pair that is nearly the same axis as the face must be clearly better, or stacks would jitter.
    edges = _best_edges(a.size, b_in_a, separation)
    alike = jnp.abs(dot(matvec(a.mat, edges.normal), normal)) > 0.99
    by_edges = edges.separation > separation + jnp.where(alike, 0.05 * jnp.abs(separation) + TINY, 0)
    touches = [touch._replace(normal=normal).only_if(~by_edges) for touch in touches]
    return [choose(by_edges, to_world(a, _edge_contact(a.size, b_in_a, edges)), touches[0]), *touches[1:]]


def _best_edges(size: Array, other: Shape, to_beat: Array) -> _Edges:
    axes = list(jnp.eye(3, dtype=size.dtype))
    noise = jnp.finfo(size.dtype).eps ** 0.5  # below this sine, the cross product's direction means nothing
    best = _Edges(separation=to_beat, normal=axes[2], first=axes[0], second=axes[1])
    for i, j in itertools.product(range(3), repeat=2):
        normal, sine = unit(cross(axes[i], other.mat[:, j]))
        height = dot(normal, other.pos)
        reach = dot(size, jnp.abs(normal)) + dot(other.size, jnp.abs(vecmat(normal, other.mat)))
        found = _Edges(
            separation=jnp.abs(height) - reach, normal=sign(height) * normal, first=axes[i], second=axes[j]
        )
        better = found.separation - 1e-6 * jnp.abs(found.separation) > best.separation
        best = choose((sine > noise) & better, found, best)
    return best


def _edge_contact(size: Array, other: Shape, edges: _Edges) -> Touch:
    """Between the two edges that reach furthest towards each other, in the first box's frame."""
    middle_a = sign(edges.normal) * size * (1 - edges.first)
    corner_b = -sign(vecmat(edges.normal, other.mat)) * other.size
    middle_b = other.pos + matvec(other.mat, corner_b * (1 - edges.second))
    axis_b = matvec(other.mat, edges.second)
    segments = Segments(
        offset=middle_b - middle_a,
        axis_a=edges.first,
        axis_b=axis_b,
        half_a=dot(size, edges.first),
        half_b=dot(other.size, edges.second),
    )
    s, t = segments.settle(segments.crossing(TINY)[0])
    point_a = middle_a + s * edges.first
    point_b = middle_b + t * axis_b
    return Touch(dist=dot(point_b - point_a, edges.normal), pos=(point_a + point_b) / 2, normal=edges.normal)


def _face_contacts(owner: Shape, other: Shape, face: Array) -> list[Touch]:
    """The corners of the overlap of the owner's `face` with the face of `other` that is turned towards it."""
    # Coordinates in which the owner's face is a rectangle about the origin of the plane z = 0.
    basis = jnp.stack([next_axis(face), next_axis(next_axis(face)), face * sign(dot(face, other.pos))])
    extent = matvec(jnp.abs(basis), owner.size)
    up = jnp.array([0, 0, 1], extent.dtype)
    tilt = vecmat(basis[2], other.mat)
    facing = largest(jnp.abs(tilt))

    def arm(one_hot: Array) -> Array:
        return matvec(basis, matvec(other.mat, one_hot * other.size))

    center = matvec(basis, other.pos) - arm(facing * sign(tilt)) - extent * up
    # The slack keeps rounding from cutting the corners of equal boxes that are stacked squarely.
    rectangle = extent[:2] * (1 + 256 * jnp.finfo(extent.dtype).eps)
    corners = _overlap(center, arm(next_axis(facing)), arm(next_axis(next_axis(facing))), rectangle)

    def touch(point: Array, exists: Array) -> Touch:
        midway = point + up * (extent[2] - point[2] / 2)
        local = Touch(dist=point[2], pos=vecmat(midway, basis), normal=basis[2])
        return to_world(owner, local).only_if(exists)

    return [touch(*corner) for corner in corners]


def _overlap(center: Array, u: Array, v: Array, rectangle: Array) -> list[tuple[Array, Array]]:
    """The candidate corners of the part of the parallelogram center +- u +- v that is over a rectangle."""
    corners = []
    for start, side in ((u + v, -2 * u), (v - u, -2 * v), (-u - v, 2 * u), (u - v, 2 * v)):
        enter, leave = _clip(center[:2] + start[:2], side[:2], rectangle)
        corners.append((center + start + enter * side, enter < leave))
        corners.append((center + start + leave * side, (enter < leave) & (leave < 1)))
    scale = 1 / (u[0] * v[1] - u[1] * v[0])  # the faces are within 55 degrees of parallel, so this is finite
    for signs in itertools.product((-1, 1), repeat=2):
        x, y = rectangle * jnp.array(signs, center.dtype) - center[:2]
        s, t = (x * v[1] - y * v[0]) * scale, (y * u[0] - x * u[1]) * scale
        corners.append((center + s * u + t * v, (jnp.abs(s) < 1) & (jnp.abs(t) < 1)))
    return corners


def _clip(start: Array, side: Array, rectangle: Array) -> tuple[Array, Array]:
    """The range of t in [0, 1] for which start + t side is in the rectangle (Liang and Barsky)."""
    way = sign(side)
    pace = 1 / jnp.maximum(jnp.abs(side), TINY)  # whose square, in the slope, still fits float32
    enter = jnp.max((-rectangle - way * start) * pace)
    leave = jnp.min((rectangle - way * start) * pace)
    return jnp.clip(enter, 0, 1), jnp.clip(leave, 0, 1)
