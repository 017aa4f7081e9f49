"""RRT-Connect (Kuffner and LaValle, 2000), in which every edge is proven free.

One tree grows from the start and one from the goal. The smaller reaches towards a random point, and the other
then reaches towards the node that this has made. An edge that meets an obstacle keeps its free part.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, dot
from pallas_sim.kernels import Index, choose, empty, loop, loop_while, when, with_row
from pallas_sim.rigid.queries.paths.linkage import Request, ties
from pallas_sim.rigid.queries.paths.marching import Care, Edge, Job, Path, Walker, draws, make_edge
from pallas_sim.rigid.queries.paths.scene import length
from pallas_sim.rigid.queries.paths.separation import World

_RANGE = 1 / 8  # of the size of the space: the longest edge towards a random point
_STEPS_PER_NODE, _MOST_NODES = 8, 2**15  # for the room in the trees. If that is used up they are planted anew
_NEAR_ROOT = 0.7  # the share of the samples that are centred on the tree's root, where it is often hemmed in
_PATIENCE, _MOST_CARE = 256, 1000  # past so many samples, a search tries ever narrower gaps
_STRAIGHT = Care(leaving=2, onward=0.5)


class _Nodes(NamedTuple):
    point: Array
    parent: Array  # -1 for a root
    side: Array  # 0 in the start's tree, and 1 in the goal's


class _Trees(NamedTuple):
    nodes: _Nodes
    count: Array  # type: ignore[assignment]  # hides tuple's method
    surplus: Array  # how many more nodes the start's tree has
    samples: Array  # drawn so far
    # The edge that is being followed.
    source: Array
    side: Array
    meets: Array  # the node of the other tree at its end, or -1
    is_joined: Array


def room_for(request: Request) -> int:
    """For a path that has not been shortened."""
    return 2 * request.waypoints + 32


def _nearest(nodes: _Nodes, count: Array, side: Array, point: Array) -> Array:
    def compare(k: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        offset = nodes.point[k] - point
        square = dot(offset, offset)
        return choose((nodes.side[k] == side) & (square < best[0]), (square, k), best)

    return loop(0, count, compare, (jnp.asarray(jnp.inf, point.dtype), side))[1]


def _sample(request: Request, world: World, job: Job, number: Array, root: Array) -> Array:
    space, tied = world.scene.space, ties(request)
    numbers = draws(job.seed, number, len(tied) + 1, space.low)
    # Coupled joints share one number, so that they move in step.
    leaders = np.where(tied.any(axis=1), tied.argmax(axis=1), np.arange(len(tied)))
    shares, width = numbers[leaders], space.high - space.low
    of_root = (root - space.low) / jnp.where(width == 0, 1, width)
    shares = jnp.where(numbers[-1] < _NEAR_ROOT, jnp.clip(of_root + shares - 0.5, 0, 1), shares)
    return space.low + width * shares


def _next_edge(request: Request, world: World, job: Job, edge: Edge, trees: _Trees) -> tuple[Edge, _Trees]:
    tip, has_grown = edge.at(edge.done), edge.done > 0
    nodes = with_row(trees.nodes, trees.count, _Nodes(point=tip, parent=trees.source, side=trees.side))
    count = trees.count + has_grown
    surplus = trees.surplus + jnp.where(has_grown, 1 - 2 * trees.side, 0)
    is_full = count >= len(nodes.side)
    count, surplus = jnp.where(is_full, 2, count), jnp.where(is_full, 0, surplus)

    # A node at which an obstacle ended the edge can seldom be reached, so most of those are passed over.
    is_promising = (edge.done >= 1) | (has_grown & (trees.samples & 7 == 7))
    connects = is_promising & (trees.meets < 0) & ~is_full
    side = jnp.where(connects, 1 - trees.side, (surplus > 0).astype(jnp.int32))
    aim = jnp.where(connects, tip, _sample(request, world, job, trees.samples, nodes.point[side]))
    source = _nearest(nodes, count, side, aim)
    origin = nodes.point[source]
    share = jnp.minimum(_RANGE * world.scene.space.size / (length(aim - origin) + TINY), 1)
    target = jnp.where(connects, aim, origin + share * (aim - origin))
    care = jnp.minimum(0.5 + (trees.samples.astype(tip.dtype) / _PATIENCE) ** 2, _MOST_CARE)
    trees = _Trees(
        nodes=nodes,
        count=count,
        surplus=surplus,
        samples=trees.samples + 1,
        source=source,
        side=side,
        meets=jnp.where(connects, count - 1, -1),
        is_joined=jnp.bool(False),
    )
    # An edge that has come some way has done its job, so it stops at the first obstacle.
    return make_edge(world, origin, target, Care(leaving=care, onward=care / 8)), trees


def _following(request: Request, world: World, job: Job, edge: Edge, trees: _Trees) -> tuple[Edge, _Trees]:
    is_joined = (trees.meets >= 0) & (edge.done >= 1)
    joined = edge, trees._replace(is_joined=is_joined)
    return when(~is_joined, lambda both: _next_edge(request, world, job, *both), joined)


def _path_through(trees: _Trees, room: int) -> Path:
    nodes = trees.nodes
    of_start, of_goal = choose(trees.side == 0, (trees.source, trees.meets), (trees.meets, trees.source))
    Walk = tuple[Array, Array, Array]  # a node, its place in the path, and the path

    def copy_to_root(node: Array, place: Array, way: int, points: Array) -> Walk:
        def copy(walk: Walk) -> Walk:
            node, place, points = walk
            points = points.at[jnp.minimum(place, room - 1)].set(nodes.point[node])
            return nodes.parent[node], place + way, points

        return loop_while(lambda walk: walk[0] >= 0, copy, (node, place, points))

    def walk(path: Path) -> Path:
        climb = of_start, jnp.int32(0)
        _, depth = loop_while(lambda at: at[0] >= 0, lambda at: (nodes.parent[at[0]], at[1] + 1), climb)
        _, _, points = copy_to_root(of_start, depth - 1, -1, path.points)
        _, count, points = copy_to_root(of_goal, depth, 1, points)
        return Path(points=points, count=count)

    none = Path(points=jnp.zeros((room, nodes.point.shape[1]), nodes.point.dtype), count=jnp.int32(0))
    return when(trees.is_joined, walk, none)


def _begin(world: World, job: Job, trees: _Trees) -> tuple[Edge, _Trees]:
    goal = world.scene.space.goal[...]
    start, nodes = jnp.zeros_like(goal), trees.nodes
    for side, root in enumerate((start, goal)):
        nodes = with_row(nodes, side, _Nodes(point=root, parent=jnp.int32(-1), side=jnp.int32(side)))
    return make_edge(world, start, goal, _STRAIGHT), _planted(nodes)


def _planted(nodes: _Nodes) -> _Trees:
    """Two roots, with the straight line between them as the first edge."""
    zero = jnp.int32(0)
    return _Trees(
        nodes=nodes,
        count=jnp.int32(2),
        surplus=zero,
        samples=zero,
        source=zero,
        side=zero,
        meets=jnp.int32(1),
        is_joined=jnp.bool(False),
    )


def searcher(request: Request, dtype: np.dtype) -> Walker[_Trees]:
    """Each job is given the most steps that it may take."""
    count = int(np.clip(request.iterations // _STEPS_PER_NODE, 64, _MOST_NODES))
    points = empty((count, len(request.joints)), dtype)
    nodes = _Nodes(point=points, parent=empty((count,), jnp.int32), side=empty((count,), jnp.int32))
    return Walker(
        room=_planted(nodes),
        begin=_begin,
        following=functools.partial(_following, request),
        is_done=lambda job, trees, steps: trees.is_joined | (steps >= job.given),
        result=functools.partial(_path_through, room=room_for(request)),
    )
