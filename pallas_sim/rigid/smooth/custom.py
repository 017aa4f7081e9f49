"""A user's own forces and actuators, which are traced into the step's kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Index, get, get_all, loop, numbered, over, put, put_all
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import Custom, System
from pallas_sim.rigid.smooth.forces import applied_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.motion import carried


class Snapshot(Struct):
    """What a force may depend on, in one environment. Only the fields that it reads are computed."""

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    ctrl: Array
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3)
    xvel: Array  # (nbody, 6) the velocity of each centre of mass and then the angular one, in world axes


def add_force(system: System, function: Callable[..., Any], /, **params: Any) -> System:
    """The system with one more force, `function(now, **params)`, which counts as passive.

    `now` describes one environment: time, qpos, qvel, act, ctrl, xpos, xquat, xipos and xvel. The result is
    like `qfrc_applied`, (nv,), or like `xfrc_applied`, (nbody, 6). The parameters join `system.params`.
    """
    return _with_custom(system, Custom(function, tuple(params), None), params)


def set_actuator(
    system: System, names: str | Sequence[str], function: Callable[..., Any], /, **params: Any
) -> System:
    """The system with the forces of these actuators given by `function(ctrl, length, velocity, **params)`.

    Each array has one entry for each name. For an actuator with dynamics, `ctrl` is the activation. The
    ranges of controls and forces still apply. The parameters join `system.params`.
    """
    chosen = [names] if isinstance(names, str) else list(names)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"set_actuator needs one or more different actuators' names, not {names!r}")
    actuators = tuple(system.index("actuator", name) for name in chosen)
    return _with_custom(system, Custom(function, tuple(params), actuators), params)


def _with_custom(system: System, custom: Custom, params: dict[str, Any]) -> System:
    if not callable(custom.function):
        raise TypeError(f"expected a function, not {type(custom.function).__name__}")
    if taken := sorted(params.keys() & system.params.keys()):
        raise ValueError(f"system.params already has {taken[0]!r}; give this parameter another name")
    added = {name: _as_leaves(value) for name, value in params.items()}
    # The shapes for one environment are kept apart, since the old leaves may already lead with many.
    zeros = [np.broadcast_to(0, shape) for shape in system.topology.leaf_shapes]
    single = jax.tree.unflatten(jax.tree.structure(system), zeros)
    shapes = tuple(x.shape for x in jax.tree.leaves(single.replace(params=single.params | added)))
    topology = dataclasses.replace(system.topology, leaf_shapes=shapes)
    return system.replace(params=system.params | added, topology=topology, _custom=(*system._custom, custom))


def _as_leaves(value: Any) -> Any:
    """A list or a tuple of plain numbers stands for one array. Anything else is a pytree."""

    def is_numbers(x: Any) -> bool:
        return type(x) in (list, tuple) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x))

    return jax.tree.map(lambda x: jnp.asarray(x, float), value, is_leaf=is_numbers)


def _call(system: System, custom: Custom, shapes: list[tuple[int, ...]], *args: Any) -> Array:
    result = custom.function(*args, **{name: system.params[name] for name in custom.params})
    result = jnp.asarray(result, system.qpos0.dtype)
    if result.shape not in shapes and not (result.size == 1 and (1,) in shapes):
        name = getattr(custom.function, "__name__", "the function")
        raise ValueError(
            f"{name} returns shape {result.shape}, but must return {' or '.join(map(str, shapes))}"
        )
    return result if result.shape in shapes else result.reshape(1)


def add_custom_forces(state: State, system: System, poses: Poses, qfrc: Array) -> Array:
    tree, forces = system.topology, [custom for custom in system._custom if custom.actuators is None]
    if not forces:
        return qfrc
    velocities = link_motions(tree, poses, state.qvel)

    def measure(body: Index, xvel: Array) -> Array:
        spin, velocity = carried(poses, velocities, get(tree.body_lastdof, body), get(poses.xipos, body))
        return put(xvel, jnp.concatenate([velocity, spin]), body)

    xvel = loop(0, tree.nbody, measure, lax.empty((tree.nbody, 6), qfrc.dtype))
    now = Snapshot(
        state.time,
        state.qpos,
        state.qvel,
        state.act,
        state.ctrl,
        poses.in_world(poses.xpos),
        poses.xquat,
        poses.in_world(poses.xipos),
        xvel,
    )
    for custom in forces:
        force = _call(system, custom, [(tree.nv,), (tree.nbody, 6)], now)
        qfrc += force if force.ndim == 1 else applied_forces(system, poses, force)
    return qfrc


def custom_actuators(
    system: System,
    input_of: Callable[[Index], Array],
    length: Array,
    velocity: Array,
    drive: tuple[Array, Array],
) -> tuple[Array, Array]:
    """The actuators' forces and dampings, with those of the user's laws in place."""

    def apply(custom: Custom, drive: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, count = numbered(np.array(custom.actuators, np.int32)), len(custom.actuators or ())

        def gather(k: Index, actuator: Index, out: tuple) -> tuple:
            return put_all(out, (input_of(actuator), *get_all((length, velocity), actuator)), k)

        ctrl, extent, speed = over(rows, gather, tuple(jnp.zeros(count, length.dtype) for _ in range(3)))
        force, slope = jax.jvp(
            lambda speed: _call(system, custom, [(count,)], ctrl, extent, speed),
            (speed,),
            (jnp.ones_like(speed),),
        )
        rows = rows[system.topology.actuator_on[rows[:, 1]] != 0]
        return over(rows, lambda k, actuator, out: put_all(out, get_all((force, -slope), k), actuator), drive)

    for custom in system._custom:
        drive = drive if custom.actuators is None else apply(custom, drive)
    return drive
