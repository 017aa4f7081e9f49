"""The public calls that need only a configuration. `where` is a State, or qpos with any leading axes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.rigid.api.arguments import checked_state, per_env, real_array
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.model.state import State, positive_int
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system
from pallas_sim.rigid.queries.clearance import Clearance, nearest, with_range
from pallas_sim.rigid.queries.frames import Configuration, Frames, Marks, all_frames, jacobians
from pallas_sim.rigid.queries.inverse_kinematics import Goal, Reached, Task, reach

Array = jax.Array
Names = str | int | Sequence[str | int]


def forward_kinematics(where: State | Array, system: System) -> Frames:
    """The poses of all bodies, geoms and sites. Under `jit`, those that nothing reads are not computed."""
    return _forward_kinematics(*_checked(where, system))


def jacobian(
    where: State | Array,
    system: System,
    *,
    body: Names | None = None,
    site: Names | None = None,
    point: Array | None = None,
) -> tuple[Array, Array]:
    """The linear and the angular Jacobian of a body's or a site's frame, each (3, nv), as MuJoCo's mj_jac.

    With `point`, in the world, it is that of the point as fixed to the frame. A list of names adds an axis.
    """
    configuration, system = _checked(where, system)
    marks, axis = _marks(system, body, site)
    both = _jacobians(marks, (configuration, _per_mark("point", point, configuration, axis, 3)), system)
    linear, angular = (x if axis else x[..., 0, :, :] for x in both)
    return linear, angular


def clearance(where: State | Array, system: System, within: float | Array = 0.0) -> Clearance:
    """Whether any geoms overlap, and the nearest pair if it is at most `within` metres apart.

    The pairs are those that may collide in a step. A larger range leaves more of them to test.
    """
    if jnp.ndim(within) or (not isinstance(within, jax.core.Tracer) and not 0 <= within < 1e9):
        raise ValueError(f"within must be one finite distance, 0 or more, but is {within!r}")
    configuration, system = _checked(where, system)
    return _clearance(configuration, system, jnp.asarray(within, configuration.qpos.dtype))


def inverse_kinematics(
    where: State | Array,
    system: System,
    *,
    body: Names | None = None,
    site: Names | None = None,
    pos: Array | None = None,
    quat: Array | None = None,
    joints: Names | None = None,
    iterations: int = 100,
    tolerance: float | None = None,
) -> Reached:
    """Searches from `where` for a qpos that puts bodies or sites at `pos`, or turns them to `quat`, or both.

    Only `joints` move, by default all, and they stay within their ranges. One start may serve many goals.
    `tolerance` is in metres and radians; the default is 1e-5 in float32 and 1e-10 in float64.
    """
    if pos is None and quat is None:
        raise ValueError("inverse_kinematics needs a goal: give pos, quat or both")
    start = _configuration(where, system)
    marks, axis = _marks(system, body, site)
    batches = [jnp.shape(jnp.asarray(x))[: -1 - len(axis)] for x in (pos, quat) if x is not None]
    if start.qpos.ndim == 1:
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, max(batches, key=len) + x.shape), start)
    batch, dtype = start.qpos.shape[:-1], start.qpos.dtype
    movable = range(len(system.topology.jnt_type)) if joints is None else _numbers(system, "joint", joints)
    task = Task(marks, tuple(movable), positive_int("iterations", iterations))
    tolerance = (1e-5 if dtype == jnp.float32 else 1e-10) if tolerance is None else tolerance
    poses = _per_mark("pos", pos, start, axis, 3), _per_mark("quat", quat, start, axis, 4)
    goal = Goal(start, *poses, per_env("tolerance", tolerance, batch, (), dtype))
    return _reach(task, goal, checked_system(system, batch))


@jax.jit
def _forward_kinematics(where: Configuration, system: System) -> Frames:
    return run(all_frames, where, system)


@functools.partial(jax.jit, static_argnums=0)
def _jacobians(marks: Marks, item: tuple[Configuration, Array | None], system: System) -> tuple[Array, Array]:
    return run(functools.partial(jacobians, marks), item, system)


@jax.jit
def _clearance(where: Configuration, system: System, within: Array) -> Clearance:
    return run(nearest, where, with_range(system, within))


@functools.partial(jax.jit, static_argnums=0)
def _reach(task: Task, goal: Goal, system: System) -> Reached:
    return run(functools.partial(reach, task), goal, system)


def _configuration(where: State | Array, system: System) -> Configuration:
    if not isinstance(system, System):
        raise TypeError(f"expected (state or qpos, system), but the second is a {type(system).__name__}")
    if isinstance(where, State):
        state = checked_state(where, system)
        return Configuration(state.qpos, state._mocap)
    qpos = real_array(where)
    return Configuration(per_env("qpos", qpos, qpos.shape[:-1], (system.nq,), qpos.dtype), None)


def _checked(where: State | Array, system: System) -> tuple[Configuration, System]:
    configuration = _configuration(where, system)
    return configuration, checked_system(system, configuration.qpos.shape[:-1])


def _numbers(system: System, kind: str, names: Names) -> tuple[int, ...]:
    chosen: list[Any] = np.ravel(np.array(names, object)).tolist()
    if not chosen:
        raise ValueError(f"the list of {kind} names is empty")
    count = len(system.names(kind))
    numbers = tuple(system.index(kind, x) if isinstance(x, str) else operator.index(x) for x in chosen)
    if not all(0 <= k < count for k in numbers):
        raise ValueError(f"there is no {kind} {names!r}; the model has {count}, counted from 0")
    return numbers


def _marks(system: System, body: Names | None, site: Names | None) -> tuple[Marks, tuple[int, ...]]:
    """The frames, and the axis that they add to arguments and results."""
    kind, names = ("site", site) if body is None else ("body", body)
    if names is None or (body is not None and site is not None):
        raise ValueError("give either body= or site=, as a name, a number or a list of them")
    return Marks(kind, _numbers(system, kind, names)), np.shape(names)


def _per_mark(name: str, value: Any, where: Configuration, axis: tuple[int, ...], size: int) -> Array | None:
    if value is None:
        return None
    value = per_env(name, value, where.qpos.shape[:-1], (*axis, size), where.qpos.dtype)
    return value if axis else value[..., None, :]
