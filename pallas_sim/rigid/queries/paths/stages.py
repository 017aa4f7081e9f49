"""The stages of planning a batch of problems, each of which is a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import kernels
from pallas_sim.kernels import builtin_kernel, indexed, plain
from pallas_sim.rigid.collision.convex.solids import in_precision
from pallas_sim.rigid.model import variants
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import geoms_of
from pallas_sim.rigid.queries.paths.ends import examine_ends
from pallas_sim.rigid.queries.paths.linkage import Request, linkage_of
from pallas_sim.rigid.queries.paths.marching import Job, Path, Walker, march
from pallas_sim.rigid.queries.paths.plan import Fault, Reason, first_fault
from pallas_sim.rigid.queries.paths.scene import Problem, Scene, make_scene
from pallas_sim.rigid.queries.paths.search import searcher
from pallas_sim.rigid.queries.paths.separation import Heights, World
from pallas_sim.rigid.queries.paths.shortening import Rough, shortener
from pallas_sim.rigid.queries.paths.supports import estimates_of
from pallas_sim.rigid.queries.paths.sweep import Leeway

_LONGEST_QUEUE = 32
_LANES_PER_THREAD = 16  # at least, before problems are queued


class Prepared(NamedTuple):
    scene: Scene
    leeway: Leeway
    hfield_size: Array
    fault: Fault
    geom: Array  # (2,) that collide, or -1


def _world(request: Request, scene: Scene, heights: Heights, ground: Array) -> World:
    hulls = in_precision(request.topology.hulls, scene.margin.dtype)
    return World(
        topology=request.topology,
        linkage=linkage_of(request),
        hulls=hulls,  # type: ignore[arg-type]  # only meshes read it
        estimates=estimates_of(request.topology).astype(scene.margin.dtype),  # type: ignore[arg-type]
        scene=scene,
        heights=heights,
        ground=ground,
    )


def prepare(request: Request, problem: Problem, system: System) -> Prepared:
    """For one problem."""
    linkage = linkage_of(request)
    scene = indexed(make_scene(request, linkage, problem, system))
    world = _world(request, scene, Heights(address=jnp.int32(0), size=system.hfield_size), system.hfield_data)
    ends = examine_ends(world, lambda pair: variants.if_paired(system, linkage.number[pair], jnp.bool(True)))
    fault = first_fault(request, problem, system)
    at_start, at_goal = ends.collision
    pair = jnp.where(fault.reason != Reason.FOUND, -1, jnp.where(at_start >= 0, at_start, at_goal))
    collides = jnp.where(at_start >= 0, int(Reason.START_COLLIDES), jnp.int32(Reason.GOAL_COLLIDES))
    geoms = np.concatenate([[[-1, -1]], np.sort(geoms_of(request.topology.all_pairs)[linkage.number])])
    return Prepared(
        scene=scene,
        leeway=ends.leeway,
        hfield_size=system.hfield_size,
        fault=fault._replace(reason=jnp.where(pair >= 0, collides, fault.reason)),
        geom=indexed(np.asarray(geoms, np.int32))[pair + 1],
    )


def _queue_length(count: int) -> int:
    """Problems differ much in their work. A queue for each lane evens that out, and changes no result."""
    if not kernels.is_on_cpu():
        return 1
    most = max(1, count // (_LANES_PER_THREAD * kernels.thread_count()))
    return min(1 << most.bit_length() - 1, _LONGEST_QUEUE)


def _work_through(
    request: Request, walker: Callable[[Request, np.dtype], Walker[Any]], jobs: Job, ground: Array
) -> Path:
    def make_world(job: Job) -> World:
        return _world(request, job.scene, job.heights, indexed(ground))

    return plain(march(make_world, walker(request, jobs.scene.margin.dtype), jobs))


def _run_jobs(
    request: Request, walker: Callable[[Request, np.dtype], Walker[Any]], jobs: Job, ground: Array
) -> Path:
    count = len(jobs.seed)
    length = _queue_length(count)
    lanes = -(-count // length)

    def in_queues(x: Array) -> Array:
        """The padding is jobs with no steps to take."""
        padded = jnp.pad(x, [(0, lanes * length - count)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(lanes, length, *x.shape[1:])

    kernel = builtin_kernel(functools.partial(_work_through, request, walker), (0, None))
    paths = kernel(jax.tree.map(in_queues, jobs), ground)
    return jax.tree.map(lambda x: x.reshape(lanes * length, *x.shape[2:])[:count], paths)


def find_paths(
    request: Request, prepared: Prepared, hfield_data: Array, seeds: Array, shortcuts: Array
) -> Path:
    """All but `hfield_data` and `shortcuts` lead with one axis of problems, and the first may."""
    count = len(seeds)
    stride = hfield_data.shape[-1] if hfield_data.ndim > 1 else 0
    is_sound = prepared.fault.reason == Reason.FOUND
    jobs = Job(
        scene=prepared.scene,
        heights=Heights(address=stride * jnp.arange(count, dtype=jnp.int32), size=prepared.hfield_size),
        leeway=prepared.leeway,
        seed=seeds[:, :2],
        given=jnp.where(is_sound, jnp.int32(request.iterations), 0),
    )
    ground = hfield_data.ravel().astype(prepared.scene.margin.dtype)
    path = _run_jobs(request, searcher, jobs, ground)
    rough = Rough(
        path=path._replace(count=jnp.where(is_sound, path.count, 0)), shortcuts=jnp.full(count, shortcuts)
    )
    return _run_jobs(request, shortener, jobs._replace(seed=seeds[:, 2:], given=rough), ground)
