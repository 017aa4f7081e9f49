"""Finds the contacts of one environment, and lists them without gaps.

A pair that survives the broad phase gets a bounding-sphere test of a few instructions. With a closed-form
collider it goes straight on, if it passes in some environment of the block. The pairs of the general
collider, and those of a crowd that is swept, are marked first and collided after.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import sweep
from pallas_sim.geometry.colliders.shapes import Shape, Touch
from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, choose, get, get_all, over, plain, when
from pallas_sim.rigid.collision import bitset, broad_phase
from pallas_sim.rigid.collision.broad_phase import Bounds, Plan
from pallas_sim.rigid.collision.contact_buffer import Found, nothing_found
from pallas_sim.rigid.collision.convex import planes
from pallas_sim.rigid.collision.convex.collider import GeneralCollider
from pallas_sim.rigid.collision.convex.solids import in_precision
from pallas_sim.rigid.collision.pairs import COLLIDERS, is_general, pair_margin
from pallas_sim.rigid.model.capacity import pair_table
from pallas_sim.rigid.model.system import System, Topology
from pallas_sim.rigid.model.tables import HFIELD, MESH, PLANE, Hulls, Table
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame, geom_frames

Kind = tuple[int, int] | None  # the shapes, or None for all pairs of the general collider
_SWEEP_COST = 20  # for each geom, in tests of a pair


class _Group(NamedTuple):
    """The pairs that share a collider."""

    kind: Kind
    rows: Table  # (n, 4): the pair's number and its row of `pair_table`, in the order of the plan
    plan: Plan

    @property
    def on_plane(self) -> bool:
        return self.kind is not None and self.kind[0] == PLANE


def _kinds(tree: Topology) -> tuple[list[Kind], Table]:
    """The colliders in use, and which of them each pair has."""
    each = [None if is_general(pairs.shapes) else pairs.shapes for pairs in tree.pairs]
    kinds = list(dict.fromkeys(each))
    return kinds, np.repeat([kinds.index(kind) for kind in each], [len(x.table) for x in tree.pairs]).astype(
        np.int32
    )


def _groups(tree: Topology) -> list[_Group]:
    (kinds, of_pair), table, groups = _kinds(tree), pair_table(tree), []
    for k, kind in enumerate(kinds):
        numbers = np.flatnonzero(of_pair == k).astype(np.int32)
        plan = broad_phase.make_plan(tree, table[numbers])
        groups.append(_Group(kind, np.column_stack([numbers, table[numbers]])[plan.rows], plan))
    return groups


def is_swept(tree: Topology) -> bool:
    """Whether sweep and prune is cheaper than the tests that the plans would make."""
    loose = [group for group in _groups(tree) if not group.on_plane]
    tests = sum(
        np.where(x.plan.runs[:, 3] < 0, x.plan.runs[:, 1] - x.plan.runs[:, 0], 1).sum() for x in loose
    )
    return bool(loose) and tests > _SWEEP_COST * len(
        np.unique(np.concatenate([x.rows[:, 1:3] for x in loose]))
    )


class _Scene(NamedTuple):
    system: System
    hulls: Hulls | None
    xpos: Array
    xmat: Array
    radii: Array

    def shape(self, geom: Index) -> Shape:
        return Shape(get(self.xpos, geom), get(self.xmat, geom), get(self.system.geom_size, geom))

    def margin(self, row: Array) -> Array:
        _, a, b, explicit = row
        margin, gap = (pair_margin(self.system, a, b, explicit, name) for name in ("margin", "gap"))
        return margin + gap

    def is_near(self, group: _Group, row: Array) -> Array:
        _, a, b, _ = row
        reach = get(self.radii, a) + get(self.radii, b) + self.margin(row)
        offset = get(self.xpos, b) - get(self.xpos, a)
        return dot(offset, self.shape(a).axis) <= reach if group.on_plane else dot(offset, offset) <= reach**2

    def narrow(self, kind: Kind, row: Array, found: Found) -> Found:
        (pair, a, b, _), margin = row, self.margin(row)
        first, second = self.shape(a), self.shape(b)
        if kind in COLLIDERS:
            for k, touch in enumerate(_candidates(kind, first, second)):
                add = functools.partial(Found.with_contact, pair=pair, candidate=k, touch=touch)
                found = when(touch.dist <= margin, add, found)
            return found
        assert self.hulls is not None
        if kind is None:
            return GeneralCollider(self.system, self.hulls).collide(
                pair, (a, b), (first, second), margin, found
            )
        return planes.plane_mesh(pair, first, planes.mesh_solid(self.hulls, b, second), margin, found)

    def collide_directly(self, group: _Group, bounds: Bounds, found: Found) -> Found:
        def test(k: Index, found: Found) -> Found:
            row = get(group.rows, k)
            return when(self.is_near(group, row), functools.partial(self.narrow, group.kind, row), found)

        return broad_phase.over_candidates(group.plan, bounds, test, found)

    def mark_if_near(self, group: _Group, first_word: int, k: Index, marked: Array) -> Array:
        row = get(group.rows, k)

        def try_boxes(marked: Array) -> Array:
            halves = broad_phase.bounding_boxes(self.system)
            a, b = (self.shape(geom)._replace(size=get(halves, geom)) for geom in row[1:3])
            return bitset.mark(
                marked, 32 * first_word + k, broad_phase.box_clearance(a, b) <= self.margin(row)
            )

        return when(self.is_near(group, row), try_boxes, marked)

    def collide_marked(self, group: _Group, marked: Array, words: range, found: Found) -> Found:
        return bitset.over_marked(
            marked, words, lambda k, x: self.narrow(group.kind, get(group.rows, k), x), found
        )


def collide(system: System, poses: Poses, capacity: int) -> Found:
    tree, dtype = system.topology, poses.xpos.dtype
    found = nothing_found(
        capacity, dtype, with_features=any(is_general(pairs.shapes) for pairs in tree.pairs)
    )
    if not tree.pairs:
        return found
    frames = geom_frames(system, poses, np.unique(pair_table(tree)[:, :2]))
    scene = _Scene(system, in_precision(tree.hulls, dtype), *frames, broad_phase.bounding_radii(system))
    groups, swept = _groups(tree), is_swept(tree)
    bounds = broad_phase.make_bounds(system, scene.xpos, [x.plan for x in groups if x.on_plane or not swept])

    later = []
    for group in groups:
        if group.kind is None or (swept and not group.on_plane):
            later.append(group)
        else:
            found = scene.collide_directly(group, bounds, found)
    if later:
        starts = np.cumsum([0, *(bitset.words_for(len(group.rows)) for group in later)]).tolist()
        marked = (_swept_marks if swept else _planned_marks)(scene, bounds, later, starts)
        for group, start, stop in zip(later, starts, starts[1:]):
            found = scene.collide_marked(group, marked, range(start, stop), found)
    return found


def _planned_marks(scene: _Scene, bounds: Bounds, groups: list[_Group], starts: list[int]) -> Array:
    marked = bitset.no_marks(starts[-1])
    for group, start in zip(groups, starts):
        test = functools.partial(scene.mark_if_near, group, start)
        marked = broad_phase.over_candidates(group.plan, bounds, test, marked)
    return marked


def _swept_marks(scene: _Scene, bounds: Bounds, groups: list[_Group], starts: list[int]) -> Array:
    marked, entries = bitset.no_marks(starts[-1]), []
    for group, start in zip(groups, starts):
        # An explicit pair has a margin of its own, and a height field spans the whole sweep.
        apart = (group.rows[:, 3] >= 0) | (scene.system.topology.geom_type[group.rows[:, 1]] == HFIELD)
        test = functools.partial(scene.mark_if_near, group, start)
        marked = over(np.flatnonzero(apart).astype(np.int32), test, marked)
        entries.append(np.column_stack([group.rows[:, 1:3], 32 * start + np.arange(len(apart))])[~apart])
    rows = np.concatenate(entries)
    if not len(rows):
        return marked
    geoms = np.unique(rows[:, :2]).astype(np.int32)
    bits, (a, b) = np.full((len(geoms),) * 2, -1, np.int32), np.searchsorted(geoms, rows[:, :2].T)
    bits[a, b] = bits[b, a] = rows[:, 2]

    def meet(i: Index, j: Index, marked: Array) -> Array:
        bit = get(bits, i, j)
        return bitset.mark(marked, jnp.maximum(bit, 0), bit >= 0)

    return sweep.over_overlaps(bounds.centers[geoms], bounds.radii[geoms], meet, marked)


def _candidates(kind: tuple[int, int], a: Shape, b: Shape) -> list[Touch]:
    touches = COLLIDERS[kind](a, b)
    return [t._replace(tangent=jnp.zeros_like(t.normal)) if t.tangent is None else t for t in touches]


def touch_again(system: System, poses: Poses, found: Found, slot: Index) -> Touch:
    """One contact, computed anew without the search, for its derivative."""
    tree, pair = system.topology, get(found.pair, slot)
    hulls, (first, second, _) = in_precision(tree.hulls, poses.xpos.dtype), get(pair_table(tree), pair)

    def pick(kind: Kind, candidate: Index, a: Shape, b: Shape) -> Touch:
        if kind in COLLIDERS:
            chosen, *others = _candidates(kind, a, b)
            for k, touch in enumerate(others, 1):
                chosen = choose(candidate == k, touch, chosen)
            return chosen
        assert hulls is not None
        if kind == (PLANE, MESH):
            return planes.plane_vertex(a, planes.mesh_solid(hulls, second, b), candidate)
        assert found.feature is not None
        feature = get_all(found.feature, slot)
        return GeneralCollider(system, hulls).touch_again((first, second), (a, b), candidate, feature)

    both = [Shape(*geom_frame(system, poses, geom), get(system.geom_size, geom)) for geom in (first, second)]
    kinds, of_pair = _kinds(tree)
    picks = [lambda *args, kind=kind: plain(pick(kind, *args)) for kind in kinds]
    return lax.switch(get(of_pair, pair), picks, get(found.candidate, slot), *both)
