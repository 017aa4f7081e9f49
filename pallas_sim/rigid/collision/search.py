"""Finds the contacts of one environment, and lists them without gaps.

A pair that survives the broad phase gets a bounding-sphere test of a few instructions. With a closed-form
collider it goes straight on, if it passes in some environment of the block. The pairs of the general
collider, and those of a crowd that is swept, are put in a bitset first and collided after.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import sweep
from pallas_sim.geometry.colliders.shapes import Shape, Touch
from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, Records, Table, choose, indexed, loop, over, plain, row, when, with_row
from pallas_sim.rigid.collision import as_mjx, bitset, broad_phase
from pallas_sim.rigid.collision.broad_phase import Bounds, Plan
from pallas_sim.rigid.collision.contact_buffer import ContactBuffer, empty_buffer
from pallas_sim.rigid.collision.convex import planes
from pallas_sim.rigid.collision.convex.collider import GeneralCollider
from pallas_sim.rigid.collision.convex.solids import in_precision
from pallas_sim.rigid.collision.pairs import COLLIDERS, is_general, pair_gap, pair_margin
from pallas_sim.rigid.model.records import GeomPair
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HFIELD, MESH, PLANE, Hulls, geoms_of, table
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.model.variants import if_paired, is_always_paired, shape_number
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame, geom_frames

Kind = tuple[int, int] | None  # the shapes, or None for all pairs of the general collider
_SWEEP_COST = 20  # for each geom, in tests of a pair


class _Group(NamedTuple):
    """The pairs that share a collider, in the order of their plan."""

    kind: Kind
    pairs: Records[GeomPair]
    numbers: Table  # of those in `Topology.all_pairs`
    plan: Plan

    @property
    def on_plane(self) -> bool:
        return self.kind is not None and self.kind[0] == PLANE


def _kinds(tree: Topology) -> tuple[list[Kind], Table]:
    """The colliders in use, and which of them each pair has."""
    each = [None if is_general(pairs) else pairs.shapes for pairs in tree.pairs]
    kinds = list(dict.fromkeys(each))
    counts = [len(pairs.table) for pairs in tree.pairs]
    return kinds, table(np.repeat([kinds.index(kind) for kind in each], counts))


def _groups(tree: Topology) -> list[_Group]:
    kinds, of_pair = _kinds(tree)
    groups = []
    for k, kind in enumerate(kinds):
        numbers = table(np.flatnonzero(of_pair == k))
        plan = broad_phase.make_plan(tree, tree.all_pairs.select(numbers))
        numbers = numbers[plan.order]
        groups.append(_Group(kind=kind, pairs=tree.all_pairs.select(numbers), numbers=numbers, plan=plan))
    return groups


def is_swept(tree: Topology) -> bool:
    """Whether sweep and prune is cheaper than the tests that the plans would make."""
    loose = [group for group in _groups(tree) if not group.on_plane]
    if not loose:
        return False
    geoms = np.unique(np.concatenate([geoms_of(group.pairs) for group in loose]))
    return sum(group.plan.tests for group in loose) > _SWEEP_COST * len(geoms)


class _Scene(NamedTuple):
    system: System
    hulls: Hulls | None
    xpos: Array  # of the geoms
    xmat: Array
    radii: Array

    def shape(self, geom: Index) -> Shape:
        return Shape(pos=self.xpos[geom], mat=self.xmat[geom], size=self.system.geom_size[geom])

    def reach(self, pair: GeomPair) -> Array:
        """The distance up to which a contact is listed."""
        return pair_margin(self.system, pair) + pair_gap(self.system, pair)

    def is_near(self, group: _Group, k: Index) -> Array:
        pair = group.pairs[k]
        reach = self.radii[pair.geom1] + self.radii[pair.geom2] + self.reach(pair)
        offset = self.xpos[pair.geom2] - self.xpos[pair.geom1]
        if group.on_plane:
            is_near = dot(offset, self.shape(pair.geom1).axis) <= reach
        else:
            is_near = dot(offset, offset) <= reach**2
        return if_paired(self.system, group.numbers[k], is_near)

    def narrow_phase(self, kind: Kind, number: Index, pair: GeomPair, found: ContactBuffer) -> ContactBuffer:
        reach = self.reach(pair)
        first, second = self.shape(pair.geom1), self.shape(pair.geom2)
        if kind in COLLIDERS:
            for k, touch in enumerate(_candidates(self.system, kind, first, second)):
                add = functools.partial(ContactBuffer.with_contact, pair=number, candidate=k, touch=touch)
                found = when(touch.dist <= reach, add, found)
            return found
        assert self.hulls is not None
        if kind is None:
            collider = GeneralCollider(system=self.system, hulls=self.hulls)
            return collider.collide(number, (pair.geom1, pair.geom2), (first, second), reach, found)
        mesh = planes.mesh_solid(self.hulls, shape_number(self.system, pair.geom2), second)
        return planes.plane_mesh(number, first, mesh, reach, found)

    def collide_directly(self, group: _Group, bounds: Bounds, found: ContactBuffer) -> ContactBuffer:
        def test(k: Index, found: ContactBuffer) -> ContactBuffer:
            pair = group.pairs[k]
            collide = functools.partial(self.narrow_phase, group.kind, group.numbers[k], pair)
            return when(self.is_near(group, k), collide, found)

        return broad_phase.over_candidates(group.plan, bounds, test, found)

    def set_if_near(self, group: _Group, first_word: int, k: Index, bits: Array) -> Array:
        pair = group.pairs[k]

        def try_boxes(bits: Array) -> Array:
            halves = indexed(broad_phase.bounding_boxes(self.system))
            a, b = (self.shape(geom)._replace(size=halves[geom]) for geom in (pair.geom1, pair.geom2))
            return bitset.set_if(
                bits, 32 * first_word + k, broad_phase.box_clearance(a, b) <= self.reach(pair)
            )

        return when(self.is_near(group, k), try_boxes, bits)

    def collide_set(self, group: _Group, bits: Array, words: range, found: ContactBuffer) -> ContactBuffer:
        def collide(k: Index, found: ContactBuffer) -> ContactBuffer:
            return self.narrow_phase(group.kind, group.numbers[k], group.pairs[k], found)

        return bitset.over_set_bits(bits, words, collide, found)


def _room(tree: Topology, capacity: int, dtype: np.dtype) -> ContactBuffer:
    return empty_buffer(capacity, dtype, with_features=any(map(is_general, tree.pairs)))


def _scene(system: System, poses: Poses) -> _Scene:
    tree, dtype = system.topology, poses.xpos.dtype
    xpos, xmat = geom_frames(system, poses, np.unique(geoms_of(tree.all_pairs)))
    xpos = _planes_brought_near(tree, xpos, xmat)
    radii = indexed(broad_phase.bounding_radii(system))
    return _Scene(system=system, hulls=in_precision(tree.hulls, dtype), xpos=xpos, xmat=xmat, radii=radii)


def collide(system: System, poses: Poses, capacity: int) -> ContactBuffer:
    tree = system.topology
    found = _room(tree, capacity, poses.xpos.dtype)
    if not tree.pairs:
        return found
    scene = _scene(system, poses)
    groups = _groups(tree)
    swept = is_swept(tree)
    plans = [group.plan for group in groups if group.on_plane or not swept]
    bounds = broad_phase.make_bounds(system, scene.xpos, scene.xmat, plans)

    later = []
    for group in groups:
        if group.kind is None or (swept and not group.on_plane):
            later.append(group)
        else:
            found = scene.collide_directly(group, bounds, found)
    if later:
        starts = np.cumsum([0, *(bitset.words_for(len(group.pairs)) for group in later)]).tolist()
        bits = (_near_by_sweep if swept else _near_by_plans)(scene, bounds, later, starts)
        for group, start, stop in zip(later, starts, starts[1:]):
            found = scene.collide_set(group, bits, range(start, stop), found)
    return found


def nearest_of_each(system: System, poses: Poses, reaches: Array) -> ContactBuffer:
    """In slot k, the nearest pair whose `explicit` is k, or the pair -1 if none is within reaches[k]."""
    tree, dtype = dataclasses.replace(system.topology, override=False), poses.xpos.dtype
    best = _room(tree, len(reaches), dtype)
    best = best._replace(
        pair=indexed(jnp.full(len(reaches), -1, jnp.int32)), touch=best.touch._replace(dist=reaches)
    )
    if not tree.pairs:
        return best
    unused = jnp.zeros(tree.ngeom, dtype)
    margins = {
        "pair_margin": reaches,
        "pair_gap": jnp.zeros_like(reaches),
        "geom_margin": unused,
        "geom_gap": unused,
    }
    scene = _scene(system.replace(topology=tree, **indexed(margins)), poses)

    def try_pair(group: _Group, k: Index, best: ContactBuffer) -> ContactBuffer:
        pair = group.pairs[k]

        def collide(best: ContactBuffer) -> ContactBuffer:
            one = scene.narrow_phase(group.kind, group.numbers[k], pair, _room(tree, 1, dtype))

            def keep(best: ContactBuffer) -> ContactBuffer:
                return ContactBuffer(best.total, *with_row(best[1:], pair.explicit, row(one[1:], 0)))

            return when((one.total > 0) & (one.touch.dist[0] < best.touch.dist[pair.explicit]), keep, best)

        return when(scene.is_near(group, k), collide, best)

    for group in _groups(tree):
        best = loop(0, len(group.pairs), functools.partial(try_pair, group), best)
    return best


def _planes_brought_near(tree: Topology, xpos: Array, xmat: Array) -> Array:
    """Slides each plane's centre to the anchor, so that a depth is no difference of large numbers."""

    def slide(geom: Index, xpos: Array) -> Array:
        normal = xmat[geom][:, 2]
        return xpos.at[geom].set(normal * dot(normal, xpos[geom]))

    geoms = np.unique(geoms_of(tree.all_pairs))
    return over(geoms[tree.geom_type[geoms] == PLANE], slide, xpos)


def _near_by_plans(scene: _Scene, bounds: Bounds, groups: list[_Group], starts: list[int]) -> Array:
    """The bitset of the pairs that may touch. Each group's bits begin at its word in `starts`."""
    bits = bitset.cleared(starts[-1])
    for group, start in zip(groups, starts):
        test = functools.partial(scene.set_if_near, group, start)
        bits = broad_phase.over_candidates(group.plan, bounds, test, bits)
    return bits


def _near_by_sweep(scene: _Scene, bounds: Bounds, groups: list[_Group], starts: list[int]) -> Array:
    """As `_near_by_plans`."""
    bits = bitset.cleared(starts[-1])
    swept_geoms, swept_bits = [], []
    for group, start in zip(groups, starts):
        pairs = group.pairs.columns
        # An explicit pair has a margin of its own, and a height field spans the whole sweep.
        apart = (pairs.explicit >= 0) | (scene.system.topology.geom_type[pairs.geom1] == HFIELD)
        apart |= ~is_always_paired(scene.system)[group.numbers]  # and two geoms have only one bit here
        bits = over(table(np.flatnonzero(apart)), functools.partial(scene.set_if_near, group, start), bits)
        swept_geoms.append(geoms_of(group.pairs)[~apart])
        swept_bits.append(32 * start + np.flatnonzero(~apart))
    geoms, places = np.unique(np.concatenate(swept_geoms), return_inverse=True)
    if not len(geoms):
        return bits
    a, b = places.reshape(-1, 2).T
    bit_of = table(np.full((len(geoms), len(geoms)), -1))
    bit_of[a, b] = bit_of[b, a] = np.concatenate(swept_bits)

    def meet(i: Index, j: Index, bits: Array) -> Array:
        bit = bit_of[i, j]
        return bitset.set_if(bits, jnp.maximum(bit, 0), bit >= 0)

    return sweep.over_overlaps(bounds.centers[geoms], bounds.radii[geoms], meet, bits)


def _candidates(system: System, kind: tuple[int, int], a: Shape, b: Shape) -> list[Touch]:
    colliders = COLLIDERS | as_mjx.COLLIDERS if system.opt._as_mjx else COLLIDERS
    touches = colliders[kind](a, b)
    return [t._replace(tangent=jnp.zeros_like(t.normal)) if t.tangent is None else t for t in touches]


def touch_again(system: System, poses: Poses, found: ContactBuffer, slot: Index) -> Touch:
    """One contact, computed anew without the search, for its derivative."""
    tree = system.topology
    hulls = in_precision(tree.hulls, poses.xpos.dtype)
    number = found.pair[slot]
    pair = tree.all_pairs[number]
    geoms = pair.geom1, pair.geom2

    def pick(kind: Kind, candidate: Index, a: Shape, b: Shape) -> Touch:
        if kind in COLLIDERS:
            chosen, *others = _candidates(system, kind, a, b)
            for k, touch in enumerate(others, 1):
                chosen = choose(candidate == k, touch, chosen)
            return plain(chosen)
        assert hulls is not None
        if kind == (PLANE, MESH):
            return planes.plane_vertex(
                a, planes.mesh_solid(hulls, shape_number(system, pair.geom2), b), candidate
            )
        collider = GeneralCollider(system=system, hulls=hulls)
        return plain(collider.touch_again(geoms, (a, b), candidate, row(found.feature, slot)))

    def shape(geom: Index) -> Shape:
        pos, mat = geom_frame(system, poses, geom)
        return Shape(pos=pos, mat=mat, size=system.geom_size[geom])

    kinds, of_pair = _kinds(tree)
    picks = [functools.partial(pick, kind) for kind in kinds]
    return lax.switch(of_pair[number], picks, found.candidate[slot], *map(shape, geoms))
