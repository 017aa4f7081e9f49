"""The contacts of any two convex geoms, or of one with a height field.

Positions are taken from the second geom's centre, so float32 is as accurate wherever the pair is.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import FAR, Shape, Touch
from pallas_sim.geometry.vectors import dot, unit
from pallas_sim.kernels import Index, choose, empty, loop, row, when, with_row
from pallas_sim.rigid.collision.contact_buffer import ContactBuffer
from pallas_sim.rigid.collision.convex import epa, gjk, ground, patches
from pallas_sim.rigid.collision.convex.features import NEITHER, Feature, lone_feature, moved
from pallas_sim.rigid.collision.convex.solids import Nearest, Solid, make_solid
from pallas_sim.rigid.collision.pairs import is_general
from pallas_sim.rigid.collision.terrain import Terrain, terrain_of
from pallas_sim.rigid.model.capacity import MOST_ON_TERRAIN
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import ELLIPSOID, HFIELD, SPHERE, Hulls
from pallas_sim.rigid.model.variants import geom_type, shape_number

_ROUND = frozenset([SPHERE, ELLIPSOID])
_SAME_PLACE = 1e-3  # of a geom's size, between two of its contacts with a height field, as in MuJoCo
_Listed = tuple[Array, Feature]  # a count, and room for four


class _Pair(NamedTuple):
    a: Solid
    b: Solid
    center: Array  # (3,) in the world
    field: Shape  # the first geom
    terrain: Terrain | None  # None if the scene has none

    def on_prism(self, triangle: Array) -> "_Pair":
        assert self.terrain is not None
        place = choose(self.a.is_any(HFIELD), ground.prism(self.terrain, self.field, triangle), self.a.place)
        return self._replace(a=self.a._replace(place=place))

    @property
    def tolerance(self) -> Array:
        return max(8 * float(jnp.finfo(self.center.dtype).eps), 1e-11) * (self.a.extent + self.b.extent)

    def in_world(self, touch: Touch) -> Touch:
        return touch._replace(pos=touch.pos + self.center)


class GeneralCollider(NamedTuple):
    system: System
    hulls: Hulls

    def _pair(self, geoms: tuple[Index, Index], shapes: tuple[Shape, Shape]) -> _Pair:
        tree = self.system.topology
        center = lax.stop_gradient(shapes[1].pos)
        general = [pairs.shapes for pairs in tree.pairs if is_general(pairs)]
        kinds = [frozenset(of_side) for of_side in zip(*general)]
        near = [shape._replace(pos=shape.pos - center) for shape in shapes]
        a, b = (
            make_solid(
                self.hulls, possible, geom_type(self.system, geom), shape_number(self.system, geom), shape
            )
            for possible, geom, shape in zip(kinds, geoms, near)
        )
        return _Pair(
            a=a,
            b=b,
            center=center,
            field=near[0],
            terrain=terrain_of(self.system, geoms[0]) if HFIELD in a.kinds else None,
        )

    def collide(
        self,
        number: Index,
        geoms: tuple[Index, Index],
        shapes: tuple[Shape, Shape],
        margin: Array,
        found: ContactBuffer,
    ) -> ContactBuffer:
        pair = self._pair(geoms, shapes)
        whole = _Piece(pair=pair, number=number, part=jnp.int32(0), first=found.total, margin=margin)
        guess = unit(-pair.a.place.origin)[0]
        if (terrain := pair.terrain) is None:
            return self._piece(whole, guess, found)
        is_ground = pair.a.is_any(HFIELD)
        under = ground.footprint(terrain, pair.field, pair.b, margin)

        def try_part(k: Index, found: ContactBuffer) -> ContactBuffer:
            part = under.part(terrain, k)
            triangle = terrain.triangle(part)

            def test(found: ContactBuffer) -> ContactBuffer:
                piece = whole._replace(pair=pair.on_prism(triangle), part=part)
                up = ground.top_normal(piece.pair.a.place)
                return self._piece(piece, jnp.where(is_ground, up, guess), found)

            return when(~is_ground | (jnp.max(triangle[:, 2]) >= under.bottom), test, found)

        return loop(0, jnp.where(is_ground, 2 * under.cells[0] * under.cells[1], 1), try_part, found)

    def _piece(self, piece: "_Piece", guess: Array, found: ContactBuffer) -> ContactBuffer:
        a, b, tolerance = piece.pair.a, piece.pair.b, piece.pair.tolerance
        outcome = gjk.distance(a, b, guess, piece.reach, tolerance)

        def report(found: ContactBuffer) -> ContactBuffer:
            deep = outcome.overlap
            nearest = when(deep, lambda near: epa.penetration(a, b, near.corners, tolerance), outcome.nearest)
            return when(nearest.gap <= piece.reach, lambda found: self._report(piece, nearest, found), found)

        return when(~outcome.apart, report, found)

    def _report(self, piece: "_Piece", nearest: Nearest, found: ContactBuffer) -> ContactBuffer:
        pair = piece.pair
        seam = ground.no_seam(nearest)
        if (terrain := pair.terrain) is not None:
            look = functools.partial(
                ground.at_seam, terrain, pair.field, piece.part, pair.a, pair.b, piece.reach
            )
            seam = when(pair.a.is_any(HFIELD), lambda _: look(nearest), seam)
        lone = lone_feature(pair.a, pair.b, seam.lone)
        if not self.system.topology.enabled("multiccd") or any(x.kinds <= _ROUND for x in (pair.a, pair.b)):
            return piece.add(lone, seam.role, found)

        # Where no corner of a patch touches, the first entry stays as it is.
        room = Feature(*(empty((4, *x.shape), x.dtype) for x in lone))
        listed = jnp.int32(0), with_row(room, 0, lone)
        has_flats = ~pair.a.is_any(*_ROUND) & ~pair.b.is_any(*_ROUND) & (seam.role != ground.SPARE)
        count, features = when(has_flats, functools.partial(piece.spread, seam.flat), listed)
        role = jnp.where(count > 0, ground.AS_FOUND, seam.role)
        return loop(0, jnp.maximum(count, 1), lambda k, x: piece.add(row(features, k), role, x), found)

    def touch_again(
        self, geoms: tuple[Index, Index], shapes: tuple[Shape, Shape], candidate: Index, feature: Feature
    ) -> Touch:
        pair = self._pair(geoms, shapes)
        if pair.terrain is None:
            return pair.in_world(moved(pair.a, pair.b, feature))
        pair = pair.on_prism(pair.terrain.triangle(candidate >> 1))
        touch = moved(pair.a, pair.b, feature)
        return pair.in_world(choose(candidate & 1 == 1, ground.onto_top(pair.a.place, touch), touch))


class _Piece(NamedTuple):
    """A convex pair: two geoms, or one prism and a geom."""

    pair: _Pair
    number: Index  # in `Topology.all_pairs`
    part: Array
    first: Array  # the slot of the first contact of these geoms
    margin: Array

    @property
    def reach(self) -> Array:
        """The largest gap between the cores at which they touch."""
        return self.margin + self.pair.a.radius + self.pair.b.radius

    def spread(self, nearest: Nearest, listed: _Listed) -> _Listed:
        """Lists the contacts of the faces and edges that lie on each other, if any do."""
        meets = patches.meeting(self.pair.a, self.pair.b, nearest)

        def clip(listed: _Listed) -> _Listed:
            slack = 4 * self.pair.tolerance
            patch = patches.make_patch(self.pair.a.hulls, meets, nearest.on_a, self.reach, slack)

            def take(k: Index, listed: _Listed) -> _Listed:
                count, features = listed
                corner = patch.corners[k]
                feature = patches.patch_feature(meets, patch, jnp.maximum(corner, 0))
                return when(corner >= 0, lambda _: (count + 1, with_row(features, count, feature)), listed)

            return loop(0, jnp.minimum(patch.found.size, 4), take, listed)

        return when(meets.face != NEITHER, clip, listed)

    def add(self, feature: Feature, role: Array, found: ContactBuffer) -> ContactBuffer:
        pair = self.pair
        touch = feature.touch(self.pair.a, self.pair.b)
        if pair.terrain is None:
            return found.with_contact(self.number, 0, pair.in_world(touch), feature)
        is_moved = role == ground.ONTO_TOP
        touch = pair.in_world(choose(is_moved, ground.onto_top(pair.a.place, touch), touch))
        slot = when(pair.a.is_any(HFIELD), lambda _: self._slot_on_terrain(touch, found), found.total)
        candidate = 2 * self.part + is_moved
        counts = (role != ground.SPARE) & (slot >= 0) & (touch.dist <= self.margin)
        return when(
            counts, lambda found: found.with_contact(self.number, candidate, touch, feature, slot), found
        )

    def _slot_on_terrain(self, touch: Touch, found: ContactBuffer) -> Array:
        """Or -1. Of two contacts in one place the deeper stays, and past the limit the shallowest goes."""
        same = jnp.maximum(16 * self.pair.tolerance, _SAME_PLACE * self.pair.b.extent)
        same += 4 * jnp.finfo(same.dtype).eps * jnp.max(jnp.abs(touch.pos))
        Rival = tuple[Array, Array]  # a contact's distance and its slot

        def compare(slot: Index, rivals: tuple[Rival, Rival]) -> tuple[Rival, Rival]:
            twin, shallowest = rivals
            other = row(found.touch, slot)
            repeats = dot(other.pos - touch.pos, other.pos - touch.pos) <= same**2
            this = other.dist, slot
            return choose(repeats, this, twin), choose(other.dist > shallowest[0], this, shallowest)

        nobody = jnp.asarray(-FAR, same.dtype), jnp.int32(-1)
        twin, shallowest = loop(self.first, found.kept, compare, (nobody, nobody))
        dist, slot = choose(twin[1] >= 0, twin, shallowest)
        competes = (twin[1] >= 0) | (found.kept - self.first >= MOST_ON_TERRAIN)
        return jnp.where(competes, jnp.where(touch.dist < dist - self.pair.tolerance, slot, -1), found.total)
