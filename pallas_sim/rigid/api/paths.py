"""The public call that plans collision-free paths."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import is_key
from pallas_sim.rigid.api.arguments import per_env, positive_int
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.api.planning import Names, _configuration, _is_distance, _numbers
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HINGE, SLIDE
from pallas_sim.rigid.model.validation import checked_system
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.queries.paths.linkage import Request, addresses, free_address, tree_of
from pallas_sim.rigid.queries.paths.plan import Plan, Reason, with_held
from pallas_sim.rigid.queries.paths.scene import Problem, joint_ranges
from pallas_sim.rigid.queries.paths.stages import find_paths, prepare

Held = tuple[tuple[int, int], ...]
_MOST_WAYPOINTS = 4096


def plan_path(
    start: State | Array,
    goal: State | Array,
    system: System,
    *,
    key: Array,
    joints: Names | None = None,
    held: Mapping[str | int, str | int] | None = None,
    margin: float | Array = 0.0,
    ignore: Sequence[tuple[str | int, str | int]] = (),
    iterations: int = 50_000,
    shortcuts: int = 40,
    waypoints: int = 64,
) -> Plan:
    """Searches for a path of the joints that is free of collisions along its whole length, and shortens it.

    The search is RRT-Connect, within the joints' ranges. It looks at the pairs of geoms that may collide in a
    step, except those that the planned joints do not move against each other.

    Args:
        start: a `State`, whose mocap poses then count, or an array of qpos, (nq,) with any leading axes.
        goal: likewise. One start may serve many goals, and one goal many starts.
        system: the model.
        key: a random key, or an array of them with one for each problem. The same key gives the same path.
        joints: the names or numbers of the hinges and slides that may move. All others stay as in the start,
            whatever the goal says. By default all hinges and slides may, in every tree that the goal moves.
        held: what the robot carries, as `{"box": "hand"}`: a body with a free joint, and the body that holds
            it. It keeps the place in its holder that it has in the start.
        margin: the distance in m that geoms keep from each other. Two that are nearer at the start or at the
            goal may be so close to those. It may differ between problems.
        ignore: pairs of geoms that may collide. A name may also be that of a body, for all of its geoms.
        iterations: the most short motions that one search tests before it gives up.
        shortcuts: how many random shortcuts are tried on each path.
        waypoints: the number of rows in the result, which is the most that a path can have.

    Returns:
        For each problem a path, or the reason why there is none.
    """
    problem, seeds = _problems(start, goal, system, key, margin)
    pairs = _held(system, held)
    chosen = _joints(system, joints, pairs)
    if not 2 <= positive_int("waypoints", waypoints) <= _MOST_WAYPOINTS:
        raise ValueError(
            f"waypoints must be from 2, for the start and the goal, to {_MOST_WAYPOINTS}, but is {waypoints}"
        )
    if (
        isinstance(shortcuts, bool)
        or not isinstance(shortcuts, int | np.integer)
        or not 0 <= shortcuts < 2**30
    ):
        raise ValueError(f"shortcuts must be a whole number, 0 or more, but is {shortcuts!r}")
    request = Request(
        topology=system.topology,
        joints=tuple(sorted(chosen)),
        is_default=joints is None,
        held=pairs,
        ignored=_ignored(system, ignore),
        waypoints=int(waypoints),
        iterations=positive_int("iterations", iterations),
    )
    system = checked_system(system, problem.margin.shape)
    return _plan(request, problem, system, seeds, np.int32(shortcuts)).replace(joints=chosen)


@functools.partial(jax.jit, static_argnums=0)
def _plan(request: Request, problem: Problem, system: System, keys: Array, shortcuts: Array) -> Plan:
    problem, system = lax.stop_gradient((problem, system))
    batch = problem.margin.shape
    count = math.prod(batch)
    keys = keys.ravel() if keys.shape == batch else jax.random.split(keys, count)
    seeds = jax.vmap(lambda key: jax.random.bits(key, (4,), jnp.uint32))(keys)

    prepared = run(functools.partial(prepare, request), problem, system)
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(batch) :]), prepared)
    path = find_paths(request, flat, system.hfield_data, seeds, shortcuts)
    path = jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), path)

    outcome = jnp.where(path.count > request.waypoints, int(Reason.TOO_LONG), jnp.int32(Reason.FOUND))
    outcome = jnp.where(path.count == 0, int(Reason.NO_PATH), outcome)
    reason = jnp.where(prepared.fault.reason == Reason.FOUND, outcome, prepared.fault.reason)
    used = jnp.where(reason == Reason.FOUND, path.count, 0)
    changes = path.points[..., : request.waypoints, :] / prepared.scene.joints.lever[..., None, :]
    return Plan(
        found=reason == Reason.FOUND,
        qpos=_waypoints(request, problem, system, changes, used),
        count=used,
        reason=reason,
        geom=prepared.geom,
        joint=prepared.fault.joint,
        joints=request.joints,
        held=request.held,
    )


def _waypoints(request: Request, problem: Problem, system: System, changes: Array, count: Array) -> Array:
    """(..., waypoints, nq), in which the start and the goal have exactly the caller's values."""
    start = problem.start.qpos[..., None, :]
    first, last = start[..., addresses(request)], problem.goal[..., None, addresses(request)]
    low, high = (
        jnp.broadcast_to(x[..., None, :].astype(first.dtype), first.shape)
        for x in joint_ranges(request, system)
    )
    low, high = jnp.minimum(low, jnp.minimum(first, last)), jnp.maximum(high, jnp.maximum(first, last))
    rows = lax.broadcasted_iota(jnp.int32, (*count.shape, request.waypoints, 1), count.ndim)
    values = jnp.where(rows >= count[..., None, None] - 1, last, jnp.clip(first + changes, low, high))
    qpos = jnp.broadcast_to(start, (*rows.shape[:-1], system.nq)).at[..., addresses(request)].set(values)
    if request.held:
        qpos = jax.vmap(functools.partial(carry, request.held, problem.start, system), -2, -2)(qpos)
    return jnp.where((rows == 0) | (count[..., None, None] == 0), start, qpos)


def carry(held: Held, start: Configuration, system: System, qpos: Array) -> Array:
    """The qpos, with each held object where its holder has taken it since the start."""
    return run(functools.partial(with_held, held), (qpos, start), system)


def _keys(key: Array) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and is_key(dtype):
        return key
    if dtype == np.uint32 and np.shape(key)[-1:] == (2,):
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be a random key, such as jax.random.key(0), but is {key!r}")


def _problems(
    start: State | Array, goal: State | Array, system: System, key: Array, margin: float | Array
) -> tuple[Problem, Array]:
    """With all their leading axes, and the keys."""
    if not isinstance(system, System):
        raise TypeError(f"expected (start, goal, system), but the third is a {type(system).__name__}")
    if not _is_distance(margin):
        raise ValueError(f"margin must be a finite distance, 0 or more, but is {margin!r}")
    first, last, keys = _configuration(start, system), _configuration(goal, system), _keys(key)
    shapes = {
        "start": first.qpos.shape[:-1],
        "goal": last.qpos.shape[:-1],
        "key": keys.shape,
        "margin": np.shape(margin),
    }
    batch = max(shapes.values(), key=len)
    if any(shape not in ((), batch) for shape in shapes.values()):
        found = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"the leading axes differ: {found}; give one for each problem, or one for all")

    def for_each(given: Configuration) -> Configuration:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[given.qpos.ndim - 1 :]), given)

    first, last, dtype = for_each(first), for_each(last), first.qpos.dtype
    if not isinstance(start, State):
        first = first._replace(mocap=jax.tree.map(lambda x: x.astype(dtype), last.mocap))
    margins = per_env("margin", margin, batch, (), dtype)
    return Problem(start=first, goal=last.qpos.astype(dtype), margin=margins), keys


def _held(system: System, held: Mapping[str | int, str | int] | None) -> Held:
    if held is None:
        return ()
    if not isinstance(held, Mapping):
        raise TypeError(f"held must say which body holds each object, as {{'box': 'hand'}}, but is {held!r}")
    source, pairs = system.topology.source, []
    for name, holder in held.items():
        body, by = _numbers(system, "body", [name, holder])
        if free_address(source, body) is None:
            raise ValueError(f"held names {name!r}, which has no free joint; the form is {{object: holder}}")
        pairs.append((body, by))
    if any(tree_of(source, body)[by] for (body, _), (_, by) in itertools.product(pairs, pairs)):
        raise ValueError(f"in held={held!r} a holder is itself held; name a body of the robot")
    return tuple(pairs)


def _joints(system: System, joints: Names | None, held: Held) -> tuple[int, ...]:
    source = system.topology.source
    is_scalar = np.isin(source.jnt_type, (HINGE, SLIDE))
    is_carried, is_gripping = np.zeros((2, source.njnt), bool)
    for body, holder in held:
        is_carried |= tree_of(source, body)[source.jnt_bodyid]
        is_gripping |= tree_of(source, holder)[source.jnt_bodyid] & (source.jnt_bodyid != holder)
    if joints is None:
        if not (chosen := tuple(np.flatnonzero(is_scalar & ~is_carried & ~is_gripping).tolist())):
            raise ValueError("plan_path moves hinges and slides, and this model has none that may move")
        return chosen
    chosen = _numbers(system, "joint", joints)
    for joint in chosen:
        name = system.names("joint")[joint] or joint
        if not is_scalar[joint]:
            raise ValueError(
                f"joint {name!r} is a free or a ball joint, and plan_path moves only hinges and slides; "
                "leave it out, or model it as three slides and three hinges"
            )
        if is_carried[joint] or chosen.count(joint) > 1:
            raise ValueError(
                f"joint {name!r} " + ("belongs to a held object" if is_carried[joint] else "is listed twice")
            )
    return chosen


def _geoms(system: System, name: str | int) -> list[int]:
    if isinstance(name, str) and name not in system.names("geom") and name in system.names("body"):
        return np.flatnonzero(system.topology.geom_bodyid == system.index("body", name)).tolist()
    return list(_numbers(system, "geom", name))


def _ignored(system: System, ignore: Sequence[tuple[str | int, str | int]]) -> tuple[tuple[int, int], ...]:
    given = list(ignore) if isinstance(ignore, Iterable) else [ignore]  # an iterator can be read only once
    if any(np.shape(pair) != (2,) for pair in given):
        raise ValueError(f"ignore must be a list of pairs, such as [('wheel', 'floor')], but is {ignore!r}")
    pairs = (itertools.product(_geoms(system, a), _geoms(system, b)) for a, b in given)
    return tuple(sorted(set(itertools.chain.from_iterable(pairs))))
