"""A mesh on a plane. A contact's candidate is its vertex."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import Shape, Touch, plane_ball
from pallas_sim.geometry.vectors import dot, vecmat
from pallas_sim.kernels import Index, choose, indexed, loop, when
from pallas_sim.rigid.collision.contact_buffer import ContactBuffer
from pallas_sim.rigid.collision.convex.solids import Solid, climb, make_solid
from pallas_sim.rigid.model.tables import MESH, Hulls


def mesh_solid(hulls: Hulls, geom: Index, shape: Shape) -> Solid:
    return make_solid(hulls, frozenset([MESH]), jnp.int32(MESH), geom, shape)


def plane_vertex(plane: Shape, mesh: Solid, vertex: Index) -> Touch:
    return plane_ball(plane, mesh.vertex(vertex), 0.0)._replace(tangent=jnp.zeros_like(plane.pos))


def plane_mesh(
    number: Index, plane: Shape, mesh: Solid, margin: Array, found: ContactBuffer
) -> ContactBuffer:
    """The lowest vertex, and up to three more of the flattest face there."""
    lowest = climb(mesh.hulls, mesh.geom, vecmat(-plane.axis, mesh.place.axes))[1]
    middle = dot(mesh.place.origin - plane.pos, plane.axis)

    def rest(found: ContactBuffer) -> ContactBuffer:
        vertices = indexed(jnp.append(lowest, _resting_with(plane, mesh, lowest)))

        def try_vertex(k: Index, found: ContactBuffer) -> ContactBuffer:
            vertex = vertices[k]
            touch = plane_vertex(plane, mesh, jnp.maximum(vertex, 0))
            counts = (k == 0) | ((vertex >= 0) & (touch.dist <= jnp.minimum(margin, middle)))
            return when(counts, lambda found: found.with_contact(number, vertex, touch), found)

        return loop(0, len(vertices), try_vertex, found)

    return when(plane_vertex(plane, mesh, lowest).dist <= margin, rest, found)


def _resting_with(plane: Shape, mesh: Solid, lowest: Index) -> Array:
    hulls = mesh.hulls

    def try_corner(k: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        tilt = dot(mesh.place.normal(hulls.face_normals[hulls.corners[k].face]), plane.axis)
        return choose(tilt < best[0], (tilt, k), best)

    start, stop = hulls.corner_spans[lowest]
    _, flattest = loop(start, stop, try_corner, (jnp.ones((), plane.pos.dtype), start))
    return hulls.corner_quads[flattest]
