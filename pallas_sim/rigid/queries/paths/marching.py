"""Follows straight edges, a proven step at a time, for as far as they are free.

Each trip of the one loop is one step, whichever edge a lane is on, and whichever problem of its queue. So no
lane waits for another's long edge or hard problem.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY
from pallas_sim.kernels import Index, choose, indexed, loop, loop_while, plain, row, when
from pallas_sim.rigid.queries.paths.scene import Scene, length
from pallas_sim.rigid.queries.paths.separation import BLOCKED, CLEAR, Heights, World
from pallas_sim.rigid.queries.paths.sweep import Leeway, Memory, fresh_memory, judge_motion

T = TypeVar("T")
# Strides, as parts of the size of the space.
_FIRST_STRIDE, _AFTER_PROBE = 1 / 40, 1 / 15
_COARSE_STRIDE = 1 / 30  # an edge ends where one of this length is blocked
_FINE_STRIDE = _COARSE_STRIDE / 32  # or where one of this length cannot be proven
_LONGER, _AFTER_UNPROVEN, _AFTER_BLOCKED = 1.6, 0.5, 0.3  # factors from one stride to the next


class Care(NamedTuple):
    """Divides the strides at which an edge ends."""

    leaving: Array | float  # before its first step
    onward: Array | float


class Edge(NamedTuple):
    origin: Array  # (n,)
    target: Array  # (n,)
    care: Care
    unit: Array  # () the size of the space over the edge's length
    done: Array  # () the part of it that has been proven free
    stride: Array  # () the part to try next
    probes: Array  # () bool: whether its middle is still to be tested, alone
    has_failed: Array  # () bool, in its last step
    is_over: Array

    def at(self, part: Array) -> Array:
        return jnp.where(part >= 1, self.target, self.origin + part * (self.target - self.origin))


def make_edge(world: World, origin: Array, target: Array, care: Care, probes: bool = False) -> Edge:
    """Probe an edge that is of use only if all of it is free: that ends most blocked ones at once."""
    size = world.scene.space.size + TINY
    unit = size / jnp.maximum(length(target - origin), 1e-6 * size)
    return Edge(
        origin=origin,
        target=target,
        care=Care(*(jnp.asarray(x, unit.dtype) for x in care)),
        unit=unit,
        done=jnp.zeros_like(unit),
        stride=unit * (_AFTER_PROBE if probes else _FIRST_STRIDE),
        probes=jnp.bool(probes),
        has_failed=jnp.bool(False),
        is_over=jnp.bool(False),
    )


def _step(world: World, leeway: Leeway, edge: Edge, memory: Memory) -> tuple[Edge, Memory]:
    left = 1 - edge.done
    stride = jnp.where(edge.stride * 1.25 >= left, left, edge.stride)  # which leaves no sliver
    end = jnp.where(stride >= left, 1, edge.done + stride)
    first, last = (edge.at(jnp.where(edge.probes, 0.5, part)) for part in (edge.done, end))
    verdict, memory = judge_motion(world, leeway, memory, first, last)

    longer = jnp.where(edge.has_failed, stride, stride * _LONGER)
    onward = edge._replace(done=end, stride=longer, has_failed=jnp.bool(False), is_over=end >= 1)
    is_blocked = verdict == BLOCKED
    care = jnp.where(edge.done > 0, edge.care.onward, edge.care.leaving)
    held_up = edge._replace(
        stride=stride * jnp.where(is_blocked, _AFTER_BLOCKED, _AFTER_UNPROVEN),
        has_failed=jnp.bool(True),
        is_over=stride * care <= edge.unit * jnp.where(is_blocked, _COARSE_STRIDE, _FINE_STRIDE),
    )
    probed = edge._replace(probes=jnp.bool(False), is_over=verdict != CLEAR)
    return choose(edge.probes, probed, choose(verdict == CLEAR, onward, held_up)), memory


class Path(NamedTuple):
    points: Array  # (room, n), of which those past the count mean nothing
    # () int32; 0 if there is no path, and more than the room if it does not fit
    count: Array  # type: ignore[assignment]  # hides tuple's method

    def copied_to(self, points: Array, *at: Index) -> Array:
        """Only the rows in use, which are seldom more than a tenth."""
        used = jnp.minimum(self.count, len(self.points))
        return loop(0, used, lambda k, points: points.at[*at, k].set(self.points[k]), points)


class Job(NamedTuple):
    """What a lane loads for one problem."""

    scene: Scene
    heights: Heights
    leeway: Leeway
    seed: Array  # (2,) uint32
    given: Any  # what the walker needs besides


class Walker(NamedTuple, Generic[T]):
    """What chooses the edges. Its functions take the world and the job first."""

    room: T  # for its state
    begin: Callable[[World, Job, T], tuple[Edge, T]]
    following: Callable[[World, Job, Edge, T], tuple[Edge, T]]  # at the end of each edge
    is_done: Callable[[Job, T, Array], Array]  # after so many steps
    result: Callable[[T], Path]


class _Lane(NamedTuple):
    number: Array  # of the job
    job: Job
    steps: Array
    memory: Memory
    walk: tuple[Edge, Any]
    results: Path


def march(make_world: Callable[[Job], World], walker: Walker[T], jobs: Job) -> Path:
    """The result of each job of a queue."""
    count = len(jobs.seed)

    def load(number: Index, state: T, results: Path) -> _Lane:
        job = indexed(row(jobs, number))
        world = make_world(job)
        walk = walker.begin(world, job, indexed(state))
        return _Lane(number, job, jnp.int32(0), fresh_memory(world), walk, results)

    def finish(lane: _Lane) -> _Lane:
        state, number = lane.walk[1], lane.number + 1
        path, results = walker.result(state), lane.results
        results = Path(
            points=path.copied_to(results.points, lane.number),
            count=results.count.at[lane.number].set(path.count),
        )
        if count == 1:
            return lane._replace(number=number, results=results)
        return load(jnp.minimum(number, count - 1), state, results)._replace(number=number)

    def trip(lane: _Lane) -> _Lane:
        job, (edge, state) = lane.job, lane.walk
        world = make_world(job)
        edge, memory = when(~edge.is_over, lambda both: _step(world, job.leeway, *both), (edge, lane.memory))
        walk = when(edge.is_over, lambda both: walker.following(world, job, *both), (edge, state))
        lane = lane._replace(steps=lane.steps + 1, memory=memory, walk=walk)
        return when(walker.is_done(job, walk[1], lane.steps), finish, lane)

    one = jax.eval_shape(lambda state: plain(walker.result(indexed(state))), plain(walker.room))
    results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), one)
    return loop_while(
        lambda lane: lane.number < count, trip, load(jnp.int32(0), walker.room, results)
    ).results


def draws(seed: Array, number: Array, count: int, like: Array) -> Array:
    """`count` numbers from 0 to 1, which the seed and the number decide."""
    key = jax.random.wrap_key_data(
        jnp.stack([seed[0], seed[1] + number.astype(jnp.uint32)]), impl="threefry2x32"
    )
    return jax.random.uniform(key, (count,), jnp.float32).astype(like.dtype)
