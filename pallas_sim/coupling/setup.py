"""Making a coupled system and state, and resetting some environments."""

import bisect
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import health, kernels, rigid
from pallas_sim.checks import kind_of
from pallas_sim.coupling.media import checked_system, first_of, first_system, medium_of
from pallas_sim.coupling.types import State, System


def make_system(robot_system: rigid.System, medium: Any, **options: Any) -> System:
    """Joins a robot and a medium. Every geom that can collide and moves meets the medium.

    Args:
        robot_system: the model, from `rigid.load`. Its time step is that of the coupled system.
        medium: an `RFT`, a `particles.System` or an `mpm.System`.
        **options: those of this kind of medium, which the guide lists.

    Returns:
        The coupled system.
    """
    if not isinstance(robot_system, rigid.System):
        raise TypeError(
            f"make_system takes the result of rigid.load and then a medium, but its first argument is a "
            f"{kind_of(robot_system)}"
        )
    prepare = medium_of(medium).prepare
    known = list(inspect.signature(prepare).parameters)[2:]
    if unknown := sorted(options.keys() - set(known)):
        offer = f"the options {', '.join(known)}" if known else "no options"
        raise TypeError(f"with a {kind_of(medium)}, make_system takes {offer}, but got {', '.join(unknown)}")
    return prepare(robot_system, medium, **options)


def make_state(system: System, robot_state: rigid.State, medium_state: Any = None) -> State:
    """Joins the states of a robot and of its medium. It works inside `jit` and `vmap`.

    Args:
        system: from `make_system`.
        robot_state: one environment or many, from `rigid.make_state`.
        medium_state: a `particles.State` or an `mpm.State`: one for each environment, or one that is then
            repeated for all. Resistive ground has none.

    Returns:
        The coupled state, without any load yet.
    """
    if not isinstance(system, System) or not isinstance(robot_state, rigid.State):
        raise TypeError(
            "make_state takes the results of coupling.make_system and rigid.make_state, but found "
            f"{kind_of(system)} and {kind_of(robot_state)}"
        )
    robot, system = checked_system(system, robot_state)
    batch = robot.qpos.shape[:-1]
    own = getattr(getattr(medium_state, "r", None), "shape", ())[:-2]
    if own not in ((), batch):
        raise ValueError(
            f"the medium's state is a batch of shape {own}, but the robot's is of shape {batch}; give one "
            "medium for all robots, or one for each"
        )
    one = first_system(system, batch)
    first = medium_of(system.medium).start(one, first_of(robot, batch), first_of(medium_state, own))
    return State(
        robot=robot,
        medium=medium_state if own else _repeated(first.medium, robot),
        load=jnp.zeros_like(robot.xfrc_applied),
        _contact=_repeated(first._contact, robot),
    )


def _repeated(tree: Any, robot: rigid.State) -> Any:
    """A copy for each of these robots, on the device that holds it."""
    batch = robot.diverged.shape
    if not batch:
        return tree
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + jnp.shape(x)), tree)
    if isinstance(robot.qpos, jax.core.Tracer) or len(robot.qpos.sharding.device_set) == 1:
        return copies
    sharding = robot.qpos.sharding
    if not isinstance(sharding, jax.NamedSharding):
        return copies
    return jax.device_put(copies, jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[: len(batch)])))


def reset(state: State, mask: ArrayLike, initial: State) -> State:
    """Puts some environments back to an initial state, robot and medium alike. It works inside `jit`.

    Records of overflow are left as they are, so that `ps.check` still reports one in an earlier episode.

    Args:
        state: the environments.
        mask: one boolean for each environment, true where it is to be reset; or one for all.
        initial: one state for all of them, or one for each environment.

    Returns:
        The state with those environments replaced.
    """
    if not (isinstance(state, State) and isinstance(initial, State)):
        found = ", ".join(map(kind_of, (state, mask, initial)))
        raise TypeError(f"expected (coupled state, mask, coupled initial state), but found ({found})")
    if type(state.medium) is not type(initial.medium):
        raise TypeError("the initial state is of another kind of medium; make both from one system")
    robot = rigid.reset(state.robot, mask, initial.robot)
    chosen = jnp.broadcast_to(jnp.asarray(mask), robot.qpos.shape[:-1])
    old, new = ((x.medium, x.load, x._contact) for x in (state, initial))
    medium, load, contact = _chosen(chosen, _as_roomy(new, old), old)
    return State(robot=robot, medium=medium, load=load, _contact=contact)


def _as_roomy(new: Any, old: Any) -> Any:
    """`new` with the buffers of `old`, which may have grown since both were made."""
    forms: list[Any] = [jax.tree.structure(x, is_leaf=health.is_monitored) for x in (new, old)]
    if forms[0] == forms[1]:
        wishes = map(_wishes, health.monitored(new), health.monitored(old))
        new = health.with_room(new, list(wishes))
    rooms = [[x.capacity for node in health.monitored(y) for x in node._buffers()] for y in (new, old)]
    if rooms[0] != rooms[1] or len(jax.tree.leaves(new)) != len(jax.tree.leaves(old)):
        raise ValueError(
            f"the initial state does not fit: the buffers have room for {rooms[0]} and {rooms[1]} "
            "entries; make both from one system, and give the initial medium no more room than the other"
        )
    return new


def _wishes(small: health.Monitored, large: health.Monitored) -> dict[str, int]:
    """What to ask of `small` for it to become as large. It adds a margin of its own to each wish."""

    def suffices(option: str, wish: int) -> bool:
        grown = jax.eval_shape(lambda x: x._with_room({option: wish}), small)
        rooms: list[int] = []
        jax.eval_shape(lambda x: rooms.extend(y.capacity for y in x._buffers()), grown)
        return all(x >= y.capacity for x, y in zip(rooms, large._buffers()) if y.option == option)

    lacking = sorted(
        (y.option, y.capacity) for x, y in zip(small._buffers(), large._buffers()) if x.capacity < y.capacity
    )
    return {
        option: 1 + bisect.bisect_left(range(1, most), True, key=functools.partial(suffices, option))
        for option, most in dict(lacking).items()
    }


def _chosen(mask: Array, new: Any, old: Any) -> Any:
    records = [buffer.needed for node in health.monitored(old) for buffer in node._buffers()]

    def choose(x: Array, y: Array) -> Array:
        if any(y is record for record in records):
            return y
        if x.shape not in (y.shape, y.shape[mask.ndim :]):
            raise ValueError(
                f"the initial state has an array of shape {x.shape} where the state has {y.shape}"
            )
        where = mask.reshape(mask.shape + (1,) * (y.ndim - mask.ndim))
        return jnp.where(where, jnp.broadcast_to(x, y.shape).astype(y.dtype), y)

    leaves, tree = kernels.flatten(old)
    return tree.unflatten([choose(x, y) for x, y in zip(jax.tree.leaves(new), leaves, strict=True)])
