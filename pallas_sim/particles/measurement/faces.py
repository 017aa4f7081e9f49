"""The loads on each face of the meshes, and how far each has worn."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot, perpendicular, ratio, root, unit_or
from pallas_sim.geometry.walls.tables import Faces
from pallas_sim.particles.forces import loads
from pallas_sim.particles.integrate.consistency import check_one_world
from pallas_sim.particles.measurement.contact_sums import survey
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class FaceLoads(Struct):
    """A row for each face of each mesh, in the order of the walls. In 2D an area is a length.

    Attributes:
        wall: (faces,) the mesh's index in `system.walls`.
        area: (faces,) in m^2.
        force: (faces, dim) that the grains now put on the face, in N. None in a frame, as are the next two.
        pressure: (faces,) the size of its part along the face's normal, over the area, in Pa.
        shear: (faces,) the same for its part along the face.
        impulse: (faces, dim) the force summed over time, in N s. Its change over the time between two
            states is the mean force. None if no mesh wears, as are the next two.
        archard: (faces,) the depth that sliding has worn away, in m.
        finnie: (faces,) the depth that impacts have cut away, in m.
    """

    wall: Array
    area: Array
    force: Array | None = None
    pressure: Array | None = None
    shear: Array | None = None
    impulse: Array | None = None
    archard: Array | None = None
    finnie: Array | None = None


def _normal_and_area(faces: Faces, corners: Array) -> tuple[Array, Array]:
    edges = (faces.vertices[corners[1:]] - faces.vertices[corners[:1]]).high
    along, length = unit_or(edges[0], 0)
    if len(edges) == 1:
        return perpendicular(along), length
    normal, height = unit_or(cross(along, edges[1]), 0)
    return normal, length * height / 2


def _stresses(force: Array, normal: Array, area: Array) -> tuple[Array, Array]:
    along = force - dot(force, normal) * normal
    return ratio(jnp.abs(dot(force, normal)), area), ratio(root(dot(along, along)), area)


@jax.jit
def face_loads(state: State, system: System) -> FaceLoads:
    """The force on each face of the meshes, and its wear if a mesh has a coefficient for that.

    A contact on an edge or a vertex counts for one of the faces that meet there.

    Args:
        state: the grains. A frame of a rollout has no contacts, and so gives the wear alone.
        system: their `System`.

    Returns:
        A row for each face.
    """
    check_one_world("face_loads", state, system)
    found = state.neighbors and survey(state, system)
    walls = (found.now if found else prescribed_motion.instant_of(state, system)).walls
    if walls is None or (faces := walls.faces) is None:
        raise ValueError(
            "the system has no Mesh, so there are no faces; wall_loads has the load on each wall"
        )
    normal, area = jax.vmap(_normal_and_area, (None, 0))(faces, faces.corners)
    result = FaceLoads(wall=faces.wall, area=area)
    if found:
        known, rows = found.work.neighbors, loads.Rows(mass=None)
        force = loads.on_faces(known.order, found.work.grains, known.links, rows, found.now)[:, :-2]
        pressure, shear = jax.vmap(_stresses)(force, normal, area)
        result = result.replace(force=force, pressure=pressure, shear=shear)
    if (wear := state.clock.wear) is not None:
        archard, finnie = ratio(wear.total[:, -2:], area[:, None]).T
        result = result.replace(impulse=wear.total[:, :-2], archard=archard, finnie=finnie)
    return result
