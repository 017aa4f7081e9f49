"""A user's own forces and actuators, which are traced into the step's kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.kernels import Index, Table, empty, loop, over, over_numbered, plain, row, with_row
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import Custom, System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.model.validation import without_lists
from pallas_sim.rigid.smooth.forces import applied_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.motion import carried


class Snapshot(Struct):
    """One environment, as a function given to `add_force` sees it. Only what it reads is computed.

    Attributes:
        time: () in s.
        qpos: (nq,) the joints' positions, in m or rad, and their quaternions.
        qvel: (nv,) in m/s or rad/s.
        act: (na,) the activations of actuators with dynamics.
        ctrl: (nu,) the controls.
        xpos: (nbody, 3) each body's origin in the world, in m.
        xquat: (nbody, 4) each body's orientation in the world.
        xipos: (nbody, 3) each centre of mass in the world, in m.
        xvel: (nbody, 6) the velocity of each centre of mass in m/s, and then the angular velocity in rad/s,
            both in world axes.
    """

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    ctrl: Array
    xpos: Array
    xquat: Array
    xipos: Array
    xvel: Array


class Output(NamedTuple):
    """What the actuators give."""

    force: Array  # (nu,)
    damping: Array  # (nu,) minus the force's slope in the actuator's velocity


def add_force(system: System, function: Callable[..., ArrayLike], /, **params: Any) -> System:
    """The system with one more force, which is compiled into the step and counts as passive.

    Args:
        system: from `rigid.load`.
        function: `function(now, **params)`, in `jax.numpy`, for one environment. `now` has the fields `time`,
            `qpos`, `qvel`, `act` and `ctrl` of a State, `xpos`, `xquat` and `xipos` of Data, and `xvel`:
            (nbody, 6), the velocity of each centre of mass and then the angular one, in world axes. It
            returns a force like `qfrc_applied`, (nv,), or like `xfrc_applied`, (nbody, 6), in N and N m.
        **params: arrays or pytrees of them. They join `system.params` under these names, where they can be
            differentiated, or be given a value for each environment.

    Returns:
        A new system. The force shows in `Data.qfrc_passive`.
    """
    return _with_custom(system, Custom(function=function, params=tuple(params), actuators=None), params)


def set_actuator(
    system: System, names: str | Sequence[str], function: Callable[..., ArrayLike], /, **params: Any
) -> System:
    """The system with the forces of some actuators given by a function, in place of their gain and bias.

    The model's transmissions and dynamics, and its ranges of controls and forces, still apply.

    Args:
        system: from `rigid.load`.
        names: of one actuator, or of several.
        function: `function(ctrl, length, velocity, **params)`, in `jax.numpy`, for one environment. Each of
            the three has one entry for each name, in that order, and so has the result: the actuators'
            forces, before their gears. For an actuator with dynamics, `ctrl` is the activation.
        **params: arrays or pytrees of them. They join `system.params` under these names, where they can be
            differentiated, or be given a value for each environment.

    Returns:
        A new system.
    """
    chosen = [names] if isinstance(names, str) else list(names)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"set_actuator needs one or more different actuators' names, not {names!r}")
    actuators = tuple(system.index("actuator", name) for name in chosen)
    return _with_custom(system, Custom(function=function, params=tuple(params), actuators=actuators), params)


def _with_custom(system: System, custom: Custom, params: dict[str, Any]) -> System:
    if not callable(custom.function):
        raise TypeError(f"expected a function, not {type(custom.function).__name__}")
    if taken := sorted(params.keys() & system.params.keys()):
        raise ValueError(f"system.params already has {taken[0]!r}; give this parameter another name")
    system = without_lists(system)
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


def _call(system: System, custom: Custom, shapes: list[tuple[int, ...]], *args: Array | Snapshot) -> Array:
    params = {name: plain(system.params[name]) for name in custom.params}
    result = jnp.asarray(custom.function(*plain(args), **params), system.qpos0.dtype)
    if result.shape not in shapes and not (result.size == 1 and (1,) in shapes):
        name = getattr(custom.function, "__name__", "the function")
        raise ValueError(
            f"{name} returns shape {result.shape}, but must return {' or '.join(map(str, shapes))}"
        )
    return result if result.shape in shapes else result.reshape(1)


def add_custom_forces(state: State, system: System, poses: Poses, qfrc: Array) -> Array:
    tree = system.topology
    forces = [custom for custom in system._custom if custom.actuators is None]
    if not forces:
        return qfrc
    velocities = link_motions(tree, poses, state.qvel)

    def measure(body: Index, xvel: Array) -> Array:
        spin, velocity = carried(poses, velocities, tree.body_lastdof[body], poses.xipos[body])
        return xvel.at[body].set(jnp.concatenate([velocity, spin]))

    now = Snapshot(
        time=state.time,
        qpos=state.qpos,
        qvel=state.qvel,
        act=state.act,
        ctrl=state.ctrl,
        xpos=poses.in_world(poses.xpos),
        xquat=poses.xquat,
        xipos=poses.in_world(poses.xipos),
        xvel=loop(0, tree.nbody, measure, empty((tree.nbody, 6), qfrc.dtype)),
    )
    for custom in forces:
        force = _call(system, custom, [(tree.nv,), (tree.nbody, 6)], now)
        qfrc += force if force.ndim == 1 else applied_forces(system, poses, force)
    return qfrc


def custom_actuators(
    system: System, input_of: Callable[[Index], Array], length: Array, velocity: Array, output: Output
) -> Output:
    """The actuators' output, with that of the user's laws in place."""

    def apply(custom: Custom, actuators: Table, output: Output) -> Output:
        def gather(k: Index, actuator: Index, arguments: list[Array]) -> list[Array]:
            return with_row(arguments, k, [input_of(actuator), length[actuator], velocity[actuator]])

        room = [jnp.zeros(len(actuators), length.dtype) for _ in range(3)]
        ctrl, extent, speed = plain(over_numbered(actuators, gather, room))
        law = functools.partial(_call, system, custom, [actuators.shape], ctrl, extent)
        force, slope = jax.jvp(law, (speed,), (jnp.ones_like(speed),))
        own = Output(force=force, damping=-slope)
        enabled = table(np.flatnonzero(system.topology.actuator_on[actuators]))
        return over(enabled, lambda k, output: with_row(output, actuators[k], row(own, k)), output)

    for custom in system._custom:
        if custom.actuators is not None:
            output = apply(custom, table(custom.actuators), output)
    return output
