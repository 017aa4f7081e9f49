"""Shortens a path by straight shortcuts, each of which is proven free.

Shortcuts join random points of the path. Then each waypoint in turn is left out, if its neighbours see each
other.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY
from pallas_sim.kernels import Index, empty, loop, when
from pallas_sim.rigid.queries.paths.linkage import Request
from pallas_sim.rigid.queries.paths.marching import Care, Edge, Job, Path, Walker, draws, make_edge
from pallas_sim.rigid.queries.paths.scene import length
from pallas_sim.rigid.queries.paths.search import room_for
from pallas_sim.rigid.queries.paths.separation import World

_STEPS_PER_EDGE = 200  # on average. Past that the path stays as it is
_LEAST_SAVING = 0.02  # of the length, for which a shortcut is worth its test
_CARE = Care(leaving=0.5, onward=0.5)


class Rough(NamedTuple):
    """What a job is given."""

    path: Path
    shortcuts: Array  # () int32, how many to try


class _Cut(NamedTuple):
    """The waypoints between two give way to the edge that is being followed."""

    after: Array
    before: Array
    is_inner: Array  # whether the edge's ends are new waypoints, or else those two


class _Work(NamedTuple):
    path: Path
    cut: _Cut
    tried: Array  # random shortcuts
    corner: Array  # the next waypoint to leave out
    is_done: Array


def _spliced(path: Path, cut: _Cut, edge: Edge) -> Path:
    first = cut.after + jnp.where(cut.is_inner, 3, 1)  # where the rest of the path goes
    rest, shift = path.count - cut.before, first - cut.before

    def move(k: Index, points: Array) -> Array:
        source = jnp.where(shift > 0, path.count - 1 - k, cut.before + k)
        return points.at[source + shift].set(points[source])

    def insert(points: Array) -> Array:
        return points.at[cut.after + 1].set(edge.origin).at[cut.after + 2].set(edge.target)

    return Path(points=when(cut.is_inner, insert, loop(0, rest, move, path.points)), count=first + rest)


def _random_cut(path: Path, shares: Array) -> tuple[_Cut, Array, Array, Array]:
    """A cut between two points of the path, those points, and the part of the whole length that it saves."""
    points = path.points

    def add(k: Index, along: Array) -> Array:
        return along.at[k].set(along[k - 1] + length(points[k] - points[k - 1]))

    along = loop(1, path.count, add, empty((len(points),), shares.dtype).at[0].set(0))
    total = along[path.count - 1]

    def locate(distance: Array) -> tuple[Array, Array]:
        leg = loop(1, path.count - 1, lambda k, leg: jnp.where(along[k] <= distance, k, leg), jnp.int32(0))
        part = jnp.clip((distance - along[leg]) / (along[leg + 1] - along[leg] + TINY), 0, 1)
        return leg, points[leg] + part * (points[leg + 1] - points[leg])

    near, far = total * jnp.min(shares), total * jnp.max(shares)
    (first, origin), (last, target) = locate(near), locate(far)
    saving = jnp.where(last > first, (far - near - length(target - origin)) / total, 0)
    return _Cut(after=first, before=last + 1, is_inner=jnp.bool(True)), origin, target, saving


def _following(world: World, job: Job, edge: Edge, work: _Work) -> tuple[Edge, _Work]:
    seed, shortcuts = job.seed, job.given.shortcuts
    is_free = edge.done >= 1
    path = when(is_free, lambda path: _spliced(path, work.cut, edge), work.path)
    corner = work.corner + (~is_free & ~work.cut.is_inner)
    prunes = work.tried >= shortcuts

    def cut_at_random(_: tuple[_Cut, Array, Array, Array]) -> tuple[_Cut, Array, Array, Array]:
        return _random_cut(path, draws(seed, work.tried, 2, edge.done))

    skip = _Cut(after=corner - 1, before=corner + 1, is_inner=jnp.bool(False))
    ends = path.points[skip.after], path.points[jnp.minimum(skip.before, len(path.points) - 1)]
    cut, origin, target, saving = when(~prunes, cut_at_random, (skip, *ends, jnp.ones_like(edge.done)))
    is_worthwhile = (saving > _LEAST_SAVING) & (prunes | (path.count < len(path.points)))
    is_done = work.is_done | (path.count <= 2) | (corner >= path.count - 1)
    edge = make_edge(world, origin, target, _CARE, probes=True)._replace(is_over=~is_worthwhile)
    return edge, _Work(path=path, cut=cut, tried=work.tried + ~prunes, corner=corner, is_done=is_done)


def _untouched(path: Path) -> _Work:
    """A path that does not fit its room, or that is missing, stays as it is."""
    zero = jnp.int32(0)
    return _Work(
        path=path,
        cut=_Cut(after=zero, before=zero, is_inner=jnp.bool(True)),
        tried=zero,
        corner=jnp.int32(1),
        is_done=(path.count <= 2) | (path.count > len(path.points)),
    )


def _begin(world: World, job: Job, work: _Work) -> tuple[Edge, _Work]:
    given = job.given.path
    path = Path(points=given.copied_to(work.path.points), count=given.count)
    none = make_edge(world, path.points[0], path.points[0], _CARE)._replace(is_over=jnp.bool(True))
    return none, _untouched(path)


def _is_done(job: Job, work: _Work, steps: Array) -> Array:
    return work.is_done | (steps // _STEPS_PER_EDGE >= job.given.shortcuts + 2 * job.given.path.count)


def shortener(request: Request, dtype: np.dtype) -> Walker[_Work]:
    """Each job is given a `Rough` path."""
    room = Path(points=empty((room_for(request), len(request.joints)), dtype), count=jnp.int32(0))
    return Walker(
        room=_untouched(room),
        begin=_begin,
        following=_following,
        is_done=_is_done,
        result=lambda work: work.path,
    )
