"""The public calls that need only a configuration. `where` is a State, or qpos with any leading axes."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.checks import kind_of, wrong_pair
from pallas_sim.rigid.api.arguments import checked_state, element_number, per_env, positive_int, real_array
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.model.state import Frame, State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.validation import checked_system
from pallas_sim.rigid.queries.clearance import Clearance, nearest, with_range
from pallas_sim.rigid.queries.frames import ChosenFrames, Configuration, Frames, all_frames, jacobians
from pallas_sim.rigid.queries.inverse_kinematics import Goal, Reached, Task, reach

Names = str | int | Sequence[str | int]


def forward_kinematics(where: State | Frame | Array, system: System) -> Frames:
    """The poses of all bodies, geoms and sites, with no dynamics.

    Under `jit`, those that nothing reads are not computed.

    Args:
        where: a `State` or frames, whose mocap poses then count, or qpos, (nq,) with any leading axes.
        system: the model.

    Returns:
        The poses in the world, with the same leading axes as qpos.
    """
    return _forward_kinematics(*_checked(where, system))


def jacobian(
    where: State | Frame | Array,
    system: System,
    *,
    body: Names | None = None,
    site: Names | None = None,
    point: Array | None = None,
) -> tuple[Array, Array]:
    """The linear and the angular Jacobian of a body's or a site's frame, as MuJoCo's mj_jac.

    Args:
        where: a `State` or frames, whose mocap poses then count, or qpos, (nq,) with any leading axes.
        system: the model.
        body: a body's name or number, or a list of them. Give either this or `site`.
        site: a site's name or number, or a list of them.
        point: (3,) a point in the world, in m, which then stands for the frame's origin, as if it were
            fixed to the frame. With a list of k frames it is (k, 3). It may differ between configurations.

    Returns:
        Two arrays, each (3, nv) for one configuration, or (k, 3, nv) for a list of k frames. Times `qvel`,
        they give the velocity in m/s and the angular velocity in rad/s, along the world's axes.
    """
    configuration, system = _checked(where, system)
    frames, axis = _chosen_frames(system, body, site)
    points = _per_frame("point", point, configuration, axis, 3)
    linear, angular = _jacobians(frames, (configuration, points), system)
    return (linear, angular) if axis else (linear[..., 0, :, :], angular[..., 0, :, :])


def clearance(where: State | Frame | Array, system: System, within: float | Array = 0.0) -> Clearance:
    """Whether any geoms overlap, and which pair is nearest.

    The pairs are those that may collide in a step.

    Args:
        where: a `State` or frames, whose mocap poses then count, or qpos, (nq,) with any leading axes.
        system: the model.
        within: the range of the search, in m. Pairs that are farther apart are not reported, and a larger
            range leaves more pairs to test.

    Returns:
        The nearest pair of each configuration, with the same leading axes as qpos.
    """
    if jnp.ndim(within) or not _is_distance(within):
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
    """Searches for a qpos that puts bodies or sites at `pos`, or turns them to `quat`, or both.

    The search is local, and keeps joints within their ranges.

    Args:
        where: the start: a `State`, or an array of qpos, (nq,) with any leading axes. One start may serve
            many goals.
        system: the model.
        body: a body's name or number, or a list of them. Give either this or `site`.
        site: a site's name or number, or a list of them.
        pos: (3,) the goal in the world, in m, or (k, 3) for a list of k frames. Leading axes make many goals.
        quat: (4,) the orientation to reach, as (w, x, y, z), or (k, 4); likewise with leading axes.
        joints: the names or numbers of the joints that may move. By default all may.
        iterations: the most that one search takes.
        tolerance: the error at which a search stops, in m and rad. The default is 1e-5 in float32 and 1e-10
            in float64.

    Returns:
        For each goal the best qpos found, its error, and whether that is within the tolerance.
    """
    if pos is None and quat is None:
        raise ValueError("inverse_kinematics needs a goal: give pos, quat or both")
    start = _configuration(where, system)
    frames, axis = _chosen_frames(system, body, site)
    if start.qpos.ndim == 1:
        goals = [real_array(name, x) for name, x in (("pos", pos), ("quat", quat)) if x is not None]
        widest = max((goal.shape[: -1 - len(axis)] for goal in goals), key=len)
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, widest + x.shape), start)
    batch = start.qpos.shape[:-1]
    dtype = start.qpos.dtype
    if tolerance is None:
        tolerance = 1e-5 if dtype == jnp.float32 else 1e-10
    elif not _is_distance(tolerance):
        raise ValueError(f"tolerance must be a finite error, 0 or more, but is {tolerance!r}")
    goal = Goal(
        start=start,
        pos=_per_frame("pos", pos, start, axis, 3),
        quat=_per_frame("quat", quat, start, axis, 4),
        tolerance=per_env("tolerance", tolerance, batch, (), dtype),
    )
    movable = range(len(system.names("joint"))) if joints is None else _numbers(system, "joint", joints)
    task = Task(frames=frames, joints=tuple(movable), iterations=positive_int("iterations", iterations))
    return _reach(task, goal, checked_system(system, batch))


@jax.jit
def _forward_kinematics(where: Configuration, system: System) -> Frames:
    return run(all_frames, where, system)


@functools.partial(jax.jit, static_argnums=0)
def _jacobians(
    frames: ChosenFrames, item: tuple[Configuration, Array | None], system: System
) -> tuple[Array, Array]:
    return run(functools.partial(jacobians, frames), item, system)


@jax.jit
def _clearance(where: Configuration, system: System, within: Array) -> Clearance:
    return run(nearest, where, with_range(system, within))


@functools.partial(jax.jit, static_argnums=0)
def _reach(task: Task, goal: Goal, system: System) -> Reached:
    return run(functools.partial(reach, task), goal, system)


def _recorded_mocap(frames: Frame, system: System, qpos: Array) -> tuple[Array, Array]:
    batch, count = qpos.shape[:-1], np.count_nonzero(system.topology.source.body_mocapid >= 0)
    pos = per_env("mocap_pos", frames.mocap_pos, batch, (int(count), 3), qpos.dtype)
    return pos, per_env("mocap_quat", frames.mocap_quat, batch, (int(count), 4), qpos.dtype)


def _configuration(where: State | Frame | Array, system: System) -> Configuration:
    if not isinstance(system, System) or kind_of(where) == "coupling.State":
        raise wrong_pair("rigid", where, system)
    if isinstance(where, Frame):
        qpos = _configuration(where.qpos, system).qpos
        return Configuration(qpos=qpos, mocap=_recorded_mocap(where, system, qpos))
    if isinstance(where, State):
        state = checked_state(where, system)
        return Configuration(qpos=state.qpos, mocap=state._mocap)
    qpos = real_array("qpos", where)
    return Configuration(qpos=per_env("qpos", qpos, qpos.shape[:-1], (system.nq,), qpos.dtype), mocap=None)


def _checked(where: State | Frame | Array, system: System) -> tuple[Configuration, System]:
    configuration = _configuration(where, system)
    return configuration, checked_system(system, configuration.qpos.shape[:-1])


def _is_distance(value: ArrayLike) -> bool:
    if isinstance(value, jax.core.Tracer):
        return True
    array = np.asarray(value)
    return array.dtype.kind in "fiu" and bool(np.all((array >= 0) & (array < 1e9)))


def _numbers(system: System, kind: str, names: Names) -> tuple[int, ...]:
    chosen = np.ravel(np.array(names, object)).tolist()
    if not chosen:
        raise ValueError(f"the list of {kind} names is empty")
    count = len(system.names(kind))
    numbers = tuple(system.index(kind, x) if isinstance(x, str) else element_number(kind, x) for x in chosen)
    if not all(0 <= k < count for k in numbers):
        raise ValueError(f"there is no {kind} {names!r}; the model has {count}, counted from 0")
    return numbers


def _chosen_frames(
    system: System, body: Names | None, site: Names | None
) -> tuple[ChosenFrames, tuple[int, ...]]:
    """The frames, and the axis that they add to arguments and results."""
    kind, names = ("site", site) if body is None else ("body", body)
    if names is None or (body is not None and site is not None):
        raise ValueError("give either body= or site=, as a name, a number or a list of them")
    if np.ndim(names) > 1:
        raise ValueError(f"{kind} must be a name, a number or a flat list of them, but is {names!r}")
    return ChosenFrames(kind=kind, numbers=_numbers(system, kind, names)), np.shape(names)


def _per_frame(
    name: str, value: ArrayLike | None, where: Configuration, axis: tuple[int, ...], size: int
) -> Array | None:
    if value is None:
        return None
    value = per_env(name, value, where.qpos.shape[:-1], (*axis, size), where.qpos.dtype)
    return value if axis else value[..., None, :]
